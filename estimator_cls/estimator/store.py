"""The networks and optimizers that a `model_fn` creates once, and their checkpointed values."""

import contextlib
import random
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar, cast

import keras
import numpy as np
import tensorflow as tf

from estimator_cls.compat.tf_internals import unnoticed_by_tf_function
from estimator_cls.errors import InputError
from estimator_cls.estimator.checkpoints import tensor_files
from estimator_cls.estimator.contract import Arrays

__all__ = ["Store", "get_global_step", "get_or_create", "get_stage_steps", "held_out_key"]

_T = TypeVar("_T")
# The space keeps it apart from every name that `get_or_create` accepts.
_HELD_OUT = "held out"
_PARTS = ("features", "labels")


@dataclass
class Trace:
    """A call of `model_fn` or `input_fn` in progress."""

    store: "Store"
    stage_steps: int | None
    used: set[str] = field(default_factory=set)


# Not thread-local: a mirrored strategy calls `model_fn` from a thread per replica.
_traces: list[Trace] = []


def _current_trace() -> Trace:
    if not _traces:
        raise RuntimeError(
            "This works only inside a model_fn or input_fn that an Estimator is calling."
        )
    return _traces[-1]


def get_or_create(name: str, factory: Callable[[], _T]) -> _T:
    """The object called `name`, which `factory` makes the first time a `model_fn` asks for it.

    It is a Keras model, layer or optimizer, a `tf.Module` or a variable. It is made eagerly,
    seeded, under the strategy's scope, and its variables are checkpointed and restored.
    """
    trace = _current_trace()
    trace.used.add(name)
    return trace.store.get_or_create(name, factory)


def get_global_step() -> tf.Tensor:
    """The number of training steps completed, as an int64 tensor. For use in a `model_fn`."""
    return tf.convert_to_tensor(_current_trace().store.global_step)


def get_stage_steps() -> int | None:
    """How many steps the current stage is planned to take, if known. For use in a `model_fn`."""
    return _current_trace().stage_steps


def held_out_key(part: str, name: str) -> str:
    """The key in a fit's checkpoint of one of its held-out "features" or "labels"."""
    return f"{_HELD_OUT}/{part}/{name}"


def _variables_of(item: object) -> list[keras.Variable]:
    if isinstance(item, tf.Variable | keras.Variable):
        return [item]
    # Unlike `weights`, `variables` includes the state of dropout's random generator.
    return list(getattr(item, "variables", ()))


def _name_of(variable: keras.Variable) -> str:
    return str(getattr(variable, "path", variable.name))


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed Python's global generator, from which Keras seeds its initializers and dropout."""
    state = random.getstate()
    random.seed(seed)
    tf.random.set_seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


