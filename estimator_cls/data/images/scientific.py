"""Images that are not 8-bit pictures: 16-bit and float values, many bands, and pages.

Pillow drops the low bytes, or the bands, or refuses the file. Here their values are read whole.
"""

import io
import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from estimator_cls.config.data import DataConfig
from estimator_cls.data.images.spec import Conversion, ImageError, check_size
from estimator_cls.data.layout import Layout

if TYPE_CHECKING:
    import tifffile

__all__ = [
    "Raster",
    "Traits",
    "choose_conversion",
    "is_converted",
    "is_deep_png",
    "is_tiff",
    "read_raster",
]

_FIRST_BANDS = (1, 2, 3)
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GREY, _RGB = 1, 2  # Photometric interpretations.
_ALPHAS = {1, 2}  # Kinds of extra sample.
_GDAL_NO_DATA = 42113
# Other writers mark a missing value with the largest float.
_ABSURD = 1e30
# The per cent of an image's values at each end that may be hot or dead pixels.
_OUTLIERS = 0.1
_MOST_MEASURED = 2**18

# Its remarks on odd metadata name no file, and the scan reports whatever matters.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)
# libpng warns of each interlaced file, and reads it right.
logging.getLogger("imagecodecs").setLevel(logging.ERROR)


class Traits(NamedTuple):
    """What the scan notes of a scientific image. `low` and `high` are its values' ends."""

    bands: int
    pages: int
    # Whether its bands are separate channels, and not the colours of one picture.
    stacked: bool
    # NumPy's letter for the type of its values, or "" for 8 bits.
    kind: str
    low: float
    high: float


class Raster(NamedTuple):
    """An image's values as they are stored, [height, width, up to 3], with NaN for none."""

    values: np.ndarray
    alpha: np.ndarray | None = None
    orientation: int = 1
    bands: int = 1
    pages: int = 1
    stacked: bool = False

    def traits(self) -> Traits:
        """Measure the values, and give them with what else the scan keeps."""
        kind = "" if self.values.dtype == np.uint8 else self.values.dtype.kind
        step = math.ceil(math.sqrt(self.values.size / _MOST_MEASURED))
        sample = self.values[::step, ::step]
        sample = sample[np.isfinite(sample)]
        if not sample.size:
            return Traits(self.bands, self.pages, self.stacked, "", 0, 0)
        low, high = np.percentile(sample, [_OUTLIERS, 100 - _OUTLIERS], method="nearest")
        return Traits(self.bands, self.pages, self.stacked, kind, float(low), float(high))

    def picture(self, intensity_range: tuple[float, float] | None) -> Image.Image:
        """Scale the values to 8 bits. Without a range, they fill their type's, or 0 to 1."""
        levels = _levels(self.values, intensity_range)
        if levels.shape[2] == 2:
            levels = np.pad(levels, [(0, 0), (0, 0), (0, 1)])
        if self.alpha is not None:
            levels = np.dstack([levels, _levels(self.alpha, None)])
        picture = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
        picture.getexif()[ExifTags.Base.Orientation] = self.orientation
        return picture

    def deep_png(self) -> bytes | None:
        """Encode unsigned 16-bit values as a PNG, if that can hold the image as it is."""
        simple = self.alpha is None and self.orientation == 1 and self.values.shape[2] != 2
        if not simple or self.values.dtype != np.uint16:
            return None
        import imagecodecs

        return bytes(imagecodecs.png_encode(np.ascontiguousarray(self.values), level=1))


def _levels(values: np.ndarray, ends: tuple[float, float] | None) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    if ends is None and values.dtype == np.uint16:
        return (values >> 8).astype(np.uint8)
    low, high = ends or (0, 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max)
    # In float32 where that holds the values, which is the exported graph's arithmetic.
    floats = values.astype(np.result_type(values.dtype, np.float32)).clip(low, high)
    return np.rint(np.nan_to_num((floats - low) * (255 / (high - low)))).astype(np.uint8)


def is_tiff(raw: bytes) -> bool:
    """Tell from a file's first bytes whether it is a TIFF."""
    return raw.startswith(_TIFF_STARTS)


def is_deep_png(raw: bytes) -> bool:
    """Tell from a file's first bytes whether it is a PNG of 16 bits."""
    return raw.startswith(b"\x89PNG") and raw[24:25] == b"\x10"


def read_raster(
    raw: bytes, max_megapixels: float, bands: Sequence[int] | None, *, merge: bool = False
) -> Raster | None:
    """Read a scientific image, or return None for an ordinary one.

    Without `bands`, a file gives its first page, unless it has channels and `merge` is true.
    """
    if is_deep_png(raw):
        return _read_png(raw, max_megapixels)
    if not is_tiff(raw):
        return None
    import tifffile

    try:
        tiff = tifffile.TiffFile(io.BytesIO(raw))
        page, axes = (
            tiff.pages.first,
            dict(zip(tiff.series[0].axes, tiff.series[0].shape, strict=True)),
        )
    except Exception:  # It raises many types. Pillow then says whether this is an image.
        return None
    with tiff:
        return _read_tiff(tiff, page, axes, max_megapixels, bands, merge)


def _read_png(raw: bytes, max_megapixels: float) -> Raster:
    import imagecodecs

    with Image.open(io.BytesIO(raw)) as image:
        check_size(*image.size, max_megapixels)
        exif = image.getexif() if "exif" in image.info else {}
    values = np.atleast_3d(imagecodecs.png_decode(raw))
    alpha = None if values.shape[2] % 2 else values[..., -1]
    colors = values if alpha is None else values[..., :-1]
    return Raster(colors, alpha, exif.get(ExifTags.Base.Orientation, 1), colors.shape[2])


