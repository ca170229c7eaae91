"""Each image shows exactly one class, so a softmax shares one probability among them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from estimator_cls.tasks.task import Cutoffs, Task

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = ["SingleLabel"]


class SingleLabel(Task):
    """Answers the likeliest class.

    With positive classes, it answers the likeliest of those when their summed probability reaches
    the threshold, and else the likeliest of the others.
    """

    multi_label = False
    headline_metric = "accuracy"

    def outcomes(self, classes: int) -> int:
        return classes

    def decisions(self, classes: int) -> int:
        return 1

    def learnable_when_held_out(self, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
        classes = targets.argmax(axis=1)
        classes_in_groups = np.unique(np.column_stack([classes, groups]), axis=0)[:, 0]
        return np.bincount(classes_in_groups)[classes] > 1

    def doubted_targets(self, logits: np.ndarray, positive: np.ndarray) -> np.ndarray:
        doubt = 1 / (len(logits) + 2)
        targets = positive * (1 - doubt)
        runners_up = np.where(positive, -np.inf, logits).argmax(axis=1)
        targets[np.arange(len(logits)), runners_up] += doubt
        return targets

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.asarray(special.softmax(logits, axis=1))

    def _logits(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(probabilities))

    def cross_entropy(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.asarray(-(targets * special.log_softmax(logits, axis=1)).sum(axis=1))

    def loss_in_graph(self, logits: "tf.Tensor", targets: "tf.Tensor") -> "tf.Tensor":
        import tensorflow as tf

        return -tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=1)

    def default_cutoffs(self, logits: np.ndarray, targets: np.ndarray) -> Cutoffs:
        return Cutoffs()

    def moved_cutoffs(
        self, cutoffs: Cutoffs, moved: Mapping[tuple[int, ...], float], classes: int
    ) -> Cutoffs:
        ((positives, threshold),) = moved.items()
        return Cutoffs(threshold, positives)

    def stored_cutoffs(self, thresholds: Sequence[float], positives: tuple[int, ...]) -> Cutoffs:
        return Cutoffs(thresholds[0], positives) if positives else Cutoffs(thresholds)

    def predicted(self, probabilities: np.ndarray, cutoffs: Cutoffs) -> np.ndarray:
        return self.class_ids(probabilities, cutoffs)[:, None] == np.arange(probabilities.shape[1])

    def class_ids(self, probabilities: np.ndarray, cutoffs: Cutoffs) -> np.ndarray:
        if not cutoffs.positives:
            return super().class_ids(probabilities, cutoffs)
        positive = np.isin(np.arange(probabilities.shape[1]), cutoffs.positives)
        summed = probabilities[:, positive].sum(axis=1, keepdims=True, dtype=np.float32)
        flagged = summed >= np.asarray(cutoffs.thresholds, np.float32)
        return np.asarray(np.where(flagged == positive, probabilities, -1).argmax(axis=1))

    def answers_in_graph(
        self, logits: "tf.Tensor", temperature: "tf.Tensor", cutoffs: Cutoffs
    ) -> dict[str, "tf.Tensor"]:
        import tensorflow as tf

        probabilities = tf.nn.softmax(logits / temperature)
        ranked = logits
        if cutoffs.positives:
            positive = np.isin(np.arange(logits.shape[1]), cutoffs.positives).astype(np.float32)
            summed = tf.reduce_sum(probabilities * positive, axis=1, keepdims=True)
            flagged = tf.cast(summed >= cutoffs.thresholds, tf.float32)
            allowed = flagged * positive + (1 - flagged) * (1 - positive)
            ranked = probabilities * allowed + (allowed - 1)
        return {"probabilities": probabilities, "class_ids": tf.argmax(ranked, axis=1)}

    def error_rate(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
        right = targets[np.arange(len(targets)), logits.argmax(axis=1)]
        return float(((1 - right) * weights).sum() / (weights.sum() or 1))

    def blind_error_rate(self, targets: np.ndarray) -> float:
        return float(1 - targets.mean(axis=0).max())

    def likelihoods(self, probabilities: np.ndarray, positive: np.ndarray) -> np.ndarray:
        return np.asarray((probabilities * positive).sum(axis=1))

    def claims(
        self, probabilities: np.ndarray, positive: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        top = np.arange(len(positive)), probabilities.argmax(axis=1)
        return probabilities[top], positive[top]

    def confidence(self, probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return np.asarray((probabilities * predicted).sum(axis=1))

    def confusion_matrix(self, positive: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        classes = positive.shape[1]
        cells = classes * positive.argmax(axis=1) + predicted.argmax(axis=1)
        return np.bincount(cells, minlength=classes**2).reshape(classes, classes)
