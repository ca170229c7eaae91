"""The training steps of one stage, from the position that a checkpoint recorded."""

from collections.abc import Sequence

from estimator_cls.errors import InputError
from estimator_cls.estimator.callbacks import SessionRunContext, SessionRunHook, SessionRunValues
from estimator_cls.estimator.checkpoints.state import TrainingState
from estimator_cls.estimator.contract import ModeKeys, Stage, TrainSpec
from estimator_cls.estimator.distributed.sharding import distributed
from estimator_cls.estimator.graphs import TraceSettings
from estimator_cls.estimator.loss_scaling import SkippedSteps
from estimator_cls.estimator.runtime import Runtime
from estimator_cls.plugins import accepts

__all__ = ["Trainer", "planned_steps", "stage_end", "stages_of", "trace_settings"]


def stages_of(spec: TrainSpec) -> dict[str, Stage]:
    """The stages by name. A spec without any has one, called `train`."""
    return {stage.name: stage for stage in spec.stages or [Stage("train")]}


def planned_steps(spec: TrainSpec) -> int | None:
    """The length of the whole run, if the spec gives it."""
    lengths = [stage.steps or 0 for stage in spec.stages]
    return spec.max_steps or (sum(lengths) if lengths and all(lengths) else None)


def stage_end(stage: Stage, state: TrainingState) -> int | None:
    """The step at which the current stage is planned to end, if there is one."""
    own = stage.steps and state.stage_start + stage.steps
    return min(filter(None, [own, state.planned_steps]), default=None)


def trace_settings(spec: TrainSpec, state: TrainingState) -> TraceSettings:
    """What the `model_fn` is traced under in the current stage."""
    stage = stages_of(spec)[state.stage]
    end, parts = stage_end(stage, state), stage.accumulation_steps or spec.accumulation_steps
    return TraceSettings(stage.name, end and end - state.stage_start, stage.params, parts)


class Trainer:
    """Takes the current stage's steps, and advances `state`. `repeat` restarts an ended input."""

    def __init__(
        self, runtime: Runtime, spec: TrainSpec, state: TrainingState, repeat: bool
    ) -> None:
        self._runtime, self._state, self._settings = runtime, state, trace_settings(spec, state)
        input_fn = stages_of(spec)[state.stage].input_fn or spec.input_fn
        dataset = runtime.dataset(input_fn, ModeKeys.TRAIN, self._settings, state.input_position)
        self.steps_per_epoch = spec.steps_per_epoch
        if not accepts(input_fn, "start_step"):
            length = max(0, *runtime.group.gather(int(dataset.cardinality())))
            self.steps_per_epoch = spec.steps_per_epoch or length or None
            dataset = (dataset.repeat() if repeat else dataset).skip(state.input_position)
        self._dataset = distributed(dataset, runtime.strategy, runtime.group, in_step=True)
        self._batches = iter(self._dataset)
        self.skipped_steps = SkippedSteps()
        self.input_ended = False

    def trace(self) -> None:
        """Trace the step, which makes the optimizer. Call it once, before the first step."""
        spec = self._dataset.element_spec
        self._train_step = self._runtime.graphs.get(ModeKeys.TRAIN, self._settings, spec).run

    def step(self, hooks: Sequence[SessionRunHook], context: SessionRunContext) -> None:
        """Train on the next batch and tell the hooks, or set `input_ended` if there is none."""
        state = self._state
        if (batch := next(self._batches, None)) is None:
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
        results = {name: float(value) for name, value in outputs["results"].items()}
        results |= self.skipped_steps.record(state.step, outputs["loss_scale"])
        values = SessionRunValues(results, int(outputs["examples"]))
        for hook in hooks:
            hook.after_run(context, values)
