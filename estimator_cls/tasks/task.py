"""The interface of a task. Arrays are [images, classes] unless a docstring says otherwise."""

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = ["Cutoffs", "Task"]


class Cutoffs(NamedTuple):
    """The probabilities at which a decision changes. In a graph, `thresholds` may be a tensor."""

    # One probability for each class, or one for all.
    thresholds: Sequence[float] | float = 0.5
    # The classes that count together against the one threshold of a single-label model.
    positives: tuple[int, ...] = ()


class Task(abc.ABC):
    """The arithmetic that depends on how many labels an image may have."""

    # What data sets, configs and manifests store to name the task.
    multi_label: ClassVar[bool]
    # The key of the metric that a model is judged by, unless the user names another.
    headline_metric: ClassVar[str]

    # Targets

    @abc.abstractmethod
    def outcomes(self, classes: int) -> int:
        """Among how many outcomes each probability is shared."""

    @abc.abstractmethod
    def decisions(self, classes: int) -> int:
        """How many separate decisions are made about each image."""

    @abc.abstractmethod
    def learnable_when_held_out(self, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Mark, as [images], those that a fit without their group could still get right."""

    @abc.abstractmethod
    def doubted_targets(self, logits: np.ndarray, positive: np.ndarray) -> np.ndarray:
        """Soften the targets as Platt does: n right answers in n stand for (n + 1) / (n + 2).

        Without this, a validation set with no errors would drive every confidence to 1.
        """

    # Probabilities and loss

    @abc.abstractmethod
    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Turn logits into probabilities."""

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        """Undo `probabilities`. Where float32 has rounded to 0 or 1, the logit stays finite."""
        limits = np.finfo(np.float32)
        return self._logits(np.clip(probabilities, limits.tiny, 1 - limits.epsneg, dtype=float))

    @abc.abstractmethod
    def _logits(self, probabilities: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def cross_entropy(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Compute each image's loss, summed over its decisions. The targets may be soft."""

    @abc.abstractmethod
    def loss_in_graph(self, logits: "tf.Tensor", targets: "tf.Tensor") -> "tf.Tensor":
        """Trace each image's cross-entropy, averaged over its decisions."""

    # Decision

    @abc.abstractmethod
    def default_cutoffs(self, logits: np.ndarray, targets: np.ndarray) -> Cutoffs:
        """Fit the cutoffs of a model without a recall or precision target, on calibrated logits."""

    @abc.abstractmethod
    def moved_cutoffs(
        self, cutoffs: Cutoffs, moved: Mapping[tuple[int, ...], float], classes: int
    ) -> Cutoffs:
        """Give each target's classes, which are the keys of `moved`, their threshold."""

    @abc.abstractmethod
    def stored_cutoffs(self, thresholds: Sequence[float], positives: tuple[int, ...]) -> Cutoffs:
        """Read a checkpoint's threshold for each class, given its first target's classes."""

    @abc.abstractmethod
    def predicted(self, probabilities: np.ndarray, cutoffs: Cutoffs) -> np.ndarray:
        """Mark the classes that each image is given."""

    def class_ids(self, probabilities: np.ndarray, cutoffs: Cutoffs) -> np.ndarray:
        """Give each image its one class, or its likeliest. Of equals, the first wins."""
        return np.asarray(probabilities.argmax(axis=1))

    @abc.abstractmethod
    def answers_in_graph(
        self, logits: "tf.Tensor", temperature: "tf.Tensor", cutoffs: Cutoffs
    ) -> dict[str, "tf.Tensor"]:
        """Trace the outputs that an export serves: `probabilities`, `class_ids`, and any more."""

    # Metrics

    @abc.abstractmethod
    def error_rate(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
        """Compute the share of wrong answers, where each image has a weight."""

    @abc.abstractmethod
    def blind_error_rate(self, targets: np.ndarray) -> float:
        """The `error_rate` of the best answer that ignores the image."""

    @abc.abstractmethod
    def likelihoods(self, probabilities: np.ndarray, positive: np.ndarray) -> np.ndarray:
        """The probability that each decision gave to the truth."""

    @abc.abstractmethod
    def claims(
        self, probabilities: np.ndarray, positive: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """List the probabilities whose calibration counts, and whether each came true."""

    @abc.abstractmethod
    def confidence(self, probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """How sure each image's whole answer is, as [images]."""

    @abc.abstractmethod
    def confusion_matrix(self, positive: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Count the answers, with the truth down and the decision across."""
