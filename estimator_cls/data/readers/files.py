"""Listing a user's folders: without the clutter of operating systems, and through symlinks."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from estimator_cls.data.index import split_named
from estimator_cls.errors import InputError

__all__ = [
    "DEEPEST",
    "IMAGE_SUFFIXES",
    "children",
    "holds_only_documents",
    "is_clutter",
    "is_document",
    "is_image_name",
    "is_store",
    "split_in_name",
    "walk",
    "words",
]

# The most levels of folders below a class, or in an archive.
DEEPEST = 100
_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".webp"),
    *(".tif", ".tiff", ".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".jp2", ".qoi"),
)
_DOCUMENT_SUFFIXES = (
    *(".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml", ".md"),
    *(".xlsx", ".xls", ".ods", ".pdf", ".mat", ".names", ".lst", ".manifest", ".py", ".ipynb"),
    *("readme", "license", ".parquet", ".cache"),
)
_STORE = re.compile(
    r"((all|raw|jpeg) ?)?(images?|imgs?|photos?|pictures|pics|data|dataset|files|media|jpg|png)"
    r"( ?part)? ?\d*"
)


def is_image_name(name: str) -> bool:
    """Tell whether a file name ends in an image suffix.

    This is only a hint for finding the layout. Whether a file is an image is up to its content.
    """
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_document(name: str) -> bool:
    """Tell whether a file's name says that it is text, a table or the like."""
    return name.lower().endswith(_DOCUMENT_SUFFIXES)


def holds_only_documents(folder: Path) -> bool:
    """Tell whether a folder has files, and none that may be an image."""
    kinds = map(is_document, walk(folder))
    return next(kinds, False) and all(kinds)


def is_store(name: str) -> bool:
    """Tell whether a folder's name, such as `images` or `img_part_2`, only says it holds images."""
    return bool(_STORE.fullmatch(re.sub(r"[\W_]+", " ", name.lower())))


def words(name: str) -> list[str]:
    """Split a name into its words of letters, in lower case."""
    return re.findall(r"[a-z]+", name.lower())


def is_clutter(name: str) -> bool:
    """Tell whether a name is a tool's own, such as .DS_Store or .git, but not a class like .22."""
    hidden = name.startswith("._") or (
        name.startswith(".") and name[1:2].isalpha() and not is_image_name(name)
    )
    return hidden or name.lower() in _CLUTTER


def children(folder: str | Path) -> tuple[list[str], list[str]]:
    """List the names of a folder's subfolders and of its other entries, sorted, without clutter."""
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not is_clutter(entry.name):
                    # Unlike `entry.is_dir`, this does not raise on a symlink to itself.
                    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                    (folders if is_folder else files).append(entry.name)
    except OSError as error:
        raise InputError(
            f"Cannot list {folder}: {error.strerror}. Correct its permissions, or move it away."
        ) from error
    return sorted(folders), sorted(files)


def walk(folder: str | Path, above: frozenset[str] = frozenset(), depth: int = 1) -> Iterator[str]:
    """Yield every file below `folder`, as a relative path with forward slashes.

    A symlink to a folder that holds `folder` is a loop, and is not followed.
    """
    real = os.path.realpath(folder)
    if real in above:
        return
    if depth > DEEPEST:
        raise InputError(f"{folder} lies more than {DEEPEST} levels deep. Move its images up.")
    above = above | {real, *map(str, Path(real).parents)}
    folders, files = children(folder)
    yield from files
    for name in folders:
        for below in walk(os.path.join(folder, name), above, depth + 1):
            yield f"{name}/{below}"


def split_in_name(name: str) -> str | None:
    """Find the split in a name such as `val_000.tfrec`. The last word that is one counts."""
    splits = [split for split in map(split_named, words(name)) if split]
    return splits[-1] if splits else None
