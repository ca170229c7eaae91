"""A run's `output.log`, including what was said before its folder could be written to."""

import contextlib
import logging
import logging.handlers
import sys
from pathlib import Path
from types import TracebackType
from typing import Self

from estimator_cls.terminal import log_to_stderr

__all__ = ["RunLog"]


class _LogFile(logging.FileHandler):
    """A full disk is reported once, by the write that matters, and not for each line here."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


class RunLog:
    """A context that holds the package's messages back until `write_to` names their file."""

    def __init__(self) -> None:
        self._logger = logging.getLogger("estimator_cls")
        self._held = logging.handlers.MemoryHandler(sys.maxsize, flushLevel=sys.maxsize)
        self._file: logging.Handler | None = None

    def __enter__(self) -> Self:
        self._level, self._propagate = self._logger.level, self._logger.propagate
        # Progress reads the same from Python as from the command, which has added this already.
        self._shown = log_to_stderr()
        self._logger.setLevel(logging.DEBUG)
        self._logger.addHandler(self._held)
        return self

    def write_to(self, path: Path) -> None:
        """Append the messages so far, and all later ones, to a file."""
        self._file = _LogFile(path, encoding="utf-8", errors="backslashreplace")
        self._file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._held.setTarget(self._file)
        self._held.flushLevel = logging.NOTSET
        self._held.flush()

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._logger.removeHandler(self._held)
        if self._shown:
            self._logger.removeHandler(self._shown)
        self._logger.setLevel(self._level)
        self._logger.propagate = self._propagate
        if self._file:
            if error:  # To the file alone: the caller reports it to the user.
                self._file.handle(logging.makeLogRecord({"levelname": "ERROR", "msg": repr(error)}))
            self._file.close()
        self._held.close()
