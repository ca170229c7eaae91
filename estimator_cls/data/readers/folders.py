"""The reader for one folder per class, and for what is no class or no photo among them."""

import os
import re
from collections.abc import Container, Iterable
from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.data.convert import may_be_image
from estimator_cls.data.index import Skipped, Source, split_named
from estimator_cls.data.layout import some
from estimator_cls.data.listing import Entry, Listing, printable
from estimator_cls.data.readers.files import (
    children,
    holds_only_documents,
    is_document,
    is_image_name,
    is_store,
    split_in_name,
    walk,
)
from estimator_cls.data.readers.masks import find_masks, says_mask
from estimator_cls.data.sources import read_head
from estimator_cls.errors import InputError

__all__ = [
    "NoClassFoldersError",
    "label_in_name",
    "photo_folders",
    "read_classes",
    "read_unlabelled",
]

_SIDECAR_SUFFIXES = {"json", "xml", "xmp", "txt", "aae", "mov", "mp4"}
_MASK = "a mask"


class NoClassFoldersError(InputError):
    """The error for folders that give no labels. Callers that need no labels catch it."""


def photo_folders(root: Path, config: DataConfig) -> tuple[list[str], list[str]]:
    """Sort a folder's subfolders into those that may hold photos, and the rest.

    The rest hold only documents, or stand for masks beside a folder such as `images`.
    """
    folders = children(root)[0]
    beside_store = any(map(is_store, folders)) and not config.keep_masks
    others = {
        name
        for name in folders
        if holds_only_documents(root / name)
        or (beside_store and (says_mask(name) or name.lower() in ("annotations", "labels")))
    }
    return [name for name in folders if name not in others], sorted(others)


def read_classes(root: Path, config: DataConfig, split: str) -> Listing:
    """List the images below `root`, each labelled with the name of its class folder."""
    classes, others = photo_folders(root, config)
    _refuse_splits_as_classes(root, classes)
    listing = Listing()
    _add_unlabelled(listing, root, children(root)[1], "", split)
    if others:
        listing.layout.notes.append(f"These hold no photos, and are no classes: {some(others)}.")
    if all(map(is_store, classes)) and len({re.sub(r"\d", "", name) for name in classes}) <= 1:
        for name in classes:
            _add_unlabelled(listing, root / name, walk(root / name), f"{name}/", split)
        listing.layout.reasons = ["Images without class folders."]
        return listing

    above = frozenset({str(root.resolve())})
    files = {name: list(walk(root / name, above)) for name in classes}
    paths = (f"{name}/{file}" for name, folder_files in files.items() for file in folder_files)
    masks = set() if config.keep_masks else find_masks(root, paths, lambda p: p.partition("/")[0])
    below = {
        name: {f.partition("/")[0] for f in folder_files if "/" in f}
        for name, folder_files in files.items()
    }
    for name in classes if config.labels_from is None and len(classes) > 2 else ():
        if len(below[name]) >= len(classes) - 1 and below[name] >= {*classes} - {name}:
            ids = (printable(f"{name}/{file}") for file in files.pop(name))
            listing.skipped += [
                Skipped(image_id, "in a second set of classes", bad=False) for image_id in ids
            ]
            listing.layout.warnings.append(
                f"{printable(name)!r} holds the other class folders again, so it is left out. If "
                "it is a class, pass --set data.labels_from=folders."
            )
            break
    splits_below = config.labels_from is None and all(
        all(
            "/" in file and split_named(file.partition("/")[0])
            for file in folder_files
            if is_image_name(file)
        )
        for folder_files in files.values()
    )
    splits_below &= any(
        split_named(name) == "train" for subfolders in below.values() for name in subfolders
    )
    for name, found in files.items():
        label = os.fsencode(name).decode(errors="surrogateescape")  # UTF-8, whatever the locale.
        labels, start, count = (label,), f"{root / name}/", len(listing.entries)
        images = {stem for f in found if is_image_name(f) for stem in (f, f.rpartition(".")[0])}
        for file in found:
            shown = printable(f"{name}/{file}")
            if (
                reason := _MASK
                if f"{name}/{file}" in masks
                else _why_not_a_photo(start, file, images)
            ):
                listing.skipped.append(Skipped(shown, reason, bad=False))
            else:
                file_split = split_named(file.partition("/")[0]) if splits_below else None
                listing.entries.append(
                    Entry(shown, Source(start + file), labels, file_split or split)
                )
        if len(listing.entries) > count or not images:
            listing.classes.append(label)

    listing.layout.reasons = [
        "A folder for each class" + (", with split folders inside." if splits_below else ".")
    ]
    if masks:
        listing.layout.warnings.append(
            "Masks are left out: they have the names of photos beside or near them. If they are "
            "photos too, pass --set data.keep_masks=true."
        )
    if not splits_below and config.labels_from is None:
        listing.layout.warnings += _same_subfolders(root, below)
    return listing


