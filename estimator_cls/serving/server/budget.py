"""Bounds on the work that large requests hold together, which leave small ones their turn."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from estimator_cls.predictors.status import ServingError, StatusCode

__all__ = ["Budget"]


class Budget:
    """An amount, such as bytes or rows, of which requests may hold `total` together.

    A request of up to `free` is not counted, and one that is alone is never refused.
    """

    def __init__(self, total: int, free: int, in_words: str) -> None:
        self._total, self._free, self._in_words = total, free, in_words
        self._held, self._lock = 0, threading.Lock()

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that sets what one request holds until the end of the block."""
        reserved, ended = 0, False

        def hold(amount: int) -> None:
            nonlocal reserved
            amount = amount if amount > self._free else 0
            with self._lock:
                if ended:  # A thread that outlives its request must not take anything for good.
                    return
                others = self._held - reserved
                if amount and others and others + amount > self._total:
                    raise ServingError(
                        StatusCode.UNAVAILABLE,
                        f"The queue is full: large requests may hold {self._in_words} together. "
                        "Retry later, or send smaller ones.",
                    )
                self._held, reserved = others + amount, amount

        try:
            yield hold
        finally:
            with self._lock:
                self._held, ended = self._held - reserved, True
