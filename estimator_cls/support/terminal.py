"""The package's progress messages as plain lines on stderr, and no other library's."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

from estimator_cls.support.urls import with_urls

__all__ = [
    "as_command",
    "in_command",
    "in_notebook",
    "log_to_stderr",
    "logged_to_stderr",
    "muted",
    "quietly",
    "say",
]

# Whether the process is here for one command, and so will not be asked for anything else.
in_command: ContextVar[bool] = ContextVar("in_command", default=False)


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """Set `in_command` for the length of the block."""
    token = in_command.set(True)
    try:
        yield
    finally:
        in_command.reset(token)


def in_notebook() -> bool:
    """Whether this process is the kernel of a Jupyter notebook."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def say(text: str) -> None:
    """Print a command's result."""
    print(with_urls(text))


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each line, because a progress bar swaps it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        # A notebook shows stderr in red, which suits warnings alone.
        stream = sys.stdout if record.levelno < logging.WARNING and in_notebook() else sys.stderr
        print(f"{prefix}{with_urls(self.format(record))}", file=stream, flush=True)


def log_to_stderr() -> logging.Handler | None:
    """Show the package's messages. Return the handler that it added, or None if there was one."""
    logger = logging.getLogger("estimator_cls")
    logger.setLevel(logging.INFO)
    logger.propagate = False  # absl puts a handler of its own on the root logger.
    if any(isinstance(handler, _StderrHandler) for handler in logger.handlers):
        return None
    handler = _StderrHandler(logging.INFO)
    logger.addHandler(handler)
    return handler


@contextlib.contextmanager
def logged_to_stderr() -> Iterator[logging.Logger]:
    """Show the package's messages during a long call from Python, as its command does."""
    logger = logging.getLogger("estimator_cls")
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, logger, "propagate", logger.propagate)
        stack.callback(logger.setLevel, logger.level)
        if handler := log_to_stderr():
            stack.callback(logger.removeHandler, handler)
        yield logger


@contextlib.contextmanager
def quietly(level: int) -> Iterator[None]:
    """Leave out the log's messages up to a level. Progress is still shown."""
    before = logging.root.manager.disable
    logging.disable(max(level, before))
    try:
        yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Silence converters and runtimes, which write from C++ and to the root logger."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3") != "3":  # The user asked to see such messages.
        yield
        return
    with contextlib.ExitStack() as stack:
        void = stack.enter_context(open(os.devnull, "w"))
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            original = os.dup(descriptor)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
            os.dup2(void.fileno(), descriptor)
        stack.enter_context(contextlib.redirect_stdout(void))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(quietly(logging.CRITICAL))
        yield
