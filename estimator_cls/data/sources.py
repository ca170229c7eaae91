"""Reading an example's bytes from disk."""

import contextlib
import hashlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

from estimator_cls.data.convert import encode_png, graph_decodes, open_image, upright_rgb
from estimator_cls.data.images.scientific import is_converted
from estimator_cls.data.images.spec import Conversion, ImageError
from estimator_cls.data.index import Example, Source
from estimator_cls.errors import InputError

__all__ = [
    "digest_of",
    "opened",
    "read_decodable",
    "read_encoded",
    "read_head",
    "read_source",
    "read_unconverted",
    "source_digest",
]

_RAW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def digest_of(content: bytes) -> str:
    """Hash `content` to 32 hexadecimal digits."""
    return hashlib.sha256(content).hexdigest()[:32]


def source_digest(source: Source, raw: bytes) -> str:
    """Hash an image's bytes, with their shape if they are raw pixels."""
    return digest_of(raw + repr(source.raw_shape).encode() if source.raw_shape else raw)


def read_source(source: Source) -> bytes:
    """Read the bytes that `source` points at, unchanged."""
    with open(source.path, "rb") as file:
        if source.offset:
            file.seek(source.offset)
        return file.read(source.length)


def read_head(path: Path, length: int) -> bytes:
    """Read up to `length` bytes from the start of a file."""
    return read_source(Source(str(path), length=length))


@contextlib.contextmanager
def _as_scanned(example: Example) -> Iterator[bytes]:
    """Yield the bytes that the scan saw. Anything made of others would be cached wrongly."""
    try:
        raw = read_source(example.source)
        if example.image_digest not in ("", source_digest(example.source, raw)):
            raise ValueError("its content differs")
        yield raw
    except ImageError as error:  # The bytes are as they were, so a model's bands do not fit.
        raise InputError(f"{example.id}: {error}.") from error
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"{example.id} in {example.source.path} can no longer be read ({reason}). "
            "It changed after the scan: run the command again."
        ) from error


def _is_plain_file(example: Example) -> bool:
    return example.box is None and not example.source.raw_shape


def _decoded(raw: bytes, example: Example, conversion: Conversion) -> Image.Image:
    if example.source.raw_shape:
        height, width, channels = example.source.raw_shape
        image = upright_rgb(Image.frombytes(_RAW_MODES[channels], (width, height), raw))
    else:
        with open_image(raw, example.megapixels, conversion) as file:
            image = upright_rgb(file)
    image.info.clear()
    return image.crop(example.box) if example.box else image


def _for_graph(
    example: Example, conversion: Conversion, encode: Callable[[Image.Image], bytes]
) -> bytes:
    with _as_scanned(example) as raw:
        if _is_plain_file(example) and graph_decodes(raw) and not is_converted(raw, conversion):
            return raw
        return encode(_decoded(raw, example, conversion))


def _encode_bmp(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "BMP")
    return buffer.getvalue()


def read_encoded(example: Example, conversion: Conversion | None = None) -> bytes:
    """Read an example as an image file that the exported graph can decode.

    Args:
        example: An example from a `DataIndex`.
        conversion: A model's intensity range and bands. The default is the data set's own.

    Returns:
        The stored bytes where they will do. A box, raw pixels, a scientific image or another
        format becomes an 8-bit PNG.

    Raises:
        InputError: If the file has gone, changed or become unreadable since it was scanned.
    """
    return _for_graph(example, conversion or example.conversion, encode_png)


def read_decodable(example: Example, conversion: Conversion) -> bytes:
    """Give `read_encoded`'s pixels without compressing them, for a graph in this process."""
    return _for_graph(example, conversion, _encode_bmp)


def read_unconverted(example: Example) -> bytes:
    """Do as `read_encoded`, but leave a scientific image all its values and bands."""
    with _as_scanned(example) as raw:
        if _is_plain_file(example) and is_converted(raw, example.conversion):
            return raw
    return read_encoded(example)


@contextlib.contextmanager
def opened(example: Example) -> Iterator[Image.Image]:
    """Open an example with Pillow. `upright_rgb` makes its picture of that."""
    with _as_scanned(example) as raw:
        if _is_plain_file(example):
            with open_image(raw, example.megapixels, example.conversion) as image:
                yield image
        else:
            yield _decoded(raw, example, example.conversion)
