"""Two models on the same images: those that have shaped neither, in the classes of both."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from estimator_cls.data.image_records import content_hash, seen_by
from estimator_cls.data.index import Example
from estimator_cls.data.layout import some
from estimator_cls.errors import InputError, counted
from estimator_cls.metrics.scores import Scores
from estimator_cls.predictors.interface import Predictor
from estimator_cls.predictors.labelled import score_examples
from estimator_cls.runs.model_paths import StoredModel
from estimator_cls.tasks import Task

__all__ = ["Paired", "Unseen", "paired_with", "unseen_by", "within_classes"]


class Unseen(NamedTuple):
    """The examples that have shaped none of some models."""

    examples: list[Example]
    # How many were left out because a model learnt from them.
    trained: int
    # The others that were left out: they chose a model's step and thresholds.
    validated: list[Example]
    # The models that do not say what they learnt from.
    unrecorded: list[StoredModel]

    @property
    def note(self) -> str:
        """Say what was left out, and what could not be known. Empty if there is nothing to say."""
        counts = {"training image": self.trained, "validation image": len(self.validated)}
        notes = [f"{counted(count, kind)} left out" for kind, count in counts.items() if count]
        notes += [f"{model.path} has no record of its training images" for model in self.unrecorded]
        return "; ".join(notes)


class Paired(NamedTuple):
    """Two models' scores, with the same rows and the same columns."""

    examples: Sequence[Example]
    class_names: tuple[str, ...]
    old: Scores
    new: Scores


def unseen_by(models: Sequence[StoredModel], examples: Sequence[Example]) -> Unseen:
    """Leave out every example whose file one of the models was trained or validated on."""
    records = [seen_by(model, examples) for model in models]
    trained = set[str]().union(*(seen.trained for seen in records if seen))
    validated = set[str]().union(*(seen.validated for seen in records if seen))
    untrained = [example for example in examples if content_hash(example) not in trained]
    return Unseen(
        [example for example in untrained if content_hash(example) not in validated],
        len(examples) - len(untrained),
        [example for example in untrained if content_hash(example) in validated],
        [model for model, seen in zip(models, records, strict=True) if seen is None],
    )


def within_classes(
    examples: Sequence[Example], class_names: Sequence[str], task: Task
) -> dict[int, Example]:
    """Remove the labels of other classes, and return the examples that remain by their positions.

    A single-label example of another class is left out.
    """
    known, kept = set(class_names), {}
    for at, example in enumerate(examples):
        labels = tuple(name for name in example.label_names if name in known)
        if labels or task.multi_label:
            kept[at] = dataclasses.replace(example, label_names=labels)
    return kept


def paired_with(
    old: Predictor,
    new: Scores,
    new_names: Sequence[str],
    examples: Sequence[Example],
    known: Mapping[str, np.ndarray] | None = None,
) -> Paired:
    """Score `old` beside `new`'s scores of the examples. An answer of an added class is wrong.

    `known` has probabilities that `old` gave earlier, by digest.
    """
    if old.rule.task != new.rule.task:
        raise InputError("Only one of the two models is multi-label. Give two of a kind.")
    shared = tuple(filter(set(old.class_names).__contains__, new_names))
    kept = within_classes(examples, shared, new.rule.task)
    if not any(example.label_names for example in kept.values()):
        raise InputError(
            f"No image is of a class that both models have ({some(shared) or 'there is none'})."
        )
    chosen = list(kept.values())
    old_columns = {name: column for column, name in enumerate(old.class_names)}
    new_columns = {name: column for column, name in enumerate(new_names)}
    scores = score_examples(old, chosen, "Scoring the older model", known=known)
    return Paired(
        [examples[at] for at in kept],
        shared,
        scores.subset(np.arange(len(chosen)), [old_columns[name] for name in shared]),
        new.subset(np.array(list(kept)), [new_columns[name] for name in shared]),
    )
