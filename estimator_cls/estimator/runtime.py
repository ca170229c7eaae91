"""A model's live variables and traces, which `Estimator` and the training loop both work on."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_cls.errors import InputError
from estimator_cls.estimator.arrays import gather_arrays
from estimator_cls.estimator.calling import accepts, call_with
from estimator_cls.estimator.checkpoints import Checkpoints, prefix_of
from estimator_cls.estimator.evaluation import run_evaluation
from estimator_cls.estimator.graphs import Graph, Graphs, StagePlan
from estimator_cls.estimator.hook import SessionRunContext, SessionRunHook
from estimator_cls.estimator.precision import without_tf32
from estimator_cls.estimator.sharing import distributed, own_share
from estimator_cls.estimator.specs import EstimatorSpec, InputFn, ModeKeys, RunConfig
from estimator_cls.estimator.store import Store
from estimator_cls.estimator.team import Team, current_team

__all__ = ["Runtime"]


def _team_of(strategy: Any) -> Team:
    team = current_team()
    if team.strategy is None or strategy is team.strategy:
        spans_workers = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        if spans_workers and team.strategy is None:
            raise ValueError(
                "Call start_tensorflow(cluster=True) first and give RunConfig "
                "train_distribute=distribution_strategy(), rather than a strategy of your own."
            )
        return team
    return Team()  # A member's own business, such as a look at a finished run.


class Runtime:
    def __init__(
        self,
        model_fn: Callable[..., EstimatorSpec],
        model_dir: Path,
        config: RunConfig,
        params: Mapping[str, Any],
    ) -> None:
        self.model_dir = model_dir
        self.config = config
        self.strategy = config.train_distribute or tf.distribute.get_strategy()
        self.team = _team_of(self.strategy)
        with self.team.together():  # Workers exchange each new variable's value.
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
        if (prefix := prefix_of(path)) != self.loaded:
            self.loaded = None
            self.store.load(prefix)
            self.loaded = prefix

    def context(self) -> SessionRunContext:
        step = int(self.store.global_step.numpy())
        return SessionRunContext(
            self.model_dir, step, variables=self.store.variables, is_chief=self.team.rank == 0
        )

    def own_hooks(self, hooks: Sequence[SessionRunHook]) -> list[SessionRunHook]:
        return [hook for hook in hooks if self.team.rank == 0 or not hook.chief_only]

    def unify_replicas(self) -> None:
        """Give all the first replica's BatchNorm statistics, which are those that get saved."""
        if self.strategy.num_replicas_in_sync == 1:
            return
        variables = self.store.statistics()
        own = [np.asarray(variable.numpy()) for variable in variables if self.team.rank == 0]
        for variable, value in zip(variables, gather_arrays(self.team, own)[0], strict=True):
            variable.assign(value)

    def dataset(self, input_fn: InputFn, mode: ModeKeys, stage: StagePlan, start: int = 0) -> Any:
        """This worker's share of each batch; for prediction, the whole of it."""
        team = Team() if mode == ModeKeys.PREDICT else self.team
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
                input_context=tf.distribute.InputContext(team.size, team.rank, team.size),
            )
        if not isinstance(dataset, tf.data.Dataset):
            raise TypeError(
                f"input_fn must return a tf.data.Dataset, not {type(dataset).__name__}."
            )
        return dataset if accepts(input_fn, "input_context") else own_share(dataset, team)

    def predictor(self, features: Any) -> Graph:
        """The prediction function for any number of examples like these."""
        spec = tf.nest.map_structure(
            lambda tensor: tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype), features
        )
        graph = self.graphs.get(ModeKeys.PREDICT, StagePlan(), spec)
        self.store.require_loaded(graph.objects_used)
        return graph

    def evaluate(
        self,
        dataset: Any,
        stage: StagePlan,
        steps: int | None,
        hooks: Sequence[SessionRunHook],
        fit: bool = False,
    ) -> dict[str, float]:
        if steps is None and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("The evaluation input never ends. Drop its repeat(), or give steps.")
        batches = distributed(dataset, self.strategy, self.team, in_step=False)
        graph = self.graphs.get(ModeKeys.EVAL, stage, batches.element_spec)
        if self.loaded:
            self.store.require_loaded(graph.objects_used)
        with without_tf32():
            return run_evaluation(
                graph, batches, steps, self.own_hooks(hooks), self.context(), self.team, fit
            )
