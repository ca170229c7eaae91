"""Parsing a CSV, a TSV or a list with spaces into a header and rows, however it was saved."""

import codecs
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from estimator_cls.data.readers.files import IMAGE_SUFFIXES, is_image_name
from estimator_cls.errors import InputError
from estimator_cls.support.urls import without_secrets

__all__ = ["Cell", "Row", "Table", "decode_text", "parse_delimited"]

Cell = str | tuple[str, ...]

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 50
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UP_TO_IMAGE = re.compile(
    rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))(?:\s+(.*))?", re.IGNORECASE
)
_NUMBERS = re.compile(r"(-?[\d.]+(\s+|$))+")


class Row(NamedTuple):
    """One row of a table, with the number of the line on which it starts."""

    line: int
    cells: list[Any]
    """Each is a `Cell`. A tuple is a list of values."""


@dataclass
class Table:
    """A parsed manifest: its file name, its header and its rows."""

    name: str
    header: list[str]
    rows: list[Row]
    named: bool = True
    """Whether the file names its columns."""
    class_names: list[str] = field(default_factory=list)
    """The classes in their order, if the file declares them."""

    def __post_init__(self) -> None:
        # Any cell may end up in an id, a class name or a message, so none keeps a URL's secret.
        self.header = [without_secrets(name) for name in self.header]
        for row in self.rows:
            row.cells[:] = [
                without_secrets(cell) if isinstance(cell, str) else (*map(without_secrets, cell),)
                for cell in row.cells
            ]

    def error(self, row: Row, message: str) -> InputError:
        """Build an error whose message starts with the file's name and the row's line."""
        return InputError(f"{self.name}, line {row.line}: {message}")


def decode_text(raw: bytes, name: str, encoding: str | None) -> tuple[str, list[str]]:
    """Decode a table's bytes to text with plain line ends, and warn if that was a guess."""
    encoding = encoding or next((codec for bom, codec in _BOMS if raw.startswith(bom)), None)
    even, odd = raw[:400:2].count(0), raw[1:400:2].count(0)
    if encoding is None and abs(even - odd) > len(raw[:400]) / 5:
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    warnings = []
    try:
        try:
            text = raw.decode(encoding or "utf-8")
        except UnicodeDecodeError:
            if encoding or raw.startswith(codecs.BOM_UTF8):
                raise
            text = raw.decode("latin-1" if b"\0" in raw else "cp1252")
            warnings = [
                f"{name} is not UTF-8. Reading it as Windows-1252 (data.manifest.encoding)."
            ]
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{name} cannot be read as text: {error}. "
            "Save it as UTF-8, or set data.manifest.encoding."
        ) from error
    if "\0" in text:
        raise InputError(
            f"{name} is not a text file, an archive, TFRecords or an image. "
            "If it is a spreadsheet, save it as CSV."
        )
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", "").rstrip("\x1a")), warnings


def _rows(text: str, delimiter: str, *, strict: bool = False) -> Iterator[Row]:
    """Yield the non-empty rows, without stray spaces. A fault is `csv.Error(line, reason)`."""
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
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


def _spaced_cells(line: str) -> list[str]:
    """Split a line of a list with spaces, in which a path or a label may have spaces too."""
    first, *rest = line.split(maxsplit=1)
    if rest and first.isdecimal() and "/" in rest[0]:  # A number comes before the path.
        return [first, *_spaced_cells(rest[0])]
    if image := _UP_TO_IMAGE.fullmatch(line):
        first, rest = image[1], [image[2]] if image[2] else []
    elif rest and not (_NUMBERS.fullmatch(rest[0]) or re.search(r"\d$", first)):
        return [line]
    return [first, *(rest[0].split() if rest and _NUMBERS.fullmatch(rest[0]) else rest)]


def _are_ids_and_words(lines: list[str]) -> bool:
    """Tell whether each line is a unique id, a space and a label, and some labels repeat."""
    pairs = [line.split() for line in lines if not re.search(f"[{_DELIMITERS}]", line)]
    if len(pairs) < len(lines) or {*map(len, pairs)} != {2}:
        return False
    ids, labels = ({*column} for column in zip(*pairs, strict=True))
    return len(labels) < len(ids) == len(lines) and not any(map(is_image_name, labels))


