"""Caching what was worked out from files, for as long as each file is unchanged."""

import contextlib
import json
import logging
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

from estimator_cls.data.sources import digest_of
from estimator_cls.support import atomic, cache

__all__ = ["Memo", "build_once", "seal", "stamp_of"]

# Raise this when a reader or a check would find something else in the same bytes.
_FORMAT_VERSION = 4
_log = logging.getLogger(__name__)


def stamp_of(path: str | Path) -> str:
    """Return text that changes when the file does. Raises OSError unless it is a regular file."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # Opening a named pipe would wait for ever.
        raise OSError(0, "not a regular file")
    return _stamp(status)


def _stamp(status: os.stat_result) -> str:
    # ctime too, as `cp -p` and unpacking an archive give new content an old mtime.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _state_of(cache_dir: Path | None, folder: Path, known_as: Path) -> "Memo":
    """Find the note that says we left a folder's files as they now are."""
    files = (os.path.join(home, name) for home, _, names in os.walk(folder) for name in names)
    stamps = sorted((os.path.relpath(file, folder), _stamp(os.lstat(file))) for file in files)
    return Memo(cache_dir, "built", str(known_as), stamps)


def seal(cache_dir: Path | None, folder: Path) -> None:
    """Accept a folder from `build_once` as it now is."""
    _state_of(cache_dir, folder, folder).write(True)


def build_once(cache_dir: Path | None, folder: Path, build: Callable[[Path], None]) -> None:
    """Create a folder in the cache by calling `build` on a temporary path.

    One that exists is used only if none of its files has changed, come or gone since.
    """
    if folder.exists():
        with contextlib.suppress(OSError):  # Another process may be deleting it.
            if _state_of(cache_dir, folder, folder).read():
                return
        atomic.discard(folder)
    try:
        with atomic.replacing(folder, durable=False) as temporary:
            build(temporary)
            _state_of(cache_dir, temporary, folder).write(True)
    except OSError:
        if not folder.is_dir():  # Otherwise another process got there first.
            raise


class Memo:
    """One JSON value in the cache, filed under everything that it depends on."""

    def __init__(self, cache_dir: Path | None, kind: str, *depends_on: object) -> None:
        name = digest_of(ascii((_FORMAT_VERSION, depends_on)).encode())
        self._path = cache.entry(cache_dir, kind, f"{name}.json")

    def read(self) -> Any:
        """Return the stored value, or None if it is missing or damaged."""
        try:
            header, _, body = self._path.read_bytes().partition(b"\n")
        except OSError:
            return None
        return json.loads(body) if header == self._header(body) else None

    def write(self, value: object) -> None:
        """Store `value`, and only warn if that fails."""
        body = json.dumps(value, separators=(",", ":")).encode()
        try:
            with atomic.replacing(self._path, durable=False) as temporary:
                temporary.write_bytes(self._header(body) + b"\n" + body)
        except OSError as error:
            _log.warning("The scan was not saved to %s: %s.", self._path, error.strerror)

    @staticmethod
    def _header(body: bytes) -> bytes:
        return json.dumps({"format_version": _FORMAT_VERSION, "digest": digest_of(body)}).encode()
