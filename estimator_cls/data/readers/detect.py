"""Detecting the layout of --data, and calling its reader."""

import glob
import logging
import os
import re
from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.data.classes import some
from estimator_cls.data.convert import graph_decodes
from estimator_cls.data.index import Skipped, Source, split_named
from estimator_cls.data.listing import Entry, Listing, printable
from estimator_cls.data.readers.archive import ARCHIVE_SUFFIXES, is_archive, unpack
from estimator_cls.data.readers.files import children, is_clutter, is_image_name, split_in_name
from estimator_cls.data.readers.folders import has_split_folders, read_folders
from estimator_cls.data.readers.manifest import MANIFEST_SUFFIXES, read_manifest
from estimator_cls.data.readers.records import is_records_name, read_records
from estimator_cls.data.readers.voc import is_voc, read_voc
from estimator_cls.data.sources import read_head
from estimator_cls.data.tfrecord.framing import starts_with_record
from estimator_cls.errors import InputError
from estimator_cls.outputs import reading, reading_files

__all__ = ["data_name", "data_path", "read_listing"]

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_IMAGE_STORE = re.compile(r"(^|[^a-z])(images?|imgs?|photos)($|[^a-z])", re.IGNORECASE)
_log = logging.getLogger(__name__)


def data_path(config: DataConfig) -> Path:
    """Return `config.path`, or raise `InputError` if no data was given."""
    if config.path is None:
        raise InputError("No data was given. Pass --data.")
    return config.path


def data_name(path: Path) -> str:
    """Derive a name for the data from its path, fit to name a folder."""
    if not path.exists():
        path = _glob_root(path)
    name = Path(os.path.abspath(path)).name
    if path.is_file():
        double = name.lower().endswith(ARCHIVE_SUFFIXES) and ".tar." in name.lower()
        name = name.rsplit(".", 2 if double else 1)[0]
    return printable(name).lstrip(".") or "data"


def read_listing(path: Path, config: DataConfig, cache_dir: Path | None) -> Listing:
    """List the images at `path`, which is a folder, a file or a glob pattern, in any layout."""
    if config.image_root and not config.image_root.is_dir():
        raise InputError(f"{config.image_root} is not a folder. Check --image_root.")
    reading("the data", path, config.eval_path)
    read = _read_folder if path.is_dir() else _read_file if path.is_file() else _read_glob
    try:
        listing = read(path if read is _read_glob else path.absolute(), config, cache_dir)
    except PermissionError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Correct its permissions.") from error
    reading_files("the data", (entry.source.path for entry in listing.entries))
    return listing


def _read_file(path: Path, config: DataConfig, cache_dir: Path | None) -> Listing:
    if path.suffix.lower() in _SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet. Save it as CSV, and pass that file.")
    if starts_with_record(path) or is_records_name(path.name):
        return read_records([path], path.parent, config, cache_dir)
    if is_archive(path):
        return _read_archive(path, config, cache_dir)
    if is_image_name(path.name) or graph_decodes(read_head(path, 80)):
        return _loose_images([path], path.parent)
    return read_manifest(path, config)


def _loose_images(files: list[Path], root: Path) -> Listing:
    names = {file: printable(file.relative_to(root).as_posix()) for file in files}
    return Listing([Entry(name, Source(str(file)), None) for file, name in names.items()])


def _glob_root(pattern: Path) -> Path:
    return next(folder for folder in pattern.absolute().parents if folder.is_dir())


def _read_glob(pattern: Path, config: DataConfig, cache_dir: Path | None) -> Listing:
    root = _glob_root(pattern)  # Brackets in the folders that exist are just brackets.
    rest = str(pattern.absolute().relative_to(root))
    if not re.search(r"[*?\[]", rest):
        raise InputError(f"{pattern} does not exist, or is no file or folder. Check the path.")
    matches = [root / name for name in sorted(glob.glob(rest, root_dir=root, recursive=True))]
    files = [path for path in matches if path.is_file() and not is_clutter(path.name)]
    if shards := [path for path in files if is_records_name(path.name) or starts_with_record(path)]:
        return read_records(shards, root, config, cache_dir)
    if not files:
        raise InputError(f"No file matches {pattern}. Check the pattern.")
    return _loose_images(files, root)


