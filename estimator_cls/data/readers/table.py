"""Parsing a CSV, TSV or JSON Lines file into a header and rows of text, however it was saved."""

import codecs
import contextlib
import csv
import io
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from estimator_cls.data.readers.files import is_image_name
from estimator_cls.errors import InputError

__all__ = ["Cell", "Row", "Table", "parse_table"]

Cell = str | tuple[str, ...]

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 50
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_JSON_START = re.compile(r'(?:\s|(?:#|//).*\n)*(\[\s*)?\{\s*"')
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]]+|(?:#|//).*)*")
_log = logging.getLogger(__name__)


class Row(NamedTuple):
    """One row of a table, with the number of the line on which it starts."""

    line: int
    cells: list[Any]
    """Each is a `Cell`. Only JSON gives tuples."""


@dataclass
class Table:
    """A parsed manifest: its file name, its header and its rows."""

    name: str
    header: list[str]
    rows: list[Row]

    def error(self, row: Row, message: str) -> InputError:
        """Build an error whose message starts with the file's name and the row's line."""
        return InputError(f"{self.name}, line {row.line}: {message}")


def parse_table(
    raw: bytes, name: str, names_paths: Callable[[str], bool], encoding: str | None = None
) -> Table:
    """Parse a manifest's bytes, detecting its encoding, format, delimiter and header.

    `names_paths` recognises a path column's name, which tells the header from a title above it.
    """
    text = _decode(raw, name, encoding).replace("\ufeff", "").rstrip("\x1a")
    if "\0" in text:
        raise InputError(
            f"{name} is not a text file, an archive, TFRecords or an image. "
            "If it is a spreadsheet, save it as CSV."
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    is_json = _JSON_START.match(text) or name.lower().endswith(("jsonl", "json"))
    table = _parse_json(text, name) if is_json else _parse_delimited(text, name, names_paths)
    if not table.rows:
        raise InputError(f"{name} lists no images. Give it one row for each.")
    return table


def _decode(raw: bytes, name: str, encoding: str | None) -> str:
    encoding = encoding or next((codec for bom, codec in _BOMS if raw.startswith(bom)), None)
    even, odd = raw[:400:2].count(0), raw[1:400:2].count(0)
    if encoding is None and abs(even - odd) > len(raw[:400]) / 5:
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    try:
        try:
            return raw.decode(encoding or "utf-8")
        except UnicodeDecodeError:
            if encoding or raw.startswith(codecs.BOM_UTF8):
                raise
        text = raw.decode("latin-1" if b"\0" in raw else "cp1252")
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{name} cannot be read as text: {error}. "
            "Save it as UTF-8, or set data.manifest.encoding."
        ) from error
    if "\0" not in text:
        _log.warning("%s is not UTF-8. Reading it as Windows-1252 (data.manifest.encoding).", name)
    return text


def _parse_json(text: str, name: str) -> Table:
    """Parse consecutive objects: on their own lines, spread over several, or in one array."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    objects, position, counted, line = [], 0, 0, 1
    while (gap := _BETWEEN_OBJECTS.match(text, position)) and gap.end() < len(text):
        line += text.count("\n", counted, gap.end())
        counted = gap.end()
        try:
            value, position = decoder.raw_decode(text, counted)
            if not isinstance(value, dict):
                raise ValueError("this is not an object")
            objects.append((line, {key.strip(): _json_cell(item) for key, item in value.items()}))
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{name}, line {line}: {getattr(error, 'msg', error)}. "
                'Write one object a line, such as {"path": "a.jpg", "label": "cat"}.'
            ) from error
    header = list({key: None for _, fields in objects for key in fields})
    rows = [Row(line, [fields.get(key, "") for key in header]) for line, fields in objects]
    return Table(name, header, [row for row in rows if any(row.cells)])


def _json_cell(value: object) -> Cell:
    def text(item: object) -> str:
        return "" if item is None else item.strip() if isinstance(item, str) else json.dumps(item)

    return tuple(map(text, value)) if isinstance(value, list) else text(value)


def _rows(text: str, delimiter: str, *, strict: bool = False) -> Iterator[Row]:
    """Yield the non-empty rows, without stray spaces. A fault is `csv.Error(line, reason)`."""
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield Row(line, stripped)
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line, str(error)) from error


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _find_header(rows: list[Row], names_paths: Callable[[str], bool]) -> tuple[int | None, int]:
    """Find the header's position (None if there is none), and how sure that is, from 0 to 2."""
    data = next((at for at, row in enumerate(rows) if any(map(is_image_name, row.cells))), None)
    above = range(len(rows) if data is None else data)
    named = [at for at in above if any(map(names_paths, rows[at].cells))]
    if named:
        best = max(reversed(named), key=lambda at: _filled(rows[at]))
        return (best if data is not None else named[0]), 2
    wide = [at for at in above if _filled(rows[at]) > 1]
    if data is None:
        return (wide[0] if wide else None), 0
    return (wide[-1] if wide else None), 1


def _choose_delimiter(text: str, names_paths: Callable[[str], bool]) -> str:
    if declared := re.match(r'"?sep=([,;\t|])"?\n', text):
        return declared[1]

    def merit(delimiter: str) -> tuple[int, bool, int]:
        try:
            rows = list(itertools.islice(_rows(text, delimiter), _SAMPLE_ROWS))
        except csv.Error:
            rows = []
        header, sureness = _find_header(rows, names_paths)
        widths = [len(row.cells) for row in rows[header or 0 :]] or [0]
        return (sureness if max(widths) > 1 else -1), min(widths) > 1, widths[0]

    return max(_DELIMITERS, key=merit)


def _all_rows(text: str, delimiter: str, name: str) -> list[Row]:
    """Parse every row strictly, since an open quote would swallow the rows after it."""
    with contextlib.suppress(csv.Error):
        return list(_rows(text, delimiter, strict=True))
    unpadded = re.sub(rf'" +(?={re.escape(delimiter)}|\n|$)', '"', text)
    try:
        return list(_rows(unpadded, delimiter, strict=True))
    except csv.Error as error:
        line, reason = error.args
        raise InputError(
            f"{name}, line {line}: a quotation mark is out of place or never closed ({reason}). "
            'Inside a quoted cell, write one as "".'
        ) from error


def _parse_delimited(text: str, name: str, names_paths: Callable[[str], bool]) -> Table:
    delimiter = _choose_delimiter(text, names_paths)
    rows = _all_rows(re.sub(r'^"?sep=[,;\t|]"?(?=\n)', "", text), delimiter, name)
    at, _ = _find_header(rows[:_SAMPLE_ROWS], names_paths)
    if at is None:
        header, rows = [], list(itertools.dropwhile(lambda row: _is_title(row, rows), rows))
    else:
        header, rows = rows[at].cells, rows[at + 1 :]
    # Joined files repeat their header.
    rows = [row for row in rows if row.cells != header and not _is_comment(row)]
    if not header and rows:
        header = [f"column {number + 1}" for number in range(len(rows[0].cells))]
    while header and not header[-1]:
        header = header[:-1]

    table = Table(name, header, rows)
    for row in rows:
        if any(row.cells[len(header) :]):
            raise table.error(
                row,
                f"there are {len(row.cells)} cells, but {len(header)} columns. "
                f"Put quotation marks around a cell that holds {delimiter!r}.",
            )
        row.cells[len(header) :] = [""] * (len(header) - len(row.cells))
    return table


def _is_title(row: Row, rows: list[Row]) -> bool:
    return _filled(row) == 1 < _filled(rows[-1]) and not any(map(is_image_name, row.cells))


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith("#") and _filled(row) == 1 and not is_image_name(row.cells[0])
