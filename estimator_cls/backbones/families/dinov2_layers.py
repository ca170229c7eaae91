"""The arithmetic in which our DINOv2 differs from keras-hub's."""

import keras
import numpy as np
import tensorflow as tf

__all__ = ["dinov2_blocks", "resize_positions"]

# PyTorch's bicubic kernel, which the weights were trained with. TensorFlow's has -0.5.
_CUBIC = -0.75


def _bicubic_weights(source: int, target: int) -> np.ndarray:
    """Return the [target, source] matrix that resizes an axis as PyTorch's `interpolate` does."""
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    weights = np.zeros((target, source))
    for offset in range(-1, 3):
        taps = np.floor(centres).astype(int) + offset
        distance = np.abs(centres - taps)
        near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * _CUBIC
        places = np.arange(target), taps.clip(0, source - 1)
        np.add.at(weights, places, np.where(distance <= 1, near, far))
    return weights


def resize_positions(embeddings: keras.Layer) -> None:
    """Resize the position embeddings to the image size as the reference implementation does."""
    table = embeddings.position_embeddings.numpy()[0]
    source = round((len(table) - 1) ** 0.5)
    target = round((embeddings.interpolated_position_embeddings.shape[1] - 1) ** 0.5)
    grid = table[1:].reshape(source, source, -1)
    if embeddings.antialias_in_interpolation:  # There the two libraries use the same kernel.
        grid = tf.image.resize(grid, (target, target), "bicubic", antialias=True).numpy()
    else:
        weights = _bicubic_weights(source, target)
        grid = np.einsum("ia,abd,jb->ijd", weights, grid, weights, optimize=True)
    resized = np.concatenate([table[:1], grid.reshape(-1, table.shape[1])])
    embeddings.interpolated_position_embeddings.assign(resized[None].astype("float32"))


class _FlatBlock(keras.layers.Layer):
    """A keras-hub encoder layer's arithmetic on its own variables, as plain matrix products.

    oneDNN fuses these with their bias and GELU and has bfloat16 kernels for them, neither of
    which it does for Keras's einsum attention. The residual stream stays float32.
    """

    def __init__(self, layer: keras.Layer) -> None:
        super().__init__(name=layer.name, autocast=False)
        self.layer = layer
        self.built = True

    def compute_output_shape(self, shape: tf.TensorShape) -> tf.TensorShape:
        return shape

    def _normalised(self, x: tf.Tensor, norm: keras.Layer) -> tf.Tensor:
        centred = x - tf.reduce_mean(x, axis=1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), axis=1, keepdims=True)
        standard = centred * tf.math.rsqrt(variance + norm.epsilon)
        return tf.cast(standard * _float(norm.gamma) + _float(norm.beta), self.compute_dtype)

    def _dense(self, x: tf.Tensor, dense: keras.Layer) -> tf.Tensor:
        kernel, bias = (tf.cast(v.value, x.dtype) for v in (dense.kernel, dense.bias))
        if kernel.shape.rank > 2:  # Attention keeps an axis for its heads.
            kernel, bias = tf.reshape(kernel, [x.shape[1], -1]), tf.reshape(bias, [-1])
        return tf.nn.bias_add(tf.matmul(x, kernel), bias)

    def call(self, tokens: tf.Tensor, training: bool = False) -> tf.Tensor:
        layer, attention = self.layer, self.layer.attention.attention
        _, count, width = tokens.shape
        by_head = [-1, count, layer.num_heads, width // layer.num_heads]
        x = tf.reshape(tf.cast(tokens, tf.float32), [-1, width])

        normalised = self._normalised(x, layer.norm1)
        query, key, value = (
            tf.transpose(tf.reshape(self._dense(normalised, dense), by_head), [0, 2, 1, 3])
            for dense in (attention.query_dense, attention.key_dense, attention.value_dense)
        )
        weights = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) * by_head[-1] ** -0.5)
        mixed = tf.reshape(tf.transpose(tf.matmul(weights, value), [0, 2, 1, 3]), [-1, width])
        x += _float(self._dense(mixed, attention.output_dense)) * _float(layer.layer_scale1.lambda1)

        hidden = tf.nn.gelu(self._dense(self._normalised(x, layer.norm2), layer.mlp.fc1))
        x += _float(self._dense(hidden, layer.mlp.fc2)) * _float(layer.layer_scale2.lambda1)
        return tf.reshape(x, [-1, count, width])


def _float(value: tf.Tensor) -> tf.Tensor:
    return tf.cast(getattr(value, "value", value), tf.float32)


def dinov2_blocks(backbone: keras.Model) -> list[keras.Layer]:
    """Split the encoder, which is one Keras layer, so that it can be frozen up to any block."""
    plain = not (backbone.use_swiglu_ffn or backbone.dropout_rate or backbone.drop_path_rate)
    layers = [_FlatBlock(layer) if plain else layer for layer in backbone.encoder.layers]
    return [backbone.embeddings, *layers, backbone.layernorm]
