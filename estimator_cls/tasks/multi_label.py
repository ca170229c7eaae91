"""An image shows any number of classes, so each class has a sigmoid and a threshold of its own."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from estimator_cls.tasks.task import Cutoffs, Task

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = ["MultiLabel"]

# Beyond this logit, float32 rounds a sigmoid to 1.
_LARGEST_LOGIT = 15.0


class MultiLabel(Task):
    """Answers each class whose probability reaches its threshold, in the output `predicted`."""

    multi_label = True
    headline_metric = "map"

    def outcomes(self, classes: int) -> int:
        return 2

    def decisions(self, classes: int) -> int:
        return classes

    def learnable_when_held_out(self, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return np.full(len(groups), len(np.unique(groups)) > 1)

    def doubted_targets(self, logits: np.ndarray, positive: np.ndarray) -> np.ndarray:
        return np.where(positive, 1 - 1 / (positive.sum() + 2), 1 / ((~positive).sum() + 2))

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.asarray(special.expit(logits))

    def _logits(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(special.logit(probabilities))

    def cross_entropy(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.asarray((np.logaddexp(0, logits) - targets * logits).sum(axis=1))

    def loss_in_graph(self, logits: "tf.Tensor", targets: "tf.Tensor") -> "tf.Tensor":
        import tensorflow as tf

        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), axis=1)

    def default_cutoffs(self, logits: np.ndarray, targets: np.ndarray) -> Cutoffs:
        columns = zip(np.asarray(logits, float).T, targets.T > 0.5, strict=True)
        cuts = [_cut_with_best_f1(*column) for column in columns]
        thresholds = special.expit(np.clip(cuts, -_LARGEST_LOGIT, _LARGEST_LOGIT))
        return Cutoffs(thresholds.astype(np.float32).tolist())

    def moved_cutoffs(
        self, cutoffs: Cutoffs, moved: Mapping[tuple[int, ...], float], classes: int
    ) -> Cutoffs:
        usual = np.full(classes, cutoffs.thresholds).tolist()
        return Cutoffs([moved.get((number,), usual[number]) for number in range(classes)])

    def stored_cutoffs(self, thresholds: Sequence[float], positives: tuple[int, ...]) -> Cutoffs:
        return Cutoffs(thresholds)

    def predicted(self, probabilities: np.ndarray, cutoffs: Cutoffs) -> np.ndarray:
        return probabilities.astype(np.float32) >= np.asarray(cutoffs.thresholds, np.float32)

    def answers_in_graph(
        self, logits: "tf.Tensor", temperature: "tf.Tensor", cutoffs: Cutoffs
    ) -> dict[str, "tf.Tensor"]:
        import tensorflow as tf

        probabilities = tf.sigmoid(logits / temperature)
        return {
            "probabilities": probabilities,
            "class_ids": tf.argmax(logits, axis=1),
            "predicted": probabilities >= cutoffs.thresholds,
        }

    def error_rate(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
        # Counted per label that is given, as most cells are easy zeros.
        return float(((logits > 0) != targets).sum() / (2 * targets.sum() or 1))

    def blind_error_rate(self, targets: np.ndarray) -> float:
        return 0.5

    def likelihoods(self, probabilities: np.ndarray, positive: np.ndarray) -> np.ndarray:
        return np.where(positive, probabilities, 1 - probabilities)

    def claims(
        self, probabilities: np.ndarray, positive: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return probabilities.ravel(), positive.ravel()

    def confidence(self, probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        # An answer is as sure as its least sure decision.
        return np.asarray(self.likelihoods(probabilities, predicted).min(axis=1))

    def confusion_matrix(self, positive: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        classes = positive.shape[1]
        cells = 4 * np.arange(classes) + 2 * positive + predicted
        return np.bincount(cells.ravel(), minlength=4 * classes).reshape(classes, 2, 2)


def _cut_with_best_f1(logits: np.ndarray, positive: np.ndarray) -> float:
    """Find the logit, midway between two images, with the best F1; of equals, the nearest to 0."""
    if positive.all() or not positive.any() or not np.isfinite(logits).all():
        return 0.0
    order = np.argsort(-logits)
    ranked, hits = logits[order], positive[order].cumsum()
    f1 = 2 * hits / (np.arange(1, len(ranked) + 1) + hits[-1])
    following = np.append(ranked[1:], ranked[-1] - 2)
    f1[ranked == following] = -1  # No threshold falls between equal scores.
    cuts = ((ranked + following) / 2)[f1 == f1.max()]
    return float(cuts[np.abs(cuts).argmin()])
