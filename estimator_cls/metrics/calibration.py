"""Temperature scaling, and measures of whether a confidence of 0.9 means 90% right.

Arrays are [N, C]. No TensorFlow is needed.
"""

from typing import NamedTuple

import numpy as np

from estimator_cls.data.sampling import spread
from estimator_cls.tasks import Task

__all__ = [
    "Bin",
    "Cut",
    "calibration_error",
    "confidence_cuts",
    "fit_temperature",
    "helpful_temperature",
    "reliability_bins",
]

# Beyond these, the fit would be making up for a model that has learnt nothing.
_COLDEST, _HOTTEST = 0.1, 10.0
# One number needs no more logits than this, and it is fitted at every evaluation.
_FITTED_CELLS, _FEWEST_FITTED_ROWS = 500_000, 1000
_FOLDS = 5
_BINS = 15
_CUTS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


class Bin(NamedTuple):
    """The answers within one band of confidence: their mean, and how many of them are right."""

    confidence: float
    right: int
    total: int


class Cut(NamedTuple):
    """A confidence threshold, how many images reach it, and how many of those are right."""

    threshold: float
    right: int
    kept: int


def _fitted_rows(logits: np.ndarray) -> np.ndarray:
    return spread(len(logits), max(_FITTED_CELLS // logits.shape[1], _FEWEST_FITTED_ROWS))


def helpful_temperature(logits: np.ndarray, targets: np.ndarray, task: Task) -> float:
    """Fit the temperature, but give 1 unless it helps answers that it was not fitted on.

    Each fifth of the answers is judged under the others' temperature. Their loss must fall by more
    than its standard error.
    """
    rows = _fitted_rows(logits)
    logits, targets = np.asarray(logits[rows], np.float64), targets[rows]
    if len(rows) < 2 or not np.isfinite(logits).all():
        return 1.0
    folds, temperatures = np.arange(len(rows)) % _FOLDS, np.empty((len(rows), 1))
    for held in (folds == fold for fold in np.unique(folds)):
        temperatures[held] = fit_temperature(logits[~held], targets[~held], task)
    doubted = task.doubted_targets(logits, targets > 0.5)
    gains = task.cross_entropy(logits, doubted) - task.cross_entropy(logits / temperatures, doubted)
    helps = gains.mean() > gains.std(ddof=1) / np.sqrt(len(gains))
    return fit_temperature(logits, targets, task) if helps else 1.0


def fit_temperature(logits: np.ndarray, targets: np.ndarray, task: Task) -> float:
    """Find the divisor of the logits that makes the targets likeliest, or 1 if none stands out."""
    rows = _fitted_rows(logits)
    logits, positive = np.asarray(logits[rows], np.float64), targets[rows] > 0.5
    if not logits.size or not np.isfinite(logits).all():
        return 1.0
    wanted = (task.doubted_targets(logits, positive) * logits).sum()

    def slope(sharpness: float) -> float:
        """The derivative of the cross-entropy, which is convex in 1 / temperature."""
        return float((task.probabilities(logits * sharpness) * logits).sum() - wanted)

    low, high = slope(1 / _HOTTEST), slope(1 / _COLDEST)
    if high - low < 1e-9:
        return 1.0
    if low >= 0 or high <= 0:
        return _HOTTEST if low >= 0 else _COLDEST
    from scipy import optimize  # Slow to import, and only a fit needs it.

    return float(1 / optimize.brentq(slope, 1 / _HOTTEST, 1 / _COLDEST, rtol=1e-5))


def reliability_bins(
    probabilities: np.ndarray, targets: np.ndarray, task: Task, count: int = _BINS
) -> list[Bin]:
    """Sort answers into `count` equally wide bins of confidence, and drop the empty ones."""
    claimed, true = task.claims(probabilities, np.asarray(targets) > 0.5)
    bins = np.minimum((claimed * count).astype(int), count - 1)
    totals, sums, right = (np.bincount(bins, weights) for weights in (None, claimed, true))
    return [
        Bin(float(sums[at] / totals[at]), int(right[at]), int(totals[at]))
        for at in np.flatnonzero(totals)
    ]


def calibration_error(probabilities: np.ndarray, targets: np.ndarray, task: Task) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy in 15 bins."""
    bins = reliability_bins(probabilities, targets, task)
    return sum(abs(b.confidence * b.total - b.right) for b in bins) / sum(b.total for b in bins)


def confidence_cuts(confidence: np.ndarray, right: np.ndarray) -> list[Cut]:
    """Count the answers kept, and those right, at each confidence threshold. Arrays are [N]."""
    return [
        Cut(cut, int(right[confidence >= cut].sum()), int((confidence >= cut).sum()))
        for cut in _CUTS
    ]
