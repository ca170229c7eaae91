"""What `compare` reports, and its forms: a sentence, tables, JSON and a page."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rich.console import RenderableType

from estimator_cls.data.index import Example
from estimator_cls.data.layout import some
from estimator_cls.errors import counted
from estimator_cls.metrics.criteria import Criterion
from estimator_cls.metrics.paired import Difference
from estimator_cls.metrics.registry import is_share, metric_title
from estimator_cls.support.results import Record, Result, framed
from estimator_cls.support.tables import table

__all__ = ["ChangedImage", "ClassChange", "ComparedModel", "ModelComparison"]

_FORMAT_VERSION = 2
_COLUMNS = ("old_recall", "new_recall", "old_precision", "new_precision")
_SHOWN_CLASSES, _SHOWN_IMAGES = 30, 120


@dataclass(frozen=True)
class ComparedModel:
    """One of the two models."""

    path: str
    step: int | None
    size_bytes: int
    # The median for one of the image files, decoding included.
    latency_ms: float


@dataclass(frozen=True)
class ClassChange:
    """One class's recall and precision, each as the old model's and the new one's."""

    examples: int
    recall: tuple[float | None, float | None]
    precision: tuple[float | None, float | None]
    # The paired test's verdict on the recall. Empty for a class that one model lacks.
    verdict: str


class ChangedImage(NamedTuple):
    """An image that just one model gets right, with each one's classes."""

    example: Example
    old: list[str]
    new: list[str]


def _units(metric: str) -> tuple[int, str, str]:
    """Give the factor, the format and the unit in which to show a change of a metric."""
    return (100, ".1f", " points") if is_share(metric) else (1, ".4f", "")


def _change_in_words(criterion: Criterion, where: str) -> str:
    change = criterion.difference
    scale, form, points = _units(change.metric)
    old, new = (f"{scale * value:{form}}{'%' * bool(points)}" for value in (change.old, change.new))
    price = ", as the price of the new target" * criterion.is_price
    return (
        f"{metric_title(change.metric)}{criterion.scope} went from {old} to {new}{where}{price}; "
        f"the 95% interval of the change is {scale * change.low:+{form}} to "
        f"{scale * change.high:+{form}}{points}."
    )


