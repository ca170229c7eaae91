"""The reader for one folder per class, with or without split folders above them."""

import os
from collections.abc import Container, Iterable
from pathlib import Path

from estimator_cls.data.classes import some
from estimator_cls.data.index import Skipped, Source, split_named
from estimator_cls.data.listing import Entry, Listing, printable
from estimator_cls.data.readers.files import children, is_image_name, split_in_name, walk
from estimator_cls.errors import InputError

__all__ = ["NoClassFoldersError", "has_split_folders", "read_folders", "read_unlabelled"]

_SIDECAR_SUFFIXES = {"json", "xml", "xmp", "txt", "aae", "mov", "mp4"}


class NoClassFoldersError(InputError):
    """The error for folders that give no labels. Callers that need no labels catch it."""


def has_split_folders(root: Path) -> bool:
    """Tell whether `root` is divided into split folders.

    A folder such as `test` is a split if it holds class folders, and else may be a class.
    """
    folders, _ = children(root)
    return any(split_named(name) and children(root / name)[0] for name in folders)


def read_folders(root: Path, id_prefix: str = "") -> Listing:
    """List the images below `root`, each labelled with the name of its class folder."""
    listing = Listing()
    folders, files = children(root)
    if not has_split_folders(root):
        if len(folders) > 1 and all(map(split_named, folders)):
            raise NoClassFoldersError(
                f"The split folders in {root} hold no class folders. Put each image in a subfolder "
                "named after its class, or pass a manifest that has the labels as --data."
            )
        _refuse_splits_as_classes(root, folders)
        _add_classes(listing, root, id_prefix, "train")
        return listing

    _add_unlabelled(listing, root, files, id_prefix, "train")
    for name in folders:
        prefix = f"{id_prefix}{name}/"
        if split := split_named(name):
            _add_classes(listing, root / name, prefix, split)
        else:
            _add_unlabelled(listing, root / name, walk(root / name), prefix, "train")
    return listing


def read_unlabelled(root: Path) -> Listing:
    """List every image below `root` without labels, in the split its top folder is named for."""
    listing = Listing()
    folders, files = children(root)
    _add_unlabelled(listing, root, files, "", "train")
    for name in folders:
        split = split_in_name(name) or "train"
        _add_unlabelled(listing, root / name, walk(root / name), f"{name}/", split)
    return listing


def _refuse_splits_as_classes(root: Path, folders: list[str]) -> None:
    """Refuse folders such as `seg_train/` and `seg_test/` that hold the same subfolders."""
    if len(folders) > 1 and all(map(split_in_name, folders)):
        below = [set(children(root / name)[0]) for name in folders]
        if set.intersection(*below):
            raise NoClassFoldersError(
                f"The folders in {root} ({some(folders)}) look like splits, not classes. Rename "
                "or link them as train, val and test, or give one as --data and another as "
                "--eval_data."
            )


def _add_classes(listing: Listing, folder: Path, prefix: str, split: str) -> None:
    classes, files = children(folder)
    _add_unlabelled(listing, folder, files, prefix, split)
    above = frozenset({str(folder.resolve())})
    for name in classes:
        label = os.fsencode(name).decode(errors="surrogateescape")  # UTF-8, whatever the locale.
        listing.classes.append(label)
        labels, start = (label,), f"{folder / name}/"
        found = list(walk(folder / name, above))
        images = {stem for f in found if is_image_name(f) for stem in (f, f.rpartition(".")[0])}
        for file in found:
            shown = printable(f"{prefix}{name}/{file}")
            if _is_sidecar(file, images):
                listing.skipped.append(Skipped(shown, "a photo's companion file", bad=False))
            else:
                listing.entries.append(Entry(shown, Source(start + file), labels, split))


def _is_sidecar(name: str, images: Container[str]) -> bool:
    """Tell whether a file is metadata or a live photo's clip, named after one of `images`."""
    stem, _, suffix = name.rpartition(".")
    return suffix.lower() in _SIDECAR_SUFFIXES and stem in images


def _add_unlabelled(
    listing: Listing, folder: Path, files: Iterable[str], prefix: str, split: str
) -> None:
    """Add the images among `files` without labels, passing over a file such as LICENSE.txt."""
    listing.entries += [
        Entry(printable(prefix + file), Source(f"{folder}/{file}"), None, split)
        for file in files
        if is_image_name(file)
    ]
