"""What the families' layers share: plain matrix products on rows, and PyTorch's convolutions.

oneDNN fuses a plain product with its bias and GELU and has bfloat16 kernels for it, neither of
which it does for Keras's einsum layers.
"""

import keras
import numpy as np
import tensorflow as tf

from estimator_cls.backbones.batch_norm import FusedBatchNormalization

__all__ = [
    "Block",
    "as_float",
    "attention",
    "convolution",
    "layer_norm",
    "patches_as_rows",
    "product",
    "resizing_weights",
]

# PyTorch's bicubic kernel, which the weights were trained with. TensorFlow's has -0.5.
_CUBIC = -0.75
_EPSILON = 1e-6


def as_float(value: tf.Tensor | keras.Variable) -> tf.Tensor:
    """Read a tensor or a variable in float32, whatever the precision of the layer."""
    return tf.cast(getattr(value, "value", value), tf.float32)


def layer_norm(rows: tf.Tensor, norm: keras.Layer, dtype: str) -> tf.Tensor:
    """Apply a LayerNormalization's variables to rows in float32, and give the result in `dtype`."""
    rows = as_float(rows)
    centred = rows - tf.reduce_mean(rows, axis=1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), axis=1, keepdims=True)
    standard = centred * tf.math.rsqrt(variance + norm.epsilon)
    return tf.cast(standard * as_float(norm.gamma) + as_float(norm.beta), dtype)


def product(rows: tf.Tensor, dense: keras.Layer) -> tf.Tensor:
    """Apply a dense layer's variables to rows, in the rows' precision."""
    kernel, bias = (tf.cast(v.value, rows.dtype) for v in (dense.kernel, dense.bias))
    if kernel.shape.rank > 2:  # keras-hub's attention keeps an axis for its heads.
        kernel, bias = tf.reshape(kernel, [rows.shape[1], -1]), tf.reshape(bias, [-1])
    return tf.nn.bias_add(tf.matmul(rows, kernel), bias)


def attention(
    query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, counts: tuple[int, int], heads: int
) -> tf.Tensor:
    """Mix the rows of `value` for each row of `query`. `counts` has an image's queries and keys."""
    width = query.shape[1]

    def by_head(rows: tf.Tensor, count: int) -> tf.Tensor:
        return tf.transpose(tf.reshape(rows, [-1, count, heads, width // heads]), [0, 2, 1, 3])

    scores = tf.matmul(by_head(query, counts[0]), by_head(key, counts[1]), transpose_b=True)
    mixed = tf.matmul(tf.nn.softmax(scores * (width // heads) ** -0.5), by_head(value, counts[1]))
    return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, width])


def patches_as_rows(maps: tf.Tensor, side: int) -> tf.Tensor:
    """Cut maps into squares, and give each as one row. Any remainder at the edges is dropped."""
    _, height, width, channels = maps.shape
    if height % side or width % side:
        maps = maps[:, : height // side * side, : width // side * side]
    return tf.reshape(tf.nn.space_to_depth(maps, side), [-1, side * side * channels])


def resizing_weights(source: int, target: int, antialias: bool) -> np.ndarray:
    """Return the [target, source] matrix that resizes an axis as PyTorch's bicubic mode does."""
    if antialias:  # There the two libraries use the same kernel.
        with tf.init_scope():
            rows = tf.eye(source)[:, None, :]
            return np.array(tf.image.resize(rows, (target, 1), "bicubic", antialias=True))[:, 0]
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


class Block(keras.layers.Layer):
    """A layer of fixed shapes that keeps its variables in inner layers, and does its own sums.

    What it gives stays float32 under any precision.
    """

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        super().__init__(name=name, autocast=False)
        # Of its output for one image.
        self.shape = shape
        self.built = True

    def compute_output_shape(self, _: tf.TensorShape) -> tuple[int | None, ...]:
        """Give the shape of its output."""
        return None, *self.shape

    def built_layer(self, layer: keras.Layer, *shape: int | None) -> keras.Layer:
        """Make an inner layer's variables, under this block's name."""
        with keras.name_scope(self.name):
            layer.build((None, *shape))
        return layer

    def dense(self, name: str, inputs: int, outputs: int) -> keras.Layer:
        """Make the variables for `product`."""
        return self.built_layer(keras.layers.Dense(outputs, name=name), inputs)

    def norm(self, name: str, width: int) -> keras.Layer:
        """Make the variables for `layer_norm`."""
        return self.built_layer(keras.layers.LayerNormalization(epsilon=_EPSILON, name=name), width)

    def variable(self, name: str, shape: tuple[int, ...], initializer: str) -> keras.Variable:
        """Make a variable that belongs to no inner layer."""
        return self.add_weight(shape, initializer, name=name)


def convolution(
    maps: keras.KerasTensor,
    names: tuple[str, str],
    kernel: int,
    filters: int | None,
    *,
    stride: int = 1,
    epsilon: float = 1e-5,
    pads_as_tensorflow: bool = False,
) -> keras.KerasTensor:
    """Add a convolution and its BatchNorm, under their `names`. Without `filters` it is depthwise.

    That is PyTorch's convolution with a group for each channel, and needs no XLA.
    """
    name, norm_name = (each.replace(".", "_") for each in names)
    padding = "same"
    if stride > 1 and kernel > 1 and not pads_as_tensorflow:
        maps, padding = keras.layers.ZeroPadding2D(kernel // 2, name=f"{name}_pad")(maps), "valid"
    options = {"strides": stride, "padding": padding, "use_bias": False, "name": name}
    if filters is None:
        maps = keras.layers.DepthwiseConv2D(kernel, **options)(maps)
    else:
        maps = keras.layers.Conv2D(filters, kernel, **options)(maps)
    return FusedBatchNormalization(epsilon=epsilon, name=norm_name)(maps)
