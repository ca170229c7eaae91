"""Whether one model is better than another, from their answers on the same images."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from estimator_cls.estimator.monitor import higher_is_better
from estimator_cls.metrics.intervals import shots_per_object
from estimator_cls.metrics.registry import TARGET_METRICS, metric_class, metric_value
from estimator_cls.metrics.scores import Scores

__all__ = ["Difference", "paired_difference"]

_Z = 1.959963984540054
# With the 80th percentile added: four times in five, that many standard errors show a real gap.
_Z_WITH_POWER = _Z + 0.8416
_SMALLEST_GAP = 0.01
_SWAPS, _FEWEST_SWAPS, _WORK = 999, 199, 2e7


class Difference(NamedTuple):
    """One metric of two models, and the 95% interval of the new one's minus the old one's."""

    metric: str
    old: float
    new: float
    low: float
    high: float
    images: int

    @property
    def gains(self) -> tuple[float, float]:
        """The interval, with its sign chosen so that above 0 means the new model is better."""
        return (self.low, self.high) if higher_is_better(self.metric) else (-self.high, -self.low)

    @property
    def verdict(self) -> Literal["better", "worse", "cannot tell"]:
        """What the interval says of the new model."""
        least, most = self.gains
        return "better" if least > 0 else "worse" if most < 0 else "cannot tell"

    @property
    def gap(self) -> float:
        """The difference that `images_needed` aims to detect: the observed one, or a minimum."""
        return max(abs(self.new - self.old), _SMALLEST_GAP)

    @property
    def images_needed(self) -> int:
        """Estimate how many images would detect a true difference of `gap` with 80% power."""
        error = (self.high - self.low) / (2 * _Z)
        needed = max(self.images * (_Z_WITH_POWER * error / self.gap) ** 2, self.images)
        unit = 10 ** max(math.floor(math.log10(needed)) - 1, 0)
        return int(math.ceil(needed / unit) * unit)


def _outcomes(
    scores: Scores, metric: str, class_names: Sequence[str]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the yes-or-no outcomes whose mean is the metric, and the object of each.

    It is None for a metric in which two models need not count the same images.
    """
    if metric == "accuracy":
        return scores.right, scores.objects
    if metric.startswith("recall:"):
        classes = [list(class_names).index(metric_class(metric) or "")]
    elif metric in ("positive_recall", "false_alarm_rate"):
        classes = list(scores.rule.positives)
    else:
        return None
    positive = scores.targets[:, classes].any(axis=1)
    rows = ~positive if metric == "false_alarm_rate" else positive
    return scores.predicted[:, classes].max(axis=1)[rows], scores.objects[rows]


def _share_interval(old: np.ndarray, new: np.ndarray, objects: np.ndarray) -> tuple[float, float]:
    """Join Bonett and Price's interval with that of McNemar's exact test.

    The first allows for disagreements that were not seen; the second keeps false verdicts under 5%.
    """
    # The few objects on which the models disagree may have more shots than the usual one.
    shots = max(shots_per_object(objects), shots_per_object(objects[old != new]))
    count, gained, lost = (n / shots for n in (len(old), (new & ~old).sum(), (old & ~new).sum()))
    centre, changed = (gained - lost) / (count + 2), (gained + lost + 2) / (count + 2)
    reach = _Z * math.sqrt((changed - centre**2) / (count + 2))
    ends = [
        special.betaincinv(gained, lost + 1, 0.025) if gained else 0,
        special.betaincinv(gained + 1, lost, 0.975) if lost else 1,
    ]
    low, high = (float(2 * end - 1) * (gained + lost) / count for end in ends)
    return float(max(min(centre - reach, low), -1)), float(min(max(centre + reach, high), 1))


def _chance_gap(old: Scores, new: Scores, metric: str, class_names: Sequence[str]) -> float:
    """The gap that 5% of trials exceed when each object's answers are swapped at random."""

    def mixed(base: Scores, other: Scores, swapped: np.ndarray) -> float:
        scores = Scores(
            np.where(swapped, other.probabilities, base.probabilities),
            base.targets,
            base.rule,
            base.ap_method,
            predicted=np.where(swapped, other.predicted, base.predicted),
        )
        return metric_value(scores, metric, class_names)

    dice, trials = (
        np.random.default_rng(0),
        np.clip(_WORK / old.targets.size, _FEWEST_SWAPS, _SWAPS),
    )
    objects = np.unique(old.objects, return_inverse=True)[1]
    swaps = (dice.random((objects.max() + 1, 1))[objects] < 0.5 for _ in range(int(trials)))
    gaps = np.abs([mixed(new, old, swapped) - mixed(old, new, swapped) for swapped in swaps])
    # A little more, so that a gap that merely ties with it gives no verdict.
    return float(np.quantile(np.nan_to_num(gaps, nan=1), 0.95, method="higher")) + 1e-9


def paired_difference(
    old: Scores, new: Scores, metric: str, class_names: Sequence[str]
) -> Difference:
    """Compare one metric, which both must have. The rows and columns of the two are the same."""
    before, after = (metric_value(scores, metric, class_names) for scores in (old, new))
    if math.isnan(before) or math.isnan(after):
        return Difference(metric, before, after, math.nan, math.nan, len(old.targets))
    old_outcomes, new_outcomes = (_outcomes(scores, metric, class_names) for scores in (old, new))
    same_images = metric not in TARGET_METRICS or old.rule.positives == new.rule.positives
    if old_outcomes and new_outcomes and same_images:
        low, high = _share_interval(old_outcomes[0], *new_outcomes)
    else:
        reach = _chance_gap(old, new, metric, class_names)
        low, high = after - before - reach, after - before + reach
    return Difference(metric, before, after, low, high, len(old.targets))
