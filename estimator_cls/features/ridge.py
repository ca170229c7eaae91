"""Ridge regression as a classifier, with what it would answer for images that it has not seen.

Both come in closed form from one eigendecomposition of the images' kernel matrix, so the work does
not grow with the width of the features. It grows with the cube of the images: keep them few.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from estimator_cls.tasks import Task

__all__ = [
    "PENALTIES",
    "HeldOutFit",
    "Labels",
    "Ridge",
    "RidgeFit",
    "held_out_answers",
    "platt_scaling",
]

# In units of one image's squared length.
PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
# How far a class's offset is expected to lie from the others', in logits.
_OFFSET_DEVIATION = 0.5
_GAINS = (0.1, 200.0)


@dataclass(frozen=True)
class Labels:
    """What is known of N images besides their features."""

    # [N, classes], with 1 at each label.
    targets: np.ndarray
    weights: np.ndarray
    # Images with the same number are held out together.
    groups: np.ndarray
    task: Task

    @property
    def judged(self) -> np.ndarray:
        """Which images can be got right when held out: their class is in another group too."""
        return self.task.learnable_when_held_out(self.targets, self.groups)


@dataclass(frozen=True)
class HeldOutFit:
    """How a way of fitting does on images that it has not seen."""

    # Each image's logits from the fit without its group.
    held_out: np.ndarray
    # Of the judged images: each one's weighted cross-entropy and group, and the error rate.
    losses: np.ndarray
    groups: np.ndarray
    error: float
    # That rate with all classes weighing the same, as a share of a blind guess's.
    unsolved: float
    # The part of that error rate that is put down to wrong labels, which no network would mend.
    label_noise: float

    @staticmethod
    def of(logits: np.ndarray, labels: Labels) -> "HeldOutFit":
        """Judge some held-out logits."""
        judged, task = labels.judged, labels.task
        targets, weights = labels.targets[judged], labels.weights[judged]
        losses = task.cross_entropy(logits[judged], targets) * weights
        error = task.error_rate(logits[judged], targets, weights)
        evenly = targets @ (1 / targets.sum(axis=0).clip(1))
        blind = task.blind_error_rate(np.eye(max(targets.shape[1], 2)))
        unsolved = task.error_rate(logits[judged], targets, evenly) / blind
        # Wrong labels fall on all images alike, and a fit's own mistakes on those that it doubts.
        doubts = task.cross_entropy(logits[judged], task.probabilities(logits[judged]))
        surer = np.argsort(doubts, kind="stable")[: len(doubts) // 2]
        sure_error = task.error_rate(logits[judged][surer], targets[surer], weights[surer])
        noise = min(sure_error, error / 2)  # A fit that only guesses errs in both halves too.
        return HeldOutFit(logits, losses, labels.groups[judged], error, unsolved, noise)

    @property
    def loss(self) -> float:
        """The mean held-out cross-entropy, which one image moves far less than the error."""
        return float(self.losses.mean()) if len(self.losses) else 0.0


@dataclass(frozen=True)
class RidgeFit(HeldOutFit):
    """A fit under one penalty. An image's logits are its kernel row times `dual`, plus `bias`."""

    penalty: float
    dual: np.ndarray
    bias: np.ndarray


def held_out_answers(
    coordinates: np.ndarray,
    inverse_spectrum: np.ndarray,
    moments: np.ndarray,
    targets: np.ndarray,
    groups: np.ndarray,
) -> np.ndarray:
    """Compute what a ridge regression would answer for some images, had it not seen their groups.

    Args:
        coordinates: The images' features along the main axes of all the images' features.
        inverse_spectrum: For each axis, 1 over its sum of squares plus the penalty.
        moments: The products of all the images' coordinates with their targets, as [axes, classes].
        targets: The images' targets. Scale both them and the coordinates to weigh an image.
        groups: Each image's group, all of which must be among these images.
    """
    shrunk = coordinates * inverse_spectrum
    residuals = targets - shrunk @ moments
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    for size in np.unique(sizes):
        members = order[starts[sizes == size, None] + np.arange(size)]
        # A group's held-out residuals need only its own block of the hat matrix.
        leverages = shrunk[members] @ coordinates[members].transpose(0, 2, 1)
        residuals[members] = np.linalg.solve(np.eye(size) - leverages, residuals[members])
    return np.asarray(targets - residuals)