def _spaced_rows(text: str, delimiter: str, names_paths: Callable[[str], bool]) -> list[Row]:
    """Parse a list with spaces between its cells. It is empty if the text is no such list."""
    lines = [(at, line.strip()) for at, line in enumerate(text.split("\n"), 1) if line.strip()]
    lines = [(at, line) for at, line in lines if line[0] != "#" or _UP_TO_IMAGE.fullmatch(line)]
    if _are_ids_and_words([line for _, line in lines[:_SAMPLE_ROWS]]):
        return [Row(at, line.split(maxsplit=1)) for at, line in lines]
    starts = [line.partition(delimiter) for _, line in lines[-_SAMPLE_ROWS:]]
    spaced = (
        len(_spaced_cells(start)) > 1 and (not cut or is_image_name(_spaced_cells(start)[0]))
        for start, cut, _ in starts
        if start.strip()
    )
    if 2 * sum(spaced) <= len(starts):
        return []
    rows = [Row(at, _spaced_cells(line)) for at, line in lines]
    for at, (number, line) in enumerate(lines[:2]):
        names, width = line.split(), len(rows[-1].cells)
        if any(map(is_image_name, names)) or any(map(_NUMBERS.fullmatch, names)):
            continue
        if any(map(names_paths, names)) or len(names) == width - 1 > 1:
            return [Row(number, ["path"] * (len(names) < width) + names), *rows[at + 1 :]]
    return rows


def parse_delimited(text: str, name: str, names_paths: Callable[[str], bool]) -> Table:
    """Parse CSV, TSV or a list with spaces, and detect its delimiter and its header.

    `names_paths` recognises a path column's name, which tells the header from a title above it.
    """
    delimiter = _choose_delimiter(text, names_paths)
    spaced = _spaced_rows(text, delimiter, names_paths)
    rows = spaced or _all_rows(re.sub(r'^"?sep=[,;\t|]"?(?=\n)', "", text), delimiter, name)
    at, sureness = _find_header(rows[:_SAMPLE_ROWS], names_paths)
    if at is None or (sureness < 2 and (spaced or _looks_like_data(rows[at:][:_SAMPLE_ROWS]))):
        header, rows = [], list(itertools.dropwhile(lambda row: _is_title(row, rows), rows))
    else:
        header, rows = rows[at].cells, rows[at + 1 :]
    # Joined files repeat their header.
    rows = [row for row in rows if row.cells != header and not _is_comment(row)]
    named = bool(header)
    if not header and rows:
        _join_last_labels(rows, bool(spaced))
        header = [f"column {number + 1}" for number in range(len(rows[0].cells))]
    while header and not header[-1]:
        header = header[:-1]

    table = Table(name, header, rows, named)
    for row in rows:
        if any(row.cells[len(header) :]):
            raise table.error(
                row,
                f"there are {len(row.cells)} cells, but {len(header)} columns. "
                f"Put quotation marks around a cell that holds {delimiter!r}.",
            )
        row.cells[len(header) :] = [""] * (len(header) - len(row.cells))
    return table


def _looks_like_data(rows: list[Row]) -> bool:
    """Tell whether the first of some rows is like the others, so that it is no header."""
    first, *others = (row.cells for row in rows)
    if any(is_image_name(cell) for row in others for cell in row):
        return False
    # A column's name does not come again among its values, and is not numbered as they are.
    columns = [[row[at] for row in others if at < len(row)] for at in range(len(first))]
    return all(
        cell in below or (bool(below) and all(re.search(r"\d", text) for text in (cell, *below)))
        for cell, below in zip(first, columns, strict=True)
    )


def _join_last_labels(rows: list[Row], spaced: bool) -> None:
    """Where rows differ in length, join the labels at the end of each row into one list."""
    widths = {len(row.cells) - [*map(bool, reversed(row.cells))].index(True) for row in rows}
    paths = [at for at, cell in enumerate(rows[0].cells) if is_image_name(cell)]
    if len(widths) == 1 or not paths:
        return
    start = paths[0] + 1
    if max(widths) <= start + 1:
        return
    firsts = {cell for row in rows for cell in row.cells[start : start + 1]}
    laters = {cell for row in rows for cell in row.cells[start + 1 :] if cell}
    if spaced or firsts & laters:  # Otherwise the rest may be a label's own comma, or other facts.
        for row in rows:
            row.cells[start:] = [tuple(filter(None, row.cells[start:]))]


def _is_title(row: Row, rows: list[Row]) -> bool:
    return _filled(row) == 1 < _filled(rows[-1]) and not any(map(is_image_name, row.cells))


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith("#") and _filled(row) == 1 and not is_image_name(row.cells[0])
