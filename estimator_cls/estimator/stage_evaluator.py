"""How the training loop has a step evaluated and exported, and the form that does it in process."""

import abc
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import tensorflow as tf

from estimator_cls.estimator.checkpoints.state import TrainingState
from estimator_cls.estimator.contract import EvalSpec, InputFn, ModeKeys, TrainSpec
from estimator_cls.estimator.runtime import Runtime
from estimator_cls.estimator.stage_trainer import stages_of, trace_settings
from estimator_cls.estimator.versions import exports_folder

if TYPE_CHECKING:
    from estimator_cls.estimator.estimator import Estimator

__all__ = ["EvaluationResult", "Evaluator", "LocalEvaluator", "Loop", "WaitAbandonedError"]


class EvaluationResult(NamedTuple):
    """The metrics of one step on the validation input, and on each of `EvalSpec.other_inputs`."""

    metrics: dict[str, float]
    other_evaluations: dict[str, dict[str, float]]


class WaitAbandonedError(Exception):
    """A trainer was told to stop, or the evaluator task was lost, while they waited for it."""


class Loop(Protocol):
    """What an evaluator needs of the training loop."""

    state: TrainingState

    def save(self) -> None:
        """Save a checkpoint of this step."""

    def end_reason(self) -> str | None:
        """Why the stage ends at this step, or None if it goes on."""

    def must_halt(self) -> bool:
        """Whether this trainer has to save its step and exit."""


class Evaluator(abc.ABC):
    """Evaluates and exports for the training loop. `exported` has each exporter's new version."""

    def __init__(self, runtime: Runtime, spec: EvalSpec) -> None:
        self._runtime, self.spec = runtime, spec
        self.exporters = spec.exporters if runtime.group.rank == 0 else ()
        self.exported: dict[str, Path | None] = {e.name: None for e in spec.exporters}

    @abc.abstractmethod
    def open(self, state: TrainingState, training: bool) -> contextlib.AbstractContextManager[None]:
        """Get ready for a run that was restored at `state`, and may have no `training` left."""

    @abc.abstractmethod
    def evaluate(self, loop: Loop) -> Iterator[EvaluationResult]:
        """Have the loop's step evaluated, and yield the results that the hooks are to get now."""

    @abc.abstractmethod
    def export(self, loop: Loop) -> None:
        """Have the exporters run on the loop's step, which has been saved."""

    def failure(self) -> str | None:
        """The message for the user, if the evaluator can no longer be reached."""
        return None


class LocalEvaluator(Evaluator):
    """Evaluates the live variables while training waits."""

    def __init__(
        self, estimator: "Estimator", runtime: Runtime, train_spec: TrainSpec, spec: EvalSpec
    ) -> None:
        super().__init__(runtime, spec)
        self._estimator, self._train_spec = estimator, train_spec
        # The current stage's datasets, which are kept from one evaluation to the next.
        self._stage: str | None = None
        self._datasets: list[tf.data.Dataset] = []

    @contextlib.contextmanager
    def open(self, state: TrainingState, training: bool) -> Iterator[None]:
        """Begin the exporters, and close them at the end."""
        with contextlib.ExitStack() as stack:
            for exporter in self.exporters:
                stack.callback(exporter.close)
                exporter.begin(self.exporters)
            yield

    def evaluate(self, loop: Loop) -> Iterator[EvaluationResult]:
        """Yield this step's result, and then pass it to the exporters."""
        state = loop.state
        state.exports_due = True
        if state.evaluated_step == state.step:  # The input ended right after an evaluation.
            return
        self._runtime.unify_replicas()
        result = self.measure(state)
        yield result
        for exporter in self.exporters:
            exporter.after_evaluation(result.metrics)

    def measure(self, state: TrainingState) -> EvaluationResult:
        """Evaluate the live variables, and add any fitted values to the step's checkpoint."""
        runtime, spec, settings = self._runtime, self.spec, trace_settings(self._train_spec, state)
        if state.stage != self._stage:
            inputs = (self._validation_input(state), *spec.other_inputs.values())
            self._stage = state.stage
            self._datasets = [runtime.dataset(one, ModeKeys.EVAL, settings) for one in inputs]
        metrics = runtime.evaluate(self._datasets[0], settings, spec.steps, spec.hooks, fit=True)
        others = [runtime.evaluate(one, settings, spec.steps, ()) for one in self._datasets[1:]]
        if runtime.group.rank == 0 and state.step in runtime.checkpoints.steps():
            runtime.store.save_fitted(runtime.checkpoints.prefix(state.step))
        return EvaluationResult(metrics, dict(zip(spec.other_inputs, others, strict=True)))

    def _validation_input(self, state: TrainingState) -> InputFn:
        stage = stages_of(self._train_spec)[state.stage]
        held_out = self._runtime.store.held_out() if stage.fit else None
        if held_out:
            return lambda: tf.data.Dataset.from_tensors(held_out)
        return stage.eval_input_fn or self.spec.input_fn

    def export(self, loop: Loop) -> None:
        """Run the exporters on the chief."""
        if self._runtime.group.is_chief:
            state = loop.state
            self.run_exporters(state.step, state.last_evaluation, final=bool(state.stop_reason))
            # An exporter may have loaded an earlier checkpoint.
            self._runtime.load(self._runtime.checkpoints.prefix(state.step))

    def run_exporters(self, step: int, metrics: dict[str, float], final: bool) -> dict[str, Path]:
        """Call each exporter on a saved step, and return the versions that they wrote."""
        checkpoint, written = self._runtime.checkpoints.prefix(step), {}
        for exporter in self.exporters:
            base = exports_folder(self._runtime.model_dir) / exporter.name
            if version := exporter.export(self._estimator, base, checkpoint, metrics, final):
                written[exporter.name] = self.exported[exporter.name] = version
        return written
