"""What the page asks next: which photos to label, and which suggestions to accept at once."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from estimator_cls.metrics.neighbours import unit_length
from estimator_cls.reviewing.learner import worth_labelling
from estimator_cls.reviewing.standing import Standing

__all__ = ["GRID_SIZE", "Question", "to_accept", "to_browse", "to_label"]

GRID_SIZE = 24
# The model is fitted again after these, and the photos that were drawn at random beside them.
_CHOSEN_AT_ONCE = 4
# The random sample keeps pace with the other answers, however quickly those come, up to this size.
_AMPLE_SAMPLE, _MOST_DRAWN_AT_ONCE = 100, 5
# With fewer labels, the model's doubts say little.
_FEWEST_FOR_DOUBTS = 20
# With fewer, a photo is shown among its look-alikes.
_FEWEST_FOR_ONE_PHOTO, _LOOK_ALIKES = 60, 6
_CONFIDENT, _FEWEST_TO_BE_CONFIDENT = 0.9, 3
_RANKED_CLASSES = 5


class Question(NamedTuple):
    """Some photos, by their positions, and what the page has to say of them."""

    # The page words each kind.
    kind: str
    photos: Sequence[int]
    # How many of the first photos an answer is about, until the person picks others.
    selected: int = 1
    # Classes with their probabilities. The first is the suggestion.
    likely: Sequence[tuple[str, float]] = ()


def _unanswered(standing: Standing, skipped: Collection[int], is_random: bool) -> np.ndarray:
    """List the open photos of one kind. A random one has no suggestion, and needs no features."""
    photos = standing.photos if is_random else standing.photos[: standing.ready]
    return np.array(
        [
            at
            for at, photo in enumerate(photos)
            if photo.is_random == is_random and not (standing.answers[at].source or at in skipped)
        ],
        int,
    )


def _likely(standing: Standing, at: int) -> list[tuple[str, float]]:
    assert standing.model
    (probabilities,) = standing.model.probabilities(standing.embedded.points[[at]])
    ranked = np.argsort(-probabilities)[:_RANKED_CLASSES]
    return [(standing.classes[number], float(probabilities[number])) for number in ranked]


def _drawn(standing: Standing, skipped: Collection[int], fewest: int) -> list[Question]:
    """Ask about the next photos of the random sample, with no suggestion to sway the answer."""
    picks = Counter(row.pick for row in standing.rows if row.answer.source)
    due = min(picks["page"] // _CHOSEN_AT_ONCE, _AMPLE_SAMPLE) - picks["random"]
    drawn = _unanswered(standing, skipped, is_random=True).tolist()
    drawn.sort(key=lambda at: standing.photos[at].example.digest)
    return [Question("random", [at]) for at in drawn[: min(max(due, fewest), _MOST_DRAWN_AT_ONCE)]]


def to_label(standing: Standing, skipped: Collection[int] = ()) -> list[Question]:
    """Ask about a few doubtful and varied photos, and about the random sample."""
    points, free = standing.embedded.points, _unanswered(standing, skipped, is_random=False)
    # Photos like those that were left out or skipped are not worth asking about either.
    shown = [at for at in range(standing.ready) if standing.answers[at].source or at in skipped]
    model = standing.model if len(standing.learnt) >= _FEWEST_FOR_DOUBTS else None
    questions = []
    for at in free[worth_labelling(points[free], points[shown], model, _CHOSEN_AT_ONCE)].tolist():
        likely = _likely(standing, at) if model else []
        if len(standing.learnt) < _FEWEST_FOR_ONE_PHOTO:
            others = free[free != at]
            nearest = others[np.argsort(-unit_length(points[others]) @ points[at])[:_LOOK_ALIKES]]
            questions.append(Question("cluster", [at, *nearest.tolist()], likely=likely))
        else:
            questions.append(Question("doubtful", [at], likely=likely))
    is_last = not questions and standing.ready == len(standing.photos)
    return questions + _drawn(standing, skipped, _MOST_DRAWN_AT_ONCE if is_last else 1)


def to_accept(standing: Standing, skipped: Collection[int] = ()) -> list[Question]:
    """Offer a grid of the class that has the most confident suggestions, the surest first."""
    free = _unanswered(standing, skipped, is_random=False)
    if not (standing.model and len(free)):
        return []
    probabilities = standing.model.probabilities(standing.embedded.points[free])
    class_ids, confidences = probabilities.argmax(axis=1), probabilities.max(axis=1)
    sizes = np.array([standing.class_sizes[name] for name in standing.classes])
    are_confident = (confidences >= _CONFIDENT) & (sizes[class_ids] >= _FEWEST_TO_BE_CONFIDENT)
    if not are_confident.any():
        return []
    commonest = int(np.bincount(class_ids[are_confident]).argmax())
    rows = np.flatnonzero(are_confident & (class_ids == commonest))
    rows = rows[np.argsort(-confidences[rows])][:GRID_SIZE]
    likely = [(standing.classes[commonest], float(confidences[rows].min()))]
    return [Question("grid", free[rows].tolist(), len(rows), likely), *_drawn(standing, skipped, 0)]


def to_browse(standing: Standing, skipped: Collection[int], label: str) -> list[Question]:
    """Show the photos that have a label, or for "" those that are left out."""
    photos = [
        at
        for at, answer in enumerate(standing.answers)
        if answer.source and answer.label == label and at not in skipped
    ]
    return [Question("browse", photos[:GRID_SIZE], selected=0)] if photos else []
