"""SIGTERM and Ctrl-C: at once where there is nothing to save, else after the step."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

__all__ = ["Interrupted", "Interrupts", "terminating_as_interrupt"]


class Interrupted(KeyboardInterrupt):
    """Training was told to stop, and has saved a checkpoint of its last step."""


@contextlib.contextmanager
def _handling_signals(handler: Callable[..., object], *numbers: signal.Signals) -> Iterator[None]:
    """Install a signal handler for the block, unless the signal is ignored.

    Outside the main thread it does nothing, as only that thread gets signals.
    """
    in_main = threading.current_thread() is threading.main_thread()
    ours = [n for n in numbers if in_main and signal.getsignal(n) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, handler) for number in ours}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def terminating_as_interrupt() -> contextlib.AbstractContextManager[None]:
    """Treat SIGTERM as Ctrl-C in the block, so that files are closed and partial ones removed."""
    return _handling_signals(signal.default_int_handler, signal.SIGTERM)


class Interrupts:
    """Lets a loop finish its step before it acts on SIGTERM or Ctrl-C."""

    def __init__(self) -> None:
        self.pending = False

    def deferred(self) -> contextlib.AbstractContextManager[None]:
        """In the block, the first signal only sets `pending`, and a second one interrupts."""
        return _handling_signals(self._note, signal.SIGINT, signal.SIGTERM)

    def _note(self, *_: object) -> None:
        if self.pending:
            raise KeyboardInterrupt
        self.pending = True
