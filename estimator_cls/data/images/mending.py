"""Sound files that a decoder would refuse, and the bytes to give it in their place."""

import io
import re
import struct

from PIL import Image

from estimator_cls.data.images.spec import ImageError

__all__ = ["END_OF_IMAGE", "NOISE", "PROGRESSIVE", "SLACK", "check_whole", "jpeg_markers", "mended"]

# A JPEG without an end marker is whole if it decodes alike with and without noise after its data.
# A progressive one decodes from any part of its data, so that would prove nothing of it.
# `graph.decode` applies the same rule.
END_OF_IMAGE, NOISE, SLACK = b"\xff\xd9", bytes(range(1, 255)), bytes(4)
PROGRESSIVE = r"\xff\xc2\x00[\x0b\x11\x14]\x08"
# Any JPEG marker but those without a length: stuffing, restarts, fill bytes and the start.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
# Pillow refuses a file in which one of these unpacks to over 1 MB. No pixel depends on them.
_PACKED_CHUNKS = (b"iCCP", b"zTXt", b"iTXt")


def jpeg_markers(raw: bytes) -> list[bytes]:
    """List a JPEG's markers, up to its end marker if it has one."""
    markers, at = [b""], 2
    while markers[-1] != END_OF_IMAGE:
        found = _JPEG_MARKER.search(raw, at)
        if not found:
            break
        markers.append(found[0])
        at = found.end() + int.from_bytes(raw[found.end() : found.end() + 2])
    return markers[1:]


def mended(raw: bytes) -> bytes:
    """Give a JPEG the end marker that it lacks, and take the packed metadata out of a PNG."""
    if raw.startswith(b"\xff\xd8") and not raw.endswith(END_OF_IMAGE):
        return (
            raw if END_OF_IMAGE in jpeg_markers(raw) else raw.rstrip(b"\0") + SLACK + END_OF_IMAGE
        )
    if not raw.startswith(b"\x89PNG"):
        return raw
    parts, kept, at = [], 0, 8
    while at + 12 <= len(raw):
        length, kind = struct.unpack_from(">I4s", raw, at)
        if kind in _PACKED_CHUNKS:
            parts.append(raw[kept:at])
            kept = at + 12 + length
        at += 12 + length
    return b"".join([*parts, raw[kept:]])


def check_whole(raw: bytes) -> None:
    """Raise `ImageError` unless a JPEG without an end marker has all its pixels."""

    def pixels(ending: bytes) -> bytes:
        with Image.open(io.BytesIO(raw.rstrip(b"\0") + SLACK + ending)) as image:
            image.draft(None, (1, 1))
            return image.tobytes()

    progressive = re.search(PROGRESSIVE.encode(), raw)
    if progressive or pixels(END_OF_IMAGE) != pixels(NOISE + END_OF_IMAGE):
        raise ImageError("truncated or damaged image: the JPEG ends before its pixels do")
