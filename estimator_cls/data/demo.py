"""The demo's data: scikit-learn's handwritten digits, which need no download."""

from pathlib import Path

import numpy as np
from PIL import Image

from estimator_cls.data.memo import build_once
from estimator_cls.support import cache

__all__ = ["write_digits"]

_SPLIT_CYCLE = ("train", "train", "val", "train", "train", "test", "train")


def write_digits(cache_dir: Path | None) -> Path:
    """Write the digits into the cache once, and return their folder.

    They are 8x8 PNG files in split and class folders.
    """
    entry = cache.entry(cache_dir, "demo", "v1")
    build_once(cache_dir, entry, lambda folder: _write(folder / "digits"))
    return entry / "digits"


def _write(root: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / digits.images.max())).astype(np.uint8)
    for label in digits.target_names:
        for turn, number in enumerate(np.flatnonzero(digits.target == label)):
            folder = root / _SPLIT_CYCLE[turn % len(_SPLIT_CYCLE)] / str(label)
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[number]).save(folder / f"{number:04d}.png")
