"""Asks, for each image, what a classifier fitted on all the other images would call it.

The classifier is a ridge regression on the features. Its leave-one-out answers have a closed form,
which needs only a features-by-features matrix. It is then fitted again on labels that were softened
where it doubted them, so that one wrong label does not vouch for another.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from estimator_cls.data.index import Example
from estimator_cls.data.sampling import spread, targets_of
from estimator_cls.features.ridge import PENALTIES, held_out_answers, platt_scaling
from estimator_cls.metrics.calibration import fit_temperature
from estimator_cls.models.spec import standardisation
from estimator_cls.tasks import SINGLE_LABEL, Task

__all__ = ["Features", "Opinion", "second_opinions"]

# From positions to their [N, D] features, which may be on disk.
Features = Callable[[np.ndarray], np.ndarray]

_BLOCK = 2048
# Wrong labels may call for a stronger penalty than training tries.
_PENALTIES = (*PENALTIES, 10.0)
# Brings answers near 0 and 1 to the size of logits, before the temperature is fitted.
_GAIN = 10.0
# Of an image's several labels, one is often a close call, so only a sure dissent counts.
_SURE = 0.9
# Wider features are reduced to this many main axes of a sample.
_AXES = 1024
# How often labels are softened, and the share of wrong ones that this expects.
_ROUNDS, _EXPECTED_NOISE = 2, 0.05


class Opinion(NamedTuple):
    """What a classifier that has not seen an image makes of its labels."""

    # The given ones, unless others are likelier.
    labels: tuple[int, ...]
    # The doubt in the given labels, from 0 to 1.
    score: float
    # The probability of `labels`.
    probability: float


class _BlockwiseFit:
    """A fit on the `used` examples, under the penalty that suits a sample of them best.

    It reads their features a block at a time, so its memory does not grow with their number.
    """

    def __init__(
        self, features: Features, examples: Sequence[Example], used: np.ndarray, classes: int
    ) -> None:
        self._features, self._examples, self._classes = features, examples, classes
        self._blocks = np.array_split(used, math.ceil(len(used) / _BLOCK))
        self.sample = used[spread(len(used), _BLOCK)]
        seen = features(self.sample)
        self._centre, self._scale = standardisation(seen)
        seen = (seen - self._centre) * self._scale
        self._length = math.sqrt(seen.var(axis=0).sum()) or 1.0
        self._basis = None
        if seen.shape[1] > _AXES:
            spectrum, turns = (part[..., -_AXES:] for part in np.linalg.eigh(seen @ seen.T))
            self._basis = seen.T @ (turns / np.sqrt(spectrum.clip(1e-3 * self._length**2)))
        # Unweighted, a large class would claim every image of a small one.
        sizes = Counter(label for at in used for label in examples[at].labels)
        rarest = [min((sizes[c] or 1 for c in e.labels), default=len(used)) for e in examples]
        self._weights = np.array(rarest, float) ** -0.5
        self._weights /= self._weights[used].mean()

        gram, moments = np.zeros((1, 1)), np.zeros((1, 1))
        for block in self._blocks:
            inputs = self._inputs(block)
            weighted = inputs.T * self._weights[block]
            gram, moments = gram + weighted @ inputs, moments + weighted @ self.targets(block)
        self._spectrum, self._axes = np.linalg.eigh(gram)
        # For each round: the fit's moments, and the gain and offsets that make its answers logits.
        self._moments = [self._axes.T @ moments]
        self._scalings: list[tuple[float, np.ndarray]] = []
        turned, targets = self._inputs(self.sample) @ self._axes, self.targets(self.sample)
        errors = {}
        for self._penalty in _PENALTIES:
            errors[self._penalty] = np.square(self._answers(self.sample, turned)[0] - targets).sum()
        self.error, self._penalty = min((error, penalty) for penalty, error in errors.items())

    def _inputs(self, positions: np.ndarray) -> np.ndarray:
        standard = (self._features(positions) - self._centre) * self._scale / self._length
        reduced = standard if self._basis is None else standard @ self._basis
        return np.column_stack([reduced, np.ones(len(positions))])

    def targets(self, positions: np.ndarray) -> np.ndarray:
        return targets_of([self._examples[at] for at in positions], self._classes)

    def _answers(self, positions: np.ndarray, turned: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The last round's leave-one-out answers, and the newest softening of the labels."""
        inverse, roots = 1 / (self._spectrum + self._penalty), self._weights[positions, None] ** 0.5
        alone = np.arange(len(positions))
        soft = given = self.targets(positions)
        for at, moments in enumerate(self._moments):
            answers = (
                held_out_answers(turned * roots, inverse, moments, soft * roots, alone) / roots
            )
            if at < len(self._scalings):
                gain, offsets = self._scalings[at]
                likelihoods = np.where(given, 1, _EXPECTED_NOISE / (self._classes - 1))
                soft = SINGLE_LABEL.probabilities(gain * answers + offsets + np.log(likelihoods))
        return answers, soft

    def left_out(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the fit would answer for used examples had it not seen them, and their targets."""
        return self._answers(positions, self._inputs(positions) @ self._axes)

    def scaling(self) -> tuple[float, np.ndarray]:
        """Find the gain and the offsets that make single-label answers calibrated logits."""
        answers, targets = self.left_out(self.sample)
        return platt_scaling(answers, targets, self._weights[self.sample], SINGLE_LABEL)

    def soften(self) -> None:
        """Fit again, on each class's probability given both the image and its label."""
        self._scalings.append(self.scaling())
        moments = np.zeros_like(self._moments[0])
        for block in self._blocks:
            turned = self._inputs(block) @ self._axes
            moments += (turned.T * self._weights[block]) @ self._answers(block, turned)[1]
        self._moments.append(moments)


def _opinions(probabilities: np.ndarray, given: np.ndarray, task: Task) -> list[Opinion]:
    if task.multi_label:
        doubts = np.abs(probabilities - given)
        scores, suggested = doubts.max(axis=1), (given > 0.5) ^ (doubts > _SURE)
    else:
        of_given = (probabilities * given).sum(axis=1)
        likelier = probabilities.max(axis=1) > of_given
        chosen = np.where(likelier, probabilities.argmax(axis=1), given.argmax(axis=1))
        scores, suggested = 1 - of_given, chosen[:, None] == np.arange(given.shape[1])
    labels = [tuple(np.flatnonzero(row).tolist()) for row in suggested]
    sureness = task.confidence(probabilities, suggested)
    return list(map(Opinion, labels, scores.tolist(), sureness.tolist()))


def second_opinions(
    readouts: Sequence[Features],
    examples: Sequence[Example],
    copies: Sequence[Sequence[int]],
    classes: int,
    task: Task,
) -> list[Opinion]:
    """Judge each example's labels, on those of the `readouts` that predict the labels best.

    Only one of each group of `copies` is fitted on.
    """
    stand_in = np.arange(len(examples))
    for group in copies:
        stand_in[list(group)] = group[0]
    used = np.unique(stand_in)
    fits = (_BlockwiseFit(features, examples, used, classes) for features in readouts)
    ridge = min(fits, key=lambda fit: fit.error)
    if task.multi_label:
        answers, targets = ridge.left_out(ridge.sample)
        gain = _GAIN / fit_temperature((answers - 0.5) * _GAIN, targets, task)
        offsets = np.array(-gain / 2)
    else:
        for _ in range(_ROUNDS):
            ridge.soften()
        gain, offsets = ridge.scaling()

    opinions = []
    for block in np.array_split(np.arange(len(examples)), math.ceil(len(examples) / _BLOCK)):
        logits = gain * ridge.left_out(stand_in[block])[0] + offsets
        probabilities = task.probabilities(logits)
        opinions += _opinions(probabilities, ridge.targets(block), task)
    return opinions