class Store:
    """Holds the objects of `get_or_create`, and saves and loads their variables.

    A checkpoint's keys are `<object>/<position>/<variable name>`. Variables are matched by
    position, because Keras numbers unnamed layers per process.
    """

    def __init__(self, strategy: tf.distribute.Strategy, seed: int) -> None:
        self.objects: dict[str, object] = {}
        self._strategy = strategy
        self._seed = seed
        self._source = ""
        self._loaded_names: set[str] | None = None
        # Loaded values whose object is not there yet. They are saved again until it is.
        self._waiting: dict[str, dict[str, np.ndarray]] = {}
        with strategy.scope():
            self.global_step = tf.Variable(0, dtype=tf.int64, trainable=False, name="global_step")

    @contextlib.contextmanager
    def tracing(self, stage_steps: int | None = None) -> Iterator[Trace]:
        """Let `get_or_create` reach this store while a `model_fn` or an `input_fn` runs."""
        _traces.append(Trace(self, stage_steps))
        try:
            yield _traces[-1]
        finally:
            _traces.pop()
        self._assign_waiting()

    def eagerly(self, action: Callable[[], object]) -> None:
        """Run `action` once for all replicas, outside the graph that is being traced."""

        def run(_: object = None) -> None:
            with tf.init_scope(), unnoticed_by_tf_function(), self._strategy.scope():
                action()

        replica = tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None
        if replica:
            replica.merge_call(run)
        else:
            run()

    def get_or_create(self, name: str, factory: Callable[[], _T]) -> _T:
        """Return the object called `name`, making and restoring it the first time."""
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError(f"Use letters, digits, '_', '.' and '-' in the name {name!r}.")

        def create() -> None:
            with _seeded(zlib.crc32(f"{self._seed} {name}".encode())):
                self.objects[name] = factory()
            self._assign_waiting()

        if name not in self.objects:
            self.eagerly(create)
        return cast(_T, self.objects[name])

    def keep_held_out(self, batch: tuple[Arrays, Arrays] | None) -> None:
        """Have checkpoints keep a fit's held-out features and labels. None drops them."""
        self._waiting.pop(_HELD_OUT, None)
        if batch:
            self._waiting[_HELD_OUT] = {
                held_out_key(part, name): values
                for part, arrays in zip(_PARTS, batch, strict=True)
                for name, values in (
                    arrays if isinstance(arrays, Mapping) else {"": arrays}
                ).items()
            }

    def held_out(self) -> tuple[Arrays, Arrays] | None:
        """The held-out features and labels that a fit gave, or that were loaded with it."""
        if _HELD_OUT not in self._waiting:
            return None
        parts: dict[str, dict[str, np.ndarray]] = {part: {} for part in _PARTS}
        for key, values in self._waiting[_HELD_OUT].items():
            _, part, name = key.split("/", 2)
            parts[part][name] = values
        features, labels = (arrays.get("", arrays) for arrays in parts.values())
        return features, labels

    def variables(self) -> list[keras.Variable]:
        """List the variables of all the objects."""
        return [variable for item in self.objects.values() for variable in _variables_of(item)]

    def require_loaded(self, names: set[str]) -> None:
        """Raise `InputError` if the checkpoint lacks a named object, which would be untrained."""
        for name in sorted(names - self._loaded_names if self._loaded_names is not None else ()):
            item = self.objects[name]
            if _variables_of(item) and not isinstance(item, keras.Optimizer):
                raise InputError(
                    f"The checkpoint {self._source} holds nothing called {name!r}. Use the same "
                    "get_or_create names in every mode as in training."
                )

    def save(self, prefix: str) -> None:
        """Write every variable, and any loaded values whose object has yet to be made."""
        tensors: dict[str, tf.Variable | np.ndarray] = {"global_step": self.global_step}
        for name, item in self.objects.items():
            if name not in self._waiting:
                for position, variable in enumerate(_variables_of(item)):
                    tensors[f"{name}/{position:05}/{_name_of(variable)}"] = variable
        for values in self._waiting.values():
            tensors.update(values)
        tensor_files.write_tensors(prefix, tensors)
        self._source, self._loaded_names = prefix, {*self.objects, *self._waiting}

    def save_fitted(self, prefix: str) -> None:
        """Add what an evaluation has assigned to the checkpoint that was evaluated."""
        changed = {}
        live = {name: _variables_of(item) for name, item in self.objects.items()}
        for key, saved in tensor_files.read_tensors(prefix).items():
            name, _, rest = key.partition("/")
            if name in live and name not in self._waiting:
                value = live[name][int(rest.partition("/")[0])].numpy()
                if np.asarray(value).tobytes() != np.asarray(saved).tobytes():
                    changed[key] = value
        if changed:
            tensor_files.amend_tensors(prefix, changed)

    def statistics(self) -> list[keras.Variable]:
        """List the float variables that are not trained, whose values may differ by replica."""
        return [
            variable
            for item in self.objects.values()
            for variable in ([] if isinstance(item, keras.Optimizer) else _variables_of(item))
            if not variable.trainable and tf.as_dtype(variable.dtype).is_floating
        ]

    def load(self, prefix: str) -> None:
        """Load a checkpoint. If it is damaged, raise `tf.errors.OpError` and change nothing."""
        tensors = tensor_files.read_tensors(prefix)
        self.global_step.assign(tensors.pop("global_step"))
        waiting: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for key, value in tensors.items():
            waiting[key.partition("/")[0]][key] = value
        self._source, self._loaded_names, self._waiting = prefix, set(waiting), dict(waiting)
        self._assign_waiting()

    def _assign_waiting(self) -> None:
        for name, item in self.objects.items():
            # An optimizer, or a model with no input shape, gets its variables when first used.
            if name not in self._waiting or not getattr(item, "built", True):
                continue
            variables = _variables_of(item)
            if not variables:
                continue
            values = list(self._waiting[name].values())
            self._check_fit(name, variables, values)
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
            del self._waiting[name]

    def _check_fit(
        self, name: str, variables: list[keras.Variable], values: list[np.ndarray]
    ) -> None:
        problems = [
            f"{_name_of(variable)} has shape {tuple(variable.shape)} here and {value.shape} there"
            for variable, value in zip(variables, values, strict=False)
            if tuple(variable.shape) != value.shape
        ]
        if len(variables) != len(values):
            problems.insert(0, f"it has {len(variables)} variables here and {len(values)} there")
        if problems:
            raise InputError(
                f"{name!r} does not fit the checkpoint {self._source}: {problems[0]}. "
                "Use the model that made the checkpoint, or another model_dir."
            )
