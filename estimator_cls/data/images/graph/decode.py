"""Decoding a file's bytes to upright RGB pixels, in the format that its content shows."""

import functools

import tensorflow as tf

from estimator_cls.data.images.graph.binary import big_endian, little_endian, matches, read, stretch
from estimator_cls.data.images.graph.branches import branch, run_branch
from estimator_cls.data.images.graph.exif import turn_upright
from estimator_cls.data.images.graph.gif import decode_gif
from estimator_cls.data.images.graph.guards import (
    UNKNOWN_FORMAT,
    checked,
    on_white,
    why_unknown,
    within_limit,
)
from estimator_cls.data.images.graph.webp import decode_webp
from estimator_cls.data.images.mending import END_OF_IMAGE, NOISE, PROGRESSIVE, SLACK

__all__ = ["decode", "photo_size"]

_JPEG_RATIOS = (1, 2, 4, 8)


def decode(
    encoded: tf.Tensor,
    max_megapixels: float,
    ample_side: float | None,
    intensity_range: tuple[float, float] | None = None,
) -> tf.Tensor:
    """Decode a JPEG, PNG, GIF, WebP or BMP file to upright uint8 [height, width, 3] pixels.

    A JPEG is decoded at a smaller scale while both sides stay `ample_side` or more. The values
    of a 16-bit PNG are scaled from `intensity_range`, or else keep their high byte.
    """
    decoders = {
        b"\xff\xd8": branch(_decode_jpeg, max_megapixels, ample_side),
        b"\x89P": branch(_decode_png, max_megapixels, intensity_range),
        b"GI": branch(decode_gif, max_megapixels),
        b"RI": branch(decode_webp, max_megapixels),
        b"BM": branch(_decode_bmp, max_megapixels),
    }
    known = tf.equal(tf.strings.substr(encoded, 0, 2), list(decoders))
    choice = tf.argmax(tf.cast(known, tf.int32), output_type=tf.int32)
    choice = checked(choice, tf.reduce_any(known), why_unknown(encoded))
    image = run_branch(choice, list(decoders.values()), encoded)
    return turn_upright(image, encoded)


def photo_size(encoded: tf.Tensor, decoded: tf.Tensor) -> tf.Tensor:
    """Find a file's upright height and width, which a JPEG may have been `decoded` smaller than."""
    size = tf.shape(decoded)[:2]

    def of_jpeg() -> tf.Tensor:
        stored = tf.image.extract_jpeg_shape(encoded)[:2]
        is_turned = (size[0] - size[1]) * (stored[0] - stored[1]) < 0
        return tf.where(is_turned, stored[::-1], stored)

    is_jpeg = tf.equal(tf.strings.substr(encoded, 0, 2), b"\xff\xd8")
    return tf.ensure_shape(tf.cond(is_jpeg, of_jpeg, lambda: size), [2])


def _decode_jpeg(encoded: tf.Tensor, max_megapixels: float, ample_side: float | None) -> tf.Tensor:
    size = tf.image.extract_jpeg_shape(encoded)[:2]
    encoded = within_limit(encoded, size, max_megapixels)
    encoded = _ended(encoded)
    # The accurate transform is Pillow's and the browsers', so every tool sees the same pixels.
    at_ratio = functools.partial(tf.io.decode_jpeg, encoded, 3, dct_method="INTEGER_ACCURATE")
    if ample_side is None:
        return at_ratio(ratio=1)
    ample = tf.reduce_min(size) >= [round(ample_side * ratio) for ratio in _JPEG_RATIOS[1:]]
    branches = [functools.partial(at_ratio, ratio=ratio) for ratio in _JPEG_RATIOS]
    return tf.switch_case(tf.reduce_sum(tf.cast(ample, tf.int32)), branches)


def _ended(encoded: tf.Tensor) -> tf.Tensor:
    def mended() -> tf.Tensor:
        return tf.cond(_is_progressive(encoded), lambda: encoded, lambda: _with_end_marker(encoded))

    has_end = tf.equal(tf.strings.substr(encoded, -2, 2), END_OF_IMAGE)
    return tf.cond(has_end, lambda: encoded, mended)


def _with_end_marker(encoded: tf.Tensor) -> tf.Tensor:
    """Add an end marker, and fail if pixels are missing too, by the rule in `data.mending`."""
    data = tf.strings.regex_replace(encoded, r"\x00+$", "") + SLACK
    ended, noisy = (
        tf.io.decode_jpeg(data + ending, 3, ratio=8)
        for ending in (END_OF_IMAGE, NOISE + END_OF_IMAGE)
    )
    whole = tf.reduce_all(tf.equal(ended, noisy))
    return checked(data + END_OF_IMAGE, whole, "The JPEG file is truncated.")


def _is_progressive(encoded: tf.Tensor) -> tf.Tensor:
    # RE2 reads a pattern as UTF-8, so it can only find the bytes from 128 up as Latin-1 text.
    text = tf.strings.unicode_transcode(encoded, "ISO-8859-1", "UTF-8")
    return matches(text, rf"\C*{PROGRESSIVE}")


def _decode_png(
    encoded: tf.Tensor, max_megapixels: float, ends: tuple[float, float] | None
) -> tf.Tensor:
    header = read(encoded, 0, 25)
    encoded = checked(encoded, matches(encoded, r"\CPNG\r\n\x1a\n\C{4}IHDR"), UNKNOWN_FORMAT)
    encoded = within_limit(encoded, big_endian(tf.reshape(header[16:24], [2, 4])), max_megapixels)

    def with_alpha() -> tf.Tensor:
        color, alpha = tf.split(tf.io.decode_png(encoded, channels=4), [3, 1], axis=2)
        # An opaque image of under 8 bits gets that depth's greatest value as alpha, not 255.
        filler = tf.cast(2 ** tf.minimum(header[24], 8) - 1, tf.uint8)
        opaque = tf.reduce_all(tf.equal(alpha, filler))
        return tf.cond(opaque, lambda: color, lambda: on_white(color, alpha))

    def unscaled() -> tf.Tensor:
        may_be_clear = matches(encoded, r"\C{25}[\x04\x06]|\C*tRNS")
        return tf.cond(may_be_clear, with_alpha, lambda: tf.io.decode_png(encoded, channels=3))

    def scaled(low: float, high: float) -> tf.Tensor:
        color, alpha = tf.split(tf.io.decode_png(encoded, 4, tf.uint16), [3, 1], axis=2)
        values = tf.maximum(tf.minimum(tf.cast(color, tf.float32), high), low)
        levels = tf.cast(tf.round((values - low) * (255 / (high - low))), tf.uint8)
        return on_white(levels, tf.cast(alpha // 256, tf.uint8))

    if ends is None:
        return unscaled()
    return tf.cond(tf.equal(header[24], 16), lambda: scaled(*ends), unscaled)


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
