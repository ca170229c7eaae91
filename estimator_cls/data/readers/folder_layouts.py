"""Recognising what a folder holds, through the folders that only wrap it."""

import functools
import re
from dataclasses import replace
from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.data.index import split_named
from estimator_cls.data.layout import some
from estimator_cls.data.listing import Listing, printable
from estimator_cls.data.readers.archive import ARCHIVE_SUFFIXES
from estimator_cls.data.readers.files import (
    children,
    is_image_name,
    is_store,
    split_in_name,
    walk,
    words,
)
from estimator_cls.data.readers.folders import (
    NoClassFoldersError,
    label_in_name,
    photo_folders,
    read_classes,
    read_unlabelled,
)
from estimator_cls.data.readers.label_tables import NOT_LISTED, is_table_name, read_tables
from estimator_cls.data.readers.parquet import holds_images, is_columnar_name, read_columnar
from estimator_cls.data.readers.records import is_records_name, read_records
from estimator_cls.data.readers.voc import is_voc, read_voc
from estimator_cls.errors import InputError

__all__ = ["only_folder", "read_folder"]

_MOST_WRAPPERS = 8
_IMAGE_STORE = re.compile(r"(^|[^a-z])(images?|imgs?|photos)($|[^a-z])", re.IGNORECASE)


def read_folder(root: Path, config: DataConfig, cache_dir: Path | None) -> Listing:
    """List a folder in any layout. If it gives no labels, the listing's `remedy` says why."""
    named = config.labels_from == "file_names"
    if named:
        unlabelled = config.manifest.model_copy(update={"label_column": "none"})
        config = config.model_copy(update={"manifest": unlabelled, "labels_from": None})
    try:
        listing = _read(root, config, cache_dir, None)
    except InputError as error:
        hint = "" if named else _file_name_hint(read_unlabelled(root))
        raise type(error)(f"{error}{hint}") from error
    if named:
        labels = [label_in_name(entry.id) for entry in listing.entries]
        listing.entries = [
            entry._replace(labels=(label,) if label else None)
            for entry, label in zip(listing.entries, labels, strict=True)
        ]
        listing.classes, listing.multi_label, listing.remedy = [], False, ""
        listing.layout.notes = ["The files' names give the labels."]
    elif listing.entries and not listing.labels:
        if hint := _label_files_hint(root, listing) + _file_name_hint(listing):
            listing.remedy = hint.strip()
        elif len({entry.split for entry in listing.entries}) > 1 and not listing.layout.columns:
            raise NoClassFoldersError(
                f"The split folders in {root} hold no class folders. Put each image in a subfolder "
                "named after its class, or pass a manifest that has the labels as --data."
            )
    if not listing.labels and not listing.remedy:
        packed = [name for name in children(root)[1] if name.lower().endswith(ARCHIVE_SUFFIXES)]
        if packed:
            listing.remedy = (
                f"It holds archives ({some(packed)}). Pass one as --data or, if each is a class or "
                "a split, unpack each into a folder of that name."
            )
    return listing


def _label_files_hint(root: Path, listing: Listing) -> str:
    stems = {Path(entry.id).stem for entry in listing.entries}
    files = [f for f in walk(root) if f.endswith((".txt", ".json")) and Path(f).stem in stems]
    if 2 * len(files) <= len(stems):
        return ""
    return (
        f"The images have label files of their own, such as {printable(files[0])!r}, as YOLO and "
        "LabelMe write them. Those are not read. Export the labels as COCO's JSON or Pascal VOC, "
        "or write a CSV with the columns path and label."
    )


def _file_name_hint(listing: Listing) -> str:
    labels = [label_in_name(entry.id) for entry in listing.entries if entry.split != "test"]
    names = set(labels)
    if "" in names or any(map(split_in_name, names)) or not 1 < len(names) <= len(labels) / 2:
        return ""
    return (
        f" If the files' names give the classes ({some(sorted(names), 3)}), pass --set "
        "data.labels_from=file_names."
    )


def only_folder(root: Path, config: DataConfig) -> str | None:
    """Give the one subfolder that holds a folder's photos, if there is just one."""
    folders, files = photo_folders(root, config)[0], children(root)[1]
    alone = len(folders) == 1 and not any(map(is_image_name, files))
    return folders[0] if alone and not split_named(folders[0]) else None


def _wraps(inner: Path, config: DataConfig, split: str | None, depth: int = 1) -> bool:
    """Tell whether a folder's only subfolder just wraps the data, and is not a class."""
    name, (folders, files) = inner.name, children(inner)
    if inner.parent.resolve().is_relative_to(inner.resolve()) or depth > _MOST_WRAPPERS:
        return False
    if name.upper().startswith("VOC") or is_voc(inner) or _split_folders(inner, config):
        return True
    if any(is_records_name(file_name) or is_columnar_name(file_name) for file_name in files):
        return True
    if is_store(name) or (name == inner.parent.name and len(folders) > 1):
        return bool(folders) or any(map(is_table_name, files))
    # A split may well have one class, whose images lie in folders.
    if split or config.labels_from or name in (config.class_names or ()):
        return False
    if any(map(is_image_name, files)):
        return any(file_name.lower().endswith(".csv") for file_name in files)
    if len(folders) == 1 and not any(map(is_table_name, files)):
        return _wraps(inner / folders[0], config, split, depth + 1)
    return bool(folders)


def _subfolders(folder: Path) -> set[str]:
    """List a folder's subfolders. If `a` holds only `a/a`, list those of `a/a`."""
    names = children(folder)[0]
    return set(children(folder / folder.name)[0] if names == [folder.name] else names)