@dataclass(frozen=True, repr=False)
class ModelComparison(Result):
    """Two models on the same unseen images. `difference` has the metric that decides."""

    old: ComparedModel
    new: ComparedModel
    data: str
    split: str
    difference: Difference
    # How many images one of the models was trained or validated on.
    left_out: int
    per_class: dict[str, ClassChange]
    added_classes: list[str]
    dropped_classes: list[str]
    fixed: Sequence[ChangedImage] = field(repr=False)
    broken: Sequence[ChangedImage] = field(repr=False)
    # Every metric that took part, `difference` among them.
    criteria: Sequence[Criterion] = ()
    # In words, each target of the old model that the new one drops or weakens.
    lost_targets: Sequence[str] = ()
    # False if validation images had to stand in.
    unseen: bool = True

    @property
    def _gives_up_a_target(self) -> bool:
        """Whether targets decide, and the new model has lost one. No gain makes up for that."""
        return bool(self.lost_targets and self.criteria[0].positives)

    @property
    def verdict(self) -> str:
        """Whether the new model is "better" or "worse", or else "cannot tell"."""
        return "worse" if self._gives_up_a_target else self.difference.verdict

    def sentence(self) -> str:
        """Put the verdict in words, with its figures and what would settle it."""
        deciding = next(one for one in self.criteria if one.difference is self.difference)
        opening = {"cannot tell": "Cannot tell which is better"}.get(
            self.verdict, f"The new model is {self.verdict}"
        )
        if self._gives_up_a_target:
            opening += f", because it {self.lost_targets[0]}"
        kind = "unseen image" if self.unseen else "validation image"
        images = f" on {counted(self.difference.images, kind)}"
        others = [one for one in self.criteria if one is not deciding]
        others.sort(key=lambda one: one.positives != deciding.positives)
        parts = [f"{opening}.", _change_in_words(deciding, images)]
        parts += [_change_in_words(one, "") for one in others[:1]]
        if self.verdict == "cannot tell":
            scale, form, points = _units(self.difference.metric)
            gap = f"{scale * self.difference.gap:{form}}{points}"
            parts.append(
                f"About {self.difference.images_needed:,} images would settle a gap of {gap}."
            )
        return " ".join(parts)

    def notes(self) -> list[str]:
        """Say which images and classes the verdict does not cover."""
        notes = []
        if self.left_out:
            images = counted(self.left_out, "image")
            notes.append(f"Left out {images} that a model was trained or validated on.")
        if not self.unseen:
            notes.append(
                "No image is new to both models. These chose a model's step and thresholds, which "
                "flatters it, so the gate will need others."
            )
        notes += [f"The new model {loss}, which the gate refuses." for loss in self.lost_targets]
        for verb, names in (("adds", self.added_classes), ("drops", self.dropped_classes)):
            if names:
                notes.append(f"The new model {verb} {some(names)}, which the verdict leaves out.")
        return notes

    def class_rows(self) -> list[list[str]]:
        """Word each class's figures, with the largest fall in recall first."""

        def change(old: float | None, new: float | None) -> str:
            return " to ".join("-" if value is None else f"{value:.1%}" for value in (old, new))

        def fall(class_change: ClassChange) -> float:
            old, new = class_change.recall
            return -2 if old is None or new is None else new - old

        return [
            [
                name,
                f"{class_change.examples:,}",
                change(*class_change.recall),
                class_change.verdict,
                change(*class_change.precision),
            ]
            for name, class_change in sorted(self.per_class.items(), key=lambda row: fall(row[1]))
        ]

    def tables(self) -> Iterator[RenderableType]:
        """Yield the lines and tables that `compare` prints."""
        models = [
            [f"{word}: {model.path}", f"{model.size_bytes / 1e6:.1f}", f"{model.latency_ms:.1f}"]
            for word, model in (("Old", self.old), ("New", self.new))
        ]
        rows = self.class_rows()
        yield from (table(["Model", "Size, MB", "Latency, ms"], models), "")
        yield table(["Class", "Images", "Recall", "Verdict", "Precision"], rows[:_SHOWN_CLASSES])
        if len(rows) > _SHOWN_CLASSES:
            yield f"The page has all {len(rows):,} classes."
        yield from ("", *self.notes())
        changed = f"{len(self.fixed):,} fixed, {len(self.broken):,} broken"
        yield from (f"Images of {self.data} ({self.split}): {changed}.", self.sentence())

    def _headline(self) -> str:
        return self.sentence()

    def _records(self) -> Iterator[Record]:
        for name, class_change in self.per_class.items():
            figures = zip(_COLUMNS, (*class_change.recall, *class_change.precision), strict=True)
            yield {
                "class": name,
                "examples": class_change.examples,
                **dict(figures),
                "verdict": class_change.verdict,
            }

    def _repr_html_(self) -> str:
        return framed(self.html())

    def to_dict(self) -> dict[str, Any]:
        """Return what `compare --json` writes, which docs/retraining.md describes."""
        found, unsettled = self.difference, self.verdict == "cannot tell"
        return {
            "format_version": _FORMAT_VERSION,
            "verdict": self.verdict,
            "sentence": self.sentence(),
            "metric": found.metric,
            "old": {**dataclasses.asdict(self.old), "value": found.old},
            "new": {**dataclasses.asdict(self.new), "value": found.new},
            "difference": found.new - found.old,
            "interval": [found.low, found.high],
            "images_needed": found.images_needed if unsettled else None,
            "criteria": [
                {"metric": change.metric, "positives": list(positives), "is_price": is_price}
                | {"old": change.old, "new": change.new, "interval": [change.low, change.high]}
                | {"verdict": change.verdict}
                for change, positives, is_price in self.criteria
            ],
            "lost_targets": list(self.lost_targets),
            "unseen": self.unseen,
            "data": self.data,
            "split": self.split,
            "examples": found.images,
            "left_out": self.left_out,
            "added_classes": self.added_classes,
            "dropped_classes": self.dropped_classes,
            "per_class": {
                name: dataclasses.asdict(class_change)
                for name, class_change in self.per_class.items()
            },
            "fixed": [image.example.id for image in self.fixed],
            "broken": [image.example.id for image in self.broken],
        }

    def to_json(self, indent: int | None = None) -> str:
        """Return `to_dict` as JSON, on one line unless `indent` is given."""
        return json.dumps(self.to_dict(), indent=indent, allow_nan=False)

    def html(self) -> str:
        """Render a page with the images that were fixed and broken."""
        from estimator_cls.analysis.pages import render

        return render("comparison", result=self, most=_SHOWN_IMAGES)
