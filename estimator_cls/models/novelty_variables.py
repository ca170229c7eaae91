"""The statistics behind `novelty` and `unknown`, as variables that each checkpoint keeps."""

import keras
import numpy as np
import tensorflow as tf

from estimator_cls.data.sampling import spread
from estimator_cls.metrics.novelty import (
    MOST_AXES,
    MOST_MEANS,
    NoveltyModel,
    held_out_distances,
    radius_at,
)
from estimator_cls.tasks import Task

__all__ = ["FITTED_IMAGES", "NoveltyVariables"]

# More would move neither the statistics nor the threshold much.
FITTED_IMAGES = 1000


class NoveltyVariables:
    """A `NoveltyModel`, scaled so that `rate` of ordinary images have a novelty above 1.

    The held-out distances stay in the checkpoint, so that an export can take another rate.
    """

    def __init__(self, width: int, num_classes: int, task: Task, rate: float) -> None:
        self._rate = rate
        shapes = {
            "centre": (width,),
            "axes": (width, min(MOST_AXES, max(width // 2, 1))),
            "means": (MOST_MEANS if task.multi_label else min(num_classes + 1, MOST_MEANS), width),
            "gain": (),
            "held_out_distances": (FITTED_IMAGES,),
        }
        self.variables = [
            keras.Variable(np.zeros(shape, np.float32), trainable=False, name=name)
            for name, shape in shapes.items()
        ]
        self._centre, self._axes, self._means, self._gain, self._distances = self.variables

    def answers(self, embeddings: tf.Tensor) -> dict[str, tf.Tensor]:
        """Trace `novelty` and `unknown`. Before any fit, the novelty is 0."""
        model = NoveltyModel(self._centre.value, self._axes.value, self._means.value)
        novelty = model.in_graph(embeddings) * self._gain
        return {"novelty": novelty, "unknown": novelty > 1}

    def fit(self, embeddings: np.ndarray, targets: np.ndarray) -> None:
        """Fit on an even sample of some known images."""
        rows, most = spread(len(embeddings), FITTED_IMAGES), self._means.shape[0]
        embeddings, targets = embeddings[rows], targets[rows]
        finite = np.isfinite(embeddings).all()
        distances = held_out_distances(embeddings, targets, most) if finite else np.empty(0)
        if len(distances):
            centre, axes, means = NoveltyModel.fitted(embeddings, targets, most)
            self._centre.assign(centre)
            self._axes.assign(np.pad(axes, [(0, 0), (0, self._axes.shape[1] - axes.shape[1])]))
            self._means.assign(np.pad(means, [(0, most - len(means)), (0, 0)], "edge"))
        padded = np.pad(distances, (0, FITTED_IMAGES - len(distances)))
        self._distances.assign(padded.astype(np.float32))
        self.set_threshold()

    def set_threshold(self) -> None:
        """Scale the novelty for the rate, from the held-out distances."""
        distances = self._distances.numpy()
        gain = 1 / radius_at(distances[distances > 0], self._rate)
        # TFLite's converter turns a product with 0 into an output that its runtime cannot read.
        self._gain.assign(np.float32(max(gain, 1e-30)))
