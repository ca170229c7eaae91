"""The training of one stage: its steps from where a checkpoint left off, or its one fit."""

import abc
from collections.abc import Sequence

from estimator_cls.errors import InputError
from estimator_cls.estimator.callbacks import SessionRunContext, SessionRunHook, SessionRunValues
from estimator_cls.estimator.checkpoints.state import TrainingState
from estimator_cls.estimator.contract import FitResult, ModeKeys, Stage, TrainSpec
from estimator_cls.estimator.distributed.sharding import distributed
from estimator_cls.estimator.graphs import TraceSettings
from estimator_cls.estimator.loss_scaling import SkippedSteps
from estimator_cls.estimator.runtime import Runtime
from estimator_cls.plugins import accepts

__all__ = ["Trainer", "planned_steps", "stage_end", "stages_of", "trace_settings", "trainer_for"]


def stages_of(spec: TrainSpec) -> dict[str, Stage]:
    """The stages by name. A spec without any has one, called `train`."""
    return {stage.name: stage for stage in spec.stages or [Stage("train")]}


def planned_steps(spec: TrainSpec) -> int | None:
    """The length of the whole run, if the spec gives it."""
    lengths = [stage.steps or 0 for stage in spec.stages]
    return spec.max_steps or (sum(lengths) if lengths and all(lengths) else None)


def stage_end(stage: Stage, state: TrainingState) -> int | None:
    """The step at which the current stage is planned to end, if there is one."""
    after_its_steps = stage.steps and state.stage_start + stage.steps
    return min(filter(None, [after_its_steps, state.planned_steps]), default=None)


def trace_settings(spec: TrainSpec, state: TrainingState) -> TraceSettings:
    """What the `model_fn` is traced under in the current stage."""
    stage = stages_of(spec)[state.stage]
    end, parts = stage_end(stage, state), stage.accumulation_steps or spec.accumulation_steps
    return TraceSettings(stage.name, end and end - state.stage_start, stage.params, parts)


class Trainer(abc.ABC):
    """Trains the current stage, and advances `state`."""

    def __init__(self, runtime: Runtime, spec: TrainSpec, state: TrainingState) -> None:
        self._runtime, self._state, self._settings = runtime, state, trace_settings(spec, state)
        self._stage = stages_of(spec)[state.stage]
        self.steps_per_epoch: int | None = 1
        self.skipped_steps = SkippedSteps()
        self.input_ended = False

    def initialize(self) -> None:
        """Set the variables that the stage begins with."""
        self._runtime.store.keep_held_out(None)
        if self._stage.initialize:
            self._runtime.change_variables(self._stage.initialize, self._settings)

    @abc.abstractmethod
    def start(self, hooks: Sequence[SessionRunHook], context: SessionRunContext) -> None:
        """Do the slow preparation, which a signal may interrupt without losing anything."""

    @abc.abstractmethod
    def step(self, hooks: Sequence[SessionRunHook], context: SessionRunContext) -> None:
        """Take a step and tell the hooks, or set `input_ended` if there is no batch left."""


def trainer_for(runtime: Runtime, spec: TrainSpec, state: TrainingState, repeat: bool) -> Trainer:
    """Make the current stage's trainer. `repeat` restarts an input that has ended."""
    if stages_of(spec)[state.stage].fit:
        return _FitTrainer(runtime, spec, state)
    return _StepTrainer(runtime, spec, state, repeat)


class _FitTrainer(Trainer):
    """Calls the stage's `fit` as it starts, which leaves the loop only the evaluation."""

    def start(self, hooks: Sequence[SessionRunHook], context: SessionRunContext) -> None:
        state = self._state
        if state.step >= (context.stage_end or 0):
            # Only the fit can tell whether its evaluation needs answers that the checkpoint lacks.
            if state.pending and not self._runtime.store.held_out():
                self._fit()
            return
        for hook in hooks:
            hook.before_run(context)
        result = self._fit()
        self._runtime.store.global_step.assign_add(1)
        context.step = state.step = state.step + 1
        values = SessionRunValues({"loss": result.loss, **result.metrics}, result.examples)
        for hook in hooks:
            hook.after_run(context, values)

    def _fit(self) -> FitResult:
        assert self._stage.fit
        result = self._runtime.change_variables(self._stage.fit, self._settings)
        if not isinstance(result, FitResult):
            raise TypeError(f"A stage's fit must return a FitResult, not {type(result).__name__}.")
        self._runtime.store.keep_held_out(result.held_out)
        return result

    def step(self, hooks: Sequence[SessionRunHook], context: SessionRunContext) -> None:
        raise AssertionError("The fit was this stage's only step.")


class _StepTrainer(Trainer):
    """Takes gradient steps on the batches of the stage's input."""

    def __init__(
        self, runtime: Runtime, spec: TrainSpec, state: TrainingState, repeat: bool
    ) -> None:
        super().__init__(runtime, spec, state)
        input_fn = self._stage.input_fn or spec.input_fn
        dataset = runtime.dataset(input_fn, ModeKeys.TRAIN, self._settings, state.input_position)
        self.steps_per_epoch = spec.steps_per_epoch
        if not accepts(input_fn, "start_step"):
            length = max(0, *runtime.group.gather(int(dataset.cardinality())))
            self.steps_per_epoch = spec.steps_per_epoch or length or None
            dataset = (dataset.repeat() if repeat else dataset).skip(state.input_position)
        self._dataset = distributed(dataset, runtime.strategy, runtime.group, in_step=True)
        self._batches = iter(self._dataset)

    def start(self, hooks: Sequence[SessionRunHook], context: SessionRunContext) -> None:
        # Tracing makes the optimizer, which must exist before a checkpoint is saved.
        spec = self._dataset.element_spec
        self._train_step = self._runtime.graphs.get(ModeKeys.TRAIN, self._settings, spec).step

    def step(self, hooks: Sequence[SessionRunHook], context: SessionRunContext) -> None:
        state = self._state
        batch = next(self._batches, None)
        if batch is None:
            if state.input_position == 0:
                raise InputError(
                    "The training input_fn gave no batches. Check its files and filters."
                )
            # A later call of `train` reads the input from its start.
            state.input_position, self.input_ended = 0, True
            return
        state.input_position += 1
        for hook in hooks:
            hook.before_run(context)
        self._runtime.loaded = None
        outputs = self._train_step(batch)
        context.step = state.step = state.step + 1
        results = outputs["results"] | self.skipped_steps.record(state.step, outputs["loss_scale"])
        values = SessionRunValues(results, int(outputs["examples"]))
        for hook in hooks:
            hook.after_run(context, values)
