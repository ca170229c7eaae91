"""The rule that turns a network's logits into probabilities and an answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from scipy import special

from estimator_cls.metrics.calibration import fit_temperature, to_logits, to_probabilities
from estimator_cls.metrics.operating_points import RateTarget, choose_point
from estimator_cls.runs.manifest import ModelInfo

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = ["DecisionRule"]

# Beyond this logit, float32 rounds a sigmoid to 1.
_LARGEST_LOGIT = 15.0


@dataclass(frozen=True)
class DecisionRule:
    """Divides logits by `temperature`, then takes the top class or each that reaches its threshold.

    `in_graph` is what an export computes, and the other methods are the same in NumPy. For
    `in_graph`, the temperature and the thresholds may be tensors.
    """

    multi_label: bool
    temperature: float = 1.0
    # One probability for each class, or one for all.
    thresholds: Sequence[float] | float = 0.5
    # If a single-label rule has any, it answers the likeliest of these classes when their summed
    # probability reaches its one threshold, and else the likeliest of the others.
    positives: tuple[int, ...] = ()

    @classmethod
    def for_targets(
        cls,
        multi_label: bool,
        temperature: float,
        thresholds: Sequence[float],
        rate_targets: Sequence[RateTarget],
    ) -> Self:
        """Make the rule of a model with these targets, from a threshold for each class."""
        if multi_label or not rate_targets:
            return cls(multi_label, temperature, thresholds)
        return cls(multi_label, temperature, thresholds[0], rate_targets[0].classes)

    @classmethod
    def stored_in(cls, info: ModelInfo) -> Self:
        """The rule that a manifest describes."""
        thresholds = info.get("positive_threshold", info.get("thresholds") or 0.5)
        positives = tuple(info.get("positive_ids", ()))
        return cls(bool(info.get("multi_label")), info.get("temperature", 1), thresholds, positives)

    @classmethod
    def fitted(
        cls, logits: np.ndarray, targets: np.ndarray, multi_label: bool, given: float | None = None
    ) -> Self:
        """Fit the temperature, unless it is `given`, and each class's threshold for the best F1."""
        temperature = np.float32(given or fit_temperature(logits, targets, multi_label))
        if not multi_label:
            return cls(multi_label, float(temperature))
        columns = zip(np.asarray(logits / temperature, float).T, targets.T > 0.5, strict=True)
        cuts = np.clip([_best_cut(*column) for column in columns], -_LARGEST_LOGIT, _LARGEST_LOGIT)
        return cls(multi_label, float(temperature), special.expit(cuts).astype(np.float32).tolist())

    def meeting(
        self,
        rate_targets: Sequence[RateTarget],
        logits: np.ndarray,
        targets: np.ndarray,
        objects: np.ndarray | None = None,
    ) -> Self:
        """Move the thresholds so that held-out answers meet the `rate_targets`."""
        probabilities = self.probabilities(logits)
        cuts = {
            target.classes: choose_point(probabilities, targets, target, objects).threshold
            for target in rate_targets
        }
        if not self.multi_label:
            ((positives, threshold),) = cuts.items()
            return replace(self, thresholds=threshold, positives=positives)
        usual = enumerate(np.full(logits.shape[1], self.thresholds).tolist())
        return replace(self, thresholds=[cuts.get((at,), own) for at, own in usual])

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """The calibrated probabilities, in float32 as they are served."""
        calibrated = np.asarray(logits, np.float32) / np.float32(self.temperature)
        return to_probabilities(calibrated.astype(float), self.multi_label).astype(np.float32)

    def predicted(self, probabilities: np.ndarray) -> np.ndarray:
        """Which classes each image is given, as bool [N, C]. Of equals, the first wins."""
        if self.multi_label:
            return probabilities.astype(np.float32) >= np.asarray(self.thresholds, np.float32)
        return self.class_ids(probabilities)[:, None] == np.arange(probabilities.shape[1])

    def class_ids(self, probabilities: np.ndarray) -> np.ndarray:
        """Each image's one class; if multi-label, its likeliest."""
        if not self.positives:
            return np.asarray(probabilities.argmax(axis=1))
        positive = np.isin(np.arange(probabilities.shape[1]), self.positives)
        summed = probabilities[:, positive].sum(axis=1, keepdims=True, dtype=np.float32)
        flagged = summed >= np.asarray(self.thresholds, np.float32)
        return np.asarray(np.where(flagged == positive, probabilities, -1).argmax(axis=1))

    def in_graph(self, logits: "tf.Tensor") -> dict[str, "tf.Tensor"]:
        """Trace `probabilities`, `class_ids` and, for a multi-label rule, `predicted`."""
        import tensorflow as tf

        activation = tf.sigmoid if self.multi_label else tf.nn.softmax
        probabilities = activation(logits / self.temperature)
        answers = {"probabilities": probabilities, "class_ids": tf.argmax(logits, axis=1)}
        if self.multi_label:
            answers["predicted"] = probabilities >= self.thresholds
        elif self.positives:
            positive = np.isin(np.arange(logits.shape[1]), self.positives).astype(np.float32)
            summed = tf.reduce_sum(probabilities * positive, axis=1, keepdims=True)
            flagged = tf.cast(summed >= self.thresholds, tf.float32)
            allowed = flagged * positive + (1 - flagged) * (1 - positive)
            answers["class_ids"] = tf.argmax(probabilities * allowed + (allowed - 1), axis=1)
        return answers

    def uncalibrated(self, probabilities: np.ndarray) -> np.ndarray:
        """What calibrated probabilities were before the temperature."""
        logits = to_logits(probabilities, self.multi_label)
        return to_probabilities(logits * self.temperature, self.multi_label)


def _best_cut(logits: np.ndarray, positive: np.ndarray) -> float:
    """The logit, midway between two examples, with the best F1; of equals, the nearest to 0."""
    if positive.all() or not positive.any() or not np.isfinite(logits).all():
        return 0.0
    order = np.argsort(-logits)
    ranked, hits = logits[order], positive[order].cumsum()
    f1 = 2 * hits / (np.arange(1, len(ranked) + 1) + hits[-1])
    following = np.append(ranked[1:], ranked[-1] - 2)
    f1[ranked == following] = -1  # No threshold falls between equal scores.
    cuts = ((ranked + following) / 2)[f1 == f1.max()]
    return float(cuts[np.abs(cuts).argmin()])
