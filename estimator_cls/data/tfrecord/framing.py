"""Reading and writing TFRecord frames: a length, its checksum, a payload, and its checksum."""

import mmap
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import google_crc32c

from estimator_cls.data.sources import read_head

__all__ = ["Frame", "frame", "frames", "inflate", "is_compressed", "starts_with_record"]

_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
_HEAD_BYTES = 4096
# A length below 4 GiB, and not zero, which keeps the search quick over a zeroed stretch.
_LIKELY_HEADER = re.compile(rb"(?!\0{4})(?=.{4}\0{4})", re.DOTALL)
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class Frame(NamedTuple):
    """One record as read from a file: its payload, or the reason why it is damaged."""

    offset: int
    """The position of the payload in the file."""
    payload: bytes
    fault: str = ""


def _checksum(content: bytes) -> int:
    crc: int = google_crc32c.value(content)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def frame(payload: bytes) -> bytes:
    """Wrap a payload in the length and checksums that make it a record."""
    header = _HEADER.pack(len(payload), _checksum(struct.pack("<Q", len(payload))))
    return header + payload + struct.pack("<I", _checksum(payload))


def _length(header: bytes) -> int | None:
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack_from(header)
    return length if checksum == _checksum(header[:8]) else None


def is_compressed(path: Path) -> bool:
    """Tell whether a file starts as gzip or zlib data, and not as a plain record."""
    head = read_head(path, _HEAD_BYTES)
    is_zlib = head[:1] == b"\x78" and int.from_bytes(head[:2]) % 31 == 0
    return _length(head) is None and (head.startswith(b"\x1f\x8b") or is_zlib)


def starts_with_record(path: Path) -> bool:
    """Tell whether a file, compressed or not, starts with a sound record header."""
    head = read_head(path, _HEAD_BYTES)
    if is_compressed(path):
        try:
            head = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(head, _HEADER.size)
        except zlib.error:
            return False
    return _length(head) is not None


def inflate(path: Path, target: BinaryIO) -> bool:
    """Decompress as much of a file as possible into `target`, and tell whether that was all."""
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    with path.open("rb") as file:
        try:
            while block := stream.unused_data or file.read(2**14):
                if stream.eof:  # Joined gzip files are one gzip file.
                    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
                target.write(stream.decompress(block))
        except zlib.error:
            return False
    return stream.eof


def frames(path: Path) -> Iterator[Frame]:
    """Yield every record of an uncompressed file, going on after damage from the next sound one."""
    if not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
        start, size = 0, len(view)
        while start < size:
            file.seek(start)  # Read, not mapped, so that a large file does not count as memory.
            length = _length(file.read(_HEADER.size))
            offset = start + _HEADER.size
            if length is None:
                resume = _next_header(view, start + 1)
                yield Frame(offset, b"", f"bytes {start} to {resume} hold no sound record")
                start = resume
                continue
            start = offset + length + _CHECKSUM_BYTES
            if start > size:
                yield Frame(offset, b"", "the file is truncated")
            else:
                payload = file.read(length)
                sound = int.from_bytes(file.read(_CHECKSUM_BYTES), "little") == _checksum(payload)
                yield Frame(offset, payload) if sound else Frame(offset, b"", "wrong checksum")


def _next_header(view: mmap.mmap, start: int) -> int:
    for match in _LIKELY_HEADER.finditer(view, start):
        if _length(view[match.start() : match.start() + _HEADER.size]) is not None:
            return match.start()
    return len(view)
