"""Sums up a model's held-out images, and tests whether other images differ from them.

Every test compares two shares of images: those beyond some value of a measure, or those given a
class. So the summary needs only a few quantiles, and holds nothing of any one photo.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from estimator_cls.data.images.appearance import LOOKS
from estimator_cls.data.splits import connected_groups
from estimator_cls.metrics.scores import Scores
from estimator_cls.runs.manifest import Spread, UsualImages

__all__ = [
    "CLASS_MIX",
    "MEASURED_IMAGES",
    "MEASURES",
    "Shift",
    "measures_of",
    "one_for_each_scene",
    "scene_distance",
    "shifts",
    "usual_images",
]

CLASS_MIX = "classes"
MEASURES = ("novelty", "confidence", *LOOKS, CLASS_MIX)
# Of the held-out images, so many have their looks measured.
MEASURED_IMAGES = 300
_LOWER_QUANTILES, _UPPER_QUANTILES = (0.05, 0.2, 0.5), (0.5, 0.8, 0.95, 0.99)
# No smaller change of a measure counts, however alike the held-out images are.
_RESOLUTION = 0.01
# Nor does a smaller change of a share, however many images show it.
_LEAST_CHANGE = 0.08
# The chance of a false alarm that each is allowed, over all of its tests. They add up to 4%.
_CHANCES = {"novelty": 0.015, "confidence": 0.003, CLASS_MIX: 0.008} | dict.fromkeys(LOOKS, 0.002)
# Images that are more familiar, or answered more surely, are no cause for alarm.
_HARMFUL_SIDES = {"novelty": ("above",), "confidence": ("below",)}
# Frames of one scene are closer than this share of the usual distance to the nearest other image.
_SAME_SCENE = 0.5


class Shift(NamedTuple):
    """A share of the images that has changed by more than chance explains."""

    measure: str
    # The share is of those "below" or "above" a value, or of those that were "given" a class.
    side: str
    edge: float | str
    usual: float
    now: float
    # How often images like the held-out ones would differ so much.
    chance: float


def _distances(layouts: np.ndarray) -> np.ndarray:
    from scipy.spatial import distance  # Slow to import.

    return np.asarray(distance.squareform(distance.pdist(layouts)))


def scene_distance(layouts: np.ndarray) -> float:
    """Find from different objects' layouts how close two must be to count as one scene."""
    if len(layouts) < 2:
        return 0.0
    return _SAME_SCENE * float(np.median(np.sort(_distances(layouts), axis=1)[:, 1]))


def one_for_each_scene(layouts: np.ndarray, distance: float) -> np.ndarray:
    """Pick the position of one frame from each run of near-identical ones."""
    scenes = connected_groups(len(layouts), np.argwhere(_distances(layouts) <= distance))
    return np.asarray(np.unique(scenes, return_index=True)[1])


def measures_of(scores: Scores, looks: np.ndarray) -> dict[str, np.ndarray]:
    """Name each measure's values."""
    novelty = {} if scores.novelty is None else {"novelty": scores.novelty}
    return {**novelty, "confidence": scores.confidence(), **dict(zip(LOOKS, looks.T, strict=True))}


def _spread(values: np.ndarray) -> Spread:
    def edges(quantiles: Sequence[float], margin: float) -> list[float]:
        return np.unique((np.quantile(values, quantiles) + margin).round(2)).tolist()

    lower, upper = edges(_LOWER_QUANTILES, -_RESOLUTION), edges(_UPPER_QUANTILES, _RESOLUTION)
    return Spread(
        objects=len(values),
        below=[(edge, int((values < edge).sum())) for edge in lower],
        above=[(edge, int((values > edge).sum())) for edge in upper],
    )


def usual_images(
    split: str, scores: Scores, looks: np.ndarray, distance: float, unknown_rate: float | None
) -> UsualImages:
    """Sum up the answers for a split's images, and the `looks` of some of its objects."""
    scores = scores.subset(np.unique(scores.objects, return_index=True)[1])
    spreads = {name: _spread(values) for name, values in measures_of(scores, looks).items()}
    objects = len(scores.predicted)
    if unknown_rate and scores.novelty is None:  # The model has learnt from these images.
        unknown = [(1.0, round(unknown_rate * objects))]
        spreads["novelty"] = Spread(objects=objects, below=[], above=unknown)
    return UsualImages(
        split=split,
        objects=objects,
        class_counts=scores.predicted.sum(axis=0).tolist(),
        spreads=spreads,
        scene_distance=round(distance, 4),
    )


def _compared(
    measure: str, side: str, edge: float | str, usual: tuple[int, int], now: np.ndarray
) -> Shift:
    """Run Fisher's exact test on a usual count and total, against the images marked `now`."""
    from scipy.stats import hypergeom  # Slow to import.

    (count, total), marked = usual, int(now.sum())
    urn = total + len(now), count + marked, len(now)
    chance = hypergeom.sf(marked - 1, *urn)
    if side == "given":  # A class may also have become rarer.
        chance = 2 * min(chance, hypergeom.cdf(marked, *urn))
    return Shift(measure, side, edge, count / total, marked / len(now), float(chance))


def _comparisons(measure: str, spread: Spread, values: np.ndarray) -> Iterator[Shift]:
    sides = {"below": (spread.below, np.less), "above": (spread.above, np.greater)}
    for side in _HARMFUL_SIDES.get(measure, sides):
        edges, is_beyond = sides[side]
        for edge, count in edges:
            yield _compared(measure, side, edge, (count, spread.objects), is_beyond(values, edge))


def shifts(
    usual: UsualImages, measures: Mapping[str, np.ndarray], given: Mapping[str, np.ndarray]
) -> list[Shift]:
    """List what has shifted in images of different scenes: each class, and each measure once.

    Args:
        usual: The summary to compare with.
        measures: What `measures_of` gives for the images.
        given: By each class's name, in the model's order, which images were given that class.
    """

    def beyond_chance(tests: Sequence[Shift]) -> list[Shift]:
        return [
            test
            for test in sorted(tests, key=lambda test: test.chance)
            if test.chance * len(tests) < _CHANCES[test.measure]
            and abs(test.now - test.usual) >= _LEAST_CHANGE
        ]

    found = []
    for name in (name for name in measures if name in usual.spreads):
        found += beyond_chance([*_comparisons(name, usual.spreads[name], measures[name])])[:1]
    by_class = [
        _compared(CLASS_MIX, "given", name, (count, usual.objects), marked)
        for (name, marked), count in zip(given.items(), usual.class_counts, strict=True)
    ]
    return found + beyond_chance(by_class)
