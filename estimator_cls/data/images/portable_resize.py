"""The resize of `preprocess` as two matrix products, for a file that is to resize photos itself.

No other runtime has TensorFlow's resampling op, and their own give other pixels. Any can multiply.
"""

import math
from collections.abc import Callable

import tensorflow as tf

from estimator_cls.data.images.preprocess import in_photo, placement, with_spec_colours
from estimator_cls.data.images.spec import ImageSpec
from estimator_cls.formats.frozen_graph import Framing

__all__ = ["framing_of"]


def _where(condition: tf.Tensor) -> tf.Tensor:
    return tf.cast(condition, tf.float32)


def _box(distance: tf.Tensor) -> tf.Tensor:
    return (_where(distance < 0.5) + _where(distance <= 0.5)) / 2


def _keys_cubic(distance: tf.Tensor) -> tf.Tensor:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return tf.where(distance < 1, near, far * _where(distance < 2))


def _lanczos3(distance: tf.Tensor) -> tf.Tensor:
    angle = math.pi * tf.maximum(distance, 1e-4)
    return 3 * tf.sin(angle) * tf.sin(angle / 3) / (angle * angle) * _where(distance <= 3)


_KERNELS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "bilinear": lambda distance: tf.maximum(1 - distance, 0),
    "bicubic": _keys_cubic,
    "lanczos": _lanczos3,
    "area": _box,
    "nearest": _box,
}


def _weights(old: tf.Tensor, new: int, scale: tf.Tensor, corner: tf.Tensor, how: str) -> tf.Tensor:
    """Give each of the `new` pixels along one side its share of each of the `old` ones."""
    step = 1 / scale
    centres = (tf.range(new, dtype=tf.float32)[:, None] + 0.5) * step - corner * step
    reach = 1.0 if how == "nearest" else tf.maximum(step, 1)
    weights = _KERNELS[how](tf.abs(tf.range(old)[None] + 0.5 - centres) * (1 / reach))
    weights *= _where(centres >= 0) * _where(centres <= old)  # The bars of `pad` stay black.
    return weights / tf.maximum(tf.reduce_sum(weights, axis=1, keepdims=True), 1e-9)


def framing_of(spec: ImageSpec) -> Framing:
    """Trace what `spec` does to photos. Those of the model's own size count as resized already."""

    def sides(photos: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.shape(photos)[1:3], tf.float32)

    def is_resized(photos: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(tf.abs(sides(photos) - [spec.height, spec.width])) < 1

    def resampled(photos: tf.Tensor) -> tf.Tensor:
        size, (scale, corner) = sides(photos), placement(sides(photos), spec)
        down, across = (
            _weights(size[axis], new, scale[axis], corner[axis], spec.resize_method)
            for axis, new in enumerate((spec.height, spec.width))
        )
        count, height, width, _ = tf.unstack(tf.shape(photos))
        rows = down @ tf.reshape(photos, [count, height, width * 3])
        pixels = across @ tf.reshape(rows, [count, spec.height, width, 3])
        return tf.maximum(tf.minimum(pixels, 255.0), 0.0)

    def resized(photos: tf.Tensor) -> tf.Tensor:
        pixels = tf.cond(is_resized(photos), lambda: photos, lambda: resampled(photos))
        return tf.reshape(with_spec_colours(pixels, spec), [-1, spec.height, spec.width, 3])

    def points_in(photos: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        return tf.where(is_resized(photos), points, in_photo(points, sides(photos), spec))

    return Framing(resized, points_in)
