"""Plain measures of how photos look, which a change of light, lens or camera moves."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image

from estimator_cls.config.data import DataConfig
from estimator_cls.data.images.pictures import picture_of
from estimator_cls.data.index import Example
from estimator_cls.data.scan import worker_count

__all__ = ["LOOKS", "Appearances", "appearances_of"]

# Each is a logarithm, so a change by 0.01 is about 1%. Highlights show the colour of the light,
# where the photos' own colours vary too much for their mean to show it.
LOOKS = (
    *("brightness", "contrast", "sharpness"),
    *("red_to_blue", "green", "highlights_red_to_blue", "highlights_green"),
)
_LEAST_SIDE, _LAYOUT_SIDE = 256, 6
_HIGHLIGHT_PERCENTILE = 98


class Appearances(NamedTuple):
    """A row for each photo: its `LOOKS`, and a tiny picture that a small shift leaves alone."""

    looks: np.ndarray
    layouts: np.ndarray


def _detail(grey: Image.Image) -> float:
    """Measure how far pixels differ from the mean of their two neighbours, in levels."""
    pixels = np.pad(np.asarray(grey, np.float32), 1, "edge")
    return float(np.mean([np.abs(np.diff(pixels, 2, axis)).mean() for axis in (0, 1)]))


def _colour(levels: np.ndarray) -> list[float]:
    red, green, blue = np.log(levels + 1)
    return [red - blue, green - (red + blue) / 2]


def _appearance(picture: Image.Image) -> tuple[list[float], np.ndarray]:
    grey, small = picture.convert("L"), np.asarray(picture.reduce(4), np.float32).reshape(-1, 3)
    levels = np.asarray(grey, np.float32)
    # Against the coarse detail, since a plain subject has little of either.
    sharpness = (_detail(grey) + 0.1) / (_detail(grey.reduce(4)) + 0.1)
    highlights = np.percentile(small, _HIGHLIGHT_PERCENTILE, axis=0)
    looks = [*np.log([levels.mean() + 1, levels.std() + 1, sharpness])]
    layout = np.asarray(picture.resize((_LAYOUT_SIDE,) * 2, Image.Resampling.BILINEAR), np.float32)
    return looks + _colour(small.mean(axis=0)) + _colour(highlights), layout / (layout.mean() + 1)


def appearances_of(examples: Sequence[Example], input_size: Sequence[int]) -> Appearances:
    """Measure some photos, with no less detail than a model of that input size sees."""
    side = max(_LEAST_SIDE, *input_size)
    with ThreadPoolExecutor(worker_count(DataConfig())) as threads:
        measured = threads.map(lambda example: _appearance(picture_of(example, side)), examples)
        looks, layouts = zip(*measured, strict=True)
    return Appearances(np.array(looks), np.reshape(layouts, (len(examples), -1)))
