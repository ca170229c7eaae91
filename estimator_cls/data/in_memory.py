"""Images that a Python caller holds: paths, bytes, PIL images, arrays, and tables of them."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from estimator_cls.data.convert import encode_png, upright_rgb
from estimator_cls.data.layout import some
from estimator_cls.errors import InputError

__all__ = ["Images", "Picture", "as_picture", "each_image", "encoded", "image_column", "rows_of"]

Picture: TypeAlias = str | Path | bytes | Image.Image | np.ndarray
# One picture, any iterable of them, a pandas DataFrame, or a Hugging Face data set.
Images: TypeAlias = Picture | Iterable[Any]

_CHANNELS = (1, 3, 4)
_ORIENTATION = 0x0112
_COLUMNS = ("image", "img", "photo", "path", "image_path", "filepath", "file_path", "filename")
_TAKEN = "Give paths, files' bytes, PIL images or NumPy arrays, or a DataFrame of them."


def as_picture(cell: object) -> Picture | None:
    """Give the picture that a value is, or None if it is none."""
    if isinstance(cell, Mapping):  # As Hugging Face stores one.
        return as_picture(cell.get("bytes") or cell.get("path"))
    if isinstance(cell, bytearray | memoryview):
        return bytes(cell)
    if isinstance(cell, str | bytes | Image.Image):
        return cell
    if isinstance(cell, os.PathLike):
        return cell if isinstance(cell, Path) else Path(cell)
    is_array = hasattr(cell, "__array__") and np.ndim(cell) > 1
    return np.asarray(cell) if is_array else None


def rows_of(table: Any) -> Iterator[dict[str, Any]] | None:
    """Give the rows of a DataFrame or a Hugging Face data set. Anything else gives None."""
    if hasattr(table, "columns") and hasattr(table, "itertuples"):
        names = list(map(str, table.columns))
        return (dict(zip(names, row, strict=True)) for row in table.itertuples(False, None))
    if not hasattr(table, "cast_column") or isinstance(table, Mapping):
        return None
    for name, feature in (table.features or {}).items():
        if type(feature).__name__ == "Image":  # So that its files stay as they are.
            table = table.cast_column(name, type(feature)(decode=False))
    return iter(table)


def image_column(row: Mapping[str, object], chosen: str | None = None) -> str:
    """Find the column that has the images, going by one row, unless one was `chosen`."""
    from estimator_cls.data.readers.files import is_image_name

    converted = {name: as_picture(cell) for name, cell in row.items()}
    pictures = {name: picture for name, picture in converted.items() if picture is not None}
    held = [name for name, picture in pictures.items() if not isinstance(picture, str | Path)]
    files = [
        name for name, picture in pictures.items() if name in held or is_image_name(str(picture))
    ]
    # The other columns come last, for a row that has a gap where its image should be.
    named = [
        n for columns in (pictures, row) for want in _COLUMNS for n in columns if n.lower() == want
    ]
    for names in [[chosen]] if chosen else [held, files, named[:1], list(pictures)]:
        names = [name for name in named if name in names][:1] or names
        if len(names) == 1 and names[0] in row:
            return names[0]
    raise InputError(
        f"It is not clear which of the columns {some(list(row), 10)} has the images. Call that "
        "one `image`, or name it in the setting data.manifest.path_column."
    )


def _image_cells(given: Images, column: str | None) -> Iterator[object]:
    """Yield what stands for each image in a table, a batch, a list or a single image."""
    rows = rows_of(given)
    if rows is not None:
        for row in rows:
            column = column or image_column(row)
            picture = as_picture(row[column])
            # An empty cell becomes an unreadable image, so that only its own row fails.
            yield b"" if picture is None else picture
        return
    picture = as_picture(given)
    if isinstance(picture, np.ndarray) and picture.ndim == 4:
        yield from picture
    elif picture is not None:
        yield picture
    elif isinstance(given, Iterable) and not isinstance(given, Mapping):
        for cell in given:  # noqa: UP028 - `yield from` would close the caller's generator.
            yield cell
    else:
        raise InputError(f"A {type(given).__name__} is no image. {_TAKEN}")


def each_image(given: Images, column: str | None = None) -> Iterator[Picture]:
    """Yield each picture of one or many. Anything else is an `InputError`."""
    for position, cell in enumerate(_image_cells(given, column)):
        picture = as_picture(cell)
        if picture is None:
            raise InputError(f"Image {position} is a {type(cell).__name__}. {_TAKEN}")
        yield picture


def _in_layout(array: np.ndarray, name: str) -> np.ndarray:
    shape = array.shape
    if array.size and (array.ndim == 2 or (array.ndim == 3 and shape[0] > 4 >= shape[2] != 2)):
        return array[..., 0] if shape[2:] == (1,) else array
    readings = {
        " If the channels come first, pass np.moveaxis(array, -3, -1).": shape[0] in _CHANNELS,
        " If these are several grey images, pass array[..., None].": True,
    }
    hints = "".join(hint for hint, fits in readings.items() if fits and array.ndim == 3)
    raise InputError(
        f"{name} has the shape {shape}, whose layout is ambiguous. An image is [height, width], or "
        f"[height, width, channels] with 1, 3 or 4 channels and a height above 4.{hints}"
    )


def _in_8_bits(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "buif":
        raise InputError(f"{name} is an array of {array.dtype}. Give uint8, from 0 to 255.")
    low, high = float(array.min()), float(array.max())
    if array.dtype.kind in "bf" and 0 <= low <= high <= 1:
        return np.rint(array * 255.0).astype(np.uint8)
    # 16 bits that are all dark may as well be 8 bits in the wrong type.
    if array.dtype != np.uint16 and 0 <= low <= high <= 255 and (array == np.rint(array)).all():
        return array.astype(np.uint8)
    raise InputError(
        f"{name} is {array.dtype} from {low:g} to {high:g}, whose range is ambiguous. Give uint8 "
        "from 0 to 255, or floats from 0 to 1, without any normalisation."
    )


def encoded(
    picture: Image.Image | np.ndarray, name: str, *, compact: bool, measured: bool = False
) -> bytes:
    """Write a picture as a file that loses nothing. `name` is for errors.

    Unless it must be `compact`, the file is not compressed, which saves time. If the values are
    `measured`, as a model with an intensity range takes them, they stay as they are in a TIFF.
    """
    if isinstance(picture, Image.Image) and (picture.mode == "F" or picture.mode[0] == "I"):
        picture = np.asarray(picture, np.float32 if picture.mode == "F" else None)
    if isinstance(picture, np.ndarray):
        array = _in_layout(picture, name)
        if array.dtype != np.uint8 and (
            measured or (array.dtype == np.uint16 and array.max() > 255)
        ):
            import tifffile

            kind = "rgb" if array.ndim == 3 else None
            buffer = io.BytesIO()
            tifffile.imwrite(buffer, array, photometric=kind)
            return buffer.getvalue()
        picture = Image.fromarray(_in_8_bits(array, name))
    try:
        turned = picture.getexif().get(_ORIENTATION, 1) != 1
        picture = upright_rgb(picture.copy() if turned else picture)  # It turns in place.
    except (OSError, ValueError, AssertionError) as error:
        raise InputError(f"{name} is closed or damaged ({error}). Open it again.") from error
    if compact:
        return encode_png(picture)
    buffer = io.BytesIO()
    picture.save(buffer, "BMP")
    return buffer.getvalue()
