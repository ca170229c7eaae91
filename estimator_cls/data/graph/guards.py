"""The checks that every format's decoder makes before it touches any pixels."""

import tensorflow as tf

__all__ = ["UNKNOWN_FORMAT", "checked", "within_limit"]

# `convert.graph_decodes` recognises the same formats outside the graph.
_FORMATS = "JPEG, PNG, GIF, WebP and uncompressed 8-, 24- or 32-bit BMP"
UNKNOWN_FORMAT = f"Not an image that this model can decode. It takes {_FORMATS}."


def checked(value: tf.Tensor, condition: tf.Tensor, message: str) -> tf.Tensor:
    """Return `value` behind an assertion, which fails with `message` unless `condition` holds."""
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=[message])]):
        return tf.identity(value)


def within_limit(encoded: tf.Tensor, size: tf.Tensor, max_megapixels: float) -> tf.Tensor:
    """Return `encoded` behind an assertion that the two sides in `size` are within the limit."""
    return checked(
        encoded,
        tf.reduce_prod(tf.cast(size, tf.float64)) <= max_megapixels * 1e6,
        f"The image is over {max_megapixels:g} megapixels, the most that this model takes. "
        "Send a smaller one.",
    )
