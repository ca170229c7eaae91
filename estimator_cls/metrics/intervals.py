"""Average precision, and 95% intervals: how far another sample of objects could move a figure.

An `objects` array has a number for each image, which is the same for shots of one object.
"""

from collections.abc import Callable, Mapping

import numpy as np

__all__ = [
    "average_precisions",
    "bootstrap_intervals",
    "map_interval",
    "share_interval",
    "shots_per_object",
    "wilson_interval",
]

_Z = 1.959963984540054  # The normal distribution's 97.5th percentile.
_RESAMPLES = 1000
_FEWEST_RESAMPLES = 200
# Scores to go through in all resamples together, which takes a few seconds.
_WORK = 2e8


def shots_per_object(objects: np.ndarray) -> float:
    """Compute how many images show the same object as a given image, on average.

    Dividing a number of images by this gives the number of independent trials that they are
    worth if an object's shots are all right or all wrong. That is Kish's effective sample size.
    """
    shots = np.unique(objects, return_counts=True)[1]
    return float(shots @ shots / shots.sum()) if len(shots) else 1.0


def wilson_interval(correct: int, total: int, shots: float = 1.0) -> tuple[float, float]:
    """Wilson's score interval on an accuracy, which holds up near 0 and 1 and for few images.

    `shots` is the images' `shots_per_object`. SciPy's interval comes with an exact test, which is
    too slow to run for each of thousands of classes.
    """
    if not 0 <= correct <= total:
        raise ValueError(f"{correct} correct answers cannot come from {total} examples.")
    if total == 0:
        return 0.0, 1.0
    share, trials = correct / total, max(total / shots, 1)
    centre = share * trials + _Z**2 / 2
    reach = _Z * (trials * share * (1 - share) + _Z**2 / 4) ** 0.5
    low, high = ((centre + side * reach) / (trials + _Z**2) for side in (-1, 1))
    return low if correct else 0.0, high if correct < total else 1.0


def share_interval(outcomes: np.ndarray, objects: np.ndarray) -> tuple[float, float]:
    """The interval of the share of true `outcomes`, of which each image has one."""
    return wilson_interval(int(outcomes.sum()), len(outcomes), shots_per_object(objects))


def average_precisions(
    scores: np.ndarray, targets: np.ndarray, method: str = "exact"
) -> np.ndarray:
    """Compute each class's average precision. It is NaN for a class without a positive example."""
    columns, once = zip(scores.T, targets.T > 0.5, strict=True), np.ones(len(scores), int)
    return np.array([_Ranking(*column).average_precision(once, method) for column in columns])


def map_interval(
    scores: np.ndarray,
    targets: np.ndarray,
    method: str = "exact",
    objects: np.ndarray | None = None,
) -> tuple[float, float]:
    """The interval of the mAP, from a seeded bootstrap over objects. Scores are [N, C]."""
    scores, positive = np.asarray(scores), np.asarray(targets) > 0.5
    if not (positive.any() and np.isfinite(scores).all()):
        return float("nan"), float("nan")
    objects = np.arange(len(scores)) if objects is None else np.unique(objects, False, True)[1]
    count = objects.max() + 1
    resamples = int(np.clip(_WORK / scores.size, _FEWEST_RESAMPLES, _RESAMPLES))
    rankings = [_Ranking(scores[:, c], positive[:, c]) for c in np.flatnonzero(positive.any(0))]
    random, means = np.random.default_rng(0), []
    for _ in range(resamples):
        drawn = np.bincount(random.integers(count, size=count), minlength=count)[objects]
        precisions = np.array([ranking.average_precision(drawn, method) for ranking in rankings])
        if not np.isnan(precisions).all():
            means.append(np.nanmean(precisions))
    low, high = np.percentile(means, [2.5, 97.5])
    return float(low), float(high)


def bootstrap_intervals(
    figures_of: Callable[[np.ndarray], Mapping[str, float]], groups: np.ndarray, classes: int
) -> dict[str, tuple[float, float]]:
    """The interval of each figure of some rows, from a seeded bootstrap over whole `groups`."""
    _, numbers = np.unique(groups, return_inverse=True)
    random, count, rows = np.random.default_rng(0), numbers.max() + 1, np.arange(len(groups))
    resamples = int(np.clip(_WORK / 20 / (len(groups) * classes), _FEWEST_RESAMPLES, _RESAMPLES))
    drawn = (
        np.bincount(random.integers(count, size=count), minlength=count) for _ in range(resamples)
    )
    trials = [figures_of(np.repeat(rows, times[numbers])) for times in drawn]
    ends = {
        name: np.nanpercentile([trial.get(name, np.nan) for trial in trials], [2.5, 97.5])
        for name in figures_of(rows)
    }
    return {name: (float(low), float(high)) for name, (low, high) in ends.items()}


class _Ranking:
    """One class, sorted once. scikit-learn would sort it again for each resample of a bootstrap."""

    def __init__(self, scores: np.ndarray, positive: np.ndarray) -> None:
        self._order = np.argsort(-scores, kind="stable")
        ranked, hit = scores[self._order], positive[self._order]
        self._positives = self._order[hit]
        # Equal scores share one threshold, so each positive counts from the last of its equals.
        self._rank = np.searchsorted(-ranked, -ranked[hit], side="right") - 1
        self._rank_among_positives = hit.cumsum()[self._rank] - 1

    def average_precision(self, drawn: np.ndarray, method: str) -> float:
        """The average precision with each image counted as often as it was `drawn`."""
        weights = drawn[self._positives]
        total = weights.sum()
        if not total:
            return float("nan")
        hits = weights.cumsum()[self._rank_among_positives]
        precision = hits / drawn[self._order].cumsum()[self._rank].clip(1)
        if method == "voc2007":
            best_from = np.maximum.accumulate(precision[::-1])[::-1]
            return float(best_from[np.searchsorted(hits / total, np.arange(11) / 10)].mean())
        return float(precision @ weights / total)
