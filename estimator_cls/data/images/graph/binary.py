"""Reading fields out of a string tensor. Nothing here fails on a string that is too short."""

import tensorflow as tf

__all__ = ["big_endian", "little_endian", "matches", "read", "stretch"]


def stretch(data: tf.Tensor, start: tf.Tensor | int, length: tf.Tensor | int) -> tf.Tensor:
    """Cut up to `length` bytes from `start`, as a string."""
    end = tf.cast(tf.strings.length(data), tf.int64)
    start = tf.minimum(tf.convert_to_tensor(start, tf.int64), end)
    return tf.strings.substr(data, start, tf.convert_to_tensor(length, tf.int64))


def read(data: tf.Tensor, start: tf.Tensor | int, count: int) -> tf.Tensor:
    """Read `count` bytes from `start` as int64, with zeros beyond the end."""
    part = data if isinstance(start, int) and start == 0 else stretch(data, start, count)
    return tf.cast(tf.io.decode_raw(part, tf.uint8, fixed_length=count), tf.int64)


def little_endian(octets: tf.Tensor) -> tf.Tensor:
    """Combine the bytes on the last axis into unsigned numbers, least significant first."""
    return tf.reduce_sum(octets * [256**place for place in range(octets.shape[-1])], axis=-1)


def big_endian(octets: tf.Tensor) -> tf.Tensor:
    """Combine the bytes on the last axis into unsigned numbers, most significant first."""
    return tf.reduce_sum(octets * [256**place for place in range(octets.shape[-1])][::-1], axis=-1)


def matches(data: tf.Tensor, pattern: str) -> tf.Tensor:
    r"""Tell whether `data` starts with the RE2 `pattern`, in which \C is any one byte."""
    return tf.strings.regex_full_match(data, rf"(?:{pattern})\C*")
