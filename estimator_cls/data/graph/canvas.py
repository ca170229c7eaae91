"""Filling the transparent or uncovered parts of an image with white."""

import tensorflow as tf

__all__ = ["on_canvas", "on_white"]


def on_white(color: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    """Composite uint8 pixels over white, in 16 bits so that a large image needs little memory."""
    ink = tf.cast(tf.bitwise.invert(color), tf.uint16) * tf.cast(alpha, tf.uint16)
    return tf.bitwise.invert(tf.cast((ink + 127) // 255, tf.uint8))


def on_canvas(frame: tf.Tensor, corner: tf.Tensor, size: tf.Tensor, canvas: tf.Tensor) -> tf.Tensor:
    """Put an animation's frame in its place. The three pairs are (x, y), as files have them."""
    margins = tf.reverse(tf.stack([corner, canvas - corner - size], axis=1), [0])
    return tf.pad(frame, tf.concat([margins, [[0, 0]]], axis=0), constant_values=255)
