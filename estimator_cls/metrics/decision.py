"""The rule that turns a network's logits into probabilities and an answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from estimator_cls.metrics.calibration import helpful_temperature
from estimator_cls.metrics.operating_points import RateTarget, choose_point
from estimator_cls.runs.manifest import ModelInfo
from estimator_cls.tasks import Cutoffs, Task, task_of

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = ["DecisionRule"]


@dataclass(frozen=True)
class DecisionRule:
    """Turns logits into answers: it divides them by `temperature`, and applies the cutoffs.

    `in_graph` is what an export computes, and the other methods are the same in NumPy. For
    `in_graph`, the temperature and the thresholds may be tensors.
    """

    task: Task
    temperature: float = 1.0
    # These two are the `Cutoffs`.
    thresholds: Sequence[float] | float = 0.5
    positives: tuple[int, ...] = ()

    @property
    def cutoffs(self) -> Cutoffs:
        """The thresholds, and the classes that count together against them."""
        return Cutoffs(self.thresholds, self.positives)

    @classmethod
    def for_targets(
        cls,
        task: Task,
        temperature: float,
        thresholds: Sequence[float],
        rate_targets: Sequence[RateTarget],
    ) -> Self:
        """Make the rule of a model with these targets, from a threshold for each class."""
        positives = rate_targets[0].classes if rate_targets else ()
        return cls(task, temperature, *task.stored_cutoffs(thresholds, positives))

    @classmethod
    def stored_in(cls, info: ModelInfo) -> Self:
        """The rule that a manifest describes."""
        thresholds = info.get("positive_threshold", info.get("thresholds") or 0.5)
        task, positives = task_of(info.get("multi_label")), tuple(info.get("positive_ids", ()))
        return cls(task, info.get("temperature", 1), thresholds, positives)

    @classmethod
    def fitted(
        cls, logits: np.ndarray, targets: np.ndarray, task: Task, given: float | None = None
    ) -> Self:
        """Fit the temperature, unless it is `given`, and then the task's default cutoffs."""
        temperature = np.float32(given or helpful_temperature(logits, targets, task))
        return cls(task, float(temperature), *task.default_cutoffs(logits / temperature, targets))

    def meeting(
        self,
        rate_targets: Sequence[RateTarget],
        logits: np.ndarray,
        targets: np.ndarray,
        objects: np.ndarray | None = None,
    ) -> Self:
        """Move the thresholds so that held-out answers meet the `rate_targets`."""
        probabilities = self.probabilities(logits)
        moved = {
            target.classes: choose_point(probabilities, targets, target, objects).threshold
            for target in rate_targets
        }
        thresholds, positives = self.task.moved_cutoffs(self.cutoffs, moved, logits.shape[1])
        return replace(self, thresholds=thresholds, positives=positives)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """The calibrated probabilities, in float32 as they are served."""
        calibrated = np.asarray(logits, np.float32) / np.float32(self.temperature)
        return self.task.probabilities(calibrated.astype(float)).astype(np.float32)

    def predicted(self, probabilities: np.ndarray) -> np.ndarray:
        """Which classes each image is given, as bool [N, C]. Of equals, the first wins."""
        return self.task.predicted(probabilities, self.cutoffs)

    def class_ids(self, probabilities: np.ndarray) -> np.ndarray:
        """Each image's one class, or its likeliest if it may have several."""
        return self.task.class_ids(probabilities, self.cutoffs)

    def in_graph(self, logits: "tf.Tensor") -> dict[str, "tf.Tensor"]:
        """Trace the outputs that an export serves."""
        return self.task.answers_in_graph(logits, self.temperature, self.cutoffs)

    def uncalibrated(self, probabilities: np.ndarray) -> np.ndarray:
        """Undo the temperature in calibrated probabilities."""
        return self.task.probabilities(self.task.logits(probabilities) * self.temperature)
