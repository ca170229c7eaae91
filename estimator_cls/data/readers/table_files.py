"""Parsing one file as tables, with the files beside it that complete them."""

import contextlib
import warnings
from collections.abc import Callable
from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.data.layout import some
from estimator_cls.data.listing import Listing
from estimator_cls.data.readers.columns import names_paths
from estimator_cls.data.readers.files import children, is_columnar_name, words
from estimator_cls.data.readers.parquet import parse_columnar
from estimator_cls.data.readers.structured import looks_like_json, parse_json, parse_xml
from estimator_cls.data.readers.table import Row, Table, decode_text, parse_delimited, table_of_rows
from estimator_cls.errors import InputError, one_line

__all__ = ["name_numbers", "parse_file"]

_LARGEST_BYTES = 2**30
_NAME_FILES = ("classes.txt", "labels.txt", "synsets.txt", "classnames.txt", "class_names.txt")


def parse_file(path: Path, config: DataConfig) -> dict[str, Table]:
    """Parse a file in any of the tables' formats.

    Returns:
        Its table under "" or, for a workbook with several, each under `#` and its sheet's name.
    """

    def is_path_column(name: str) -> bool:
        return names_paths(name, config.manifest)

    if is_columnar_name(path.name):
        tables = {"": parse_columnar(path)}
    elif path.stat().st_size > _LARGEST_BYTES:
        raise InputError(
            f"{path} is over 1 GiB, and is no archive or TFRecords. If it is a manifest, drop the "
            "columns that are not needed, or write the data as TFRecords."
        )
    elif path.suffix.lower() == ".xlsx":
        tables = _parse_workbook(path, is_path_column)
    else:
        text = decode_text(path.read_bytes(), str(path), config.manifest.encoding)
        if looks_like_json(text) or path.name.lower().endswith(("jsonl", "json")):
            table = parse_json(text, str(path), bool(config.boxes))
        elif path.suffix.lower() == ".xml":
            table = parse_xml(text, str(path), bool(config.boxes))
        else:
            table = parse_delimited(text, str(path), is_path_column)
        if _is_list(table, path):
            _join_by_id(table, path, config)
        tables = {"": table}
    if not any(table.rows for table in tables.values()):
        raise InputError(f"{path} lists no images. Give it one row for each.")
    return {sheet: table for sheet, table in tables.items() if table.rows}


def _parse_workbook(path: Path, is_path_column: Callable[[str], bool]) -> dict[str, Table]:
    import openpyxl  # Slow to import.

    sheets = {}
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some programs state them wrongly.
                rows = (
                    Row(line, ["" if value is None else str(value).strip() for value in values])
                    for line, values in enumerate(sheet.iter_rows(values_only=True), 1)
                )
                if filled := [row for row in rows if any(row.cells)]:
                    sheets[f"#{sheet.title}"] = filled
    except OSError:
        raise
    except Exception as error:  # The zip and XML parsers raise a dozen types on a damaged file.
        raise InputError(
            f"{path} is damaged, or has a password ({one_line(error, 100)}). Save it again as "
            ".xlsx or CSV."
        ) from error
    if len(sheets) == 1:
        sheets = {"": sheets.popitem()[1]}
    return {
        sheet: table_of_rows(rows, f"{path}{sheet}", is_path_column)
        for sheet, rows in sheets.items()
    }


def _is_list(table: Table, path: Path) -> bool:
    return not table.named and path.suffix.lower() in (".txt", ".lst")


def _lines(path: Path, config: DataConfig) -> list[str]:
    with contextlib.suppress(InputError, OSError):
        if path.is_file() and path.stat().st_size <= _LARGEST_BYTES:
            text = decode_text(path.read_bytes(), str(path), config.manifest.encoding)
            return [line.strip() for line in text.split("\n") if line.strip()]
    return []


def _by_id(lines: list[str]) -> dict[str, str]:
    pairs = (line.split(maxsplit=1) for line in lines)
    return {pair[0]: pair[1] for pair in pairs if len(pair) == 2 and pair[0].isdecimal()}


def _join_by_id(table: Table, path: Path, config: DataConfig) -> None:
    """Add to a list of ids and paths the labels and splits that other lists give those ids."""
    ids = {row.cells[0] for row in table.rows}
    if len(table.header) != 2 or len(ids) < len(table.rows) or not "".join(ids).isdecimal():
        return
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
    if joined:
        table.notes.append(f"{some(joined.values())} add to {path.name} by the id in each line.")


def name_numbers(
    listing: Listing, numbers: set[str], table: Table, path: Path, config: DataConfig
) -> None:
    """Name a list's labels from a file such as classes.txt, if it has every list's `numbers`."""
    is_numbered = listing.labels and "".join(numbers).isdecimal()
    if config.class_names or not (_is_list(table, path) and is_numbered):
        return
    for file in _NAME_FILES:
        lines = _lines(path.with_name(file), config)
        names = _by_id(lines)
        if len(names) < len(lines):
            # Numbers that reach the length of the list count from 1.
            start = str(len(lines)) in numbers
            if not start and "0" not in numbers and max(map(int, numbers)) < len(lines):
                listing.layout.notes.append(
                    f"The labels stay numbers, as {file} may count from 0 or from 1. To name them, "
                    "put each name's number before it."
                )
                return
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