def _loosely_named_splits(root: Path, folders: list[str]) -> dict[str, str]:
    """Find split folders with loose names, such as `test1`, which could also be class names.

    They need a training folder, and either no other word in their name or its class folders.
    """
    guesses = {name: split_in_name(name) for name in folders}
    named = {name: split for name, split in guesses.items() if split}
    training = [name for name, split in named.items() if split == "train"]
    if not training or len(training) == len(named):
        return {}
    classes = _subfolders(root / training[0])
    found = {
        name: split
        for name, split in named.items()
        if len(words(name)) == 1 or len(classes & _subfolders(root / name)) > 1
    }
    return found if "train" in found.values() and len({*found.values()}) > 1 else {}


def _split_folders(root: Path, config: DataConfig) -> dict[str, str]:
    """Give each split folder's split, or nothing if `root` is not divided into splits.

    A folder such as `test` is a split if it holds folders or a table, and else may be a class.
    """
    folders = children(root)[0]
    named = {name: split_named(name) for name in folders}
    splits = {name: split for name, split in named.items() if split}
    if config.labels_from is None:
        splits |= _loosely_named_splits(root, folders)
    contents = [children(root / name) for name in splits]
    if any(inner for inner, _ in contents):
        return splits
    if len(splits) == len(folders) == 1:
        return splits if any(map(is_table_name, contents[0][1])) else {}
    # `train` is a vehicle too, but not beside `val` or `test`.
    named_so = len(splits) > 1 and ("train" in splits.values() or len(splits) == len(folders))
    return splits if named_so else {}


def _columnar_files(folder: Path, depth: int = 0) -> list[Path]:
    folders, files = children(folder)
    found = [folder / name for name in files if is_columnar_name(name)]
    if depth < 2 and not any(map(is_image_name, files)):
        found += [file for name in folders for file in _columnar_files(folder / name, depth + 1)]
    return found


def _read(root: Path, config: DataConfig, cache_dir: Path | None, split: str | None) -> Listing:
    """List a folder's images, with ids relative to it. `split` is the split that it lies in."""
    folders, files = children(root)
    shards = [root / name for name in files if is_records_name(name)]
    for folder in filter(split_named, folders):
        shards += [root / folder / n for n in children(root / folder)[1] if is_records_name(n)]
    if shards:
        return read_records(shards, root, config, cache_dir)
    columnar = [] if split else list(filter(holds_images, _columnar_files(root)))
    if columnar:
        return read_columnar(columnar, root, config, cache_dir)
    if is_voc(root):
        return read_voc(root, config, split)
    years = [name for name in folders if name.upper().startswith("VOC") and is_voc(root / name)]
    if years:
        return Listing.joined([read_voc(root / y, config, split).below(y) for y in years])

    splits = {} if split else _split_folders(root, config)
    only = only_folder(root, config)
    wrapper = only if only and _wraps(root / only, config, split) else None
    if split and folders == [root.name] and not any(map(is_image_name, files)):
        wrapper = root.name  # As unpacking `train.zip` into `train/` leaves it.

    @functools.cache
    def without_tables() -> Listing:
        if wrapper:
            listing = _read(root / wrapper, config, cache_dir, split).below(wrapper)
            listing.layout.notes.append(f"{printable(wrapper)!r} only wraps the data.")
            return listing
        return (
            _read_splits(root, splits, config, cache_dir)
            if splits
            else read_classes(root, config, split or "train")
        )

    def by_folders() -> Listing | None:
        try:
            listing = without_tables()
        except InputError:
            return None
        stores = any(_IMAGE_STORE.search(name) or split_in_name(name) for name in listing.labels)
        return listing if len(listing.labels) > 1 and (splits or not stores) else None

    inner = [*splits, *([wrapper] if wrapper else [])]
    listing = read_tables(root, config, by_folders, skip=inner, split=split or "train")
    if listing and splits and listing.layout.columns:
        others = by_folders()
        if others is not listing:
            return _with_other_splits(listing, others)
    return listing or without_tables()


def _read_splits(
    root: Path, splits: dict[str, str], config: DataConfig, cache_dir: Path | None
) -> Listing:
    parts = {
        name: _read(root / name, config, cache_dir, folder_split)
        for name, folder_split in splits.items()
    }
    alike: dict[str, list[str]] = {}
    for name, part in parts.items():
        alike.setdefault(" ".join(part.layout.reasons), []).append(printable(name))
    rest = read_unlabelled(root, "train", without=splits)
    listing = Listing.joined([rest, *(part.below(name) for name, part in parts.items())])
    listing.layout.reasons = [
        "Split folders.",
        *(f"In {some(names)}: {kind[:1].lower()}{kind[1:]}" for kind, names in alike.items()),
    ]
    listing.layout.warnings += [
        f"{printable(name)!r} has the class folders, but no split's name, so it is left out. To "
        f"validate on it, pass --eval_data {root / name}."
        for name in children(root)[0]
        if name not in splits and not config.eval_path and _subfolders(root / name) & listing.labels
    ]
    return listing


def _with_other_splits(listing: Listing, by_folders: Listing | None) -> Listing:
    """Add the split folders that have class folders, and that no table names."""
    if by_folders is None:
        return listing
    named = {entry.id.partition("/")[0] for entry in listing.entries}
    rest = [e for e in by_folders.entries if e.labels and e.id.partition("/")[0] not in named]
    added = {entry.id for entry in rest}
    listing.skipped = [s for s in listing.skipped if not (s.reason == NOT_LISTED and s.id in added)]
    return (
        Listing.joined([replace(by_folders, entries=rest, classes=[], skipped=[]), listing])
        if rest
        else listing
    )
