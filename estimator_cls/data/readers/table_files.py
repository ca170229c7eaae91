"""Reading one file as a table of labels, with the files beside it that complete it."""

import contextlib
import functools
from pathlib import Path
from typing import NamedTuple

from estimator_cls.config.data import DataConfig
from estimator_cls.data.layout import some
from estimator_cls.data.listing import Listing
from estimator_cls.data.readers.columns import Columns, find_columns, names_paths
from estimator_cls.data.readers.files import children, words
from estimator_cls.data.readers.locating import Finder
from estimator_cls.data.readers.manifest import list_table
from estimator_cls.data.readers.parquet import is_columnar_name, parse_columnar
from estimator_cls.data.readers.structured import looks_like_json, parse_json, parse_xml
from estimator_cls.data.readers.table import Table, decode_text, parse_delimited
from estimator_cls.errors import InputError
from estimator_cls.support.outputs import reading_files
from estimator_cls.support.urls import local

__all__ = ["ReadTable", "parse_file", "read_table"]

_LARGEST_BYTES = 2**30
_NAME_FILES = ("classes.txt", "labels.txt", "synsets.txt", "classnames.txt", "class_names.txt")


class ReadTable(NamedTuple):
    """A table's file, its columns and its images."""

    path: Path
    table: Table
    columns: Columns
    listing: Listing


def parse_file(path: Path, config: DataConfig, most_bytes: int = -1) -> tuple[Table, list[str]]:
    """Parse a file in any of the tables' formats, or just its start. Also return any warnings."""
    warnings: list[str] = []
    if is_columnar_name(path.name):
        table = parse_columnar(path)
    elif path.stat().st_size > _LARGEST_BYTES:
        raise InputError(
            f"{path} is over 1 GiB, and is no archive or TFRecords. If it is a manifest, drop the "
            "columns that are not needed, or write the data as TFRecords."
        )
    else:
        with path.open("rb") as file:
            raw = file.read(most_bytes)
        text, warnings = decode_text(raw, str(path), config.manifest.encoding)
        if looks_like_json(text) or path.name.lower().endswith(("jsonl", "json")):
            table = parse_json(text, str(path), bool(config.boxes))
        elif path.suffix.lower() == ".xml":
            table = parse_xml(text, str(path), bool(config.boxes))
        else:
            table = parse_delimited(text, str(path), lambda n: names_paths(n, config.manifest))
    if not table.rows:
        raise InputError(f"{path} lists no images. Give it one row for each.")
    return table, warnings


def read_table(path: Path, config: DataConfig, finder: Finder, split: str = "train") -> ReadTable:
    """List the images that a file names, in `split` if it has no split column."""
    reading_files("the data", [path])
    table, warnings = parse_file(path, config)
    is_list = not table.named and path.suffix.lower() in (".txt", ".lst")
    joined = _join_by_id(table, path, config) if is_list else []
    columns = find_columns(table, config.manifest, finder.knows)
    folder = local(config.image_root).absolute() if config.image_root else path.parent
    listing = list_table(
        table, columns, config, functools.partial(finder.find_all, folder=folder), split
    )
    listing.layout.warnings += warnings
    if joined:
        listing.layout.notes.append(f"{some(joined)} add to {path.name} by the id in each line.")
    if is_list and not config.class_names:
        _name_numbers(listing, path.parent, config)
    return ReadTable(path, table, columns, listing)


def _lines(path: Path, config: DataConfig) -> list[str]:
    with contextlib.suppress(InputError, OSError):
        if path.is_file() and path.stat().st_size <= _LARGEST_BYTES:
            text, _ = decode_text(path.read_bytes(), str(path), config.manifest.encoding)
            return [line.strip() for line in text.split("\n") if line.strip()]
    return []


def _by_id(lines: list[str]) -> dict[str, str]:
    pairs = (line.split(maxsplit=1) for line in lines)
    return {pair[0]: pair[1] for pair in pairs if len(pair) == 2 and pair[0].isdecimal()}


def _join_by_id(table: Table, path: Path, config: DataConfig) -> list[str]:
    """Add to a list of ids and paths the labels and splits that other lists give those ids."""
    ids = {row.cells[0] for row in table.rows}
    if len(table.header) != 2 or len(ids) < len(table.rows) or not "".join(ids).isdecimal():
        return []
    joined = {}
    for name in children(path.parent)[1]:
        roles = {"split": "is_train", "labels": "label"}
        role = next((roles[word] for word in words(name) if word in roles), None)
        if role and role not in joined and name != path.name:
            values = _by_id(_lines(path.with_name(name), config))
            if values.keys() == ids and (role == "label" or {*values.values()} <= {"0", "1"}):
                joined[role] = name
                for row in table.rows:
                    row.cells.append(values[row.cells[0]])
    table.header += joined
    return list(joined.values())


def _name_numbers(listing: Listing, folder: Path, config: DataConfig) -> None:
    """Name labels that are numbers from a file such as classes.txt, if it has them all."""
    numbers = listing.labels
    if not (numbers and "".join(numbers).isdecimal()):
        return
    for file in _NAME_FILES:
        lines = _lines(folder / file, config)
        names = _by_id(lines)
        if len(names) < len(lines):
            # Numbers that reach the length of the list count from 1.
            start = str(len(lines)) in numbers
            names = {str(number): line for number, line in enumerate(lines, start)}
        if numbers <= names.keys() and len({*names.values()}) == len(names) < len(listing.entries):
            listing.entries = [
                entry._replace(
                    labels=entry.labels and tuple(names[label] for label in entry.labels)
                )
                for entry in listing.entries
            ]
            listing.classes, listing.ordered = list(names.values()), True
            listing.layout.notes.append(f"{file} names the labels.")
            return
