"""The metrics. One that is listed here shows in training, `evaluate`, `validate` and the report."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from estimator_cls.metrics.scores import Scores

__all__ = ["METRICS", "Metric", "headline_metric", "measure", "score", "tracked_metrics"]


class Metric(NamedTuple):
    """One number that sums up a model's `Scores`."""

    # For people. Its key in `METRICS` is its name in files, flags and TensorBoard.
    title: str
    compute: Callable[[Scores], float]
    # Whether it runs from 0 to 1. Only then is it a percentage, and do the presets' levels apply.
    is_share: bool = True
    # False leaves it out of training on single-label data, where it says little beyond accuracy.
    always_tracked: bool = True

    def shown(self, value: float) -> str:
        """Format a value for a table."""
        return format(value, ".2%" if self.is_share else ".4f") if math.isfinite(value) else "-"


def _class_mean(title: str, by_class: Callable[[Scores], np.ndarray]) -> Metric:
    return Metric(title, lambda scores: scores.class_mean(by_class(scores)), always_tracked=False)


# Higher counts as better, unless a word of the name is `loss` or `error`, as in `top_5_error`.
METRICS = {
    "accuracy": Metric("Accuracy", lambda scores: scores.right.mean()),
    "map": _class_mean("mAP", lambda scores: scores.average_precisions),
    "precision": _class_mean("Precision", lambda scores: scores.precision_recall_f1[0]),
    "recall": _class_mean("Recall", lambda scores: scores.precision_recall_f1[1]),
    "f1": _class_mean("F1", lambda scores: scores.precision_recall_f1[2]),
}


def headline_metric(multi_label: bool) -> str:
    """The metric that a model is judged by, unless the user names another."""
    return "map" if multi_label else "accuracy"


def tracked_metrics(multi_label: bool) -> list[str]:
    """The metrics that training computes at each evaluation, and that `train.monitor` can name."""
    return [name for name, metric in METRICS.items() if multi_label or metric.always_tracked]


def measure(scores: Scores, names: Iterable[str] = METRICS) -> dict[str, float]:
    """Compute the named metrics, or all."""
    return {name: float(METRICS[name].compute(scores)) for name in names}


def score(scores: Scores) -> dict[str, float]:
    """Compute what a test split or a gate reports: the tracked metrics, `map` and `loss`."""
    names = [*tracked_metrics(scores.rule.multi_label), "map"]
    return {**measure(scores, names), "loss": scores.loss()}
