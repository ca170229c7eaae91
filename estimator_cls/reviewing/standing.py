"""How a review stands at one moment: its answers, their model, and how good that is."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from estimator_cls.data.sampling import spread
from estimator_cls.data.splits import connected_groups
from estimator_cls.metrics.intervals import share_interval, shots_per_object
from estimator_cls.reviewing.embedding import Embedded
from estimator_cls.reviewing.label_table import Row
from estimator_cls.reviewing.learner import QuickModel
from estimator_cls.reviewing.photos import Photo

__all__ = ["Accuracy", "Standing"]

# Of photos in the fair sample: the fewest that give a figure, or a trend, and the most scored.
_FEWEST_SCORED, _FEWEST_FOR_TREND, _MOST_SCORED = 5, 20, 1000
# Doubling the labels is worth the work if it gains this much accuracy.
_WORTHWHILE_GAIN = 0.03


class Accuracy(NamedTuple):
    """The quick model's held-out accuracy on photos that the page did not choose."""

    value: float
    interval: tuple[float, float]
    photos: int
    with_half: float
    # Whether more labels still help. None if these photos cannot tell.
    is_rising: bool | None


class Standing:
    """The photos' rows. Photos go by their positions, and `embedded` covers the first ones."""

    def __init__(
        self, photos: Sequence[Photo], rows: Mapping[str, Row], embedded: Embedded
    ) -> None:
        self.photos, self.embedded = photos, embedded
        self.rows = [rows.get(photo.example.id, photo.blank_row) for photo in photos]
        self.answers = [row.answer for row in self.rows]
        self.class_sizes = Counter(answer.label for answer in self.answers if answer.label)
        self.ready = len(embedded.points)
        self.labelled = [at for at in range(self.ready) if self.answers[at].label]
        # Suggestions that rested on the test split's labels would carry those into training.
        self.learnt = np.array([at for at in self.labelled if self.rows[at].split != "test"], int)
        self.classes = sorted({self.answers[at].label for at in self.learnt})
        numbers = {name: number for number, name in enumerate(self.classes)}
        self._class_ids = np.array([numbers[self.answers[at].label] for at in self.learnt], int)

    @functools.cached_property
    def _objects(self) -> np.ndarray:
        """Number the learnt photos, with one number for those that show one object."""
        links, firsts = [], dict[object, int]()
        for row, at in enumerate(self.learnt.tolist()):
            names = (
                self.embedded.objects[at],
                self.photos[at].example.digest,
                self.answers[at].group,
            )
            named = (name for name in enumerate(names) if name[1] != "")
            links += [(row, firsts.setdefault(name, row)) for name in named]
        return connected_groups(len(self.learnt), links)

    def _fitted(self, rows: np.ndarray) -> QuickModel:
        points, class_ids = self.embedded.points[self.learnt[rows]], self._class_ids[rows]
        return QuickModel(points, class_ids, len(self.classes), self._objects[rows])

    @functools.cached_property
    def model(self) -> QuickModel | None:
        """The fit on all the labels, once there are two classes."""
        return self._fitted(np.arange(len(self.learnt))) if len(self.classes) > 1 else None

    @functools.cached_property
    def accuracy(self) -> Accuracy | None:
        """Score the photos that came labelled or were drawn at random, each held out in turn.

        If the data has a validation split, only that counts. A review may have chosen the rest.
        """
        rows = [self.rows[at] for at in self.learnt]
        has_val = any((row.pick, row.split) == ("data", "val") for row in rows)
        fair = np.flatnonzero(
            [
                row.pick == "random" or (row.pick == "data" and (row.split == "val") == has_val)
                for row in rows
            ]
        )
        if not self.model or len(fair) < _FEWEST_SCORED:
            return None
        fair = fair[spread(len(fair), _MOST_SCORED)]
        objects, truth = self._objects[fair], self._class_ids[fair]
        right = self.model.held_out(fair).argmax(axis=1) == truth

        half = np.flatnonzero(self._objects % 2 == 0)
        smaller, is_in_half = self._fitted(half), np.isin(fair, half)
        answers = smaller.answers(self.embedded.points[self.learnt[fair]])
        answers[is_in_half] = smaller.held_out(np.searchsorted(half, fair[is_in_half]))
        right_with_half = answers.argmax(axis=1) == truth

        gains = right.astype(float) - right_with_half
        trials = len(fair) / shots_per_object(objects)
        # Even if no answer has changed, the next photo's might.
        error = np.sqrt((gains.var() + 1 / trials) / trials)
        is_rising = None
        if trials >= _FEWEST_FOR_TREND and gains.mean() + error < _WORTHWHILE_GAIN:
            is_rising = False
        elif trials >= _FEWEST_FOR_TREND and gains.mean() > error:
            is_rising = True
        interval = share_interval(right, objects)
        value, with_half = float(right.mean()), float(right_with_half.mean())
        return Accuracy(value, interval, len(fair), with_half, is_rising)
