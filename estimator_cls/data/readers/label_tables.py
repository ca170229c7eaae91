"""Finding the tables that name a data set's images, and reading several of them as one."""

import contextlib
import dataclasses
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from estimator_cls.config.data import DataConfig
from estimator_cls.data.layout import some
from estimator_cls.data.listing import Entry, Listing, printable
from estimator_cls.data.readers.columns import Columns, MissingColumnError, find_columns, plain
from estimator_cls.data.readers.files import (
    is_meant_as_table,
    split_in_name,
    without_split_words,
    words,
)
from estimator_cls.data.readers.folders import labels_by_folder
from estimator_cls.data.readers.locating import Finder
from estimator_cls.data.readers.manifest import list_table
from estimator_cls.data.readers.reading import OpenQuestionError
from estimator_cls.data.readers.table import Table
from estimator_cls.data.readers.table_files import name_numbers, parse_file
from estimator_cls.data.sources import read_head
from estimator_cls.errors import InputError, did_you_mean
from estimator_cls.support.outputs import reading_files
from estimator_cls.support.urls import local

__all__ = [
    "TableFile",
    "TableSet",
    "file_of",
    "find_tables",
    "lone_tables",
    "paths_in_table",
]

_SAMPLE_BYTES, _SAMPLE_ROWS = 2**14, 50
_TRAINVAL = "trainval"


class TableFile(NamedTuple):
    """A parsed table, with the name by which `data.label_files` knows it."""

    name: str
    path: Path
    table: Table
    split: str | None
    """The split in its name or its folder's. `trainval` is what no other table has."""


class _Part(NamedTuple):
    """One table's images."""

    file: TableFile
    listing: Listing
    states_splits: bool


def file_of(entry: Entry) -> str:
    """Return the path of an entry's file, spelt the same however it was found."""
    return os.path.normpath(entry.source.path)


def _split_in(name: str) -> str | None:
    return _TRAINVAL if _TRAINVAL in "".join(words(name)) else split_in_name(name)


