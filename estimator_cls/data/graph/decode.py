"""Decoding a file's bytes to upright RGB pixels, in the format that its content shows."""

import functools

import tensorflow as tf

from estimator_cls.data.graph.binary import big_endian, little_endian, matches, read, stretch
from estimator_cls.data.graph.exif import turn_upright
from estimator_cls.data.graph.gif import decode_gif
from estimator_cls.data.graph.guards import UNKNOWN_FORMAT, checked, on_white, within_limit
from estimator_cls.data.graph.webp import decode_webp

__all__ = ["decode"]

_JPEG_RATIOS = (1, 2, 4, 8)


def decode(encoded: tf.Tensor, max_megapixels: float, ample_side: float | None) -> tf.Tensor:
    """Decode a JPEG, PNG, GIF, WebP or BMP file to upright uint8 [height, width, 3] pixels.

    A JPEG is decoded at a smaller scale while both sides stay `ample_side` or more.
    """
    decoders = {
        b"\xff\xd8": lambda: _decode_jpeg(encoded, max_megapixels, ample_side),
        b"\x89P": lambda: _decode_png(encoded, max_megapixels),
        b"GI": lambda: decode_gif(encoded, max_megapixels),
        b"RI": lambda: decode_webp(encoded, max_megapixels),
        b"BM": lambda: _decode_bmp(encoded, max_megapixels),
    }
    known = tf.equal(tf.strings.substr(encoded, 0, 2), list(decoders))
    choice = tf.argmax(tf.cast(known, tf.int32), output_type=tf.int32)
    choice = checked(choice, tf.reduce_any(known), UNKNOWN_FORMAT)
    image = tf.switch_case(choice, list(decoders.values()))
    image.set_shape([None, None, 3])
    return turn_upright(image, encoded)


def _decode_jpeg(encoded: tf.Tensor, max_megapixels: float, ample_side: float | None) -> tf.Tensor:
    size = tf.image.extract_jpeg_shape(encoded)[:2]
    encoded = within_limit(encoded, size, max_megapixels)
    # The accurate transform is Pillow's and the browsers', so every tool sees the same pixels.
    at_ratio = functools.partial(tf.io.decode_jpeg, encoded, 3, dct_method="INTEGER_ACCURATE")
    if ample_side is None:
        return at_ratio(ratio=1)
    ample = tf.reduce_min(size) >= [round(ample_side * ratio) for ratio in _JPEG_RATIOS[1:]]
    branches = [functools.partial(at_ratio, ratio=ratio) for ratio in _JPEG_RATIOS]
    return tf.switch_case(tf.reduce_sum(tf.cast(ample, tf.int32)), branches)


def _decode_png(encoded: tf.Tensor, max_megapixels: float) -> tf.Tensor:
    header = read(encoded, 0, 25)
    encoded = checked(encoded, matches(encoded, r"\CPNG\r\n\x1a\n\C{4}IHDR"), UNKNOWN_FORMAT)
    encoded = within_limit(encoded, big_endian(tf.reshape(header[16:24], [2, 4])), max_megapixels)

    def with_alpha() -> tf.Tensor:
        color, alpha = tf.split(tf.io.decode_png(encoded, channels=4), [3, 1], axis=2)
        # An opaque image of under 8 bits gets that depth's greatest value as alpha, not 255.
        filler = tf.cast(2 ** tf.minimum(header[24], 8) - 1, tf.uint8)
        opaque = tf.reduce_all(tf.equal(alpha, filler))
        return tf.cond(opaque, lambda: color, lambda: on_white(color, alpha))

    may_be_clear = matches(encoded, r"\C{25}[\x04\x06]|\C*tRNS")
    return tf.cond(may_be_clear, with_alpha, lambda: tf.io.decode_png(encoded, channels=3))


def _decode_bmp(encoded: tf.Tensor, max_megapixels: float) -> tf.Tensor:
    """Decode a BMP row by row, since TensorFlow's decoder ignores palettes and channel masks."""
    words = tf.unstack(little_endian(tf.reshape(read(encoded, 10, 60), [15, 4])))
    start, header_size, width, signed_height, planes_and_bits, compression = words[:6]
    colors, masks, alpha_mask = words[9], words[11:14], words[14]
    depth = planes_and_bits // 2**16 // 8
    plain = tf.equal(compression, 0) & matches(encoded, r"\C{28}[\x08\x18\x20]\x00")
    masked = tf.equal(compression, 3) & tf.equal(depth, 4)
    masked &= tf.reduce_all(tf.equal(tf.stack(masks), [0xFF0000, 0xFF00, 0xFF]))
    top_down = signed_height >= 2**31
    height = tf.where(top_down, 2**32 - signed_height, signed_height)
    known = (header_size >= 40) & (plain | masked) & (tf.minimum(width, height) > 0)
    encoded = checked(encoded, known, UNKNOWN_FORMAT)
    encoded = within_limit(encoded, tf.stack([width, height]), max_megapixels)

    stride = (width * depth + 3) // 4 * 4
    palette_size = tf.where(tf.equal(depth, 1), tf.where(colors > 0, colors, 256), 0) * 4
    # Some writers point at the palette, and not past it.
    start = tf.where(tf.equal(start, 14 + header_size), start + palette_size, start)
    data = tf.io.decode_raw(stretch(encoded, start, stride * height), tf.uint8)
    missing = stride * height - tf.size(data, tf.int64)
    data = checked(data, missing <= stride - width * depth, "The BMP file is truncated.")
    rows = tf.reshape(tf.pad(data, [[0, missing]]), [height, stride])[:, : width * depth]
    stored = tf.reshape(rows[:: tf.cast(top_down, tf.int64) * 2 - 1], [height, width, depth])

    def from_palette() -> tf.Tensor:
        palette = read(stretch(encoded, 14 + header_size, palette_size), 0, 1024)
        bgr = tf.cast(tf.reshape(palette, [256, 4])[:, :3], tf.uint8)
        return tf.gather(bgr, tf.cast(stored[:, :, 0], tf.int32))

    has_alpha = masked & (header_size >= 56) & tf.equal(alpha_mask, 0xFF000000)
    branches = [
        lambda: stored[:, :, :3],
        from_palette,
        lambda: on_white(stored[:, :, :3], stored[:, :, -1:]),
    ]
    choice = tf.cast(tf.equal(depth, 1), tf.int32) + 2 * tf.cast(has_alpha, tf.int32)
    return tf.reverse(tf.switch_case(choice, branches), [2])
