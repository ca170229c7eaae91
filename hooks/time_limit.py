"""Ends a run by the clock."""

import logging
import time
from collections.abc import Collection

from estimator_cls.estimator.callbacks import SessionRunContext, SessionRunHook, SessionRunValues

__all__ = ["TimeLimitHook"]

_log = logging.getLogger(__name__)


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
