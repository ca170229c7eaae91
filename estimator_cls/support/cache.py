"""The cache folder that runs share: scans, unpacked archives, converted images, features.

An entry is a file or folder at `<cache>/<layout>/<kind>/<name>`. Entries can be made again, so
`trim` may delete those that have gone unused the longest. The exception is a run folder with work
that its bucket lacks, which a file in it marks, and which nothing here deletes.
"""

import contextlib
import logging
import os
import time
from pathlib import Path

import platformdirs

from estimator_cls.errors import InputError
from estimator_cls.support import atomic
from estimator_cls.support.urls import origin_of

__all__ = ["UNSENT_MARK", "clear", "default_cache_dir", "entry", "trim"]

_log = logging.getLogger(__name__)
# A run's copy has this file from when training begins until all of it has been uploaded.
UNSENT_MARK = "trainer.txt"
# Also keeps `trim` and `clear` away from the user's own files in a --cache_dir.
_LAYOUT = "estimator-cls-v1"
# Another process may be reading an entry that was asked for this recently.
_IN_USE_SECONDS = 24 * 3600


def default_cache_dir() -> Path:
    """The cache folder that is used unless --cache_dir names another."""
    # platformdirs would ignore a relative one, and its early versions any on macOS.
    configured = os.environ.get("XDG_CACHE_HOME")
    return (Path(configured) if configured else platformdirs.user_cache_path()) / "estimator-cls"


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


def _unsent_runs(root: Path) -> list[Path]:
    marks = (mark for kind in ("working", "set-aside") for mark in (root / kind).rglob(UNSENT_MARK))
    return sorted(mark.parent for mark in marks)


def _to_keep(root: Path) -> set[Path]:
    """Find what must outlast a trim or a clearing. A lock shows that a trainer is still alive."""
    kept = set(root.glob("locks/*"))
    for run in _unsent_runs(root):
        bucket = root.joinpath(*run.relative_to(root).parts[:2])
        # The ledger beside a bucket's folder says which of its files have been uploaded.
        kept |= {run, Path(f"{bucket}.json"), Path(f"{bucket}.lock")}
    return kept


def _discard_around(path: Path, kept: set[Path]) -> None:
    """Delete a file or a folder, except for the `kept` paths in it."""
    if not any(other.is_relative_to(path) for other in kept):
        atomic.discard(path)
    elif path not in kept:
        for child in list(path.iterdir()):
            _discard_around(child, kept)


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
    total, kept = 0, _to_keep(_root(cache_dir))
    for used, path in sorted(entries, reverse=True):
        with contextlib.suppress(OSError):
            total += _size(path)
            if total > max_bytes and used <= idle_since:
                _discard_around(path, kept)


def clear(cache_dir: Path | None) -> None:
    """Delete all that can be made again, and say what was kept."""
    root = _root(cache_dir)
    _discard_around(root, _to_keep(root))
    for run in _unsent_runs(root):
        if url := origin_of(run):
            reason = f"it may hold checkpoints that {url} lacks. Resume that run to upload them"
        else:
            reason = "it holds checkpoints that never reached their bucket. Move it elsewhere"
        # In two parts, since a message shows the whole path of a copy as its URL.
        _log.warning("Kept %s in %s: %s, or delete it.", run.relative_to(root), root, reason)
