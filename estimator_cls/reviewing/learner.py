"""The quick model behind a review's suggestions, and the choice of what to label next."""

import functools
from collections.abc import Sequence

import numpy as np

from estimator_cls.data.sampling import spread
from estimator_cls.features.ridge import held_out_answers, platt_scaling
from estimator_cls.metrics.neighbours import unit_length
from estimator_cls.models.spec import standardisation
from estimator_cls.tasks import SINGLE_LABEL

__all__ = ["QuickModel", "points_of", "worth_labelling"]

# With these, a fit takes a fraction of a second on any number of photos.
_AXES, _SAMPLED = 512, 1500
# In units of one photo's squared length.
_PENALTY = 0.3
_CANDIDATES = 2000
# Of the similarity between photos of unit length, which falls to a third at this distance.
_REACH = 1.0


def points_of(readouts: Sequence[np.ndarray]) -> np.ndarray:
    """Join the photos' read-outs with equal weight, and keep their main axes."""
    parts = []
    for features in readouts:
        centre, scale = standardisation(features)
        parts.append(unit_length((features - centre) * scale))
    joined = np.hstack(parts) / np.float32(np.sqrt(len(parts)))
    sample = joined[spread(len(joined), _SAMPLED)]
    spectrum, turns = (part[..., -_AXES:] for part in np.linalg.eigh(sample @ sample.T))
    return np.asarray(joined @ (sample.T @ (turns / np.sqrt(spectrum.clip(1e-3)))), np.float32)


def _with_intercept(points: np.ndarray) -> np.ndarray:
    return np.column_stack([points, np.ones(len(points), np.float32)])


class QuickModel:
    """A ridge regression on labelled points. Those that share a group are held out together."""

    def __init__(
        self, points: np.ndarray, class_ids: np.ndarray, classes: int, groups: np.ndarray
    ) -> None:
        inputs, self._groups = _with_intercept(points), groups
        self._inputs, self._targets = inputs, np.eye(classes, dtype=np.float32)[class_ids]
        spectrum, self._axes = np.linalg.eigh(inputs.T @ inputs)
        self._inverse = 1 / (spectrum.clip(0) + _PENALTY)
        self._moments = self._axes.T @ (inputs.T @ self._targets)
        self._weights = self._axes @ (self._inverse[:, None] * self._moments)

    def answers(self, points: np.ndarray) -> np.ndarray:
        """Score each class for other points, from about 0 to about 1."""
        return np.asarray(_with_intercept(points) @ self._weights)

    def held_out(self, rows: np.ndarray) -> np.ndarray:
        """Give the `answers` for some of its own points, had it not seen their groups."""
        related = np.flatnonzero(np.isin(self._groups, self._groups[rows]))
        coordinates, targets = self._inputs[related] @ self._axes, self._targets[related]
        fit = self._inverse, self._moments
        answers = held_out_answers(coordinates, *fit, targets, self._groups[related])
        return np.asarray(answers[np.searchsorted(related, rows)])

    def probabilities(self, points: np.ndarray) -> np.ndarray:
        """Calibrate the `answers`."""
        gain, offsets = self._scaling
        return SINGLE_LABEL.probabilities(gain * self.answers(points) + offsets)

    @functools.cached_property
    def _scaling(self) -> tuple[float, np.ndarray]:
        rows = spread(len(self._targets), _SAMPLED)
        return platt_scaling(
            self.held_out(rows), self._targets[rows], np.ones(len(rows)), SINGLE_LABEL
        )


def worth_labelling(
    unlabelled: np.ndarray, labelled: np.ndarray, model: QuickModel | None, count: int
) -> np.ndarray:
    """Pick the positions of doubtful points that stand for many others, and lie far apart.

    Each pick is the point that most raises the others' similarity to their nearest label, where
    each counts by its doubt. With no model yet, that picks the middles of the largest clusters. It
    is Bae, Oliveira and Sutherland's uncertainty herding (arXiv 2412.20644).
    """
    dice = np.random.default_rng(len(labelled))
    positions = dice.permutation(len(unlabelled))[:_CANDIDATES]
    doubts = np.ones(len(positions), np.float32)
    if model:
        ranked = np.sort(model.probabilities(unlabelled[positions]), axis=1)
        doubts = (1 - ranked[:, -1] + ranked[:, -2]).astype(np.float32)
    points = unit_length(unlabelled[positions])

    def similarity(cosines: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp((2 * cosines - 2) / np.float32(_REACH**2)))

    similar = similarity(points @ points.T)
    covered = similarity((points @ unit_length(labelled).T).max(axis=1, initial=-1))
    picked: list[int] = []
    for _ in range(min(count, len(positions))):
        gains = (similar - covered).clip(0) @ doubts
        gains[picked] = -1
        picked.append(int(gains.argmax()))
        covered = np.maximum(covered, similar[picked[-1]])
    return np.asarray(positions[picked])
