"""The training loop. At a step it evaluates, then checkpoints, then exports.

In that order no export is ever ahead of the checkpoints, and whatever was decided from an
evaluation is saved with the weights that it was about. Every trainer of a cluster runs this loop;
they agree on each decision, and the chief alone writes.
"""

import contextlib
import logging
from pathlib import Path
from typing import Any, NoReturn

from estimator_cls import atomic
from estimator_cls.errors import InputError, RunError
from estimator_cls.estimator.cadence import Cadence
from estimator_cls.estimator.disk import explaining_disk_errors
from estimator_cls.estimator.evaluation import running
from estimator_cls.estimator.feed import Feed
from estimator_cls.estimator.graphs import StagePlan
from estimator_cls.estimator.handover import EvaluatorLink
from estimator_cls.estimator.hook import SessionRunValues
from estimator_cls.estimator.interrupts import Interrupted, Interrupts, terminating_as_interrupt
from estimator_cls.estimator.lock import locked
from estimator_cls.estimator.loss_scaling import SkippedSteps
from estimator_cls.estimator.progress import Progress
from estimator_cls.estimator.restoring import restore
from estimator_cls.estimator.runtime import Runtime
from estimator_cls.estimator.specs import EvalSpec, ModeKeys, Stage, TrainSpec
from estimator_cls.estimator.stages import (
    StageEvaluation,
    end_of,
    plan_of,
    planned_steps,
    run_exporters,
    stages_of,
)
from estimator_cls.estimator.stateful import by_state_key

__all__ = ["TrainingLoop"]

_log = logging.getLogger(__name__)


