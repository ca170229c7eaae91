"""Examples as small pictures, for comparing them and for pages."""

import base64
import io

from PIL import Image

from estimator_cls.data.convert import open_image, upright_rgb
from estimator_cls.data.index import Example
from estimator_cls.data.sources import read_encoded
from estimator_cls.errors import InputError

__all__ = ["data_url", "picture_of", "thumbnail_url"]

_THUMBNAIL_SIDE = 200
# JPEG would smear a picture this small, which a page enlarges.
_LOSSLESS_SIDE = 64


def picture_of(example: Example, side: int) -> Image.Image:
    """Decode an example upright and in RGB, reduced if either side is longer than `side`."""
    with open_image(read_encoded(example), example.megapixels) as image:
        image.draft(None, (side, side))
        picture = upright_rgb(image)
    picture.thumbnail((side, side))
    return picture


def data_url(picture: Image.Image) -> str:
    """Encode a picture so that a page can hold it."""
    kind, buffer = "png" if max(picture.size) <= _LOSSLESS_SIDE else "jpeg", io.BytesIO()
    picture.info.clear()  # A photo's metadata may say where it was taken.
    picture.save(buffer, kind, quality=80)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def thumbnail_url(example: Example) -> str:
    """Encode an example's thumbnail. It is empty if the file has gone since the scan."""
    try:
        return data_url(picture_of(example, _THUMBNAIL_SIDE))
    except InputError:
        return ""