def _read_archive(path: Path, config: DataConfig, cache_dir: Path | None) -> Listing:
    unpacked, skipped = unpack(path, cache_dir)
    root = unpacked
    # Most archives wrap their content in one folder, which is no part of any id.
    while (only := _only_folder(root)) and not split_named(only) and _holds_a_layout(root / only):
        root = root / only
    try:
        listing = _read_folder(root, config, cache_dir)
    except InputError as error:
        raise InputError(str(error).replace(str(unpacked), str(path))) from error
    listing.skipped += skipped
    if config.image_root is None:  # A manifest in a stranger's archive may name any file at all.
        home = f"{os.path.normpath(unpacked.parents[2])}/"
        inside = [os.path.normpath(e.source.path).startswith(home) for e in listing.entries]
        pairs = list(zip(listing.entries, inside, strict=True))
        listing.entries = [entry for entry, stays in pairs if stays]
        reason = "its path leads out of the archive"
        listing.skipped += [Skipped(entry.id, reason) for entry, stays in pairs if not stays]
    return listing


def _is_listing_name(name: str) -> bool:
    return name.lower().endswith(MANIFEST_SUFFIXES) or is_records_name(name)


def _only_folder(root: Path) -> str | None:
    folders, files = children(root)
    alone = len(folders) == 1 and not any(_is_listing_name(n) or is_image_name(n) for n in files)
    return folders[0] if alone else None


def _holds_a_layout(folder: Path) -> bool:
    folders, files = children(folder)
    return bool(folders) or any(map(_is_listing_name, files))


def _read_folder(
    root: Path, config: DataConfig, cache_dir: Path | None, prefix: str = ""
) -> Listing:
    folders, files = children(root)
    shards = [root / name for name in files if is_records_name(name)]
    for folder in filter(split_named, folders):
        shards += [root / folder / n for n in children(root / folder)[1] if is_records_name(n)]
    if shards:
        return read_records(shards, root, config, cache_dir)
    if is_voc(root):
        return read_voc(root, config, prefix)
    years = [name for name in folders if name.upper().startswith("VOC") and is_voc(root / name)]
    if years:
        return Listing.joined([read_voc(root / year, config, f"{prefix}{year}/") for year in years])

    if manifests := [name for name in files if name.lower().endswith(MANIFEST_SUFFIXES)]:
        if not _has_class_folders(root, folders):
            return _read_manifests(root, manifests, config)
        _log.info("Labels come from the folders. To use %s, pass it as --data.", some(manifests))
    if (only := _only_folder(root)) and not split_named(only):
        inner = root / only
        if only.upper().startswith("VOC") or is_voc(inner) or has_split_folders(inner):
            return _read_folder(inner, config, cache_dir, f"{prefix}{only}/")
    return read_folders(root, prefix)


def _has_class_folders(root: Path, folders: list[str]) -> bool:
    """Tell whether `folders` are classes, and not a manifest's store such as `train_images`."""
    stores = any(_IMAGE_STORE.search(name) or split_in_name(name) for name in folders)
    return has_split_folders(root) or (len(folders) > 1 and not stores)


def _read_manifests(root: Path, names: list[str], config: DataConfig) -> Listing:
    by_split = {name: split for name in names if (split := split_in_name(name))}
    if len(names) == 1:
        return read_manifest(root / names[0], config, by_split.get(names[0], "train"))
    if not by_split or len(set(by_split.values())) < len(by_split):
        raise InputError(f"{root} holds several manifests: {some(names)}. Pass one as --data.")
    return Listing.joined([read_manifest(root / n, config, split) for n, split in by_split.items()])
