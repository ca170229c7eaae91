"""A run's `output.log`, including what was said before its folder could be written to."""

import contextlib
import logging
import logging.handlers
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from estimator_cls.support.terminal import logged_to_stderr

__all__ = ["run_log"]


class _LogFile(logging.FileHandler):
    """A log file that ignores disk errors, since saving a checkpoint will report a full disk."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


@contextlib.contextmanager
def run_log() -> Iterator[Callable[[Path], None]]:
    """Hold the package's messages back. Yield a function that sends them all to a file."""
    held = logging.handlers.MemoryHandler(sys.maxsize, flushLevel=sys.maxsize)
    with logged_to_stderr() as logger, contextlib.closing(held), contextlib.ExitStack() as stack:

        def write_to(path: Path) -> None:
            file = _LogFile(path, encoding="utf-8", errors="backslashreplace")
            file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
            stack.callback(file.close)
            held.target, held.flushLevel = file, logging.NOTSET
            held.flush()

        stack.callback(logger.removeHandler, held)
        logger.setLevel(logging.DEBUG)
        logger.addHandler(held)
        try:
            yield write_to
        except BaseException as error:  # To the file alone: the caller reports it to the user.
            held.handle(logger.makeRecord(logger.name, logging.ERROR, "", 0, repr(error), (), None))
            raise
