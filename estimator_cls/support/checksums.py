"""Checksums that notice damage to files that we wrote."""

import zlib
from pathlib import Path

__all__ = ["checksum_of"]


def checksum_of(path: Path, start: int = 0) -> str:
    """Compute the CRC-32 of a file from byte `start` on. It is empty if that cannot be read."""
    value = 0
    try:
        with path.open("rb") as file:
            file.seek(start)
            while block := file.read(2**20):
                value = zlib.crc32(block, value)
    except OSError:
        return ""
    return f"{value:08x}"
