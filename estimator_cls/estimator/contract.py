"""What a `model_fn` returns, and the plans that `train_and_evaluate` follows."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from estimator_cls.estimator.callbacks import Exporter, SessionRunHook

if TYPE_CHECKING:
    import keras
    import numpy as np
    import tensorflow as tf

__all__ = [
    "EstimatorSpec",
    "EvalSpec",
    "FitResult",
    "GatheredMetric",
    "ModeKeys",
    "RunConfig",
    "Stage",
    "TrainSpec",
]

InputFn = Callable[..., "tf.data.Dataset"]
# A batch, features or predictions: tensors, in any nesting of dicts and tuples.
Nest: TypeAlias = "tf.Tensor | Mapping[str, Nest] | tuple[Nest, ...]"
# Features or labels in memory.
Arrays: TypeAlias = "np.ndarray | Mapping[str, np.ndarray]"


class ModeKeys(enum.StrEnum):
    """The modes in which a `model_fn` is traced."""

    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "infer"


@dataclass(frozen=True)
class GatheredMetric:
    """A metric that is not a mean: `compute` gets `tensors` as NumPy arrays of all examples.

    It returns a number, or a mapping of several metrics by their own names.
    """

    compute: Callable[..., Any]
    tensors: Sequence["tf.Tensor"]


@dataclass(frozen=True)
class EstimatorSpec:
    """One mode of a model.

    `loss` is the mean over the batch. An `eval_metric_ops` value is a tensor with a value per
    example, or the batch's mean, or a `GatheredMetric`. `training_metrics` are scalars for hooks.

    `after_update` is traced after the gradients are applied, once for all replicas.
    `evaluation_fit` may assign variables from the validation data, such as thresholds. Only
    `train_and_evaluate` computes it, before the other gathered metrics and the checkpoint.
    """

    mode: ModeKeys
    predictions: "Nest | None" = None
    loss: "tf.Tensor" = None
    _: KW_ONLY
    optimizer: "keras.Optimizer" = None
    trainable_variables: Sequence["keras.Variable"] = ()
    eval_metric_ops: Mapping[str, "tf.Tensor | GatheredMetric"] = field(default_factory=dict)
    training_metrics: Mapping[str, "tf.Tensor"] = field(default_factory=dict)
    after_update: Callable[[], object] | None = None
    evaluation_fit: GatheredMetric | None = None

    def __post_init__(self) -> None:
        mode = ModeKeys(self.mode)
        needed = {
            ModeKeys.TRAIN: ["loss", "optimizer"],
            ModeKeys.EVAL: ["loss"],
            ModeKeys.PREDICT: ["predictions"],
        }[mode]
        missing = [name for name in needed if getattr(self, name) is None]
        if mode == ModeKeys.TRAIN and not self.trainable_variables:
            missing.append("trainable_variables")
        if missing:
            raise ValueError(f"In {mode.name} mode, give EstimatorSpec {' and '.join(missing)}.")
        if self.loss is not None and len(getattr(self.loss, "shape", ())) != 0:
            raise ValueError(
                f"EstimatorSpec's loss has shape {self.loss.shape}. "
                "Give the batch's mean: tf.reduce_mean(loss)."
            )


def _check_positive(owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        if value is not None and not value > 0:
            raise ValueError(
                f"{type(owner).__name__}'s {name} is {value}. Give more than 0, or None."
            )


def _check_callable(owner: object, input_fn: object) -> None:
    if not callable(input_fn):
        raise TypeError(
            f"{type(owner).__name__}'s input_fn must be a function that returns a "
            f"tf.data.Dataset, not a {type(input_fn).__name__}. Pass `lambda: dataset`."
        )


def _as_tuple(owner: object, name: str, kind: type) -> None:
    given = getattr(owner, name) or ()
    items = (given,) if isinstance(given, kind) else tuple(given)
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(f"{name} must hold {kind.__name__} instances, but has {item!r}.")
    object.__setattr__(owner, name, items)


def _check_distinct(kind: str, names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise ValueError(f"Each {kind} needs a name of its own, but they are called {names}.")


@dataclass(frozen=True)
class RunConfig:
    """Where and how often checkpoints are saved, the seed, and the devices.

    With neither interval set, a checkpoint is saved every 600 seconds. Each evaluation and the
    end of training save one too. `keep_checkpoint_max` of 0 or None keeps all.
    """

    model_dir: str | Path | None = None
    tf_random_seed: int = 0
    _: KW_ONLY
    save_checkpoints_steps: int | None = None
    save_checkpoints_secs: float | None = None
    keep_checkpoint_max: int | None = 5
    keep_checkpoint_every_n_hours: float | None = None
    train_distribute: "tf.distribute.Strategy | None" = None

    def __post_init__(self) -> None:
        _check_positive(
            self, "save_checkpoints_steps", "save_checkpoints_secs", "keep_checkpoint_every_n_hours"
        )
        if self.save_checkpoints_steps and self.save_checkpoints_secs:
            raise ValueError("Give save_checkpoints_steps or save_checkpoints_secs, not both.")
        if (self.keep_checkpoint_max or 0) < 0:
            raise ValueError("keep_checkpoint_max cannot be negative. 0 keeps every checkpoint.")


@dataclass(frozen=True)
class FitResult:
    """What a stage's `fit` returns.

    Attributes:
        loss: The fit's loss, which hooks get as they get a step's.
        examples: How many examples it was fitted on.
        metrics: Other numbers for the hooks.
        held_out: Features and labels, each an array or a dict of arrays, that the stage evaluates
            in place of the validation input. A fit that has learnt from the validation examples
            gives its leave-one-out answers for them here, as features that the `model_fn` passes
            on. The fit's checkpoint keeps them.
    """

    loss: float
    examples: int
    _: KW_ONLY
    metrics: Mapping[str, float] = field(default_factory=dict)
    held_out: tuple[Arrays, Arrays] | None = None


@dataclass(frozen=True)
class Stage:
    """A part of a run. What is left as None comes from the `TrainSpec` and the `EvalSpec`.

    `params` are laid over the estimator's while the stage trains and evaluates. With
    `start_from_best`, it begins from the best checkpoint so far rather than the last.

    `initialize` sets variables once, before the stage's first step. A stage with a `fit`, such as
    a closed form, calls that once in place of training steps, and counts it as one step. Both
    name any of `params` and `config`, and reach the model's variables through `get_or_create`.
    """

    name: str
    steps: int | None = None
    _: KW_ONLY
    input_fn: InputFn | None = None
    eval_input_fn: InputFn | None = None
    params: Mapping[str, object] = field(default_factory=dict)
    eval_every_steps: int | None = None
    start_from_best: bool = False
    accumulation_steps: int | None = None
    initialize: Callable[..., object] | None = None
    fit: Callable[..., FitResult] | None = None

    def __post_init__(self) -> None:
        _check_positive(self, "steps", "eval_every_steps", "accumulation_steps")
        if self.fit:
            if self.steps not in (None, 1):
                raise ValueError(f"The stage {self.name!r} is a fit. Leave its steps out.")
            object.__setattr__(self, "steps", 1)


@dataclass(frozen=True)
class TrainSpec:
    """What to train on, for how long, and with which hooks.

    Attributes:
        input_fn: Returns the training batches. A finite input is repeated to reach `max_steps`.
        max_steps: The run's length, over all stages and restarts.
        hooks: Are called at each step, evaluation and checkpoint.
        stages: Parts of the run with their own inputs and params.
        steps_per_epoch: For `EvalSpec.every_epochs`, if the input does not tell its length.
        accumulation_steps: Each batch goes through the model in this many parts, one after another,
            and their gradients make one update.
    """

    input_fn: InputFn
    max_steps: int | None = None
    hooks: Sequence[SessionRunHook] = ()
    _: KW_ONLY
    stages: Sequence[Stage] = ()
    steps_per_epoch: int | None = None
    accumulation_steps: int = 1

    def __post_init__(self) -> None:
        _check_callable(self, self.input_fn)
        _check_positive(self, "max_steps", "steps_per_epoch", "accumulation_steps")
        _as_tuple(self, "hooks", SessionRunHook)
        _as_tuple(self, "stages", Stage)
        _check_distinct("stage", [stage.name for stage in self.stages])


@dataclass(frozen=True)
class EvalSpec:
    """Evaluates every `every_steps` or `every_epochs`, or else at each checkpoint.

    The last step of each stage is always evaluated. `steps` bounds an evaluation; None covers
    the whole input. The delay and the throttle skip evaluations by the clock. Each of
    `other_inputs` is evaluated too, for hooks to find in the context's `other_evaluations`.
    """

    input_fn: InputFn
    steps: int | None = None
    _: KW_ONLY
    hooks: Sequence[SessionRunHook] = ()
    exporters: Sequence[Exporter] = ()
    every_steps: int | None = None
    every_epochs: float | None = None
    start_delay_secs: float = 0
    throttle_secs: float = 0
    other_inputs: Mapping[str, InputFn] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_callable(self, self.input_fn)
        _check_positive(self, "steps", "every_steps", "every_epochs")
        if self.every_steps and self.every_epochs:
            raise ValueError("Give every_steps or every_epochs, not both.")
        if min(self.start_delay_secs, self.throttle_secs) < 0:
            raise ValueError("start_delay_secs and throttle_secs cannot be negative.")
        _as_tuple(self, "hooks", SessionRunHook)
        _as_tuple(self, "exporters", Exporter)
        _check_distinct("exporter", [exporter.name for exporter in self.exporters])
