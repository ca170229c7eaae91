"""Gives back the memory that freezing and converting a network leave behind."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

__all__ = ["releasing_memory"]

# A collection takes most of a second, which a smaller model's garbage is not worth.
_SMALLEST_BYTES = 5_000_000


@contextlib.contextmanager
def releasing_memory(model_bytes: int) -> Iterator[None]:
    """After the block, free the copies that it has made of a model of this size.

    TensorFlow and the converters copy the weights some tens of times, into graphs that are full of
    reference cycles. Python's collector counts objects and not bytes, so it sees no reason to run.
    And glibc keeps what is then freed, where only the thread that allocated it can use it again.
    """
    try:
        yield
    finally:
        if model_bytes >= _SMALLEST_BYTES:
            gc.collect()
            with contextlib.suppress(AttributeError):  # Only glibc has this function.
                ctypes.CDLL(None).malloc_trim(0)