def _same_subfolders(root: Path, below: dict[str, set[str]]) -> list[str]:
    """Warn if every class has the same subfolders, which may then be the real classes."""
    inner = [
        {name for name in subfolders if not (is_store(name) or says_mask(name))}
        for subfolders in below.values()
    ]
    if len(inner) < 2:
        return []
    shared = set.intersection(*inner)
    if len(shared) < max(2, len(set.union(*inner)) / 2):
        return []
    return [
        f"The classes ({some(map(printable, below))}) all hold the same folders "
        f"({some(sorted(map(printable, shared)))}). If those are the classes, pass one top folder, "
        f"as in --data {root / next(iter(below))}. If not, --set data.labels_from=folders says so."
    ]


def read_unlabelled(root: Path, split: str | None = None, without: Container[str] = ()) -> Listing:
    """List every image below `root` without labels, in `split` or the one that its folder names."""
    listing = Listing()
    folders, files = children(root)
    _add_unlabelled(listing, root, files, "", split or "train")
    for name in (name for name in folders if name not in without):
        folder_split = split or split_in_name(name) or "train"
        _add_unlabelled(listing, root / name, walk(root / name), f"{name}/", folder_split)
    listing.layout.reasons = ["Images without class folders."]
    return listing


def label_in_name(path: str) -> str:
    """Return the part of a file's name before its number, such as `cat` in `cat.12.jpg`."""
    stem = os.path.splitext(os.path.basename(path))[0]
    return re.sub(r"[\W_]*\d+\)?$", "", stem)


def _refuse_splits_as_classes(root: Path, folders: list[str]) -> None:
    """Refuse folders such as `seg_train/` and `seg_test/` that hold the same subfolders."""
    if len(folders) > 1 and all(map(split_in_name, folders)):
        below = [{name for name in children(root / top)[0] if name != top} for top in folders]
        if set.intersection(*below) or all((root / top / top).is_dir() for top in folders):
            raise NoClassFoldersError(
                f"The folders in {root} ({some(folders)}) look like splits, not classes. Rename "
                "or link them as train, val and test, or give one as --data and another as "
                "--eval_data."
            )


def _why_not_a_photo(folder: str, file: str, images: Container[str]) -> str:
    """Say that a file is a document or a companion of one of `images`, or return ""."""
    stem, _, suffix = file.rpartition(".")
    if suffix.lower() in _SIDECAR_SUFFIXES and stem in images:
        return "a photo's companion file"
    if not is_document(file):
        return ""
    path = Path(folder + file)
    is_readable = os.access(path, os.R_OK) and path.is_file()
    return "a document" if is_readable and not may_be_image(read_head(path, 128)) else ""


def _add_unlabelled(
    listing: Listing, folder: Path, files: Iterable[str], prefix: str, split: str
) -> None:
    """Add the images among `files` without labels, passing over a file such as LICENSE.txt."""
    listing.entries += [
        Entry(printable(prefix + file), Source(f"{folder}/{file}"), None, split)
        for file in files
        if is_image_name(file)
    ]
