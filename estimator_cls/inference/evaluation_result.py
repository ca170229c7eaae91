"""Everything that `evaluate` reports."""

import dataclasses
import json
import math
from dataclasses import dataclass, field

import numpy as np

from estimator_cls.metrics.scores import ClassScores

__all__ = ["Evaluation"]

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Evaluation:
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
