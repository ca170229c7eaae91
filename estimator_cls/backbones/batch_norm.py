"""BatchNorm through TensorFlow's fused kernel. Keras 3 spells it out in a dozen slower ops.

oneDNN folds the fused kernel into its convolution at run time, so exports keep their variables.
"""

import keras
import tensorflow as tf

from estimator_cls.compat.keras_internals import sublayers
from estimator_cls.config import ModelConfig

__all__ = ["FusedBatchNormalization", "configure_batch_norm", "with_fused_batch_norm"]


def _over_replicas(
    inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """What the fused kernel would give for all replicas' inputs together, in one exchange."""
    x, axes = tf.cast(inputs, tf.float32), [0, 1, 2]
    count = tf.cast(tf.reduce_prod(tf.shape(x)[:3]), tf.float32)
    local_mean = tf.reduce_sum(x, axes) / tf.maximum(count, 1)
    spread = tf.reduce_sum(tf.square(x - local_mean), axes)
    # In float32, a large mean would swallow the variance.
    count, local_mean, spread = (
        tf.cast(value, tf.float64) for value in (count, local_mean, spread)
    )
    squares = spread + count * tf.square(local_mean)
    local_sums = tf.stack([count * tf.ones_like(spread), count * local_mean, squares])
    sums = tf.distribute.get_replica_context().all_reduce("SUM", local_sums)
    total = tf.maximum(sums[0], 1)
    mean = sums[1] / total
    variance = tf.maximum(sums[2] / total - tf.square(mean), 0)
    unbiased = variance * total / tf.maximum(total - 1, 1)
    mean, variance, unbiased = (tf.cast(value, tf.float32) for value in (mean, variance, unbiased))
    outputs = tf.nn.batch_normalization(x, mean, variance, beta, gamma, epsilon)
    return tf.cast(outputs, inputs.dtype), mean, unbiased


class FusedBatchNormalization(keras.layers.BatchNormalization):
    """BatchNorm for channels-last images. Like PyTorch's, it averages the unbiased variance."""

    # On a GPU, the fused kernel has no deterministic gradient under the stored statistics.
    deterministic = False

    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: None = None) -> tf.Tensor:
        """Normalise `inputs`, and in training update the stored statistics."""
        learning = bool(training and self.trainable)
        mean, variance = self.moving_mean.value, self.moving_variance.value
        gamma = self.gamma.value if self.scale else tf.ones_like(mean)
        beta = self.beta.value if self.center else tf.zeros_like(mean)
        if self.deterministic and training and not learning:
            x = tf.cast(inputs, tf.float32)
            outputs = tf.nn.batch_normalization(x, mean, variance, beta, gamma, self.epsilon)
            return tf.cast(outputs, inputs.dtype)
        replica = tf.distribute.get_replica_context()
        shared = learning and replica is not None and replica.num_replicas_in_sync > 1
        if shared and self.synchronized:
            outputs, batch_mean, batch_variance = _over_replicas(inputs, gamma, beta, self.epsilon)
        else:
            outputs, batch_mean, batch_variance = tf.compat.v1.nn.fused_batch_norm(
                inputs,
                gamma,
                beta,
                mean=None if learning else mean,
                variance=None if learning else variance,
                epsilon=self.epsilon,
                is_training=learning,
            )
            if shared:  # A replica's share may be empty.
                batch_mean = tf.where(tf.size(inputs) > 0, batch_mean, mean)
                batch_variance = tf.where(tf.size(inputs) > 0, batch_variance, variance)
        if learning:
            rate = 1 - self.momentum
            self.moving_mean.assign(mean + (batch_mean - mean) * rate)
            self.moving_variance.assign(variance + (batch_variance - variance) * rate)
        return outputs


def _fused(layer: keras.Layer) -> keras.Layer:
    plain = type(layer) is keras.layers.BatchNormalization and not getattr(layer, "renorm", False)
    if not (plain and layer.axis in (-1, 3) and len(layer.input.shape) == 4):
        return layer
    fused = FusedBatchNormalization.from_config(layer.get_config())
    fused.build(layer.input.shape)
    fused.set_weights(layer.get_weights())
    return fused


def with_fused_batch_norm(model: keras.Model) -> keras.Model:
    """The same functional model, sharing every layer but its BatchNorms."""
    plain = keras.Model(model.inputs[0], model.output)
    return keras.models.clone_model(plain, clone_function=_fused)


def configure_batch_norm(
    blocks: list[keras.Layer], model: ModelConfig, synchronized: bool, deterministic: bool
) -> None:
    """Apply a run's settings to every BatchNorm layer in `blocks`."""
    for layer in sublayers(*blocks):
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.synchronized = layer.synchronized or synchronized
            layer.deterministic = deterministic
            layer.epsilon = model.batch_norm_epsilon or layer.epsilon
            if model.batch_norm_momentum is not None:
                layer.momentum = model.batch_norm_momentum
