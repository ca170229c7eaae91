"""Keeps a bucket up with a run that works on the local disk."""

import logging
from collections.abc import Callable

from estimator_cls.estimator.callbacks import SessionRunContext, SessionRunHook
from estimator_cls.storage.store import DeniedError, StoreError

__all__ = ["UploadHook"]

_log = logging.getLogger(__name__)


class UploadHook(SessionRunHook):
    """Calls `upload` at the start, after each checkpoint, and after the exports that follow it."""

    chief_only = True

    def __init__(self, upload: Callable[[], None]) -> None:
        self._upload, self._exports = upload, False

    def begin(self) -> None:
        """Find out now if the bucket cannot be written to."""
        self._upload()

    def after_checkpoint(self, run_context: SessionRunContext) -> None:
        """Upload the checkpoint."""
        self._exports = self._tried()

    def before_run(self, run_context: SessionRunContext) -> None:
        """Upload any exports that were written since."""
        if self._exports:
            self._exports = False
            self._tried()

    def _tried(self) -> bool:
        try:
            self._upload()
        except (StoreError, DeniedError) as error:  # Credentials may expire and be renewed.
            _log.warning("Training goes on, and the next checkpoint tries again. %s", error)
            return False
        return True
