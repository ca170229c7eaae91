"""Reading an example's bytes from disk."""

from pathlib import Path

from PIL import Image

from estimator_cls.data.convert import encode_png, graph_decodes, open_image, upright_rgb
from estimator_cls.data.index import Example, Source
from estimator_cls.errors import InputError

__all__ = ["read_encoded", "read_head", "read_source"]

_RAW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_source(source: Source) -> bytes:
    """Read the bytes that `source` points at, unchanged."""
    with open(source.path, "rb") as file:
        if source.offset:
            file.seek(source.offset)
        return file.read(source.length)


def read_head(path: Path, length: int) -> bytes:
    """Read up to `length` bytes from the start of a file."""
    return read_source(Source(str(path), length=length))


def read_encoded(example: Example) -> bytes:
    """Read an example as an image file that the exported graph can decode.

    Args:
        example: An example from a `DataIndex`.

    Returns:
        The stored bytes where they will do. A box, raw pixels or another format becomes a PNG.

    Raises:
        InputError: If the file has gone or become unreadable since it was scanned.
    """
    try:
        return _encode(read_source(example.source), example)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"{example.id} in {example.source.path} can no longer be read ({reason}). "
            "It changed after the scan: run the command again."
        ) from error


def _encode(raw: bytes, example: Example) -> bytes:
    if example.source.raw_shape:
        height, width, channels = example.source.raw_shape
        if len(raw) != height * width * channels:
            raise ValueError("truncated")
        image = upright_rgb(Image.frombytes(_RAW_MODES[channels], (width, height), raw))
    elif example.box is None and graph_decodes(raw):
        return raw
    else:
        with open_image(raw, example.megapixels) as opened:
            image = upright_rgb(opened)
    return encode_png(image.crop(example.box) if example.box else image)
