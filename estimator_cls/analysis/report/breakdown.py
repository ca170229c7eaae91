"""Where a model goes wrong: by class, by pair of classes, and image by image."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from estimator_cls.data.images.pictures import data_url
from estimator_cls.data.index import Example
from estimator_cls.data.sampling import spread
from estimator_cls.metrics.intervals import share_interval
from estimator_cls.metrics.scores import ClassScores, Scores, commonest_mistakes
from estimator_cls.training.stored_answers import SplitAnswers

__all__ = ["class_rows", "confident_mistakes", "confusion_of", "located_answers"]

_MOST_CLASSES = 16
_RIGHT, _WRONG = np.array([29, 78, 216]), np.array([220, 38, 38])


class ClassRow(NamedTuple):
    """One row of the report's table of classes."""

    name: str
    scores: ClassScores
    recall_interval: tuple[float, float]
    threshold: float


class Confusion(NamedTuple):
    """The confusion matrix, as the report shows it."""

    # All the classes or, of many, the most confused.
    names: list[str]
    # True classes down, predicted ones across.
    counts: list[list[int]]
    totals: list[int]
    # The mistakes from the commonest on, as the true class, the predicted one and a count.
    pairs: list[tuple[str, str, int]]
    # If `names` leaves some out, the whole matrix as a picture with a pixel for each cell.
    overview: str


class Answer(NamedTuple):
    """An image, the classes that it was given, how sure the model was, and where it pointed."""

    example: Example
    predicted: list[str]
    confidence: float
    peak: np.ndarray | None


def class_rows(scores: Scores, names: Sequence[str]) -> list[ClassRow]:
    """List the classes with the weakest first, and those without images last."""
    intervals = (
        share_interval(said[true], scores.objects[true])
        for true, said in zip(scores.targets.T, scores.predicted.T, strict=True)
    )
    thresholds = np.full(len(names), scores.rule.thresholds)
    rows = map(ClassRow, names, scores.per_class(), intervals, thresholds)
    return sorted(rows, key=lambda row: row.scores.f1 if row.scores.examples else math.inf)


def _overview(counts: np.ndarray) -> str:
    shares = (counts / counts.sum(axis=1, keepdims=True).clip(1)).astype(np.float32)
    # Even one mistake in a large class must show.
    ink = np.where(counts > 0, 0.3 + 0.7 * shares, 0)[..., None]
    colours = np.where(np.eye(len(counts), dtype=bool)[..., None], _RIGHT, _WRONG)
    return data_url(Image.fromarray((255 + ink * (colours - 255)).astype(np.uint8)), lossless=True)


def confusion_of(scores: Scores, names: Sequence[str]) -> Confusion:
    """Prepare the confusion matrix of single-label answers."""
    counts = scores.confusion_matrix()
    wrong = commonest_mistakes(counts)
    shown = list(range(len(names)))
    if many := len(names) > _MOST_CLASSES:
        # In this order, classes that are taken for each other lie side by side.
        shown = list(dict.fromkeys(c for pair in wrong for c in pair))[:_MOST_CLASSES]
    return Confusion(
        [names[c] for c in shown],
        counts[np.ix_(shown, shown)].tolist(),
        counts[shown].sum(axis=1).tolist(),
        [(names[true], names[said], int(counts[true, said])) for true, said in wrong],
        _overview(counts) if many else "",
    )


def confident_mistakes(answers: SplitAnswers, names: Sequence[str], most: int) -> list[Answer]:
    """List up to `most` wrong answers, the surest first."""
    scores = answers.scores
    wrong, confidence = np.flatnonzero(~scores.right), scores.confidence()
    if scores.rule.task.multi_label:  # That of the worst decision, not of the least sure one.
        confidence = (scores.support() * (scores.predicted != scores.targets)).max(axis=1)
    return [
        _answer(answers, names, at, confidence[at])
        for at in wrong[np.argsort(-confidence[wrong], kind="stable")][:most]
    ]


def located_answers(answers: SplitAnswers, names: Sequence[str], most: int) -> list[Answer]:
    """Pick up to `most` right answers with a peak, from the surest to the least sure.

    They are of a target's positive classes, or without one, of any but the commonest.
    """
    scores = answers.scores
    if scores.peaks is None:
        return []
    others = np.arange(len(names)) != scores.targets.sum(axis=0).argmax()
    sought = list(scores.rule.positives) or others
    confidence = scores.confidence()
    found = np.flatnonzero(scores.right & scores.predicted[:, sought].any(axis=1))
    found = found[np.argsort(-confidence[found], kind="stable")]
    return [_answer(answers, names, at, confidence[at]) for at in found[spread(len(found), most)]]


def _answer(answers: SplitAnswers, names: Sequence[str], at: int, confidence: float) -> Answer:
    examples, scores = answers
    predicted = list(itertools.compress(names, scores.predicted[at]))
    peak = None if scores.peaks is None else scores.peaks[at]
    return Answer(examples[at], predicted, confidence, peak)
