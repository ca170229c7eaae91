"""Finds copies of one picture, even resized or encoded again, from the pixels alone.

A network's features would also join different photos of one thing, and would cost a pass.
"""

import contextlib
import functools
import itertools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.cluster.hierarchy import DisjointSet

from estimator_cls.config import Config
from estimator_cls.data.convert import upright_rgb
from estimator_cls.data.index import Example
from estimator_cls.data.scan import worker_count
from estimator_cls.data.sources import digest_of, opened
from estimator_cls.features.shards import FeatureStore, Rows
from estimator_cls.support import cache
from estimator_cls.support.meter import metered
from estimator_cls.support.urls import absolute

__all__ = ["Fingerprints", "duplicate_groups", "thumbnails"]

_SIDE, _COARSE_SIDE, _COLOUR_SIDE = 24, 6, 3
_GREY = _SIDE**2
_LENGTH = _GREY + 2 * _COLOUR_SIDE**2
# Raise it when the same image comes to have another fingerprint.
_FORMAT_VERSION = 1
# Root mean square differences between copies, in levels of 255.
_COARSE_LIMIT, _COLOUR_LIMIT, _ROUNDING = 3.0, 4.0, 0.6
# The difference between copies, as a share of their fine detail.
_DETAIL_SHARE = 0.3
# At this side, copies differ by fine noise, which smoothing removes. Look-alikes differ in patches.
_CONFIRMED_SIDE, _SMOOTHING = 96, 3.0
# What may be left of the difference after that: some levels, and a share of what there was.
_PATCH_LIMIT, _NOISE_SHARE = 0.4, 0.2
_CANDIDATES = 8
_BLOCK, _CHUNK = 1024, 64


def _fingerprint(example: Example) -> np.ndarray:
    """A small square of the image in grey, and a smaller one of its colour."""
    with opened(example) as image:
        size = image.size
        # A reduced JPEG's last row and column may lie partly outside the picture.
        _, box = image.draft(None, (_SIDE, _SIDE)) or (None, (0, 0, *size))
        reduced, picture = image.size, upright_rgb(image)
    upright = picture.size == reduced
    small = picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, box if upright else None)
    colour = small.resize((_COLOUR_SIDE,) * 2, Image.Resampling.BOX).convert("YCbCr")
    return np.append(np.asarray(small.convert("L")), np.asarray(colour)[..., 1:])


class Fingerprints:
    """Tiny versions of a data set's images, cached by each image's content."""

    def __init__(self, config: Config) -> None:
        self._workers, self.good_class = worker_count(config.data), config.data.good
        place = config.data.path and absolute(config.data.path)
        key = digest_of(ascii((_FORMAT_VERSION, str(place), config.plugins.input)).encode())
        folder = cache.entry(config.project.cache_dir, "fingerprints", key)
        self._store = FeatureStore(folder, (_LENGTH,))

    def missing(self, examples: Sequence[Example]) -> list[Example]:
        """List the distinct images that have yet to be decoded."""
        return list({e.digest: e for e in examples if e.digest not in self._store}.values())

    @contextlib.contextmanager
    def computing_meanwhile(self, examples: Sequence[Example]) -> Iterator[None]:
        """Get ahead with the missing ones in one thread, for as long as the `with` block lasts."""
        missing, has_ended = self.missing(examples), threading.Event()

        def compute() -> None:
            with self._store.adding(len(missing)) as add:
                for example in itertools.takewhile(lambda _: not has_ended.is_set(), missing):
                    add([example.digest], _fingerprint(example)[None])

        with ThreadPoolExecutor(1) as thread:
            thread.submit(compute)  # `rows` would meet any error again, and report it.
            try:
                yield
            finally:
                has_ended.set()

    def rows(self, examples: Sequence[Example]) -> Rows:
        """Return each example's fingerprint, computing those that are missing."""
        missing = self.missing(examples)
        chunks = (missing[at : at + _CHUNK] for at in range(0, len(missing), _CHUNK))
        with ThreadPoolExecutor(self._workers) as threads, self._store.adding(len(missing)) as add:
            for chunk in metered(chunks, len(missing), "Looking for copies"):
                add([e.digest for e in chunk], np.stack(list(threads.map(_fingerprint, chunk))))
        return self._store.rows([example.digest for example in examples])


