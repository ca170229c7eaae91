"""Which of two evaluations is better."""

import math
from collections.abc import Mapping
from typing import Literal

from estimator_cls.errors import InputError, did_you_mean

__all__ = ["Mode", "Monitor", "higher_is_better"]

Mode = Literal["min", "max"]
_LOWER_IS_BETTER = {"loss", "error", "mae", "mse", "rmse"}
_RATES_OF_FAULTS = ("false_alarm_rate", "unknown_rate")


def higher_is_better(metric: str) -> bool:
    """The usual direction of a metric, going by the words in its name."""
    kind = metric.partition(":")[0].lower()  # What follows a colon is a class's name.
    words = set(kind.replace("/", "_").split("_"))
    return kind not in _RATES_OF_FAULTS and not _LOWER_IS_BETTER & words


class Monitor:
    """Compares evaluations by one metric. Without a `mode`, its name says which way is better."""

    def __init__(self, metric: str, mode: Mode | None = None) -> None:
        if mode not in (None, "min", "max"):
            raise ValueError(f"mode is {mode!r}. Give 'min', 'max' or None.")
        self.metric = metric
        self._sign = 1 if (mode == "max" if mode else higher_is_better(metric)) else -1

    def score(self, metrics: Mapping[str, float]) -> float:
        """Return the metric with the sign that makes higher better. NaN counts as the worst."""
        if self.metric not in metrics:
            raise InputError(
                f"Cannot follow the metric {self.metric!r}: evaluation gives "
                f"{', '.join(sorted(set(metrics) - {'global_step'}))}."
                f"{did_you_mean(self.metric, metrics)}"
            )
        value = metrics[self.metric]
        return -math.inf if math.isnan(value) else self._sign * value

    def improves(
        self, metrics: Mapping[str, float], best: Mapping[str, float] | None, min_delta: float = 0
    ) -> bool:
        """Whether `metrics` beat `best` by more than `min_delta`."""
        to_beat = self.score(best) if best and self.metric in best else -math.inf
        return self.score(metrics) > to_beat + min_delta
