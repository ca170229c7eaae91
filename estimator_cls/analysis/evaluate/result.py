"""What `evaluate` reports, and its forms: JSON, tables and TensorBoard summaries."""

import dataclasses
import html
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from rich.console import RenderableType

from estimator_cls.metrics.registry import METRICS, shown_metric
from estimator_cls.metrics.scores import ClassScores, commonest_mistakes
from estimator_cls.support.results import Record, Result, html_table
from estimator_cls.support.tables import table

__all__ = ["OWN_FIELDS", "Evaluation", "headline", "tables", "write_tensorboard"]

_FORMAT_VERSION = 1
_percent = METRICS["accuracy"].shown
# The metrics that have a field in `Evaluation`, and a place of their own in its tables.
OWN_FIELDS = ("accuracy", "map", "precision", "recall", "f1")
# A larger matrix fits no screen, so its commonest mistakes stand for it.
_MATRIX_CLASSES, _MISTAKES = 20, 15


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """A model's figures on some labelled images.

    The fields are the keys of `evaluate --json`, which docs/evaluation.md describes.
    """

    model: str
    step: int | None
    data: str
    split: str
    examples: int
    skipped: int
    multi_label: bool
    loss: float
    accuracy: float
    map: float
    precision: float
    recall: float
    f1: float
    accuracy_at_k: dict[int, float]
    # "accuracy", or "map" if multi-label: the figure that `interval` is on.
    headline: str
    interval: tuple[float, float]
    per_class: dict[str, ClassScores]
    confusion_matrix: np.ndarray
    # Every metric by name, those that have a field of their own included.
    metrics: dict[str, float] = field(default_factory=dict)

    def _headline(self) -> str:
        return f"{headline(self)} on {self.examples:,} images of {self.data} ({self.split})"

    def _records(self) -> Iterator[Record]:
        return (
            {"class": name, **dataclasses.asdict(scores)} for name, scores in self.per_class.items()
        )

    def _below(self) -> str:
        header, rows = _confusion_rows(self)
        return html_table([[html.escape(cell) for cell in row] for row in (header, *rows)])

    def to_json(self, indent: int | None = None) -> str:
        """Return it as JSON, on one line unless `indent` is given. NaN becomes null."""
        fields = {"format_version": _FORMAT_VERSION, **dataclasses.asdict(self)}
        return json.dumps(_plain(fields), indent=indent, allow_nan=False)


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def headline(result: Evaluation) -> str:
    """One line with the main metric and its interval."""
    low, high = map(_percent, result.interval)
    title, value = METRICS[result.headline].title, result.metrics[result.headline]
    return f"{title} {_percent(value)} (95% interval {low} to {high})"


def _class_rows(result: Evaluation) -> tuple[list[str], list[list[str]]]:
    figures = {name: dataclasses.astuple(scores) for name, scores in result.per_class.items()}
    rows = [[name, f"{count:,}", *map(_percent, rest)] for name, (count, *rest) in figures.items()]
    means = map(_percent, (result.precision, result.recall, result.f1, result.map))
    return ["Class", "Images", "Precision", "Recall", "F1", "AP"], [*rows, ["Mean", "", *means]]


def _confusion_rows(result: Evaluation) -> tuple[list[str], list[list[str]]]:
    names, matrix = list(result.per_class), result.confusion_matrix
    if result.multi_label:
        header = ["Class", "Found", "Missed", "Wrongly found", "Rightly absent"]
        matrix = matrix.reshape(-1, 4)[:, ::-1]
    elif len(names) <= _MATRIX_CLASSES:
        header = ["True \\ predicted", *names]
    else:
        rows = [[names[t], names[p], str(matrix[t, p])] for t, p in commonest_mistakes(matrix)]
        return ["True", "Mistaken for", "Images"], rows[:_MISTAKES]
    return header, [[name, *map(str, row)] for name, row in zip(names, matrix, strict=True)]


def tables(result: Evaluation) -> Iterator[RenderableType]:
    """Yield the lines and tables that `evaluate` prints."""
    skipped = f"; {result.skipped:,} bad files in the data were skipped" if result.skipped else ""
    unshown = [name for name in result.metrics if name not in OWN_FIELDS]
    lines = [
        f"{result.model}, step {result.step}",
        f"{result.examples:,} images of {result.data} ({result.split}){skipped}",
        "",
        headline(result),
        *([f"Every class right {_percent(result.accuracy)}"] if result.multi_label else []),
        *(f"Top-{k} accuracy {_percent(value)}" for k, value in result.accuracy_at_k.items()),
        *(shown_metric(name, result.metrics[name]) for name in unshown),
        f"Loss {result.loss:.4f}",
    ]
    yield from lines
    for header, rows in (_class_rows(result), _confusion_rows(result)):
        yield ""
        yield table(header, rows)


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return "|".join(re.sub(r"[^\w .%]|_", lambda c: f"&#{ord(c[0])};", cell) for cell in cells)

    return "\n".join([line(header), "|".join(["---"] * len(header)), *map(line, rows)])


def write_tensorboard(result: Evaluation, logdir: Path) -> None:
    """Write the figures and tables at the model's step. Raise OSError if that fails."""
    import tensorflow as tf

    scalars = {
        "loss": result.loss,
        **result.metrics,
        **{f"accuracy_at_{k}": value for k, value in result.accuracy_at_k.items()},
        f"{result.headline}_low": result.interval[0],
        f"{result.headline}_high": result.interval[1],
    }
    logdir.mkdir(parents=True, exist_ok=True)
    try:
        writer = tf.summary.create_file_writer(str(logdir))
        with writer.as_default(step=result.step or 0):
            for name, value in scalars.items():
                tf.summary.scalar(f"evaluate/{name}", value)
            tf.summary.text("evaluate/classes", _markdown(*_class_rows(result)))
            tf.summary.text("evaluate/confusion_matrix", _markdown(*_confusion_rows(result)))
        writer.close()
    except tf.errors.OpError as error:
        raise OSError(f"Cannot write to {logdir}") from error
