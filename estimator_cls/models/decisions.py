"""The decision rule as variables, which each evaluation fits and each checkpoint keeps."""

import keras
import numpy as np
import tensorflow as tf

from estimator_cls.data.sampling import spread
from estimator_cls.estimator.checkpoints.tensor_files import read_tensors
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.metrics.decision import DecisionRule

__all__ = ["STORE_NAME", "DecisionVariables", "read_rule", "read_validation_logits"]

STORE_NAME = "decisions"
# The variables, in the order that checkpoints keep them.
_NAMES = ("thresholds", "temperature", "validation_logits", "validation_count")
# A checkpoint's shapes are fixed, so a larger validation set leaves an even sample.
_KEPT_ROWS, _KEPT_CELLS = 10_000, 2**19


class DecisionVariables:
    """A `DecisionRule`'s values, and the logits that it was fitted on.

    With those a report needs no pass over the images. They reach checkpoints but no export, which
    holds only the variables that its graph reads.
    """

    def __init__(self, num_classes: int, multi_label: bool) -> None:
        self._multi_label = multi_label
        rows = min(_KEPT_ROWS, max(_KEPT_CELLS // num_classes, 1))
        initial = (np.full(num_classes, 0.5), 1, np.zeros((rows, num_classes)), 0)
        self.variables = [
            keras.Variable(np.array(value, np.float32), trainable=False, name=name)
            for name, value in zip(_NAMES, initial, strict=True)
        ]
        self.thresholds, self.temperature, self._logits, self._count = self.variables

    def rule(self) -> DecisionRule:
        """Return the rule with the variables' present values."""
        temperature, thresholds = self.temperature.numpy(), self.thresholds.numpy()
        return DecisionRule(self._multi_label, float(temperature), thresholds.tolist())

    def answers(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        """Trace the rule on the variables, so that one graph serves every checkpoint."""
        rule = DecisionRule(self._multi_label, self.temperature.value, self.thresholds.value)
        return rule.in_graph(logits)

    def fit(self, logits: np.ndarray, targets: np.ndarray) -> None:
        """Fit the rule on the validation data, and keep the logits."""
        rule = DecisionRule.fitted(logits, targets, self._multi_label)
        self.temperature.assign(np.float32(rule.temperature))
        self.thresholds.assign(np.full(self.thresholds.shape, rule.thresholds, np.float32))
        if current_group().size > 1:
            logits = logits[:0]  # They come worker by worker, so no row's image is known.
        kept = np.zeros(self._logits.shape, np.float32)
        rows = spread(len(logits), len(kept))
        kept[: len(rows)] = logits[rows]
        self._logits.assign(kept)
        self._count.assign(np.float32(len(logits)))


def _read(checkpoint_path: str, *names: str) -> list[np.ndarray]:
    keys = (f"{STORE_NAME}/{_NAMES.index(name):05}/{name}" for name in names)
    return list(read_tensors(checkpoint_path, *keys).values())


def read_rule(checkpoint_path: str, multi_label: bool) -> DecisionRule:
    """Read the rule that was fitted at a checkpoint."""
    temperature, thresholds = _read(checkpoint_path, "temperature", "thresholds")
    return DecisionRule(multi_label, float(temperature), thresholds.tolist())


def read_validation_logits(checkpoint_path: str) -> tuple[np.ndarray, np.ndarray]:
    """Read positions in the validation data, and their logits at the checkpoint's evaluation."""
    logits, count = _read(checkpoint_path, "validation_logits", "validation_count")
    positions = spread(int(count), len(logits))
    return positions, logits[: len(positions)]
