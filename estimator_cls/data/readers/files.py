"""Listing a user's folders: without the clutter of operating systems, and through symlinks."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from estimator_cls.data.index import Source, split_named
from estimator_cls.data.listing import printable
from estimator_cls.errors import InputError

__all__ = ["DEEPEST", "children", "is_clutter", "is_image_name", "locate", "split_in_name", "walk"]

# The most levels of folders below a class, or in an archive.
DEEPEST = 100
_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".webp"),
    *(".tif", ".tiff", ".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".jp2", ".qoi"),
)


def is_image_name(name: str) -> bool:
    """Tell whether a file name ends in an image suffix.

    This is only a hint for finding the layout. Whether a file is an image is up to its content.
    """
    return name.lower().endswith(_IMAGE_SUFFIXES)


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
    splits = [split for word in re.split(r"[^a-z]+", name.lower()) if (split := split_named(word))]
    return splits[-1] if splits else None


def locate(written: str, root: str) -> tuple[str, Source]:
    """Find the id and the file of a path as someone wrote it, perhaps on another system."""
    name = written.replace("\\", "/")
    if re.match(r"[A-Za-z]:/|/", name) and not os.path.isfile(name):
        # Absolute on another machine: take the longest ending, folder included, that is here.
        parts = name.split("/")
        endings = ("/".join(parts[start:]) for start in range(1, len(parts) - 1))
        name = next((end for end in endings if end and os.path.isfile(f"{root}/{end}")), name)
    if not (name == written and name.isascii() and is_image_name(name)):
        forms = [name, written, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
        # Under a locale that is not UTF-8, Python spells the same name with escapes.
        forms.append(os.fsdecode(name.encode(errors="backslashreplace")))
        forms += [name + suffix for suffix in (*_IMAGE_SUFFIXES, ".JPG", ".JPEG", ".PNG")]
        name = next((form for form in forms if os.path.isfile(os.path.join(root, form))), name)
    shown = posixpath.normpath(name).removeprefix(f"{root}/")
    return printable(shown), Source(os.path.join(root, name))