class Ridge:
    """Weighted ridge regression on 0/1 targets. `kernel` has the products of centred features."""

    def __init__(self, kernel: np.ndarray, labels: Labels) -> None:
        self._labels, self._judged = labels, labels.judged
        self._unit = float(kernel.diagonal().mean()) or 1.0
        self._roots = np.sqrt(np.maximum(labels.weights, 1e-6, dtype=float))[:, None]
        self._mean = np.average(labels.targets, axis=0, weights=self._roots[:, 0] ** 2)
        # The added 1 is a constant feature, so the intercept is held out with the rest.
        weighted = (kernel.astype(float) / self._unit + 1) * self._roots * self._roots.T
        spectrum, self._axes = np.linalg.eigh(weighted)
        self._spectrum = spectrum.clip(0)  # Rounding makes the smallest negative.
        self._targets = (labels.targets - self._mean) * self._roots
        self._turned = self._axes.T @ self._targets

    def best(self, penalties: Sequence[float] = PENALTIES) -> RidgeFit:
        """Fit under the penalty with the least held-out loss; of equals, the strongest."""
        return min(map(self.fit, sorted(penalties, reverse=True)), key=lambda fit: fit.loss)

    def fit(self, penalty: float) -> RidgeFit:
        """Fit under one penalty, scaled so that the held-out answers are calibrated logits."""
        labels, judged = self._labels, self._judged
        inverse, lengths = 1 / (self._spectrum + penalty), np.sqrt(self._spectrum)
        dual = self._axes @ (inverse[:, None] * self._turned)
        coordinates, moments = self._axes * lengths, lengths[:, None] * self._turned
        answers = held_out_answers(coordinates, inverse, moments, self._targets, labels.groups)
        answers = answers / self._roots + self._mean - 0.5
        targets, weights = labels.targets[judged], labels.weights[judged]
        gain, offsets = platt_scaling(answers[judged], targets, weights, labels.task)
        logits, dual = gain * answers + offsets, gain * dual * self._roots
        return RidgeFit(
            **vars(HeldOutFit.of(logits, labels)),
            penalty=penalty,
            dual=dual / self._unit,
            bias=dual.sum(axis=0) + gain * (self._mean - 0.5) + offsets,
        )


def platt_scaling(
    answers: np.ndarray, targets: np.ndarray, weights: np.ndarray, task: Task
) -> tuple[float, np.ndarray]:
    """Find the gain and each class's offset under which `answers` are the likeliest logits.

    Least squares pulls a rare class's answers toward 0, which the offsets make up for.
    """
    from scipy import optimize  # Slow to import, and only a fit needs it.

    count, classes = targets.shape
    # No finite gain would suit answers that are all right.
    doubt = 1 / (count + 2)
    targets = targets * (1 - doubt) + doubt * (targets.mean() if count else 0)

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        gain, shared, offsets = np.exp(values[0]), values[1], values[2:]
        logits = gain * answers + shared + offsets
        losses = task.cross_entropy(logits, targets)
        slopes = (task.probabilities(logits) - targets) * weights[:, None]
        pull = offsets / _OFFSET_DEVIATION**2
        gradient = [gain * (slopes * answers).sum(), slopes.sum(), *(slopes.sum(axis=0) + pull)]
        return losses @ weights + offsets @ pull / 2, np.array(gradient)

    start = np.r_[2.0, np.zeros(classes + 1)]
    bounds = [np.log(_GAINS), *[(None, None)] * (classes + 1)]
    found = optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds, tol=1e-6).x
    return float(np.exp(found[0])), found[1] + found[2:]
