"""Checking an image by decoding all of it, to learn its size or why it cannot be used."""

import io
import os
import struct
import zlib
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from estimator_cls.data.convert import (
    ImageError,
    decoding,
    graph_decodes,
    may_be_image,
    open_image,
    upright_rgb,
)
from estimator_cls.data.images.mending import END_OF_IMAGE, check_whole, jpeg_markers, mended
from estimator_cls.data.images.scientific import Traits, is_deep_png, is_tiff, read_raster
from estimator_cls.data.index import Source
from estimator_cls.data.sources import digest_of, read_source, source_digest
from estimator_cls.data.unread_formats import DICOM, format_of
from estimator_cls.errors import RunError

__all__ = ["Probe", "probe_all", "probe_bytes"]

_WEBP_ANIMATION = 0x02
_NEARLY_WHITE = 250
_LARGEST_BYTES = 2**31
# A larger file is read only if it starts as an image does.
_UNSEEN_BYTES = 2**24
_LOSSLESS_FRAMES = {b"\xff\xc3", b"\xff\xcb"}
_Bands = tuple[int, ...] | None


class Probe(NamedTuple):
    """The result of checking one image: its digest and upright size, or else its fault."""

    digest: str = ""
    width: int = 0
    height: int = 0
    fault: str = ""
    traits: Traits | None = None
    is_blank: bool = False
    """Whether it has transparent parts, and nothing is left to see once those are white."""


def probe_all(sources: list[Source], max_megapixels: float, bands: _Bands = None) -> list[Probe]:
    """Read and check each source, in order."""
    probes = []
    for source in sources:
        try:
            probes.append(_probe(source, max_megapixels, bands))
        except MemoryError:  # Skipping it would make the result depend on the machine.
            raise RunError(
                f"Out of memory while checking {source.path}. Free some, or lower data.threads "
                "or data.max_megapixels."
            ) from None
    return probes


def _probe(source: Source, max_megapixels: float, bands: _Bands) -> Probe:
    try:
        size = os.path.getsize(source.path) if source.length < 0 else 0
        name = os.path.basename(source.path)
        if size > _UNSEEN_BYTES or (size and (format_of(source.path) or "." not in name)):
            head = read_source(source._replace(length=132))
            unread = DICOM if head[128:] == b"DICM" else format_of(source.path)
            if not may_be_image(head):
                return Probe(fault=unread.name if unread else "not an image")
        if size > _LARGEST_BYTES:
            return Probe(fault="over 2 GiB")
        raw = read_source(source)
    except OSError as error:
        return Probe(fault=f"cannot be read: {error.strerror}")
    if source.raw_shape is None:
        return probe_bytes(raw, max_megapixels, bands)
    height, width, channels = source.raw_shape
    if len(raw) != height * width * channels:
        shape = list(source.raw_shape)
        return Probe(fault=f"{len(raw)} bytes do not fit data.records.raw_shape {shape}")
    return Probe(source_digest(source, raw), width, height)


def probe_bytes(raw: bytes, max_megapixels: float, bands: _Bands = None) -> Probe:
    """Check an image file's bytes by decoding them in full."""
    try:
        raster, is_blank = None, False
        if is_tiff(raw) or is_deep_png(raw):
            with decoding(raw, max_megapixels):
                raster = read_raster(mended(raw), max_megapixels, bands, merge=True)
        if raster and is_tiff(raw):
            height, width = raster.values.shape[:2][:: -1 if raster.orientation > 4 else 1]
        else:
            with open_image(raw, max_megapixels) as image:
                width, height = _decode(image, raw)
                is_blank = _is_blank(image)
    except ImageError as error:
        return Probe(fault=str(error))
    return Probe(digest_of(raw), width, height, "", raster.traits() if raster else None, is_blank)


def _is_blank(image: Image.Image) -> bool:
    if not image.has_transparency_data or image.mode.startswith("I"):
        return False
    is_opaque = np.asarray(image.convert("RGBA").getchannel("A")).min() == 255
    return bool(not is_opaque and np.asarray(upright_rgb(image.copy())).min() >= _NEARLY_WHITE)


def _decode(image: Image.Image, raw: bytes) -> tuple[int, int]:
    """Decode the image, and give its upright size."""
    if not graph_decodes(raw):
        return upright_rgb(image).size
    width, height = image.size
    image.draft(None, (1, 1))  # A JPEG at 1/8 scale is quick, and still reads every block.
    image.load()
    if raw.startswith(b"\xff\xd8"):
        _check_jpeg_markers(raw)
    elif image.format == "PNG":
        _check_png_chunks(raw)
    elif image.format == "GIF":
        _check_gif_blocks(raw)
    elif image.format == "WEBP" and raw[12:16] == b"VP8X" and raw[20] & _WEBP_ANIMATION:
        _check_webp_frame(raw)
    return (height, width) if _is_sideways(image) else (width, height)


def _is_sideways(image: Image.Image) -> bool:
    if "exif" not in image.info:
        return False
    try:
        return image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    except (SyntaxError, ValueError, struct.error):  # Damaged EXIF spoils no pixels.
        return False


def _check_jpeg_markers(raw: bytes) -> None:
    """Refuse what only Pillow decodes: data that runs out, and the lossless kind."""
    markers = jpeg_markers(raw)
    if _LOSSLESS_FRAMES & {*markers}:
        raise ImageError("lossless JPEG, which the model cannot decode: save it as PNG")
    if END_OF_IMAGE not in markers:
        check_whole(raw)


def _check_png_chunks(raw: bytes) -> None:
    """Refuse a missing end or a wrong checksum, which Pillow forgives and TensorFlow does not."""
    view, start = memoryview(raw), 8
    while start + 12 <= len(raw):
        length, kind = struct.unpack_from(">I4s", raw, start)
        end = start + 8 + length
        checksum = int.from_bytes(view[end : end + 4])
        if not kind.isalpha() or (
            kind[:1].isupper() and zlib.crc32(view[start + 4 : end]) != checksum
        ):
            break
        if kind == b"IEND":
            return
        start = end + 4
    raise ImageError("truncated or damaged image: a PNG chunk is missing or fails its checksum")


def _check_gif_blocks(raw: bytes) -> None:
    """Refuse a first frame that ends too soon or never. Only Pillow forgives that."""

    def palette_bytes(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    at, kind = 13 + palette_bytes(raw[10]), b""
    try:
        while kind != b",":
            kind = bytes([raw[at]])
            if kind in b",!":
                at += 11 + palette_bytes(raw[at + 9]) if kind == b"," else 2
                if kind == b"," and not 0 < raw[at - 1] <= 8:
                    raise ImageError("truncated or damaged image: the GIF's code size is wrong")
                while raw[at]:
                    at += 1 + raw[at]
            at += 1
    except IndexError as error:
        raise ImageError("truncated or damaged image: the GIF's first frame has no end") from error
    with Image.open(io.BytesIO(raw[:at])) as alone:  # Pillow would read on past that end.
        alone.load()


def _check_webp_frame(raw: bytes) -> None:
    """Decode the first frame as a still image, as the graph does, to check its stated size."""
    at, length = 4, 0
    while raw[at : at + 4] != b"ANMF":
        at += 8 + length
        length = (struct.unpack_from("<I", raw, at + 4)[0] + 1) // 2 * 2
    frame = raw[at + 8 : at + 8 + length]
    body = b"WEBPVP8X\x0a\0\0\0\x10\0\0\0" + frame[6:12] + frame[16:]
    with Image.open(io.BytesIO(b"RIFF" + struct.pack("<I", len(body)) + body)) as still:
        still.load()
