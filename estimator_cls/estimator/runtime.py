"""A model's live variables and traces, which `Estimator` and the training loop both work on."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from estimator_cls.errors import InputError
from estimator_cls.estimator.callbacks import SessionRunContext, SessionRunHook
from estimator_cls.estimator.checkpoints.directory import Checkpoints, prefix_of
from estimator_cls.estimator.contract import EstimatorSpec, InputFn, ModeKeys, Nest, RunConfig
from estimator_cls.estimator.distributed.sharding import distributed, own_share
from estimator_cls.estimator.distributed.worker_group import WorkerGroup, current_group
from estimator_cls.estimator.graphs import Graph, Graphs, TraceSettings
from estimator_cls.estimator.metric_pass import run_evaluation
from estimator_cls.estimator.store import Store
from estimator_cls.plugins import accepts, call_with

__all__ = ["Runtime", "without_tf32"]


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Compute float32 in full while this lasts.

    By default, recent NVIDIA GPUs round a matrix product's operands to TF32's 10 bits, which
    moves a network's answers by more than an export's tolerance.
    """
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def _group_of(strategy: tf.distribute.Strategy) -> WorkerGroup:
    group = current_group()
    if group.strategy is None or strategy is group.strategy:
        spans_workers = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        if spans_workers and group.strategy is None:
            raise ValueError(
                "Call start_tensorflow(cluster=True) first and give RunConfig "
                "train_distribute=distribution_strategy(), rather than a strategy of your own."
            )
        return group
    return WorkerGroup()  # This estimator is not the cluster's: it may only read a finished run.


class Runtime:
    """A model's variables, traces, strategy and checkpoints."""

    def __init__(
        self,
        model_fn: Callable[..., EstimatorSpec],
        model_dir: Path,
        config: RunConfig,
        params: Mapping[str, object],
    ) -> None:
        self.model_dir = model_dir
        self.config = config
        self.strategy = config.train_distribute or tf.distribute.get_strategy()
        self.group = _group_of(self.strategy)
        with self.group.together():  # Workers exchange each new variable's value.
            self.store = Store(self.strategy, config.tf_random_seed)
        self.graphs = Graphs(model_fn, params, config, self.strategy, self.store)
        self.checkpoints = Checkpoints(model_dir)
        # The checkpoint that the live variables equal, if any.
        self.loaded: str | None = None

    def load(self, checkpoint_path: str | Path | None) -> None:
        """Make the live variables those of a checkpoint. None means the latest."""
        path = checkpoint_path or self.checkpoints.latest()
        if path is None:
            raise InputError(f"{self.model_dir} has no checkpoint. Train first.")
        prefix = prefix_of(path)
        if prefix != self.loaded:
            self.loaded = None
            self.store.load(prefix)
            self.loaded = prefix

    def context(self) -> SessionRunContext:
        """Make the context that hooks get, at the variables' step."""
        step = int(self.store.global_step.numpy())
        return SessionRunContext(
            self.model_dir, step, variables=self.store.variables, is_chief=self.group.rank == 0
        )

    def own_hooks(self, hooks: Sequence[SessionRunHook]) -> list[SessionRunHook]:
        """Keep the hooks that run on this trainer."""
        return [hook for hook in hooks if self.group.rank == 0 or not hook.chief_only]

    def unify_replicas(self) -> None:
        """Copy the first replica's BatchNorm statistics, which get saved, to the others."""
        if self.strategy.num_replicas_in_sync == 1:
            return
        variables = self.store.statistics()
        sent = [np.asarray(variable.numpy()) for variable in variables if self.group.rank == 0]
        for variable, value in zip(variables, self.group.gather_arrays(sent)[0], strict=True):
            variable.assign(value)

    def change_variables(self, function: Callable[..., object], stage: TraceSettings) -> object:
        """Call a stage's `initialize` or `fit`, which assigns the live variables."""
        self.loaded = None
        with self.store.tracing(stage.steps):
            return call_with(function, params=self.graphs.params(stage), config=self.config)

    def dataset(
        self, input_fn: InputFn, mode: ModeKeys, stage: TraceSettings, start: int = 0
    ) -> tf.data.Dataset:
        """This worker's share of each batch; for prediction, the whole of it."""
        group = WorkerGroup() if mode == ModeKeys.PREDICT else self.group
        # Makes a shuffle that has no seed of its own repeat after a restart.
        tf.random.set_seed(self.config.tf_random_seed)
        params = self.graphs.params(stage)
        with self.store.tracing(stage.steps):  # An input_fn may run the network's frozen part.
            dataset = call_with(
                input_fn,
                mode=mode,
                params=params,
                config=self.config,
                start_step=start,
                input_context=tf.distribute.InputContext(group.size, group.rank, group.size),
            )
        if not isinstance(dataset, tf.data.Dataset):
            raise TypeError(
                f"input_fn must return a tf.data.Dataset, not {type(dataset).__name__}."
            )
        if dataset.options().autotune.enabled is None:
            # Closing an iterator waits out the tuner's sleep, which grows to a minute.
            options = tf.data.Options()
            options.autotune.enabled = False
            dataset = dataset.with_options(options)
        return dataset if accepts(input_fn, "input_context") else own_share(dataset, group)

    def predictor(self, features: Nest) -> Graph:
        """The prediction function for any number of examples like these."""
        spec = tf.nest.map_structure(
            lambda tensor: tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype), features
        )
        graph = self.graphs.get(ModeKeys.PREDICT, TraceSettings(), spec)
        self.store.require_loaded(graph.objects_used)
        return graph

    def evaluate(
        self,
        dataset: tf.data.Dataset,
        stage: TraceSettings,
        steps: int | None,
        hooks: Sequence[SessionRunHook],
        fit: bool = False,
    ) -> dict[str, float]:
        """Compute the metrics of the live variables. With `fit`, run `evaluation_fit` first."""
        if steps is None and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("The evaluation input never ends. Drop its repeat(), or give steps.")
        batches = distributed(dataset, self.strategy, self.group, in_step=False)
        graph = self.graphs.get(ModeKeys.EVAL, stage, batches.element_spec)
        if self.loaded:
            self.store.require_loaded(graph.objects_used)
        with without_tf32():
            return run_evaluation(
                graph, batches, steps, self.own_hooks(hooks), self.context(), self.group, fit
            )
