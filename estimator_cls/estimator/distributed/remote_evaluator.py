"""The trainers' side of an evaluator task, and the files in which that task answers them."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from estimator_cls.errors import RunError
from estimator_cls.estimator.callbacks import by_state_key
from estimator_cls.estimator.checkpoints.state import TrainingState
from estimator_cls.estimator.distributed.heartbeat import Heartbeat, beating
from estimator_cls.estimator.stage_evaluator import (
    EvaluationResult,
    Evaluator,
    Loop,
    WaitAbandonedError,
)

__all__ = ["RemoteEvaluator", "Reply"]

_POLL_SECS = 0.05


class Reply(pydantic.BaseModel):
    """The evaluator task's result, written to the checkpoint's folder once it has exported."""

    format_version: Literal[1] = 1
    metrics: dict[str, float]
    other_evaluations: dict[str, dict[str, float]] = {}
    # The exporters' states, and the versions that they wrote, relative to the run folder.
    memories: dict[str, dict[str, Any]] = {}
    exported: dict[str, str] = {}

    @staticmethod
    def file(checkpoint: str, final: bool) -> Path:
        """Where the reply about a checkpoint's evaluation, or about the final exports, lies."""
        return Path(checkpoint).with_name("final-export.json" if final else "evaluation.json")

    @classmethod
    def read(cls, checkpoint: str, final: bool) -> Self | None:
        """Read a reply, or return None if it is missing or damaged."""
        try:
            return cls.model_validate(json.loads(cls.file(checkpoint, final).read_bytes()))
        except (OSError, ValueError):
            return None


class RemoteEvaluator(Evaluator):
    """Asks the evaluator task through the checkpoints. The chief listens, and tells the others.

    Training runs exactly one evaluation ahead, so what it decides depends on no task's speed.
    """

    _heartbeat: Heartbeat | None = None
    _failure: str | None = None

    def open(self, state: TrainingState, training: bool) -> contextlib.AbstractContextManager[None]:
        """On the chief, listen for the evaluator task, which works while the context lasts."""
        if training:
            state.exports_due = False  # The evaluator's next exports catch up.
        if not self._runtime.group.is_chief:
            return contextlib.nullcontext()
        folder = self._runtime.model_dir
        self._heartbeat = Heartbeat(folder, "evaluator", self._runtime.group.session)
        return beating(folder, "chief")

    def evaluate(self, loop: Loop) -> Iterator[EvaluationResult]:
        """Yield the previous request's result, and at the end of a stage this step's too."""
        state = loop.state
        if state.evaluated_step == state.step:
            return
        if state.requested_step and state.requested_step != state.step:
            yield self._wait(loop, state.requested_step)
        state.requested_step = state.step
        if loop.end_reason():  # What follows the stage depends on the answer.
            loop.save()
            yield self._wait(loop, state.step)

    def export(self, loop: Loop) -> None:
        """Wait for the final exports. The task makes the others as it evaluates."""
        self._wait(loop, loop.state.step, final=True)

    def failure(self) -> str | None:
        """The message for the user, once the evaluator task has ended or fallen silent."""
        if self._heartbeat and not self._failure:
            try:
                self._heartbeat.check()
            except RunError as error:
                self._failure = str(error)
        return self._failure

    def _wait(self, loop: Loop, step: int, final: bool = False) -> EvaluationResult:
        group, checkpoint = self._runtime.group, self._runtime.checkpoints.prefix(step)
        while True:
            halting = loop.must_halt()
            found = Reply.read(checkpoint, final) if group.is_chief else None
            reports = group.gather((found.model_dump() if found else None, halting))
            if fields := reports[0][0]:
                break
            if any(halting for _, halting in reports):
                raise WaitAbandonedError
            time.sleep(_POLL_SECS)
        reply, folder = Reply(**fields), self._runtime.model_dir
        for key, exporter in by_state_key(self.exporters).items():
            exporter.set_state(reply.memories.get(key, exporter.get_state()))
        self.exported |= {name: folder / version for name, version in reply.exported.items()}
        loop.state.requested_step = None
        return EvaluationResult(reply.metrics, reply.other_evaluations)
