"""ConvNeXt's arithmetic. Only the depthwise convolution is no plain matrix product."""

import keras
import tensorflow as tf

from estimator_cls.backbones.arithmetic import Block, as_float, layer_norm, patches_as_rows, product
from estimator_cls.backbones.fusing import fusible

__all__ = ["Downsampling", "ResidualBlock"]


class Downsampling(Block):
    """Maps each square of `stride` cells to one, with a normalisation before or after."""

    def __init__(
        self, name: str, shape: tuple[int, ...], width: int, stride: int, normalises_first: bool
    ) -> None:
        super().__init__(name, (shape[0] // stride, shape[1] // stride, width))
        self._stride, self._normalises_first = stride, normalises_first
        # The checkpoint numbers the two in the order in which they run.
        norm_name, dense_name = "01" if normalises_first else "10"
        self.normalisation = self.norm(norm_name, shape[2] if normalises_first else width)
        self.projection = self.dense(dense_name, stride * stride * shape[2], width)

    def call(self, maps: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Compute the smaller maps."""
        if self._normalises_first:
            rows = layer_norm(tf.reshape(maps, [-1, maps.shape[3]]), self.normalisation, "float32")
            maps = tf.reshape(rows, [-1, *maps.shape[1:]])
        patches = tf.cast(patches_as_rows(maps, self._stride), self.compute_dtype)
        rows = as_float(product(patches, self.projection))
        if not self._normalises_first:
            rows = layer_norm(rows, self.normalisation, "float32")
        return tf.reshape(rows, [-1, *self.shape])


class ResidualBlock(Block):
    """A depthwise convolution, and then two dense layers on each cell."""

    def __init__(self, name: str, shape: tuple[int, ...], window: int) -> None:
        super().__init__(name, shape)
        width = shape[2]
        depthwise = keras.layers.DepthwiseConv2D(window, padding="same", name="conv_dw")
        self.depthwise = self.built_layer(depthwise, *shape)
        self.normalisation = self.norm("norm", width)
        self.expansion = self.dense("mlp_fc1", width, 4 * width)
        self.projection = self.dense("mlp_fc2", 4 * width, width)
        self.layer_scale = self.variable("layer_scale", (width,), "zeros")

    def call(self, maps: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Add the block's result to its input."""
        # XLA's depthwise convolution would make the block up to three times as slow.
        return self._add_feed_forward(maps, self.depthwise(tf.cast(maps, self.compute_dtype)))

    @fusible
    def _add_feed_forward(self, maps: tf.Tensor, mixed: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(mixed, [-1, self.shape[2]])
        rows = layer_norm(rows, self.normalisation, self.compute_dtype)
        rows = product(tf.nn.gelu(product(rows, self.expansion)), self.projection)
        change = as_float(rows) * as_float(self.layer_scale)
        return as_float(maps) + tf.reshape(change, [-1, *self.shape])
