"""The cache folder that runs share: scans, unpacked archives, converted images, features.

An entry is a file or folder at `<cache>/<layout>/<kind>/<name>`. Any entry can be made again, so
`trim` may delete those that have gone unused the longest.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

from estimator_cls import atomic
from estimator_cls.errors import InputError

__all__ = ["clear", "default_cache_dir", "entry", "trim"]

# Also keeps `trim` and `clear` away from the user's own files in a --cache_dir.
_LAYOUT = "estimator-cls-v1"
# Another process may be reading an entry that was asked for this recently.
_IN_USE_SECONDS = 24 * 3600


def default_cache_dir() -> Path:
    """The cache folder that is used unless --cache_dir names another."""
    if configured := os.environ.get("XDG_CACHE_HOME"):
        return Path(configured) / "estimator-cls"
    caches = "Library/Caches" if sys.platform == "darwin" else ".cache"
    return Path.home() / caches / "estimator-cls"


def _root(cache_dir: Path | None) -> Path:
    return (cache_dir or default_cache_dir()).absolute() / _LAYOUT


def entry(cache_dir: Path | None, kind: str, name: str) -> Path:
    """The path of an entry, marked as used if it exists. Create it with `atomic.replacing`."""
    folder = _root(cache_dir) / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create the cache folder {folder}: {error.strerror}. "
            "Choose a writable one with --cache_dir."
        ) from error
    with contextlib.suppress(OSError):
        os.utime(folder / name)
    return folder / name


def _size(path: Path) -> int:
    return sum(item.lstat().st_size for item in (path.rglob("*") if path.is_dir() else [path]))


def _remove_leftovers(root: Path, idle_since: float) -> None:
    """Delete the partial files of killed runs. A recent one may still be being written."""
    for folders in ("*", "*/*"):
        with contextlib.suppress(OSError):
            for path in list(root.glob(f"{folders}/{atomic.PARTIAL}*")):
                if path.lstat().st_mtime <= idle_since:
                    atomic.remove(path)


def trim(cache_dir: Path | None, max_bytes: float) -> None:
    """Delete the least recently used entries until the cache fits, sparing those in use."""
    idle_since = time.time() - _IN_USE_SECONDS
    _remove_leftovers(_root(cache_dir), idle_since)
    entries = []
    for path in _root(cache_dir).glob("*/*"):
        with contextlib.suppress(OSError):  # Another process may have just deleted it.
            entries.append((path.lstat().st_mtime, path))
    if all(used > idle_since for used, _ in entries):
        return
    kept = 0
    for used, path in sorted(entries, reverse=True):
        with contextlib.suppress(OSError):
            kept += _size(path)
            if kept > max_bytes and used <= idle_since:
                atomic.discard(path)


def clear(cache_dir: Path | None) -> None:
    """Delete every entry."""
    atomic.discard(_root(cache_dir))
