"""Decoding with Pillow, and converting formats that the exported graph cannot read to PNG."""

import contextlib
import importlib.util
import io
import struct
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from estimator_cls.data.images.mending import mended
from estimator_cls.data.images.scientific import is_converted, is_tiff, read_raster
from estimator_cls.data.images.spec import Conversion, ImageError, check_size

__all__ = [
    "ImageError",
    "decoding",
    "encode_png",
    "graph_decodes",
    "may_be_image",
    "open_image",
    "reads_heic",
    "to_servable",
    "upright_rgb",
]

# A fixed list, as some of Pillow's other formats have no signature or start other programs.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "QOI")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_UNCHANGED = Conversion()
_BGR_MASKS = struct.pack("<3I", 0xFF0000, 0xFF00, 0xFF)

# Pillow's remarks on odd metadata name no file, and the scan reports whatever matters.
warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin|\w+ImagePlugin)$")


def reads_heic() -> bool:
    """Tell whether the optional HEIC decoder is installed."""
    return importlib.util.find_spec("pillow_heif") is not None


def graph_decodes(raw: bytes) -> bool:
    """Tell from a file's header whether the exported graph can decode it."""
    if raw.startswith((b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n", b"GIF87a", b"GIF89a")):
        return True
    if raw.startswith(b"RIFF"):
        return raw[8:12] == b"WEBP"
    if raw.startswith(b"BM") and len(raw) >= 54:
        header_size, bits, compression = struct.unpack_from("<I10xHI", raw, 14)
        plain = compression == 0 and bits in (8, 24, 32)
        masked = compression == 3 and bits == 32 and raw[54:66] == _BGR_MASKS
        return header_size >= 40 and (plain or masked)
    return False


def _is_heic(raw: bytes) -> bool:
    return raw[4:8] == b"ftyp" and raw[8:12] in _HEIC_BRANDS


def may_be_image(head: bytes) -> bool:
    """Tell from a file's first bytes whether it is in a format that `open_image` knows."""
    Image.init()
    checks = (Image.OPEN[name][1] for name in _FORMATS if name in Image.OPEN)
    return _is_heic(head) or any(check and check(head) for check in checks)


@contextlib.contextmanager
def decoding(raw: bytes, max_megapixels: float) -> Iterator[None]:
    """Turn whatever a decoder raises on a file's bytes into an `ImageError`."""
    if not raw:
        raise ImageError("empty file")
    if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit must not undercut ours.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, int(max_megapixels * 1e6))
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"over {max_megapixels:g} megapixels (data.max_megapixels)") from error
    except UnidentifiedImageError as error:
        if _is_heic(raw) and not reads_heic():
            raise ImageError(
                "HEIC needs the heic extra: pip install 'estimator-cls[heic]'"
            ) from error
        known = _is_heic(raw) or graph_decodes(raw) or is_tiff(raw)
        raise ImageError("truncated or damaged header" if known else "not an image") from error
    except Exception as error:  # The decoders raise a dozen types on damaged data.
        raise ImageError(f"truncated or damaged image: {error}") from error


@contextlib.contextmanager
def open_image(
    raw: bytes, max_megapixels: float, conversion: Conversion = _UNCHANGED
) -> Iterator[Image.Image]:
    """Open an image by its content. A decoding fault, here or in the block, is an `ImageError`."""
    formats: tuple[str, ...] = _FORMATS
    if _is_heic(raw) and reads_heic():
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats = ("HEIF", *formats)
    with decoding(raw, max_megapixels):
        raw = mended(raw)
        wanted = is_tiff(raw) or is_converted(raw, conversion)
        raster = read_raster(raw, max_megapixels, conversion.bands) if wanted else None
        # A model without a range has seen grey values as `_to_8_bits` scales them.
        if raster and (any(conversion) or raster.values.shape[2] > 1 or not _pillow_opens(raw)):
            yield raster.picture(conversion.intensity_range)
            return
        with Image.open(io.BytesIO(raw), formats=formats) as image:
            check_size(*image.size, max_megapixels)
            yield image


def _pillow_opens(raw: bytes) -> bool:
    with contextlib.suppress(UnidentifiedImageError), Image.open(io.BytesIO(raw)):
        return True
    return False


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a deep grey image to 8 bits. Pillow would clip it at 255, leaving it nearly white."""
    values = np.nan_to_num(np.asarray(image))
    if image.mode == "F":
        values = np.rint(values * 255 if values.max() <= 1 else values)
    elif image.mode != "I" or image.format != "TIFF" or values.max() > 255:
        values = values >> 8
    grey = values.clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[np.asarray(image) == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def upright_rgb(image: Image.Image) -> Image.Image:
    """Convert the first frame to RGB, turned as its EXIF says, and white where transparent."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def encode_png(image: Image.Image) -> bytes:
    """Encode an image as a quickly compressed PNG, after clearing its metadata in place."""
    buffer = io.BytesIO()
    image.info.clear()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def to_servable(
    raw: bytes,
    max_megapixels: float = 256.0,
    *,
    intensity_range: tuple[float, float] | None = None,
    bands: tuple[int, ...] | None = None,
) -> bytes:
    """Convert an image file's bytes to a format that the exported graph can decode.

    Args:
        raw: The file's bytes.
        max_megapixels: The size of the largest image to convert.
        intensity_range: The model's range, from its manifest's `preprocessing`. Unsigned 16-bit
            values need none: they stay as they are, and the graph scales them.
        bands: The model's bands, from the same place.

    Returns:
        `raw` itself if the graph takes its format, else the same picture as a PNG.

    Raises:
        ImageError: An `InputError`, if bytes that need converting are no known image, are damaged,
            are over `max_megapixels`, or have over three bands and `bands` names none.
    """
    if graph_decodes(raw):
        return raw
    with decoding(raw, max_megapixels):
        raster = None if intensity_range else read_raster(raw, max_megapixels, bands)
    png = raster.deep_png() if raster else None
    if png:
        return png
    with open_image(raw, max_megapixels, Conversion(intensity_range, bands)) as image:
        return encode_png(upright_rgb(image))
