"""Reading an example's bytes from disk."""

import contextlib
import hashlib
import io
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from estimator_cls.data.convert import encode_png, graph_decodes, open_image, upright_rgb
from estimator_cls.data.index import Example, Source
from estimator_cls.errors import InputError

__all__ = [
    "digest_of",
    "opened",
    "read_decodable",
    "read_encoded",
    "read_head",
    "read_source",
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
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"{example.id} in {example.source.path} can no longer be read ({reason}). "
            "It changed after the scan: run the command again."
        ) from error


def _is_plain_file(example: Example) -> bool:
    return example.box is None and not example.source.raw_shape


def _decoded(raw: bytes, example: Example) -> Image.Image:
    if example.source.raw_shape:
        height, width, channels = example.source.raw_shape
        image = upright_rgb(Image.frombytes(_RAW_MODES[channels], (width, height), raw))
    else:
        with open_image(raw, example.megapixels) as file:
            image = upright_rgb(file)
    image.info.clear()
    return image.crop(example.box) if example.box else image


def read_encoded(example: Example) -> bytes:
    """Read an example as an image file that the exported graph can decode.

    Args:
        example: An example from a `DataIndex`.

    Returns:
        The stored bytes where they will do. A box, raw pixels or another format becomes a PNG.

    Raises:
        InputError: If the file has gone, changed or become unreadable since it was scanned.
    """
    with _as_scanned(example) as raw:
        as_it_is = _is_plain_file(example) and graph_decodes(raw)
        return raw if as_it_is else encode_png(_decoded(raw, example))


def read_decodable(example: Example) -> bytes:
    """Give `read_encoded`'s pixels without compressing them, for a graph in this process."""
    with _as_scanned(example) as raw:
        if _is_plain_file(example) and graph_decodes(raw):
            return raw
        _decoded(raw, example).save(buffer := io.BytesIO(), "BMP")
        return buffer.getvalue()


@contextlib.contextmanager
def opened(example: Example) -> Iterator[Image.Image]:
    """Open an example with Pillow. `upright_rgb` makes its picture of that."""
    with _as_scanned(example) as raw:
        if _is_plain_file(example):
            with open_image(raw, example.megapixels) as image:
                yield image
        else:
            yield _decoded(raw, example)
