"""What a student is to copy from its teacher, and the losses for that.

A teacher is nearly sure of the images that it has learnt, so its probabilities say little more
than the labels. Its embeddings say much more: which images are alike, and in what way.
"""

import keras
import numpy as np
import tensorflow as tf

from estimator_cls.data.sampling import spread
from estimator_cls.estimator.store import get_or_create
from estimator_cls.tasks import Task

__all__ = ["distillation_losses", "teacher_targets"]

# Softens both models' probabilities, so that the unlikely classes count (Hinton et al., 2015).
_TEMPERATURE = 2.0
_EMBEDDING_WEIGHT = 4.0
_MOST_AXES, _SAMPLED_IMAGES = 64, 2000


def teacher_targets(logits: np.ndarray, embeddings: np.ndarray, task: Task) -> np.ndarray:
    """Join each image's softened probabilities to its embedding along the main axes.

    The axes are scaled to a total variance of 1, so that one weight suits every teacher.
    """
    sample = embeddings[spread(len(embeddings), _SAMPLED_IMAGES)].astype(np.float64)
    centre = sample.mean(axis=0)
    axes = np.linalg.svd(sample - centre, full_matrices=False)[2][:_MOST_AXES].T
    axes /= np.sqrt(((sample - centre) @ axes).var(axis=0).sum()) or 1.0
    points = embeddings @ axes.astype(np.float32) - centre @ axes
    softened = task.probabilities(logits / _TEMPERATURE)
    return np.column_stack([softened, points]).astype(np.float32)


def distillation_losses(
    logits: tf.Tensor, embeddings: tf.Tensor, targets: tf.Tensor, task: Task
) -> tuple[dict[str, tf.Tensor], list[keras.Variable]]:
    """Trace each example's losses against its row of `teacher_targets`, by name.

    Also return the variables of the layer that maps the student's embedding onto the teacher's.
    """
    softened, points = targets[:, : logits.shape[1]], targets[:, logits.shape[1] :]

    def build() -> keras.Layer:
        layer = keras.layers.Dense(points.shape[1], kernel_initializer="zeros", name="projection")
        layer.build(embeddings.shape)
        return layer

    projection = get_or_create("projection", build)
    errors = projection(embeddings) - points
    copied = task.loss_in_graph(logits / _TEMPERATURE, softened)
    losses = {
        "distillation_loss": _TEMPERATURE**2 * copied,
        "embedding_loss": _EMBEDDING_WEIGHT * tf.reduce_sum(tf.square(errors), axis=1),
    }
    return losses, projection.trainable_variables
