"""Reading and applying EXIF orientation. With damaged or no EXIF, an image is left as stored."""

import tensorflow as tf

from estimator_cls.data.images.graph.binary import big_endian, little_endian, matches, read, stretch
from estimator_cls.data.images.graph.branches import branch, run_branch

__all__ = ["orientation_of", "turn_upright"]

_JPEG_MARK = r"Exif\x00\x00"
_CHUNK_MARK = rf"eXIf|EXIF\C{{4}}(?:{_JPEG_MARK})?"  # PNG's chunk, and WebP's.
_TIFF_START = r"(II\*\x00|MM\x00\*)"
_ORIENTATION_TAG, _LONG_TYPE = 0x0112, 4
_APP1, _START_OF_SCAN = 0xE1, 0xDA
_ENTRY_BYTES, _MAX_ENTRIES, _MAX_SEGMENTS = 12, 512, 1024

# For orientations 1 to 8: whether to swap the axes, then reverse the rows, then the columns.
_MOVES = [[0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 0], [1, 0, 0], [1, 0, 1], [1, 1, 1], [1, 1, 0]]


def turn_upright(image: tf.Tensor, encoded: tf.Tensor) -> tf.Tensor:
    """Turn uint8 [h, w, 3] pixels as the file that they came from says."""
    # One search spares most files the parser.
    marked = matches(encoded, rf"\C*(?:{_JPEG_MARK}|{_CHUNK_MARK}){_TIFF_START}")
    branches = [branch(_as_stored), branch(_turned)]
    return run_branch(tf.cast(marked, tf.int32), branches, image, encoded)


def _as_stored(image: tf.Tensor, _encoded: tf.Tensor) -> tf.Tensor:
    return image


def _turned(image: tf.Tensor, encoded: tf.Tensor) -> tf.Tensor:
    moves = tf.gather(_MOVES, orientation_of(encoded) - 1)
    swapped = tf.transpose(image, tf.gather([[0, 1, 2], [1, 0, 2]], moves[0]))
    axes = tf.reshape(tf.where(tf.not_equal(moves[1:], 0)), [-1])
    return tf.reverse(swapped, axes)


def orientation_of(encoded: tf.Tensor) -> tf.Tensor:
    """Read a file's EXIF orientation, from 1 to 8. Any bytes without a valid one give 1."""
    in_chunk = tf.strings.regex_replace(
        encoded, rf"^(?:\CPNG|RIFF)\C*?(?:{_CHUNK_MARK}){_TIFF_START}", r"\1", replace_global=False
    )
    is_jpeg = tf.equal(tf.strings.substr(encoded, 0, 2), b"\xff\xd8")
    return _orientation_in(tf.where(is_jpeg, _jpeg_exif(encoded), in_chunk))


def _jpeg_exif(encoded: tf.Tensor) -> tf.Tensor:
    """Find a JPEG's EXIF by walking its segments, since a search could find a thumbnail's."""

    def step(start: tf.Tensor, _searching: tf.Tensor, _exif: tf.Tensor) -> list[tf.Tensor]:
        head = read(encoded, start, 4)
        length = big_endian(head[2:])
        found = tf.equal(head[1], _APP1) & tf.equal(stretch(encoded, start + 4, 6), b"Exif\0\0")
        exif = stretch(encoded, start + 10, tf.maximum(length - 8, 0) * tf.cast(found, tf.int64))
        filler = tf.equal(head[1], 0xFF)
        searching = tf.equal(head[0], 0xFF) & tf.not_equal(head[1], _START_OF_SCAN) & ~found
        return [tf.where(filler, start + 1, start + 2 + length), searching, exif]

    return tf.while_loop(
        lambda _start, searching, _exif: searching,
        step,
        [tf.constant(2, tf.int64), tf.constant(True), tf.constant(b"")],
        maximum_iterations=_MAX_SEGMENTS,
    )[2]


def _orientation_in(tiff: tf.Tensor) -> tf.Tensor:
    head = read(tiff, 0, 8)
    intel = tf.equal(head[0], ord("I"))

    def number(octets: tf.Tensor) -> tf.Tensor:
        return tf.where(intel, little_endian(octets), big_endian(octets))

    directory = read(tiff, number(head[4:]), 2 + _MAX_ENTRIES * _ENTRY_BYTES)
    entries = tf.reshape(directory[2:], [_MAX_ENTRIES, _ENTRY_BYTES])[: number(directory[:2])]
    is_long = tf.equal(number(entries[:, 2:4]), _LONG_TYPE)
    values = tf.where(is_long, number(entries[:, 8:]), number(entries[:, 8:10]))
    valid = tf.equal(number(entries[:, :2]), _ORIENTATION_TAG) & (values <= 8)
    valid &= matches(tiff, _TIFF_START)
    return tf.maximum(tf.reduce_max(values * tf.cast(valid, tf.int64)), 1)