class TrainingLoop:
    """Without an `eval_spec` this is `Estimator.train`, which every call sets going again."""

    def __init__(
        self,
        estimator: Any,
        train_spec: TrainSpec,
        eval_spec: EvalSpec | None,
        more_steps: int | None = None,
    ) -> None:
        self._estimator = estimator
        self._runtime: Runtime = estimator._runtime
        self._checkpoints, self._team = self._runtime.checkpoints, self._runtime.team
        if self._team.task.is_evaluator:
            raise InputError("TF_CONFIG makes this the evaluator task. Call train_and_evaluate.")
        self._train_spec = train_spec
        self._eval_spec = eval_spec
        self._more_steps = more_steps
        self._stages = stages_of(train_spec)
        self._hooks = self._runtime.own_hooks(train_spec.hooks)
        eval_hooks = self._runtime.own_hooks(eval_spec.hooks if eval_spec else ())
        self._listeners = [*self._hooks, *(h for h in eval_hooks if h not in self._hooks)]
        exporters = eval_spec.exporters if eval_spec else ()
        self._exporters = exporters if self._team.is_chief else ()
        self._members = by_state_key([*self._exporters, *self._listeners])
        self._cadence = Cadence(self._runtime.config, eval_spec)
        self._interrupts = Interrupts()
        self._evaluator: EvaluatorLink | None = None
        if eval_spec and self._team.task.has_evaluator:
            self._evaluator = EvaluatorLink(self._runtime.model_dir, self._team, self._interrupts)
        self.progress = Progress(stage=next(iter(self._stages)))
        self.exported: dict[str, Path | None] = {e.name: None for e in exporters}

    def run(self) -> None:
        with (
            terminating_as_interrupt(),
            explaining_disk_errors(self._runtime.model_dir),
            self._team.together(),
            locked(self._checkpoints.folder) if self._team.is_chief else contextlib.nullcontext(),
            contextlib.ExitStack() as cleanup,
        ):
            self._restore()
            progress = self.progress
            planned = planned_steps(self._train_spec)
            if self._more_steps:
                planned = progress.step + self._more_steps
            goes_on = progress.goes_on_with(planned) or (
                not self._eval_spec and (planned is None or planned > progress.step)
            )
            if progress.stop_reason and not goes_on and not progress.exports_due:
                _log.info("Training finished at step %d; there is nothing to do.", progress.step)
                return
            self._prepare(cleanup)
            self._context.continued = bool(progress.stop_reason and goes_on)
            if self._evaluator and (goes_on or not progress.stop_reason):
                progress.exports_due = False  # The evaluator's next exports catch up.
            with running(self._hooks, self._context):
                self._export()
                if goes_on or not progress.stop_reason:
                    progress.stop_reason, progress.planned_steps = None, planned
                while not progress.stop_reason:
                    self._run_stage(self._stages[progress.stage])

    def _restore(self) -> None:
        self.progress = restore(self._runtime) or self.progress
        if self.progress.stage not in self._stages:
            raise InputError(
                f"{self._runtime.model_dir} is in the stage {self.progress.stage!r}, but this "
                f"run's stages are {list(self._stages)}. Keep the names, or use another folder."
            )
        for key, member in self._members.items():
            member.set_state(self.progress.memories.get(key, {}))
        if not self._evaluator:
            self.progress.awaited = None

    def _prepare(self, cleanup: contextlib.ExitStack) -> None:
        self._context = self._runtime.context()
        self._context.evaluated_step = int(self.progress.last_evaluation.get("global_step", 0))
        if not self._team.is_chief:
            return
        for folder in (self._checkpoints.folder, self._runtime.model_dir / "export"):
            atomic.remove_leftovers(folder)
        if self._evaluator:
            cleanup.enter_context(self._evaluator.open())
            return
        for exporter in self._exporters:
            cleanup.callback(exporter.close)
            exporter.begin(self._exporters)

    def _run_stage(self, stage: Stage) -> None:
        progress, context, runtime = self.progress, self._context, self._runtime
        end = end_of(stage, progress)
        context.stage, context.stage_start = stage.name, progress.stage_start
        context.stage_end, context.stage_end_requested = end, False
        plan = plan_of(stage, self._train_spec, progress)
        # Estimator.train ends with its input; train_and_evaluate repeats it to reach the end.
        repeat = bool(self._eval_spec and end)
        feed = Feed(runtime, stage.input_fn or self._train_spec.input_fn, plan, progress, repeat)
        self._cadence.enter(stage, self._train_spec.steps_per_epoch or feed.steps_per_epoch)
        self._evaluation: StageEvaluation | None = None
        has_steps = end is None or progress.step < end
        if stage.start_from_best and progress.step == progress.stage_start and has_steps:
            self._rewind_to_best()
        train_step = runtime.graphs.get(ModeKeys.TRAIN, plan, feed.element_spec).run
        self._skipped = SkippedSteps()

        reason = None
        with self._interrupts.deferred():
            while not reason:
                reason, evaluate, save, halt = self._advance(feed, train_step, end)
                if reason:  # A later stage that a hook cuts short leaves the earlier ones' model.
                    cut_short = progress.stage_start > 0 and context.stop_requested
                    self._skipped.end_stage(progress.step, needs_update=not cut_short)
                if evaluate and self._eval_spec:
                    self._note_unsettled(reason)
                if halt:
                    self._checkpoint()
                    self._halt()
                if evaluate and self._eval_spec:
                    reason = self._settle(self._eval_spec, stage, plan, reason)
                if reason:
                    self._leave_stage(reason)
                if evaluate or save:
                    self._checkpoint()
                    self._halt_if_told()
                    self._export()
                    self._halt_if_told()

    def _advance(
        self, feed: Feed, train_step: Any, end: int | None
    ) -> tuple[str | None, bool, bool, bool]:
        """Take a step. Why the stage ends, if it does; whether to evaluate, save and halt."""
        progress, context, cadence = self.progress, self._context, self._cadence
        reason = None
        if unsettled := progress.unsettled if self._eval_spec else None:
            reason, context.stop_requested = unsettled["reason"], unsettled["stop"]
            context.stage_end_requested = reason == "stopped_early"
        elif end is None or progress.step < end:
            progress.unsettled = None
            if (batch := feed.take()) is None:
                reason = "end_of_input"
            else:
                self._step(train_step, batch)
        if end is not None and progress.step >= end:
            reason = "max_steps"
        # Clocks, signals and hooks may differ between workers.
        evaluate, save, halt = self._agree(
            bool(unsettled) or cadence.evaluation_due(progress.step, progress.stage_start),
            cadence.checkpoint_due(progress.step),
            self._must_halt(),
        )
        reason = reason or self._requested()
        # Without evaluations, nothing is left to cut short at the end of a stage.
        halt = halt and bool(self._eval_spec or not reason)
        return reason, evaluate or bool(reason), save, halt

    def _agree(self, *flags: bool) -> list[bool]:
        """Whether any trainer has each flag. The hooks' requests are pooled on the way."""
        context = self._context
        context.stop_requested, context.stage_end_requested, *agreed = self._team.any_of(
            (context.stop_requested, context.stage_end_requested, *flags)
        )
        return agreed

    def _requested(self) -> str | None:
        context = self._context
        return "stopped_early" if context.stop_requested or context.stage_end_requested else None

    def _must_halt(self) -> bool:
        return self._interrupts.pending or bool(self._evaluator and self._evaluator.loss())

    def _halt_if_told(self) -> None:
        if self._agree(self._must_halt())[0]:
            self._halt()

    def _halt(self) -> NoReturn:
        """The step has been saved."""
        loss = self._evaluator.loss() if self._evaluator else None
        reports = self._team.gather([self._interrupts.pending, loss])
        if not any(signalled for signalled, _ in reports):
            raise RunError(reports[0][1])
        raise Interrupted(
            f"Stopped at step {self.progress.step}, which is saved in {self._checkpoints.folder}. "
            "The same command resumes from there."
        )

    def _step(self, train_step: Any, batch: Any) -> None:
        for hook in self._hooks:
            hook.before_run(self._context)
        self._runtime.loaded = None
        outputs = train_step(batch)
        self._context.step = self.progress.step = self.progress.step + 1
        results = {name: float(value) for name, value in outputs["results"].items()}
        results |= self._skipped.record(self.progress.step, outputs["loss_scale"])
        values = SessionRunValues(results, int(outputs["examples"]))
        for hook in self._hooks:
            hook.after_run(self._context, values)

    def _note_unsettled(self, reason: str | None) -> None:
        # A restart may be given more steps, so it works "max_steps" out for itself.
        kept = self._requested() if reason == "max_steps" else reason
        self.progress.unsettled = {"reason": kept, "stop": self._context.stop_requested}

    def _settle(
        self, spec: EvalSpec, stage: Stage, plan: StagePlan, reason: str | None
    ) -> str | None:
        """Have this step evaluated. Returns why the stage ends here, if it does."""
        progress = self.progress
        # The input may turn out to end right after an evaluation.
        is_new = progress.last_evaluation.get("global_step") != progress.step
        if self._evaluator:
            if is_new:
                self._hand_over(self._evaluator, reason)
        else:
            progress.exports_due = True
            if is_new:
                self._evaluate(spec, stage, plan)
        self._cadence.evaluated(spec)
        progress.unsettled = None
        return reason or self._requested()

    def _evaluate(self, spec: EvalSpec, stage: Stage, plan: StagePlan) -> None:
        runtime, step = self._runtime, self.progress.step
        runtime.unify_replicas()
        self._evaluation = self._evaluation or StageEvaluation(runtime, spec, stage, plan)
        metrics, others = self._evaluation.run()
        if self._team.is_chief and step in self._checkpoints.steps():
            runtime.store.save_fitted(self._checkpoints.prefix(step))
        self._tell_hooks(metrics, others)
        for exporter in self._exporters:
            exporter.after_evaluation(metrics)

    def _tell_hooks(self, metrics: dict[str, float], others: dict[str, dict[str, float]]) -> None:
        context = self._context
        self.progress.last_evaluation, context.other_evaluations = metrics, others
        context.step = context.evaluated_step = int(metrics["global_step"])
        for hook in self._listeners:
            hook.after_evaluation(context, metrics)
        context.step = self.progress.step
        self._agree()

    def _hand_over(self, evaluator: EvaluatorLink, reason: str | None) -> None:
        """Training runs one evaluation ahead, so what it decides does not depend on any speed."""
        progress = self.progress
        if progress.awaited and progress.awaited != progress.step:
            self._hear(evaluator, progress.awaited)
        progress.awaited = progress.step
        if reason := reason or self._requested():  # What follows the stage depends on the answer.
            self._note_unsettled(reason)
            self._checkpoint()
            self._hear(evaluator, progress.step)

    def _hear(self, evaluator: EvaluatorLink, step: int, final: bool = False) -> None:
        if (verdict := evaluator.verdict(self._checkpoints.prefix(step), final)) is None:
            self._checkpoint()
            self._halt()
        for key, state in verdict.memories.items():
            if key in self._members:
                self._members[key].set_state(state)
        folder = self._runtime.model_dir
        self.exported |= {name: folder / version for name, version in verdict.exported.items()}
        if not final:
            self.progress.awaited = None
            self._tell_hooks(verdict.metrics, verdict.other_evaluations)

    def _leave_stage(self, reason: str) -> None:
        progress = self.progress
        names = list(self._stages)
        following = names[names.index(progress.stage) + 1 :]
        out_of_steps = (
            progress.planned_steps is not None and progress.step >= progress.planned_steps
        )
        if following and not out_of_steps and not self._context.stop_requested:
            progress.stage, progress.stage_start = following[0], progress.step
            progress.input_position = 0
        else:
            progress.stop_reason = "stopped_early" if following and not out_of_steps else reason
            progress.exports_due |= bool(self._evaluator)

    def _best_steps(self) -> list[int]:
        return [m.best_step for m in self._members.values() if m.best_step is not None]

    def _rewind_to_best(self) -> None:
        if best := self._team.from_chief(self._best_steps()):
            self._runtime.load(self._checkpoints.prefix(best[0]))
            self._runtime.store.global_step.assign(self.progress.step)
            self._runtime.loaded = None

    def _remember(self) -> None:
        self.progress.memories |= {key: member.get_state() for key, member in self._members.items()}

    def _checkpoint(self) -> None:
        progress, runtime, config = self.progress, self._runtime, self._runtime.config
        for hook in self._hooks:
            hook.before_checkpoint(self._context)
        if self._team.is_chief:
            self._remember()
            self._checkpoints.save(progress, runtime.store.save)
            # The evaluator adds what it fits to the checkpoint.
            runtime.loaded = None if self._evaluator else self._checkpoints.prefix(progress.step)
            needed = [*self._best_steps(), *filter(None, [progress.awaited])]
            self._checkpoints.collect(
                config.keep_checkpoint_max, config.keep_checkpoint_every_n_hours, needed
            )
        for hook in self._hooks:
            hook.after_checkpoint(self._context)
        self._cadence.saved()

    def _export(self) -> None:
        progress = self.progress
        if not progress.exports_due or not self._eval_spec:
            return
        checkpoint, final = self._checkpoints.prefix(progress.step), bool(progress.stop_reason)
        if self._evaluator:
            self._hear(self._evaluator, progress.step, final=True)
        elif self._team.is_chief:
            self.exported |= run_exporters(
                self._estimator, self._eval_spec, checkpoint, progress.last_evaluation, final
            )
            self._runtime.load(checkpoint)  # An exporter may have loaded an earlier one.
        progress.exports_due = False
        if self._team.is_chief:
            self._remember()
            self._checkpoints.update_progress(progress)
