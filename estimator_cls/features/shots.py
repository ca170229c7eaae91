"""Finds near shots of one object from the pixels, for any recipe and for any model's test data."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from estimator_cls.config import Config
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.splits import firm_links, with_near_groups
from estimator_cls.features.copies import Fingerprints, duplicate_groups, thumbnails
from estimator_cls.metrics.neighbours import MOST_IMAGES, label_kinds, near_pairs

__all__ = ["copy_pairs", "shot_pairs", "with_shots_found"]

# A level of colour weighs about a sixth as much as a level of grey, in an image of mid grey.
_COLOUR_WEIGHT = 1 / 22
_BLUR, _BLURRED_STEP = 2, 3
# Added as one more coordinate, it leaves distances as they are when rows get a length of 1.
_FAR_ORIGIN = 30


def _descriptors(fingerprints: np.ndarray) -> np.ndarray:
    """Describe each image by its spectrum and its blurred layout, which a small shift leaves alone.

    Each alone joins look-alikes: the spectrum those that differ by a turn, and the layout those
    that lie in one place.
    """
    grey, colour = thumbnails(fingerprints)
    count, side = len(grey), grey.shape[1]
    grey = grey / grey.mean(axis=(1, 2), keepdims=True).clip(1)
    window = np.sqrt(np.hanning(side + 2)[1:-1]).astype(np.float32)
    magnitudes = np.abs(np.fft.rfft2((grey - 1) * np.outer(window, window)))
    frequencies = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    spectrum = np.sqrt(magnitudes[:, frequencies <= 0.5])
    spectrum /= spectrum.mean(axis=0).clip(1e-6)
    blurred = ndimage.gaussian_filter(grey, (0, _BLUR, _BLUR))[
        :, 1::_BLURRED_STEP, 1::_BLURRED_STEP
    ]
    layout = np.hstack([blurred.reshape(count, -1), _COLOUR_WEIGHT * colour])
    centred = [part - part.mean(axis=0) for part in (spectrum, layout)]
    scaled = [part / max(np.sqrt(np.square(part).sum() / count), 1e-6) for part in centred]
    return np.hstack([*scaled, np.full((count, 1), _FAR_ORIGIN, np.float32)])


def copy_pairs(examples: Sequence[Example], fingerprints: Fingerprints) -> list[list[int]]:
    """Pair the positions of examples that show the same picture, even resized or encoded again."""
    groups = duplicate_groups(examples, fingerprints)
    return [[group[0], other] for group in groups for other in group[1:]]


def shot_pairs(examples: Sequence[Example], fingerprints: Fingerprints) -> list[list[int]]:
    """Pair the positions of examples that seem to be slightly shifted shots of one object."""
    descriptors = _descriptors(fingerprints.rows(examples)[np.arange(len(examples))])
    pairs = near_pairs(descriptors, label_kinds(example.label_names for example in examples))
    return [list(pair) for pair in pairs.tolist()]


def with_shots_found(index: DataIndex, split: str | None, config: Config) -> DataIndex:
    """Give copies and near shots one `near_group`, so that figures count them as one object.

    Only the examples that `index.select(split)` gives are searched.
    """
    examples = index.select(split)
    if not 1 < len(examples) <= MOST_IMAGES:
        return index
    fingerprints = Fingerprints(config)
    shots = firm_links(examples, shot_pairs(examples, fingerprints))
    grouped = with_near_groups(examples, copy_pairs(examples, fingerprints) + shots)
    return index.with_replaced(dict(zip(examples, grouped, strict=True)))
