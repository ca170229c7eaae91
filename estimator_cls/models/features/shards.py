"""Activations on disk, one folder for each network prefix and way of preparing images.

A folder holds immutable `.npy` shards of (image digest, activations) rows. Shards appear
atomically, so a killed run loses only the one it was filling, and runs can share the folder.
"""

import contextlib
import mmap
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from estimator_cls import atomic

__all__ = ["FeatureStore", "Rows"]

_SHARD_BYTES = 64 * 2**20
_SHARD_ROWS = 256


class Rows:
    """Some examples' activations, read from memory-mapped shards until `load` is called."""

    def __init__(
        self, shards: list[np.ndarray], places: np.ndarray, shape: tuple[int, ...]
    ) -> None:
        self._shards, self._places, self.shape = shards, places, shape
        self._loaded: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self._places)

    def load(self) -> None:
        """Read all the rows into memory."""
        self._loaded = self[np.arange(len(self))]
        for shard in self._shards:  # Or the pages that were read would count as memory too.
            cast(mmap.mmap, shard.base).madvise(mmap.MADV_DONTNEED)
        self._shards = []

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        if self._loaded is not None:
            return self._loaded[positions]
        result = np.empty((len(positions), *self.shape), np.float32)
        shard_of, row_of = self._places[positions].T
        for shard in np.unique(shard_of):
            result[shard_of == shard] = self._shards[shard]["value"][row_of[shard_of == shard]]
        return result


class FeatureStore:
    """One folder of shards, whose rows are found by an image's digest."""

    def __init__(self, folder: Path, shape: tuple[int, ...]) -> None:
        self._folder = folder
        self.shape = shape
        self._row = np.dtype([("digest", "S64"), ("value", np.float32, shape)])
        self._shards: list[np.ndarray] = []
        self._places: dict[bytes, tuple[int, int]] = {}
        self._opened: set[Path] = set()
        self.refresh()

    def refresh(self) -> None:
        """Take in the shards that other processes have added."""
        for path in sorted(set(self._folder.glob("[!.]*.npy")) - self._opened):
            with contextlib.suppress(OSError, ValueError, EOFError):  # Its rows are made again.
                self._open(path)

    def _open(self, path: Path) -> None:
        shard = np.load(path, mmap_mode="r")
        self._opened.add(path)
        if shard.dtype != self._row:
            return
        for row, digest in enumerate(shard["digest"].tolist()):
            self._places.setdefault(digest, (len(self._shards), row))
        self._shards.append(shard)

    def __contains__(self, digest: str) -> bool:
        return digest.encode() in self._places

    @contextlib.contextmanager
    def adding(self, total: int) -> Iterator[Callable[[Sequence[str], np.ndarray], None]]:
        """Yield a function that takes some digests and their rows, `total` of them in all."""
        # An open shard takes a file descriptor, so a large set gets larger shards.
        limit = max(min(_SHARD_ROWS, _SHARD_BYTES // self._row.itemsize), total // 100)
        waiting: list[np.ndarray] = []

        def add(digests: Sequence[str], values: np.ndarray) -> None:
            waiting.append(np.empty(len(digests), self._row))
            waiting[-1]["digest"], waiting[-1]["value"] = digests, values
            if sum(map(len, waiting)) >= limit:
                self._write(waiting)

        try:
            yield add
        finally:
            if waiting:
                self._write(waiting)

    def _write(self, waiting: list[np.ndarray]) -> None:
        shard = np.concatenate(waiting)
        waiting.clear()
        path = self._folder / f"{uuid.uuid4().hex}.npy"
        with atomic.replacing(path) as temporary:
            np.save(temporary, shard)
        self._open(path)

    def rows(self, digests: Sequence[str]) -> Rows:
        """Look up the rows of some images, all of which must be there."""
        places = np.array([self._places[digest.encode()] for digest in digests])
        return Rows(self._shards, places, self.shape)
