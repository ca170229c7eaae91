"""Writes that a reader, or a restart after a kill, sees either whole or not at all."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

__all__ = ["discard", "remove_leftovers", "replacing", "write_bytes", "write_json", "write_text"]

PARTIAL = ".partial-"
_TEMPORARY = re.compile(re.escape(PARTIAL) + r"[0-9a-f]{12}(\.[^.]*)?")


def temporary_path(folder: Path, suffix: str = "") -> Path:
    """An unused name that no reader takes for a result, and that `remove_leftovers` knows."""
    return folder / f"{PARTIAL}{uuid.uuid4().hex[:12]}{suffix}"


def sync_entries(path: Path) -> None:
    """Flush a file, or just the names in a folder, so that a rename there outlasts a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync(path: Path) -> None:
    """Flush a file, or a folder and all in it, so that a rename cannot outrun the data."""
    for entry in [path, *(path.rglob("*") if path.is_dir() else [])]:
        sync_entries(entry)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


@contextlib.contextmanager
def replacing(path: str | Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a path to create a file or folder at; it becomes `path` if the block succeeds.

    `durable=False` skips the flush to disk, for results that can be made again.
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_path(target.parent, target.suffix)
    try:
        yield temporary
        if durable:
            sync(temporary)
        temporary.replace(target)
    finally:
        remove(temporary)


def write_bytes(path: str | Path, content: bytes) -> None:
    """Write a file atomically."""
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: str | Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def write_json(path: str | Path, value: Any) -> None:
    """Write an indented JSON file atomically."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def discard(path: Path) -> None:
    """Delete a file or folder without it ever being visible half gone."""
    with contextlib.suppress(FileNotFoundError):
        remove(path.rename(temporary_path(path.parent)))


def remove_leftovers(folder: Path, *, below: bool = True) -> None:
    """Delete what killed writers left in `folder`, and `below` it. None may still be writing."""
    for leftover in list((folder.rglob if below else folder.glob)(f"{PARTIAL}*")):
        if _TEMPORARY.fullmatch(leftover.name):
            remove(leftover)