def _names_images(table: Table, finder: Finder) -> bool:
    """Tell whether most of a table's rows name an image that is there, going by a sample."""
    rows = table.rows[:: max(len(table.rows) // _SAMPLE_ROWS, 1)]
    for column in zip(*(row.cells for row in rows), strict=True):
        named = [cell for cell in column if isinstance(cell, str) and finder.knows(cell)]
        if 2 * len(named) >= len(rows) and len({*named}) >= min(2, len(rows)):
            return True
    return not rows


def _with_a_row_for_each_image(table: Table, finder: Finder) -> Table | None:
    """Expand a table that labels whole folders, such as patients'. Return None for any other."""
    columns = list(zip(*(row.cells for row in table.rows), strict=True))
    if not any(1 < len({*column}) <= len(column) / 2 for column in columns):
        return None
    for at, column in enumerate(columns):
        sample = column[:: max(len(column) // _SAMPLE_ROWS, 1)]
        is_key = len({*column}) == len(column)
        if is_key and 2 * sum(bool(finder.in_folder(str(cell))) for cell in sample) > len(sample):
            rows = [
                row._replace(cells=[photo, *row.cells])
                for row in table.rows
                for photo in finder.in_folder(str(row.cells[at]))
            ]
            header = ["path", *table.header[:at], "group", *table.header[at + 1 :]]
            return dataclasses.replace(table, header=header, rows=rows)
    return None


def _mentions_images(path: Path, finder: Finder) -> bool:
    """Tell whether a file that cannot be parsed has the names of some images in it."""
    text = read_head(path, _SAMPLE_BYTES).replace(b"\0", b"").decode(errors="replace")
    cells = {cell for mark in ("", r"\s") for cell in re.split(rf'[,;|\t\r\n"{mark}]', text)}
    names = (cell for cell in cells if is_meant_as_table(path.name) or not cell.isdecimal())
    return sum(finder.knows(name.strip()) for name in names if name.strip()) > 1


def find_tables(
    root: Path, names: Iterable[str], finder: Finder, config: DataConfig
) -> tuple[list[TableFile], dict[str, InputError]]:
    """Parse those of a folder's files that name its images.

    Returns:
        The tables, and by its name the fault of each that seems to be one and cannot be read.
    """
    tables, faults = [], {}
    for name in names:
        path = root / name
        if not path.is_file():
            continue
        try:
            sheets = parse_file(path, config)
        except InputError as error:
            says_labels = is_meant_as_table(name) and "label" in path.name.lower()
            if says_labels or _mentions_images(path, finder):
                faults[printable(name)] = error
            continue
        for sheet, given in sheets.items():
            is_by_image = _names_images(given, finder)
            if table := given if is_by_image else _with_a_row_for_each_image(given, finder):
                in_folder = finder.files.tree.split_of(name) if finder.root == root else None
                split = _split_in(sheet) or _split_in(path.stem) or in_folder
                tables.append(TableFile(printable(name) + sheet, path, table, split))
    reading_files("the data", (file.path for file in tables))
    return tables, faults


def lone_tables(path: Path, finder: Finder, config: DataConfig) -> list[TableFile]:
    """Parse a file that was given by name. Of a workbook's sheets, take those that name images."""
    sheets = parse_file(path, config)
    files = [
        TableFile(printable(path.name) + sheet, path, table, _split_in(sheet))
        for sheet, table in sheets.items()
    ]
    if len(files) == 1:
        return files
    return [file for file in files if _names_images(file.table, finder)] or files[:1]


def paths_in_table(path: Path, config: DataConfig) -> list[str]:
    """List the images' paths as a table has them, without looking for the files."""
    paths = []
    for table in parse_file(path, config).values():
        with contextlib.suppress(InputError):
            column = find_columns(table, config.manifest, lambda _: False).path
            paths += [str(row.cells[column]).replace("\\", "/") for row in table.rows]
    return list(filter(None, paths))


class TableSet:
    """The tables of one data set, which give each image its labels and its split together.

    Args:
        files: The tables.
        finder: Finds the images that they name.
        are_optional: Whether the images have class folders, so that a column such as `author`
            need not be the labels for want of any other.
    """

    def __init__(self, files: Sequence[TableFile], finder: Finder, are_optional: bool) -> None:
        self.files = files
        self._finder = finder
        self._are_optional = are_optional

    def _chosen(self, config: DataConfig) -> list[TableFile]:
        names = [file.name for file in self.files]
        for name in config.label_files or ():
            if name not in names:
                raise InputError(
                    f"data.label_files has {name!r}, which is no table that names the images."
                    f"{did_you_mean(name, names)} The tables: {some(names) or 'none'}."
                )
        return [file for file in self.files if file.name in (config.label_files or names)]

    def columns(self, config: DataConfig) -> dict[str, Columns]:
        """Find each table's columns. Only tables that agree on the label column keep theirs."""
        files = self._chosen(config)
        found = self._stated_columns(files, config)
        # A table of test images often has other columns, and lacks the labels.
        tested = {file.name for file in files if file.split == "test"}
        candidates = {name: each for name, each in found.items() if each.may_hold_classes}
        if not (candidates or self._are_optional):
            candidates = found
        trained = {name: each for name, each in candidates.items() if name not in tested}
        leading = trained or candidates
        leading = {
            name: each for name, each in leading.items() if each.are_labels_declared
        } or leading

        def heading(file: TableFile) -> str | None:
            columns = found[file.name]
            return None if columns.label is None else plain(file.table.header[columns.label])

        headings = {heading(file) for file in files if file.name in leading}
        has_flags = any(each.classes for each in leading.values())
        for file in files:
            columns = found[file.name]
            follows = heading(file) in headings - {None} or (has_flags and columns.classes)
            if not (file.name in leading or follows or columns.are_labels_declared):
                found[file.name] = columns._replace(
                    label=None, classes=[], may_hold_classes=False, question=None
                )
        return found

    def _stated_columns(self, files: Sequence[TableFile], config: DataConfig) -> dict[str, Columns]:
        """Apply the settings to the tables that have their columns. Some table must have each."""
        found, lacking = {}, defaultdict(list)
        for file in files:
            manifest = config.manifest
            while file.name not in found:
                try:
                    found[file.name] = find_columns(file.table, manifest, self._finder.knows)
                except MissingColumnError as error:
                    lacking[error.key].append(error)
                    unset: dict[str, str | None] = {error.key: None}
                    if error.key in ("label_column", "class_columns"):
                        unset["label_column"] = "none"
                    manifest = manifest.model_copy(update=unset)
        for errors in lacking.values():
            if len(errors) == len(files):
                raise max(errors, key=lambda error: len(str(error)))  # It has the most columns.
        return found

    def read(self, config: DataConfig, uses_split_folders: bool) -> Listing:
        """List the images. A table that gives no labels takes those of their folders."""
        columns, files = self.columns(config), self._chosen(config)
        if questions := [each.question for each in columns.values() if each.question]:
            raise max(questions, key=lambda question: len(question.answers))
        parts = [self._list(file, columns[file.name], config) for file in files]
        numbers = {label for part in parts for label in part.listing.labels}
        for part in parts:
            name_numbers(part.listing, numbers, part.file.table, part.file.path, config)
        labelled = [part for part in parts if part.listing.labels]
        if not labelled:
            labelled = [part for part in parts if part.states_splits] or parts
            if config.manifest.label_column is None:
                _label_by_folder([part.listing for part in labelled])
        # One with fewer classes may repeat another, as COCO's people do.
        labelled.sort(key=lambda part: -len(part.listing.labels))
        _require_agreement(labelled, parts)

        # A table that has every image is no list of one split, whatever its name.
        images = {file_of(entry) for part in labelled for entry in part.listing.entries}
        lists = [
            part
            for part in parts
            if part.states_splits
            and not part.listing.labels
            and (
                columns[part.file.name].split is not None
                or not images <= set(map(file_of, part.listing.entries))
            )
        ]
        used = list({part.file.name: part for part in (*labelled, *lists)}.values())
        splits = _stated_splits([part for part in used if part.states_splits], parts)
        listing = Listing.joined([part.listing for part in used])
        listing.entries = self._in_splits(used, images, splits, uses_split_folders)
        names = [part.file.name for part in used]
        kind = "A table of labels" if len(names) == 1 else "Tables of labels"
        listing.layout.reasons = [f"{kind}: {some(names)}."]
        if unused := [file.name for file in self.files if file.name not in names]:
            listing.layout.notes.append(f"These name images too, and are not used: {some(unused)}.")
        return listing

    def _list(self, file: TableFile, columns: Columns, config: DataConfig) -> _Part:
        folder = local(config.image_root).absolute() if config.image_root else file.path.parent
        locator = functools.partial(self._finder.find_all, folder=folder)
        split = "train" if file.split in (None, _TRAINVAL) else str(file.split)
        listing = list_table(file.table, columns, config, locator, split)
        listing.layout.columns = dict.fromkeys([file.name], *listing.layout.columns.values())
        return _Part(file, listing, bool(file.split) or columns.split is not None)

    def _in_splits(
        self, parts: Sequence[_Part], images: set[str], splits: dict[str, str], by_folder: bool
    ) -> list[Entry]:
        """List each image once in each of its splits. One that lacks a split is for training.

        But if some table lists the training images, one that no table gives a split is left out.
        """
        has_training_list = "train" in splits.values()
        entries: dict[tuple[str, str], Entry] = {}
        for part in parts:
            gives_only_splits = not part.listing.labels and parts[0].listing.labels
            for entry in part.listing.entries:
                file, split = file_of(entry), entry.split
                if gives_only_splits and file in images:
                    continue  # The list gives it a split, and another table its labels.
                if part.file.split == _TRAINVAL or not part.states_splits:
                    if has_training_list and file not in splits:
                        continue
                    in_folder = self._finder.files.tree.split_of(entry.id) if by_folder else None
                    split = splits.get(file) or in_folder or "train"
                if not entries.setdefault((entry.id, split), entry._replace(split=split)).labels:
                    entries[entry.id, split] = entry._replace(split=split)
        return list(entries.values())


def _label_by_folder(listings: Sequence[Listing]) -> None:
    labels = labels_by_folder([entry.id for listing in listings for entry in listing.entries])
    for listing in listings if labels else ():
        listing.entries = [entry._replace(labels=labels.get(entry.id)) for entry in listing.entries]
        listing.layout.notes.append("The table has no labels, so the images' folders give them.")
        listing.remedy = ""


def _which_tables(message: str, rivals: Sequence[_Part], parts: Sequence[_Part]) -> InputError:
    """Ask which of some rival tables count. `train_v2.csv` and `test_v2.csv` count together."""
    families = defaultdict(list)
    for part in rivals:
        families[without_split_words(part.file.name)].append(part.file.name)
    rival_names = {part.file.name for part in rivals}
    others = [part.file.name for part in parts if part.file.name not in rival_names]
    answers = [{"data.label_files": [*family, *others]} for family in families.values()]
    return OpenQuestionError(message, answers, "Correct one, or pass the other as --data.")


def _require_agreement(labelled: Sequence[_Part], parts: Sequence[_Part]) -> None:
    """Refuse tables that give one image different labels, unless it is in two splits."""
    first: dict[str, tuple[Entry, _Part]] = {}
    for part in labelled if len(labelled) > 1 else ():
        for entry in filter(lambda entry: entry.labels, part.listing.entries):
            known, teller = first.setdefault(entry.id, (entry, part))
            in_two_splits = (
                part.states_splits and teller.states_splits and entry.split != known.split
            )
            if not (in_two_splits or {*(entry.labels or ())} <= {*(known.labels or ())}):
                raise _which_tables(
                    f"The tables disagree: {entry.id} is {some(known.labels or ())} in "
                    f"{teller.file.name}, and {some(entry.labels or ())} in {part.file.name}.",
                    labelled,
                    parts,
                )


def _stated_splits(stating: Sequence[_Part], parts: Sequence[_Part]) -> dict[str, str]:
    """Give each image's file the split that a table states. Refuse rival ways to split them."""
    first: dict[str, tuple[str, str]] = {}
    for part in sorted(stating, key=lambda part: part.file.split == _TRAINVAL):
        family = without_split_words(part.file.name)
        for entry in part.listing.entries:
            split, teller = first.setdefault(file_of(entry), (entry.split, part.file.name))
            differs = split != entry.split and part.file.split != _TRAINVAL
            if differs and without_split_words(teller) != family:
                raise _which_tables(
                    f"The tables split the images in several ways: {entry.id} is in {split} by "
                    f"{teller}, and in {entry.split} by {part.file.name}.",
                    stating,
                    parts,
                )
    return {file: split for file, (split, _) in first.items()}
