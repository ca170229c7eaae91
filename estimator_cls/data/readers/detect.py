"""Detecting the layout of --data, and calling its reader."""

import glob
import os
import re
from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.data.convert import graph_decodes
from estimator_cls.data.index import Skipped, Source, split_named
from estimator_cls.data.layout import Layout, some
from estimator_cls.data.listing import Entry, Listing, printable
from estimator_cls.data.readers.archive import (
    ARCHIVE_SUFFIXES,
    code_page_warnings,
    is_archive,
    unpack,
)
from estimator_cls.data.readers.files import children, is_clutter, is_image_name
from estimator_cls.data.readers.folder_layouts import read_folder
from estimator_cls.data.readers.label_tables import is_table_name, read_lone_table
from estimator_cls.data.readers.parquet import holds_images, is_columnar_name, read_columnar
from estimator_cls.data.readers.records import is_records_name, read_records
from estimator_cls.data.readers.remote import (
    fetch_data,
    fetch_listed,
    fetch_url_rows,
    name_in_url,
)
from estimator_cls.data.sources import read_head
from estimator_cls.data.tfrecord.framing import starts_with_record
from estimator_cls.errors import InputError, counted
from estimator_cls.support.outputs import reading, reading_files
from estimator_cls.support.urls import Location, Url

__all__ = ["data_name", "data_path", "read_listing"]

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


def data_path(config: DataConfig) -> Location:
    """Return `config.path`, or raise `InputError` if no data was given."""
    if config.path is None:
        raise InputError("No data was given. Pass --data.")
    return config.path


def data_name(path: Location) -> str:
    """Derive a name for the data from its path, fit to name a folder."""
    if isinstance(path, Url):
        return name_in_url(path) or "data"
    if not path.exists():
        path = _archive_above(path) or _glob_root(path)
    name = Path(os.path.abspath(path)).name
    if path.is_file():
        double = name.lower().endswith(ARCHIVE_SUFFIXES) and ".tar." in name.lower()
        name = name.rsplit(".", 2 if double else 1)[0]
    return printable(name).lstrip(".") or "data"


def read_listing(location: Location, config: DataConfig, cache_dir: Path | None) -> Listing:
    """List the images in a folder, a file or a glob pattern, in any layout."""
    reading("the data", location, config.eval_path)
    path, config = fetch_data(location, config, cache_dir)
    try:
        listing = _read_any(path, config, cache_dir)
    except PermissionError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Correct its permissions.") from error
    if not any(place.is_file() and is_archive(place) for place in (path, *path.parents)):
        # Not for an archive, which may be a stranger's and name any host.
        fetch_url_rows(listing, cache_dir)
    reading_files("the data", (entry.source.path for entry in listing.entries))
    listing.drop_unused_classes()
    return listing


def _read_any(path: Path, config: DataConfig, cache_dir: Path | None) -> Listing:
    if path.is_dir():
        return read_folder(path.absolute(), config, cache_dir)
    if path.is_file():
        return _read_file(path.absolute(), config, cache_dir)
    archive = _archive_above(path)
    if archive is not None:
        reading("the data", archive)
        return _read_archive(archive, config, cache_dir, path.absolute().relative_to(archive))
    return _read_glob(path, config, cache_dir)


def _archive_above(path: Path) -> Path | None:
    """Find the archive that a path such as `photos.zip/color` leads into."""
    file = next(filter(Path.is_file, path.absolute().parents), None)
    return file if file and is_archive(file) else None


def _read_file(path: Path, config: DataConfig, cache_dir: Path | None) -> Listing:
    if path.suffix.lower() in _SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet. Save it as CSV, and pass that file.")
    if is_columnar_name(path.name) and holds_images(path):
        return read_columnar([path], path.parent, config, cache_dir)
    if starts_with_record(path) or is_records_name(path.name):
        return read_records([path], path.parent, config, cache_dir)
    if is_archive(path):
        return _read_archive(path, config, cache_dir)
    if is_image_name(path.name) or graph_decodes(read_head(path, 80)):
        return _loose_images([path], path.parent)
    fetch_listed(path, config, cache_dir)
    return read_lone_table(path, config)


def _loose_images(files: list[Path], root: Path) -> Listing:
    names = {file: printable(file.relative_to(root).as_posix()) for file in files}
    entries = [Entry(name, Source(str(file)), None) for file, name in names.items()]
    return Listing(entries, layout=Layout([f"{counted(len(files), 'image')} without labels."]))


def _glob_root(pattern: Path) -> Path:
    return next(folder for folder in pattern.absolute().parents if folder.is_dir())


def _read_glob(pattern: Path, config: DataConfig, cache_dir: Path | None) -> Listing:
    root = _glob_root(pattern)  # Brackets in the folders that exist are just brackets.
    rest = str(pattern.absolute().relative_to(root))
    if not re.search(r"[*?\[]", rest):
        raise InputError(f"{pattern} does not exist, or is no file or folder. Check the path.")
    matches = [root / name for name in sorted(glob.glob(rest, root_dir=root, recursive=True))]
    files = [path for path in matches if path.is_file() and not is_clutter(path.name)]
    if columnar := [path for path in files if is_columnar_name(path.name) and holds_images(path)]:
        return read_columnar(columnar, root, config, cache_dir)
    if shards := [path for path in files if is_records_name(path.name) or starts_with_record(path)]:
        return read_records(shards, root, config, cache_dir)
    if not files:
        raise InputError(f"No file matches {pattern}. Check the pattern.")
    return _loose_images(files, root)


def _read_archive(
    path: Path, config: DataConfig, cache_dir: Path | None, inside: Path | None = None
) -> Listing:
    unpacked, skipped = unpack(path, cache_dir, config.archive_encoding)
    root = unpacked / inside if inside else unpacked
    if ".." in root.relative_to(unpacked).parts or not root.exists():
        top = some(name for names in children(unpacked) for name in names)
        raise InputError(f"{path} holds no {inside}. At its top it has {top}.")
    # Most archives wrap their content in one folder, which is no part of any id.
    while not inside:
        only = _wrapping_folder(root)
        if not only:
            break
        root = root / only

    def shown(text: str) -> str:
        return text.replace(str(unpacked), str(path))

    try:
        listing = _read_any(root, config, cache_dir)
    except InputError as error:
        raise InputError(shown(str(error))) from error
    listing.skipped += skipped
    layout = listing.layout
    layout.reasons.insert(0, "An archive.")
    layout.warnings = [*map(shown, layout.warnings)]
    layout.warnings += [] if config.archive_encoding else code_page_warnings(path)
    if config.image_root is None:  # A manifest in a stranger's archive may name any file at all.
        home = f"{os.path.normpath(unpacked.parents[2])}/"
        within = [os.path.normpath(e.source.path).startswith(home) for e in listing.entries]
        pairs = list(zip(listing.entries, within, strict=True))
        listing.entries = [entry for entry, stays in pairs if stays]
        reason = "its path leads out of the archive"
        listing.skipped += [Skipped(entry.id, reason) for entry, stays in pairs if not stays]
    return listing


def _wrapping_folder(root: Path) -> str | None:
    """Give the one folder in `root`, if nothing beside it is data and it is no split or class."""

    def is_listing(name: str) -> bool:
        return is_table_name(name) or is_records_name(name)

    folders, files = children(root)
    if len(folders) != 1 or split_named(folders[0]) or any(map(is_image_name, files)):
        return None
    inner_folders, inner_files = children(root / folders[0])
    holds_a_layout = inner_folders or any(map(is_listing, inner_files))
    return folders[0] if holds_a_layout and not any(map(is_listing, files)) else None
