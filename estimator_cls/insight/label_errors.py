"""Asks, for each image, what a classifier fitted on all the other images would call it.

The classifier is a ridge regression on the features. Its leave-one-out answers have a closed form,
which needs only a features-by-features matrix, and which wrong labels sway little.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from estimator_cls.data.index import Example
from estimator_cls.data.sampling import spread, targets_of
from estimator_cls.metrics.calibration import fit_temperature, to_probabilities

__all__ = ["Features", "Opinion", "second_opinions"]

# From positions to their [N, D] features, which may be on disk.
Features = Callable[[np.ndarray], np.ndarray]

_BLOCK = 2048
# In units of one example's squared length.
_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
# Brings answers near 0 and 1 to the size of logits, before the temperature is fitted.
_GAIN = 10.0
# Of an image's several labels, one is often a close call, so only a sure dissent counts.
_SURE = 0.9


class Opinion(NamedTuple):
    """What a classifier that has not seen an image makes of its labels."""

    # The given ones, unless others are likelier.
    labels: tuple[int, ...]
    # The doubt in the given labels, from 0 to 1.
    score: float


class _Ridge:
    def __init__(
        self, features: Features, examples: Sequence[Example], used: np.ndarray, classes: int
    ) -> None:
        self._features, self._examples, self._classes = features, examples, classes
        sample = features(used[spread(len(used), 2 * _BLOCK)]).astype(np.float64)
        self._centre = sample.mean(axis=0)
        self._length = math.sqrt(sample.var(axis=0).sum()) or 1.0
        # Unweighted, a large class would claim every image of a small one.
        sizes = Counter(label for at in used for label in examples[at].labels)
        rarest = [min((sizes[c] or 1 for c in e.labels), default=len(used)) for e in examples]
        self._weights = np.array(rarest, float) ** -0.5
        self._weights /= self._weights[used].mean()

        width = len(self._centre) + 1
        gram, moments = np.zeros((width, width)), np.zeros((width, classes))
        for block in np.array_split(used, math.ceil(len(used) / _BLOCK)):
            inputs = self._inputs(block)
            weighted = inputs.T * self._weights[block]
            gram += weighted @ inputs
            moments += weighted @ self.targets(block)
        self._spectrum, self._axes = np.linalg.eigh(gram)
        self._moments = self._axes.T @ moments

    def _inputs(self, positions: np.ndarray) -> np.ndarray:
        standard = (self._features(positions) - self._centre) / self._length
        return np.column_stack([standard, np.ones(len(positions))])

    def targets(self, positions: np.ndarray) -> np.ndarray:
        return targets_of([self._examples[at] for at in positions], self._classes)

    def left_out(self, positions: np.ndarray, penalties: Sequence[float]) -> list[np.ndarray]:
        """For each penalty, what the fit would answer for used examples had it not seen them."""
        turned, targets, answers = self._inputs(positions) @ self._axes, self.targets(positions), []
        for penalty in penalties:
            shrunk = turned / (self._spectrum + penalty)
            leverage = ((shrunk * turned).sum(axis=1) * self._weights[positions])[:, None]
            answers.append((shrunk @ self._moments - leverage * targets) / (1 - leverage))
        return answers


def _opinions(probabilities: np.ndarray, given: np.ndarray, multi_label: bool) -> list[Opinion]:
    if multi_label:
        doubts = np.abs(probabilities - given)
        scores, suggested = doubts.max(axis=1), (given > 0.5) ^ (doubts > _SURE)
    else:
        rivals = np.where(given > 0.5, -1, probabilities)
        scores = (1 + rivals.max(axis=1) - (probabilities * given).sum(axis=1)) / 2
        chosen = np.where(scores > 0.5, rivals.argmax(axis=1), given.argmax(axis=1))
        suggested = chosen[:, None] == np.arange(given.shape[1])
    labels = [tuple(np.flatnonzero(row).tolist()) for row in suggested]
    return list(map(Opinion, labels, scores.tolist()))


def second_opinions(
    features: Features,
    examples: Sequence[Example],
    copies: Sequence[Sequence[int]],
    classes: int,
    multi_label: bool,
) -> list[Opinion]:
    """Judge each example's labels. Only one of each group of `copies` is fitted on."""
    stand_in = np.arange(len(examples))
    for group in copies:
        stand_in[list(group)] = group[0]
    used = np.unique(stand_in)
    ridge = _Ridge(features, examples, used, classes)

    sample = used[spread(len(used), _BLOCK)]
    targets, tried = ridge.targets(sample), ridge.left_out(sample, _PENALTIES)
    best = int(np.argmin([np.square(answers - targets).sum() for answers in tried]))
    temperature = fit_temperature((tried[best] - 0.5) * _GAIN, targets, multi_label)

    opinions = []
    for block in np.array_split(np.arange(len(examples)), math.ceil(len(examples) / _BLOCK)):
        (answers,) = ridge.left_out(stand_in[block], [_PENALTIES[best]])
        probabilities = to_probabilities((answers - 0.5) * _GAIN / temperature, multi_label)
        opinions += _opinions(probabilities, ridge.targets(block), multi_label)
    return opinions
