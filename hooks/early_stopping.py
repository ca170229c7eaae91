"""Hooks that end a stage or a run, by how evaluation is going or by the clock."""

import logging
import time
from collections.abc import Collection
from typing import Any

from estimator_cls.errors import counted
from estimator_cls.estimator.callbacks import (
    Metrics,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)
from estimator_cls.estimator.monitor import Mode, Monitor

__all__ = ["EarlyStoppingHook", "GoodEnoughHook", "ProbeHook", "TimeLimitHook"]

_log = logging.getLogger(__name__)


class EarlyStoppingHook(SessionRunHook):
    """Ends the stage after `patience` evaluations in a row without a gain over `min_delta`.

    Ending the last stage ends the run. A `patience` of 0 never stops. A new stage, and a
    finished run that is given more steps, start with full patience against the same best value.
    """

    def __init__(
        self,
        metric: str = "loss",
        mode: Mode | None = None,
        min_delta: float = 0.0,
        patience: int = 5,
    ) -> None:
        if patience < 0 or min_delta < 0:
            raise ValueError("patience and min_delta cannot be negative.")
        self._monitor = Monitor(metric, mode)
        self._min_delta = min_delta
        self._patience = patience
        self.set_state({})

    def get_state(self) -> dict[str, Any]:
        """Return the best evaluation, and how many have gone by since."""
        return {"best": self._best, "waited": self._waited, "stage": self._stage}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what `get_state` gave."""
        self._best: dict[str, float] | None = state.get("best")
        self._waited: int = state.get("waited", 0)
        self._stage: str | None = state.get("stage")

    @property
    def best_step(self) -> int | None:
        """The step of the best evaluation so far."""
        return int(self._best["global_step"]) if self._best else None

    def after_restore(self, run_context: SessionRunContext) -> None:
        """Renew the patience of a finished run that was given more steps."""
        if run_context.continued:
            self._waited = 0

    def after_evaluation(self, run_context: SessionRunContext, metrics: Metrics) -> None:
        """Count an evaluation without a gain, and end the stage when the patience is spent."""
        if run_context.stage != self._stage:
            self._stage, self._waited = run_context.stage, 0
        if self._monitor.improves(metrics, self._best, self._min_delta):
            self._best, self._waited = dict(metrics), 0
            return
        self._waited += 1
        if 0 < self._patience <= self._waited and run_context.step != run_context.stage_end:
            wait = f"no gain in {self._monitor.metric} for {counted(self._waited, 'evaluation')}"
            _log.info("Stopping early at step %d: %s.", run_context.step, wait)
            run_context.request_stage_end()


class GoodEnoughHook(SessionRunHook):
    """Skips the later stages if `metric` has reached `threshold` by the end of `stage`.

    List it after any hook that may end that stage early.
    """

    def __init__(self, stage: str, metric: str, threshold: float, mode: Mode | None = None) -> None:
        self._stage = stage
        self._monitor = Monitor(metric, mode)
        self._threshold = threshold
        self._reached = False

    def get_state(self) -> dict[str, Any]:
        """Return whether the threshold has been reached."""
        return {"reached": self._reached}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what `get_state` gave."""
        self._reached = state.get("reached", False)

    def after_evaluation(self, run_context: SessionRunContext, metrics: Metrics) -> None:
        """Stop the run at the stage's last evaluation, if any reached the threshold."""
        if run_context.stage != self._stage:
            return
        metric = self._monitor.metric
        score = self._monitor.score
        self._reached |= score(metrics) >= score({metric: self._threshold})
        ending = run_context.stage_end_requested or run_context.step == run_context.stage_end
        if ending and self._reached:
            _log.info(
                "No further stage is needed: %s met the threshold of %g.", metric, self._threshold
            )
            run_context.request_stop()


class ProbeHook(SessionRunHook):
    """Ends `stage` if, after a `share` of its steps, its loss has not beaten the earlier stages'.

    A finished run that is given more steps takes them all.
    """

    def __init__(self, stage: str, share: float) -> None:
        self._stage, self._share = stage, share
        self.set_state({})

    def get_state(self) -> dict[str, Any]:
        """Return the loss that is still to be beaten, if any."""
        return {"to_beat": self._to_beat}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what `get_state` gave."""
        self._to_beat: float | None = state.get("to_beat")

    def after_restore(self, run_context: SessionRunContext) -> None:
        """Give way to a user who has asked for more steps."""
        if run_context.continued:
            self._to_beat = None

    def after_evaluation(self, run_context: SessionRunContext, metrics: Metrics) -> None:
        """Note an earlier stage's loss, or compare this stage's with it."""
        loss, start, end = metrics["loss"], run_context.stage_start, run_context.stage_end
        if run_context.stage != self._stage or run_context.step <= start:
            self._to_beat = loss if self._to_beat is None else min(loss, self._to_beat)
        elif self._to_beat is None or loss < self._to_beat:
            self._to_beat = None
        elif end and start + self._share * (end - start) <= run_context.step < end:
            _log.info(
                "Stopping %s at step %d: its validation loss has not come below %.4f.",
                *(self._stage, run_context.step, self._to_beat),
            )
            run_context.request_stage_end()


class TimeLimitHook(SessionRunHook):
    """Stops training `seconds` after the hook was made. The last evaluation and exports follow.

    A stage named in `whole_stages` is let finish.
    """

    def __init__(self, seconds: float, whole_stages: Collection[str] = ()) -> None:
        self._deadline = time.monotonic() + seconds
        self._whole_stages = whole_stages

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        """Stop the run if the time is up."""
        midway = run_context.step != run_context.stage_end
        if midway and run_context.stage in self._whole_stages:
            return
        if time.monotonic() >= self._deadline:
            _log.info("Stopping at step %d: the time is up.", run_context.step)
            run_context.request_stop()
