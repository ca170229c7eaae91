"""The processes that train one model in step, and how they come to the same decisions."""

import contextlib
import io
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from estimator_cls.config import SessionConfig
from estimator_cls.estimator.distributed.cluster import Task

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = ["WorkerGroup", "current_group", "set_current_group", "share_of"]

_T = TypeVar("_T")


def share_of(count: int, rank: int = 0, size: int = 1) -> slice:
    """One of `size` parts of `count` things. Parts differ by at most one, the larger first."""
    each, extra = divmod(count, size)
    start = rank * each + min(rank, extra)
    return slice(start, start + each + (rank < extra))


def _packed(arrays: Sequence[np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, [array.dtype == object for array in arrays])
    for array in arrays:
        if array.dtype == object:  # A string tensor. NumPy's own strings drop trailing zeros.
            np.save(buffer, np.array([len(text) for text in array.flat], int).reshape(array.shape))
            buffer.writelines(array.flat)
        else:
            np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _unpacked(content: bytes) -> list[np.ndarray]:
    buffer, arrays = io.BytesIO(content), []
    for strings in np.load(buffer):
        array = np.load(buffer)
        if strings:
            array = np.array([buffer.read(n) for n in array.flat], object).reshape(array.shape)
        arrays.append(array)
    return arrays


class WorkerGroup:
    """The trainers of a run. This one has a single member; `CollectiveGroup` has several.

    Every member must make the same calls in the same order, from the thread that trains.
    """

    # The strategy that spans the members, if there are several.
    strategy: "tf.distribute.Strategy | None" = None

    def __init__(self, task: Task | None = None, session: SessionConfig | None = None) -> None:
        self.task = task or Task()
        self.session = session or SessionConfig()
        self.rank = 0
        self.size = 1

    @property
    def is_chief(self) -> bool:
        """Whether this member writes the run."""
        return self.task.is_chief

    def gather_bytes(self, content: bytes) -> list[bytes]:
        """Every member's `content`, by rank."""
        return [content]

    def gather(self, value: _T) -> list[_T]:
        """Every member's JSON `value`, by rank."""
        if self.size == 1:
            return [value]
        return [json.loads(part) for part in self.gather_bytes(json.dumps(value).encode())]

    def gather_arrays(self, arrays: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
        """Return every member's `arrays`, by rank. Nothing that arrives is unpickled."""
        if self.size == 1:
            return [list(arrays)]
        return [_unpacked(content) for content in self.gather_bytes(_packed(arrays))]

    def from_chief(self, value: _T) -> _T:
        """Return the chief's JSON `value` on every member."""
        return cast(_T, self.gather(value if self.rank == 0 else None)[0])

    def any_of(self, flags: Sequence[bool]) -> Sequence[bool]:
        """For each flag, whether some member has set it."""
        if self.size == 1:
            return flags
        return [any(column) for column in zip(*self.gather_bytes(bytes(flags)), strict=True)]

    def meet(self) -> None:
        """Return once every member has come this far."""
        self.gather_bytes(b"")

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """In the block, the loss of a member raises `RunError` in place of an endless wait."""
        yield


# TensorFlow lets a process join one cluster, once, so this is the process's as well.
_current = WorkerGroup()


def current_group() -> WorkerGroup:
    """This process's group. It is alone unless `start_tensorflow` has joined a cluster."""
    return _current


def set_current_group(group: WorkerGroup) -> None:
    """Make `group` this process's group."""
    global _current
    _current = group
