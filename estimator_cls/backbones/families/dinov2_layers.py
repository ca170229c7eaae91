"""The arithmetic in which our DINOv2 differs from keras-hub's."""

import keras
import numpy as np
import tensorflow as tf

from estimator_cls.backbones.arithmetic import (
    as_float,
    attention,
    layer_norm,
    product,
    resizing_weights,
)
from estimator_cls.backbones.fusing import fusible
from estimator_cls.backbones.network import Size
from estimator_cls.backbones.repeated import sharing_one_trace

__all__ = ["dinov2_blocks", "embeddings_for", "resize_positions"]


def resize_positions(embeddings: keras.Layer) -> None:
    """Resize the position embeddings to the image size as the reference implementation does."""
    table = embeddings.position_embeddings.numpy()[0]
    source = round((len(table) - 1) ** 0.5)
    grid = table[1:].reshape(source, source, -1)
    down, across = (
        resizing_weights(
            source, side // embeddings.patch_size, embeddings.antialias_in_interpolation
        )
        for side in embeddings.image_shape[:2]
    )
    grid = np.einsum("ia,abd,jb->ijd", down, grid, across, optimize=True)
    resized = np.concatenate([table[:1], grid.reshape(-1, table.shape[1])])
    embeddings.interpolated_position_embeddings.assign(resized[None].astype("float32"))


def embeddings_for(embeddings: keras.Layer, size: Size) -> keras.Layer:
    """Copy keras-hub's embeddings for an input that is not square, which its backbone refuses."""
    copy = type(embeddings).from_config(embeddings.get_config() | {"image_shape": size})
    copy.build((None, *size, 3))
    for ours, theirs in zip(copy.weights, embeddings.weights, strict=True):
        if ours.shape == theirs.shape:
            ours.assign(theirs)
    tokens = 1 + copy.num_register_tokens + copy.interpolated_num_patches
    copy.compute_output_shape = lambda _: (None, tokens, copy.hidden_dim)
    return copy


class _FlatBlock(keras.layers.Layer):
    """A keras-hub encoder layer's arithmetic on its own variables, as plain matrix products.

    The residual stream stays float32.
    """

    def __init__(self, layer: keras.Layer) -> None:
        super().__init__(name=layer.name, autocast=False)
        self.layer = layer
        self.built = True

    def compute_output_shape(self, shape: tf.TensorShape) -> tf.TensorShape:
        return shape

    def call(self, tokens: tf.Tensor, training: bool = False) -> tf.Tensor:
        return self._encode(tokens)

    @fusible
    def _encode(self, tokens: tf.Tensor) -> tf.Tensor:
        layer, inner, dtype = self.layer, self.layer.attention.attention, self.compute_dtype
        _, count, width = tokens.shape
        rows = tf.reshape(as_float(tokens), [-1, width])

        normalised = layer_norm(rows, layer.norm1, dtype)
        query, key, value = (
            product(normalised, dense)
            for dense in (inner.query_dense, inner.key_dense, inner.value_dense)
        )
        mixed = attention(query, key, value, (count, count), layer.num_heads)
        rows += as_float(product(mixed, inner.output_dense)) * as_float(layer.layer_scale1.lambda1)

        hidden = tf.nn.gelu(product(layer_norm(rows, layer.norm2, dtype), layer.mlp.fc1))
        rows += as_float(product(hidden, layer.mlp.fc2)) * as_float(layer.layer_scale2.lambda1)
        return tf.reshape(rows, [-1, count, width])


def dinov2_blocks(backbone: keras.Model, embeddings: keras.Layer) -> list[keras.Layer]:
    """Split the encoder, which is one Keras layer, so that it can be frozen up to any block."""
    plain = not (backbone.use_swiglu_ffn or backbone.dropout_rate or backbone.drop_path_rate)
    layers = backbone.encoder.layers
    if plain:
        layers = sharing_one_trace([_FlatBlock(layer) for layer in layers])
    return [embeddings, *layers, backbone.layernorm]
