"""Decoding a WebP image, or the first frame of an animated one.

An animation must never reach TensorFlow's decoder: in version 2.20, which the server runs, that
corrupts memory and ends the process. So its first frame is rewrapped as a still image.
"""

import tensorflow as tf

from estimator_cls.data.images.graph.binary import little_endian, matches, read, stretch
from estimator_cls.data.images.graph.guards import (
    UNKNOWN_FORMAT,
    checked,
    on_canvas,
    on_white,
    within_limit,
)

__all__ = ["decode_webp"]

_ANIMATION_FLAG = 0x02
_STILL_WITH_ALPHA = b"WEBPVP8X\x0a\0\0\0\x10\0\0\0"  # The size follows, in six bytes.
_CHUNK_HEADER, _FRAME_HEADER = 8, 16


def decode_webp(encoded: tf.Tensor, max_megapixels: float) -> tf.Tensor:
    """Decode a WebP image, or an animation's first frame, to uint8 RGB pixels on white."""
    encoded = checked(encoded, matches(encoded, r"RIFF\C{4}WEBPVP8[ LX]"), UNKNOWN_FORMAT)
    header = read(encoded, 0, 30)
    lossy = little_endian(tf.reshape(header[26:], [2, 2])) % 2**14
    lossless = little_endian(header[21:25]) // [1, 2**14] % 2**14 + 1
    extended = little_endian(tf.reshape(header[24:], [2, 3])) + 1
    is_extended, is_lossless = (tf.equal(header[15], ord(kind)) for kind in "XL")
    size = tf.where(is_extended, extended, tf.where(is_lossless, lossless, lossy))
    encoded = within_limit(encoded, size, max_megapixels)
    animated = is_extended & tf.equal(header[20] // _ANIMATION_FLAG % 2, 1)
    return tf.cond(animated, lambda: _first_frame(encoded, size), lambda: _still(encoded))


def _still(encoded: tf.Tensor) -> tf.Tensor:
    image = tf.raw_ops.DecodeWebP(contents=encoded)[0]
    # The least of no values is 255, so an image without a fourth channel is opaque.
    return on_white(image[:, :, :3], tf.reduce_min(image[:, :, 3:], axis=2, keepdims=True))


def _first_frame(encoded: tf.Tensor, canvas: tf.Tensor) -> tf.Tensor:
    end = tf.cast(tf.strings.length(encoded), tf.int64)

    def length_at(start: tf.Tensor) -> tf.Tensor:
        return (little_endian(read(encoded, start + 4, 4)) + 1) // 2 * 2

    (start,) = tf.while_loop(
        lambda at: (at < end) & tf.not_equal(stretch(encoded, at, 4), b"ANMF"),
        lambda at: [at + _CHUNK_HEADER + length_at(at)],
        [tf.constant(12, tf.int64)],
    )
    frame = stretch(encoded, start + _CHUNK_HEADER, length_at(start))
    half_corner, last_pixel = tf.unstack(little_endian(tf.reshape(read(frame, 0, 12), [2, 2, 3])))
    corner, size = 2 * half_corner, last_pixel + 1
    fits = (start < end) & tf.reduce_all(corner + size <= canvas)
    frame = checked(frame, fits, "The WebP animation is damaged.")

    body = tf.strings.join(
        [_STILL_WITH_ALPHA, stretch(frame, 6, 6), stretch(frame, _FRAME_HEADER, end)]
    )
    digits = tf.strings.length(body) // [256**place for place in range(4)] % 256
    length = tf.strings.reduce_join(tf.gather([bytes([value]) for value in range(256)], digits))
    return on_canvas(_still(tf.strings.join([b"RIFF", length, body])), corner, size, canvas)
