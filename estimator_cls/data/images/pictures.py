"""Examples as small pictures for pages, and the made-up picture that exports are checked on."""

import base64
import io

import numpy as np
from PIL import Image

from estimator_cls.data.convert import upright_rgb
from estimator_cls.data.index import Example
from estimator_cls.data.sources import opened
from estimator_cls.errors import InputError

__all__ = ["data_url", "pattern", "picture_of", "thumbnail_url"]

_THUMBNAIL_SIDE = 200
# JPEG would smear a picture this small, which a page enlarges.
_LOSSLESS_SIDE = 64


def picture_of(example: Example, side: int) -> Image.Image:
    """Decode an example upright and in RGB, reduced if either side is longer than `side`."""
    with opened(example) as image:
        image.draft(None, (side, side))
        picture = upright_rgb(image)
    picture.thumbnail((side, side))
    return picture


def data_url(picture: Image.Image, lossless: bool = False) -> str:
    """Encode a picture so that a page can hold it."""
    kind = "png" if lossless or max(picture.size) <= _LOSSLESS_SIDE else "jpeg"
    picture.info.clear()  # A photo's metadata may say where it was taken.
    buffer = io.BytesIO()
    picture.save(buffer, kind, quality=80)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def thumbnail_url(example: Example) -> str:
    """Encode an example's thumbnail. It is empty if the file has gone since the scan."""
    try:
        return data_url(picture_of(example, _THUMBNAIL_SIDE))
    except InputError:
        return ""


def pattern(height: int, width: int) -> np.ndarray:
    """Draw a uint8 RGB test image of smooth waves that differ by channel.

    It is made up, yet no part of the network ignores it.
    """
    y, x = np.mgrid[:height, :width] / np.array([height, width])[:, None, None]
    waves = [np.sin(9 * x + 2 * y), np.cos(7 * y - 3 * x), np.sin(14 * x * y)]
    return np.rint(127.5 + 127.5 * np.stack(waves, axis=-1)).astype(np.uint8)
