"""Temperature scaling, and measures of whether a confidence of 0.9 means 90% right.

Arrays are [N, C]. No TensorFlow is needed.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from estimator_cls.data.sampling import spread

__all__ = [
    "Bin",
    "Cut",
    "calibration_error",
    "confidence_cuts",
    "fit_temperature",
    "reliability_bins",
    "to_logits",
    "to_probabilities",
]

# Beyond these, the fit would be making up for a model that has learnt nothing.
_COLDEST, _HOTTEST = 0.1, 10.0
# One number needs no more logits than this, and it is fitted at every evaluation.
_FITTED_CELLS, _FEWEST_FITTED_ROWS = 500_000, 1000
_BINS = 15
_CUTS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


class Bin(NamedTuple):
    """The answers within one band of confidence: their mean, and how many of them are right."""

    confidence: float
    right: int
    total: int


class Cut(NamedTuple):
    """Of the images with at least this confidence, `right` of `kept` are right."""

    threshold: float
    right: int
    kept: int


def to_logits(probabilities: np.ndarray, multi_label: bool) -> np.ndarray:
    """Undo `to_probabilities`. Where float32 has rounded to 0 or 1, the logit stays finite."""
    limits = np.finfo(np.float32)
    given = np.clip(probabilities, limits.tiny, 1 - limits.epsneg, dtype=np.float64)
    return np.asarray(special.logit(given) if multi_label else np.log(given))


def to_probabilities(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    """Apply a softmax, or for multi-label logits a sigmoid."""
    return special.expit(logits) if multi_label else special.softmax(logits, axis=1)


def _doubted(logits: np.ndarray, positive: np.ndarray, multi_label: bool) -> np.ndarray:
    """Platt's targets: n right answers in n are evidence for (n + 1) / (n + 2), not for 1.

    Without this, a validation set with no errors would drive every confidence to 1.
    """
    if multi_label:
        return np.where(positive, 1 - 1 / (positive.sum() + 2), 1 / ((~positive).sum() + 2))
    doubt = 1 / (len(logits) + 2)
    targets = positive * (1 - doubt)
    targets[np.arange(len(logits)), np.where(positive, -np.inf, logits).argmax(axis=1)] += doubt
    return targets


def fit_temperature(logits: np.ndarray, targets: np.ndarray, multi_label: bool) -> float:
    """The divisor of the logits under which the targets are likeliest. 1 if they cannot tell."""
    rows = spread(len(logits), max(_FITTED_CELLS // logits.shape[1], _FEWEST_FITTED_ROWS))
    logits, positive = np.asarray(logits[rows], np.float64), targets[rows] > 0.5
    if not logits.size or not np.isfinite(logits).all():
        return 1.0
    wanted = (_doubted(logits, positive, multi_label) * logits).sum()

    def slope(sharpness: float) -> float:
        """Of the cross-entropy, which is convex in 1 / temperature."""
        return float((to_probabilities(logits * sharpness, multi_label) * logits).sum() - wanted)

    low, high = slope(1 / _HOTTEST), slope(1 / _COLDEST)
    if high - low < 1e-9:
        return 1.0
    if low >= 0 or high <= 0:
        return _HOTTEST if low >= 0 else _COLDEST
    from scipy import optimize  # Slow to import, and only a fit needs it.

    return float(1 / optimize.brentq(slope, 1 / _HOTTEST, 1 / _COLDEST, rtol=1e-5))


def _claims(
    probabilities: np.ndarray, targets: np.ndarray, multi_label: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities, and whether each came true: the top class's or, if multi-label, all."""
    positive = np.asarray(targets) > 0.5
    if multi_label:
        return probabilities.ravel(), positive.ravel()
    top = np.arange(len(positive)), probabilities.argmax(axis=1)
    return probabilities[top], positive[top]


def reliability_bins(
    probabilities: np.ndarray, targets: np.ndarray, multi_label: bool, count: int = _BINS
) -> list[Bin]:
    """Sort answers into `count` equally wide bins of confidence, and drop the empty ones."""
    claimed, true = _claims(probabilities, targets, multi_label)
    bins = np.minimum((claimed * count).astype(int), count - 1)
    totals, sums, right = (np.bincount(bins, weights) for weights in (None, claimed, true))
    return [
        Bin(float(sums[at] / totals[at]), int(right[at]), int(totals[at]))
        for at in np.flatnonzero(totals)
    ]


def calibration_error(probabilities: np.ndarray, targets: np.ndarray, multi_label: bool) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy in 15 bins."""
    bins = reliability_bins(probabilities, targets, multi_label)
    return sum(abs(b.confidence * b.total - b.right) for b in bins) / sum(b.total for b in bins)


def confidence_cuts(confidence: np.ndarray, right: np.ndarray) -> list[Cut]:
    """What is left if answers under a threshold go to a person. Both arrays are [N]."""
    return [
        Cut(cut, int(right[confidence >= cut].sum()), int((confidence >= cut).sum()))
        for cut in _CUTS
    ]