def thumbnails(fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split fingerprints into their grey squares, as [N, side, side], and their colour."""
    return fingerprints[:, :_GREY].reshape(-1, _SIDE, _SIDE), fingerprints[:, _GREY:]


def _cells(prints: np.ndarray) -> np.ndarray:
    step = _SIDE // _COARSE_SIDE
    return prints[:, :_GREY].reshape(-1, _COARSE_SIDE, step, _COARSE_SIDE, step)


def _rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(values).reshape(len(values), -1).mean(axis=1))


def _are_copies(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare pairs relative to their detail, so that pages with one layout stay apart."""
    cells = _cells(first), _cells(second)
    detail = np.minimum(*(_rms(grid - grid.mean(axis=(2, 4), keepdims=True)) for grid in cells))
    same_colour = _rms(first[:, _GREY:] - second[:, _GREY:]) <= _COLOUR_LIMIT
    return same_colour & (_rms(cells[0] - cells[1]) <= _ROUNDING + _DETAIL_SHARE * detail)


def _grey(example: Example) -> Image.Image:
    with opened(example) as image:
        grey = upright_rgb(image).convert("L")
    grey.thumbnail((8 * _CONFIRMED_SIDE,) * 2)
    return grey


def _confirmed(*images: Image.Image) -> bool:
    """Whether two grey images with like fingerprints are still the same at a higher resolution."""
    width, height = np.min([image.size for image in images], axis=0).tolist()
    size = min(width, _CONFIRMED_SIDE), min(height, _CONFIRMED_SIDE)
    alike = [image.resize((width, height)) for image in images]
    difference = np.subtract(*(np.asarray(image.resize(size), float) for image in alike))
    whole, patches = _rms(np.stack([difference, ndimage.gaussian_filter(difference, _SMOOTHING)]))
    # At pure black or white, noise goes one way only, and smoothing leaves it.
    clipped = np.isin(np.array(alike), (0, 255)).mean()
    return bool(patches <= _PATCH_LIMIT + (_NOISE_SHARE + clipped) * whole)


def _close_pairs(coarse: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Positions of rows within `_COARSE_LIMIT`, from one block of distances at a time.

    Close rows have close means, so each block meets only its neighbours in that order.
    """
    means = coarse.mean(axis=1)
    order = np.argsort(means, kind="stable")
    means, points = means[order], coarse[order] - 128
    squares, limit = np.square(points).sum(axis=1), _COARSE_LIMIT**2 * coarse.shape[1]
    for top in range(0, len(points), _BLOCK):
        rows = slice(top, top + _BLOCK)
        end = np.searchsorted(means, means[rows][-1] + _COARSE_LIMIT, side="right")
        for left in range(top, end, _BLOCK):
            columns = slice(left, left + _BLOCK)
            products = points[rows] @ points[columns].T
            distances = squares[rows, None] + squares[columns] - 2 * products
            if left == top:
                distances[np.tril_indices(len(distances))] = np.inf
            hits = np.flatnonzero(distances.min(axis=1) <= limit)
            if len(hits):
                # A thousand blank frames need only a chain of pairs to become one group.
                nearest = np.argsort(distances[hits], axis=1, kind="stable")[:, :_CANDIDATES]
                row, rank = np.nonzero(distances[hits[:, None], nearest] <= limit)
                yield order[top + hits[row]], order[left + nearest[row, rank]]


def duplicate_groups(examples: Sequence[Example], fingerprints: Fingerprints) -> list[list[int]]:
    """Positions of the examples that show the same picture, in groups of two or more."""
    distinct = list({example.digest: example for example in examples}.values())
    prints = fingerprints.rows(distinct)
    blocks = np.array_split(np.arange(len(distinct)), math.ceil(len(distinct) / _BLOCK))
    coarse = np.concatenate([_cells(prints[block]).mean(axis=(2, 4)) for block in blocks])
    joined = DisjointSet(example.digest for example in distinct)
    grey = functools.lru_cache(4 * _CHUNK)(lambda at: _grey(distinct[at]))
    for first, second in _close_pairs(coarse.reshape(len(distinct), -1)):
        copies = _are_copies(prints[first], prints[second])
        for one, other in zip(first[copies].tolist(), second[copies].tolist(), strict=True):
            digests = distinct[one].digest, distinct[other].digest
            if not joined.connected(*digests) and _confirmed(grey(one), grey(other)):
                joined.merge(*digests)
    names = [joined[example.digest] for example in examples]
    if fingerprints.good_class:
        names = _as_inspected(examples, names, fingerprints.good_class)
    groups = defaultdict(list)
    for position, name in enumerate(names):
        groups[name].append(position)
    return [group for group in groups.values() if len(group) > 1]


def _as_inspected(examples: Sequence[Example], names: Sequence[str], good: str) -> list[str]:
    """Undo the groups that a fixed camera makes of different parts.

    A defect may be too small to show here. And if most good photos look the same, that is how good
    parts look.
    """
    are_good = [example.label_names == (good,) for example in examples]
    sizes = Counter(itertools.compress(names, are_good))
    return [
        example.digest if 2 * sizes[name] > sizes.total() else f"{name}/{is_good}"
        for example, name, is_good in zip(examples, names, are_good, strict=True)
    ]