def _read_tiff(
    tiff: "tifffile.TiffFile",
    page: "tifffile.TiffPage",
    axes: dict[str, int],
    max_megapixels: float,
    bands: Sequence[int] | None,
    merge: bool,
) -> Raster | None:
    has_alpha = page.samplesperpixel in (2, 4) and bool(_ALPHAS & {*page.extrasamples[-1:]})
    count = axes.get("C", 1) * (page.samplesperpixel - has_alpha)
    pages = math.prod(size for axis, size in axes.items() if axis not in "YXSC")
    stacked = "C" in axes or (page.photometric == _GREY and count > 1)
    plain = page.dtype == np.uint8 and not stacked and count <= 3 and pages == 1
    odd = page.dtype is None or page.dtype.kind not in "uif" or page.bitspersample < 8
    if plain or odd or page.photometric not in (_GREY, _RGB):
        return None
    check_size(page.imagewidth, page.imagelength, max_megapixels)
    bands = bands or (_FIRST_BANDS if merge and stacked else None)
    # Where there are no bands, pages stand in for them.
    whole = bands and ("C" in axes or count == 1)
    part = tiff.series[0] if whole else page
    if part.size > 4 * max_megapixels * 1e6:
        raise ImageError(f"its bands hold over {4 * max_megapixels:g} million values")
    values = _bands_last(part.asarray(), part.axes)
    alpha = values[..., -1] if has_alpha else None
    values = values[..., :-1] if has_alpha else values
    if bands and max(bands) <= values.shape[2]:
        values = values[..., [band - 1 for band in bands]]
    elif values.shape[2] > 3 and (bands or stacked):
        raise ImageError(f"it has {values.shape[2]} bands, and data.bands must name up to three")
    values = values[..., :3]
    if values.dtype.kind == "f" or (values.dtype != np.uint8 and _GDAL_NO_DATA in page.tags):
        missing = values == float(page.tags.valueof(_GDAL_NO_DATA, "nan"))
        values = np.where(missing | (np.abs(values, dtype=float) > _ABSURD), np.nan, values)
    orientation = int(page.tags.valueof(ExifTags.Base.Orientation, 1))
    return Raster(values, alpha, orientation, count, pages, stacked)


def _bands_last(values: np.ndarray, axes: str) -> np.ndarray:
    """Arrange values as [height, width, bands], from the first of any further pages."""
    others = [axis for axis in axes if axis not in "YX"]
    kept = [axis for axis in others if axis in "CS"] or others[-1:]
    values = values[tuple(slice(None) if axis in (*kept, *"YX") else 0 for axis in axes)]
    left = [axis for axis in axes if axis in (*kept, *"YX")]
    values = np.moveaxis(values, [left.index("Y"), left.index("X")], [0, 1])
    return values.reshape(*values.shape[:2], -1)


def choose_conversion(traits: Sequence[Traits], config: DataConfig, layout: Layout) -> Conversion:
    """Fill in the range and the bands that `config` leaves open, and say so in `layout`."""
    ends, bands = config.intensity_range, config.bands
    if ends is None:
        ends = _common_range(traits)
        if ends:
            layout.notes.append(
                f"Values from {ends[0]:g} to {ends[1]:g} become black to white, in every image "
                "and in the export (data.intensity_range)."
            )
    if bands is None:
        most, pages = (
            max(image_traits)
            for image_traits in zip(
                (0, 0), *(image_traits[:2] for image_traits in traits), strict=True
            )
        )
        bands = _FIRST_BANDS if any(image_traits.stacked for image_traits in traits) else None
        remedy = "Choose up to three, as in --set data.bands="
        if most > 3:
            layout.warnings.append(
                f"Images have up to {most} bands, and only the first three are read, as red, green "
                f"and blue. {remedy}4,3,2."
            )
        elif bands:
            layout.notes.append(
                f"The images' {most} channels, as pages or bands, become colours (data.bands)."
            )
        if pages > 1:
            advice = "" if most > 1 else f" If they are channels: {remedy.lower()}1,2,3."
            layout.warnings.append(
                f"Images have up to {pages} pages, and only the first is read.{advice}"
            )
    return Conversion(ends, bands)


def _common_range(traits: Sequence[Traits]) -> tuple[float, float] | None:
    """Choose one intensity range for some images, or None if they need none.

    That is 0 to 1, or what a whole number of bits holds, if the values fill half of it.
    """
    deep = [image_traits for image_traits in traits if image_traits.kind]
    if not deep:
        return None
    low = float(np.percentile([image_traits.low for image_traits in deep], 1, method="lower"))
    high = float(np.percentile([image_traits.high for image_traits in deep], 99, method="higher"))
    whole = all(image_traits.kind != "f" for image_traits in deep)
    top = 1 if high <= 1 and not whole else 2 ** math.ceil(max(high, 1)).bit_length() - 1
    if (low >= 0 and high - low >= top / 2) or low == high:
        return None if whole and top == 2**16 - 1 else (min(low, 0.0), float(top))
    return low, high


def is_converted(raw: bytes, conversion: Conversion) -> bool:
    """Tell whether `conversion` may change a file's pixels."""
    return bool(
        (any(conversion) and is_tiff(raw)) or (conversion.intensity_range and is_deep_png(raw))
    )
