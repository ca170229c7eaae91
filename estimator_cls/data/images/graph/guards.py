"""What the formats' decoders share: checks before any pixel is touched, and a white canvas."""

import tensorflow as tf

from estimator_cls.data.images.graph.binary import matches
from estimator_cls.data.images.spec import LONGEST_SIDE

__all__ = ["UNKNOWN_FORMAT", "checked", "on_canvas", "on_white", "why_unknown", "within_limit"]

# `convert.graph_decodes` recognises the same formats outside the graph.
_FORMATS = "JPEG, PNG, GIF, WebP and uncompressed 8-, 24- or 32-bit BMP"
UNKNOWN_FORMAT = f"Not an image that this model can decode. It takes {_FORMATS}."
# It has no example in JSON, since TensorFlow would show each quotation mark with a backslash.
_STILL_BASE64 = (
    "Not an image that this model can decode: it is base64 text. Over REST, put it in an object "
    "under the key b64, encoded once and without a data: prefix. Over gRPC, send the bare bytes."
)


def checked(value: tf.Tensor, condition: tf.Tensor, message: str | tf.Tensor) -> tf.Tensor:
    """Return `value` behind an assertion, which fails with `message` unless `condition` holds."""
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=[message])]):
        return tf.identity(value)


def why_unknown(encoded: tf.Tensor) -> tf.Tensor:
    """Word the refusal of a file of no known format. It is in the graph, so any server gives it."""
    is_base64 = matches(tf.strings.substr(encoded, 0, 32), r"data:|[\w+/-]{32}")
    return tf.where(is_base64, _STILL_BASE64, UNKNOWN_FORMAT)


def within_limit(encoded: tf.Tensor, size: tf.Tensor, max_megapixels: float) -> tf.Tensor:
    """Return `encoded` behind an assertion that the two sides in `size` are within the limit."""
    sides = tf.cast(size, tf.float64)
    return checked(
        encoded,
        (tf.reduce_prod(sides) <= max_megapixels * 1e6) & (tf.reduce_max(sides) <= LONGEST_SIDE),
        f"The image is over {max_megapixels:g} megapixels or {LONGEST_SIDE:,} pixels on a side, "
        "the most that this model takes. Send a smaller one.",
    )


def on_white(color: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    """Composite uint8 pixels over white, in 16 bits so that a large image needs little memory."""
    ink = tf.cast(tf.bitwise.invert(color), tf.uint16) * tf.cast(alpha, tf.uint16)
    return tf.bitwise.invert(tf.cast((ink + 127) // 255, tf.uint8))


def on_canvas(frame: tf.Tensor, corner: tf.Tensor, size: tf.Tensor, canvas: tf.Tensor) -> tf.Tensor:
    """Put an animation's frame in its place. The three pairs are (x, y), as files have them."""
    margins = tf.reverse(tf.stack([corner, canvas - corner - size], axis=1), [0])
    return tf.pad(frame, tf.concat([margins, [[0, 0]]], axis=0), constant_values=255)
