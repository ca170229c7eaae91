"""The training loop. At a step it evaluates, then checkpoints, then exports.

In that order no export is ever ahead of the checkpoints, and whatever was decided from an
evaluation is saved with the weights that it was about. Every trainer of a cluster runs this loop;
they agree on each decision, and the chief alone writes.
"""

import contextlib
import logging
from typing import NoReturn

from estimator_cls.errors import InputError, RunError
from estimator_cls.estimator.callbacks import running
from estimator_cls.estimator.checkpoints.manager import CheckpointManager
from estimator_cls.estimator.checkpoints.state import PendingEvaluation, TrainingState
from estimator_cls.estimator.contract import TrainSpec
from estimator_cls.estimator.disk import explaining_disk_errors, locked
from estimator_cls.estimator.interrupts import Interrupted, Interrupts, terminating_as_interrupt
from estimator_cls.estimator.runtime import Runtime
from estimator_cls.estimator.stage_evaluator import Evaluator, WaitAbandonedError
from estimator_cls.estimator.stage_trainer import planned_steps, stage_end, stages_of, trainer_for
from estimator_cls.estimator.triggers import Triggers
from estimator_cls.estimator.versions import exports_folder
from estimator_cls.support import atomic

__all__ = ["Controller", "run_training"]

_log = logging.getLogger(__name__)


def run_training(
    runtime: Runtime,
    spec: TrainSpec,
    evaluator: Evaluator | None = None,
    more_steps: int | None = None,
) -> TrainingState:
    """Lock the checkpoints, go on from the newest, and return the state at the end.

    Without an `evaluator` this is `Estimator.train`, which every call sets going again.
    """
    group = runtime.group
    if group.task.is_evaluator:
        raise InputError("TF_CONFIG makes this the evaluator task. Call train_and_evaluate.")
    with (
        terminating_as_interrupt(),
        explaining_disk_errors(runtime.model_dir),
        group.together(),
        locked(runtime.checkpoints.folder) if group.is_chief else contextlib.nullcontext(),
    ):
        controller = Controller(runtime, spec, evaluator)
        state = controller.state
        controller.train(state.step + more_steps if more_steps else planned_steps(spec))
    return state


