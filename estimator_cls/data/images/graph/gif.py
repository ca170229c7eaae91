"""Decoding a GIF's first frame.

TensorFlow's decoder paints transparent pixels black, ignores where a frame sits on the canvas,
and unpacks every frame. So it is handed a GIF of the first frame alone, with a palette that
gives back the colour indices, and the colours are looked up here.
"""

import tensorflow as tf

from estimator_cls.data.images.graph.binary import little_endian, matches, read, stretch
from estimator_cls.data.images.graph.guards import UNKNOWN_FORMAT, checked, on_canvas, within_limit

__all__ = ["decode_gif"]

_EXTENSION, _FRAME, _GRAPHIC_CONTROL = 0x21, 0x2C, 0xF9
_HAS_PALETTE, _INTERLACED = 0x80, 0x40
_INDEX_PALETTE = bytes(index for index in range(256) for _ in range(3))


def _palette_bytes(flags: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.left_shift(flags // _HAS_PALETTE * 6, flags % 8)


def _find_first_frame(encoded: tf.Tensor, start: tf.Tensor) -> list[tf.Tensor]:
    """Find where the frame starts, where it ends, and its transparent index (-1 for none)."""
    minus_one = tf.constant(-1, tf.int64)

    def unfinished(at: tf.Tensor, inside: tf.Tensor, frame: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return (inside | (frame < 0)) & (at < tf.cast(tf.strings.length(encoded), tf.int64))

    def step(
        at: tf.Tensor, inside: tf.Tensor, frame: tf.Tensor, clear: tf.Tensor
    ) -> list[tf.Tensor]:
        """Pass a block's header or, `inside` a block, one of its length-prefixed pieces."""
        head = tf.unstack(read(encoded, at, 10))
        is_frame = ~inside & tf.equal(head[0], _FRAME)
        is_extension = ~inside & tf.equal(head[0], _EXTENSION)
        sets_clear = is_extension & tf.equal(head[1], _GRAPHIC_CONTROL) & tf.equal(head[3] % 2, 1)
        frame_header = 11 + _palette_bytes(head[9])
        header = tf.where(is_frame, frame_header, 1 + tf.cast(is_extension, tf.int64))
        return [
            at + tf.where(inside, 1 + head[0], header),
            is_frame | is_extension | (inside & (head[0] > 0)),
            tf.where(is_frame, at, frame),
            tf.where(sets_clear, head[6], clear),
        ]

    end, _, frame, clear = tf.while_loop(
        unfinished, step, [start, tf.constant(False), minus_one, minus_one]
    )
    return [checked(frame, frame >= 0, "The GIF has no picture in it."), end, clear]


def decode_gif(encoded: tf.Tensor, max_megapixels: float) -> tf.Tensor:
    """Decode a GIF's first frame to uint8 RGB pixels, on a white canvas."""
    encoded = checked(encoded, matches(encoded, "GIF8[79]a"), UNKNOWN_FORMAT)
    screen = read(encoded, 6, 5)
    start, end, clear = _find_first_frame(encoded, 13 + _palette_bytes(screen[4]))
    descriptor = read(encoded, start + 1, 9)
    corner, size = tf.unstack(little_endian(tf.reshape(descriptor[:8], [2, 2, 2])))
    canvas = tf.maximum(little_endian(tf.reshape(screen[:4], [2, 2])), corner + size)
    encoded = within_limit(encoded, canvas, max_megapixels)

    flags = descriptor[8]
    data_start = start + 10 + _palette_bytes(flags)
    size_bytes = stretch(encoded, start + 5, 4)
    interlaced = tf.equal(flags // _INTERLACED % 2, 1)
    alone = tf.strings.join(
        [
            b"GIF89a",
            size_bytes,
            b"\xf7\0\0" + _INDEX_PALETTE + b",\0\0\0\0",
            size_bytes,
            tf.where(interlaced, bytes([_INTERLACED]), b"\0"),
            stretch(encoded, data_start, end - data_start),
            b";",
        ]
    )
    indices = tf.cast(tf.io.decode_gif(alone)[0, :, :, 0], tf.int32)

    has_local_palette = flags >= _HAS_PALETTE
    palette = tf.where(
        has_local_palette,
        stretch(encoded, start + 10, _palette_bytes(flags)),
        stretch(encoded, 13, _palette_bytes(screen[4])),
    )
    palette = tf.where(tf.equal(palette, b""), _INDEX_PALETTE, palette)
    is_clear = tf.equal(tf.range(256, dtype=tf.int64), clear)[:, None]
    white = tf.constant(255, tf.int64)
    colors = tf.where(is_clear, white, tf.reshape(read(palette, 0, 768), [256, 3]))
    return on_canvas(tf.gather(tf.cast(colors, tf.uint8), indices), corner, size, canvas)
