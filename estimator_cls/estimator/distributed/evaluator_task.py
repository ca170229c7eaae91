"""The evaluator task: it evaluates and exports the checkpoints that the trainers ask it to.

All that it remembers is in the checkpoints, so it can be killed and started at any time.
"""

import logging
import math
import os

from estimator_cls.estimator.callbacks import by_state_key
from estimator_cls.estimator.checkpoints.state import TrainingState
from estimator_cls.estimator.disk import explaining_disk_errors, locked
from estimator_cls.estimator.distributed.heartbeat import Heartbeat, beating
from estimator_cls.estimator.distributed.remote_evaluator import Reply
from estimator_cls.estimator.interrupts import terminating_as_interrupt
from estimator_cls.estimator.runtime import Runtime
from estimator_cls.estimator.stage_evaluator import LocalEvaluator
from estimator_cls.estimator.versions import exports_folder
from estimator_cls.support import atomic

__all__ = ["EvaluatorTask"]

_log = logging.getLogger(__name__)


class EvaluatorTask:
    """Answers a `RemoteEvaluator`'s requests with a local one, until the trainers have finished."""

    def __init__(self, runtime: Runtime, evaluator: LocalEvaluator, planned: int | None) -> None:
        self._runtime, self._evaluator, self._planned = runtime, evaluator, planned
        self._checkpoints, self._exporters = runtime.checkpoints, by_state_key(evaluator.exporters)
        self._chief = Heartbeat(runtime.model_dir, "chief", runtime.group.session)

    def run(self) -> TrainingState:
        """Serve requests, make the final exports, and return the trainers' last state."""
        folder = self._runtime.model_dir
        with (
            terminating_as_interrupt(),
            explaining_disk_errors(folder),
            locked(exports_folder(folder), "evaluating for"),
            beating(folder, "evaluator"),
            self._evaluator.open(TrainingState(), training=False),
        ):
            state = self._chief.wait_for(self._next_request)
            while state.requested_step:
                self._evaluate(self._checkpoints.read_state(state.requested_step))
                state = self._chief.wait_for(self._next_request)
            if state.exports_due:
                self._restore_exporters(state)
                self._export(state.step, Reply(metrics=state.last_evaluation), final=True)
        return state

    def _next_request(self) -> TrainingState | None:
        """The trainers' state, if it asks for something or says that they have finished."""
        state = self._checkpoints.newest_state()
        if state is None:
            return None
        ended = bool(state.stop_reason) and not state.goes_on_with(self._planned)
        if state.stop_reason and not state.exports_due:
            return state if ended else None
        # Until then the chief may be clearing leftovers, or setting checkpoints aside.
        if not self._chief.seen:
            return None
        if step := state.requested_step:
            answered = Reply.read(self._checkpoints.prefix(step), final=False)
            # It may have been answered, and collected since the look at the trainers' state.
            return None if answered or step not in self._checkpoints.steps() else state
        return state if ended else None

    def _restore_exporters(self, state: TrainingState) -> None:
        for key, exporter in self._exporters.items():
            exporter.set_state(state.callbacks.get(key, {}))

    def _evaluate(self, state: TrainingState) -> None:
        self._runtime.load(self._checkpoints.prefix(state.step))
        metrics, others = self._evaluator.measure(state)
        _log.info("Evaluated step %d: loss %.4f", state.step, metrics["loss"])
        self._restore_exporters(state)
        for exporter in self._evaluator.exporters:
            exporter.after_evaluation(metrics)
        self._export(state.step, Reply(metrics=metrics, other_evaluations=others), final=False)

    def _export(self, step: int, reply: Reply, final: bool) -> None:
        # The trainers' NaN guard has yet to hear of a loss that is not finite.
        if math.isfinite(reply.metrics["loss"]) or final:
            written = self._evaluator.run_exporters(step, reply.metrics, final)
            folder = self._runtime.model_dir
            reply.exported = {name: os.path.relpath(at, folder) for name, at in written.items()}
        reply.memories = {key: exporter.get_state() for key, exporter in self._exporters.items()}
        atomic.write_json(Reply.file(self._checkpoints.prefix(step), final), reply.model_dump())