class Controller:
    """Decides when the `Trainer` steps, the `Evaluator` evaluates and a checkpoint is saved."""

    def __init__(self, runtime: Runtime, spec: TrainSpec, evaluator: Evaluator | None) -> None:
        self._runtime, self._spec, self._evaluator = runtime, spec, evaluator
        self._stages, self._hooks = stages_of(spec), runtime.own_hooks(spec.hooks)
        eval_hooks = runtime.own_hooks(evaluator.spec.hooks if evaluator else ())
        self._listeners = [*self._hooks, *(h for h in eval_hooks if h not in self._hooks)]
        callbacks = [*(evaluator.exporters if evaluator else ()), *self._listeners]
        self._checkpoints = CheckpointManager(runtime, callbacks, list(self._stages))
        self.state, self._context = self._checkpoints.state, runtime.context()
        self._context.evaluated_step = self.state.evaluated_step or 0
        if not (evaluator and runtime.group.task.has_evaluator):
            self.state.requested_step = None
        self._triggers = Triggers(runtime.config, evaluator.spec if evaluator else None)
        self._interrupts = Interrupts()

    def train(self, planned: int | None) -> None:
        """Train through the stages, up to step `planned` if it is given."""
        state, evaluator = self.state, self._evaluator
        has_steps = planned is None or planned > state.step
        given_more = state.goes_on_with(planned) if evaluator else has_steps
        training = given_more or not state.stop_reason
        if not training and not state.exports_due:
            _log.info("Training finished at step %d; there is nothing to do.", state.step)
            return
        self._context.continued = bool(state.stop_reason and given_more)
        if self._runtime.group.is_chief:
            atomic.remove_leftovers(self._runtime.checkpoints.folder)
            atomic.remove_leftovers(exports_folder(self._runtime.model_dir))
        with (
            evaluator.open(state, training) if evaluator else contextlib.nullcontext(),
            running(self._hooks, self._context),
        ):
            try:
                self._export()  # One that a kill cut short.
                if training:
                    state.stop_reason, state.planned_steps = None, planned
                while not state.stop_reason:
                    self._train_stage()
            except WaitAbandonedError:
                self.save()
                self._halt()

    def _train_stage(self) -> None:
        self._enter_stage()
        with self._interrupts.deferred():
            while True:
                resumed_evaluation = self._step()
                # Clocks, signals and hooks may differ between workers.
                evaluate, save, halt = self._any_trainer_has(
                    self._triggers.evaluation_due(self.state.step, self.state.stage_start),
                    self._triggers.checkpoint_due(self.state.step),
                    self.must_halt(),
                )
                evaluate = evaluate or resumed_evaluation or bool(self.end_reason())
                if evaluate:
                    self._mark_pending()
                # Without evaluations, nothing is left to cut short at the end of a stage.
                if halt and (self._evaluator or not self.end_reason()):
                    self.save()
                    self._halt()
                if evaluate:
                    self._evaluate()
                reason = self.end_reason()
                if reason:
                    self._leave_stage(reason)
                if evaluate or save:
                    self.save()
                    self._halt_if_told()
                    self._export()
                    self._halt_if_told()
                if reason:
                    return

    def _enter_stage(self) -> None:
        state, context, stage = self.state, self._context, self._stages[self.state.stage]
        context.stage, context.stage_start = stage.name, state.stage_start
        context.stage_end, context.stage_end_requested = stage_end(stage, state), False
        context.is_fit = bool(stage.fit)
        # Estimator.train ends with its input; train_and_evaluate repeats it to reach the end.
        repeat = bool(self._evaluator and context.stage_end)
        self._trainer = trainer_for(self._runtime, self._spec, state, repeat)
        self._triggers.enter(stage, self._trainer.steps_per_epoch)
        if state.step == state.stage_start and not self._out_of_steps():
            if stage.start_from_best:
                self._checkpoints.load_best()
            self._trainer.initialize()
        self._trainer.start(self._hooks, context)

    def _step(self) -> bool:
        """Take a step. If a restart left this one's evaluation pending, return True instead."""
        pending = self.state.pending
        if self._evaluator and pending:
            self._trainer.input_ended = pending["reason"] == "end_of_input"
            self._context.stage_end_requested = pending["reason"] == "stopped_early"
            self._context.stop_requested = pending["stop"]
            return True
        if not self._out_of_steps():
            self.state.pending = None
            self._trainer.step(self._hooks, self._context)
        return False

    def _out_of_steps(self) -> bool:
        end = self._context.stage_end
        return end is not None and self.state.step >= end

    def _early_end_reason(self) -> str | None:
        if self._trainer.input_ended:
            return "end_of_input"
        requested = self._context.stop_requested or self._context.stage_end_requested
        return "stopped_early" if requested else None

    def end_reason(self) -> str | None:
        """Why the stage ends at this step, or None if it goes on."""
        return "max_steps" if self._out_of_steps() else self._early_end_reason()

    def _mark_pending(self) -> None:
        """Record that an evaluation is due, and any reason to end the stage early.

        Reaching `max_steps` is not recorded, because a restart may allow more steps.
        """
        if self._evaluator:
            reason, stop = self._early_end_reason(), self._context.stop_requested
            self.state.pending = PendingEvaluation(reason=reason, stop=stop)

    def _evaluate(self) -> None:
        if not self._evaluator:
            return
        context = self._context
        for metrics, others in self._evaluator.evaluate(self):
            self.state.last_evaluation, context.other_evaluations = metrics, others
            context.step = context.evaluated_step = int(metrics["global_step"])
            for hook in self._listeners:
                hook.after_evaluation(context, metrics)
            context.step = self.state.step
            self._any_trainer_has()
            self._mark_pending()
        self._triggers.evaluated()
        self.state.pending = None

    def _leave_stage(self, reason: str) -> None:
        state, names, stopped = self.state, list(self._stages), self._context.stop_requested
        # A later stage that a hook cuts short still leaves the earlier ones' model.
        self._trainer.skipped_steps.end_stage(state.step, not (stopped and state.stage_start))
        has_steps = state.planned_steps is None or state.step < state.planned_steps
        following = names[names.index(state.stage) + 1 :] if has_steps else []
        if following and not stopped:
            state.stage, state.stage_start, state.input_position = following[0], state.step, 0
        else:
            state.stop_reason = "stopped_early" if following else reason
            state.exports_due |= bool(self._evaluator)

    def save(self) -> None:
        """Save a checkpoint of this step, unless a hook objects by raising an error."""
        for hook in self._hooks:
            hook.before_checkpoint(self._context)
        self._checkpoints.save()
        for hook in self._hooks:
            hook.after_checkpoint(self._context)
        self._triggers.saved()

    def _export(self) -> None:
        if self.state.exports_due and self._evaluator:
            self._evaluator.export(self)
            self.state.exports_due = False
            self._checkpoints.save_state()

    def _any_trainer_has(self, *flags: bool) -> list[bool]:
        """Return whether any trainer has set each flag. Also share the hooks' requests to stop."""
        context = self._context
        context.stop_requested, context.stage_end_requested, *agreed = self._runtime.group.any_of(
            (context.stop_requested, context.stage_end_requested, *flags)
        )
        return agreed

    def must_halt(self) -> bool:
        """Whether this trainer has had a signal, or has lost the evaluator task."""
        return self._interrupts.pending or bool(self._evaluator and self._evaluator.failure())

    def _halt_if_told(self) -> None:
        if self._any_trainer_has(self.must_halt())[0]:
            self._halt()

    def _halt(self) -> NoReturn:
        """Raise the reason for stopping. Call it only after a checkpoint is saved."""
        failure = self._evaluator.failure() if self._evaluator else None
        reports = self._runtime.group.gather((self._interrupts.pending, failure))
        if not any(signalled for signalled, _ in reports):
            raise RunError(reports[0][1])
        raise Interrupted(
            f"Stopped at step {self.state.step}, which is saved in "
            f"{self._runtime.checkpoints.folder}. The same command resumes from there."
        )
