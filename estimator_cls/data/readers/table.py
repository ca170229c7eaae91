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

__all__ = ["Cell", "Row", "Table", "decode_text", "parse_delimited", "table_of_rows"]

Cell = str | tuple[str, ...]

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 50, 2**16
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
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
    is_skipped_task: bool = False
    """Whether a labelling tool says that nobody has labelled the image."""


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
    notes: list[str] = field(default_factory=list)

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


def decode_text(raw: bytes, name: str, encoding: str | None) -> str:
    """Decode a table's bytes to text with plain line ends. A byte-order mark names the encoding."""
    encoding = next((codec for mark, codec in _BYTE_ORDER_MARKS if raw.startswith(mark)), encoding)
    try:
        text = raw.decode(encoding or "utf-8")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(
            f"{name} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding, as "
            "in --set data.manifest.encoding=cp1252. That is for Western Windows; Cyrillic has "
            "cp1251, Central Europe cp1250, Chinese gbk, Japanese cp932, and Korean cp949."
        )
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", "").rstrip("\x1a"))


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


def _find_header(rows: list[Row], names_paths: Callable[[str], bool]) -> tuple[int | None, bool]:
    """Find the header's position (None if there is none), and whether it names the paths."""
    data = next((at for at, row in enumerate(rows) if any(map(is_image_name, row.cells))), None)
    above = range(len(rows) if data is None else data)
    named = [at for at in above if any(map(names_paths, rows[at].cells))]
    if named:
        best = max(reversed(named), key=lambda at: _filled(rows[at]))
        return (best if data is not None else named[0]), True
    wide = [at for at in above if _filled(rows[at]) > 1]
    return (wide[0 if data is None else -1] if wide else None), False


def _choose_delimiter(text: str) -> str:
    """Have `csv.Sniffer` find the delimiter, in the first lines that lie below any title."""
    # It counts the marks in each line, so those inside quotes and brackets must go.
    sample = re.sub(r'"[^"]*"|\[[^]\n]*\]|["\']', "", text[:_SAMPLE_CHARACTERS])
    lines = [line for line in sample.split("\n") if line.strip(" ")][:_SAMPLE_ROWS]
    for start in range(len(lines)):
        with contextlib.suppress(csv.Error):
            return csv.Sniffer().sniff("\n".join(lines[start:]), _DELIMITERS).delimiter
    return ","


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
    """Split a line of a list with spaces, in which a path or a label may have single spaces too."""
    first, *rest = line.split(maxsplit=1)
    if rest and first.isdecimal() and "/" in rest[0]:  # A number comes before the path.
        return [first, *_spaced_cells(rest[0])]
    if image := _UP_TO_IMAGE.fullmatch(line):
        first, rest = image[1], [image[2]] if image[2] else []
    elif rest and not (_NUMBERS.fullmatch(rest[0]) or re.search(r"\d$", first)):
        return [line]
    if not rest:
        return [first]
    return [first, *re.split(r"\s+" if _NUMBERS.fullmatch(rest[0]) else r"\s{2,}", rest[0])]


def _with_numbers_apart(rows: list[Row]) -> list[Row]:
    """Split at every space after the path, if that gives each row a number in the same place."""
    split = [Row(row.line, [row.cells[0], *" ".join(row.cells[1:]).split()]) for row in rows]
    columns = list(zip(*(row.cells[1:] for row in split[1:] or split), strict=False))
    is_even = len({len(row.cells) for row in split}) == 1
    has_numbers = any(all(map(_NUMBERS.fullmatch, column)) for column in columns)
    return split if is_even and has_numbers and is_image_name(rows[-1].cells[0]) else rows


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
    rows = _with_numbers_apart([Row(at, _spaced_cells(line)) for at, line in lines])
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
    delimiter = _choose_delimiter(text)
    spaced = _spaced_rows(text, delimiter, names_paths)
    rows = spaced or _all_rows(re.sub(r'^"?sep=[,;\t|]"?(?=\n)', "", text), delimiter, name)
    return table_of_rows(rows, name, names_paths, are_spaced=bool(spaced))


def table_of_rows(
    rows: list[Row], name: str, names_paths: Callable[[str], bool], *, are_spaced: bool = False
) -> Table:
    """Make a table of a file's or a sheet's rows, of which the first may be a title or a header."""
    at, is_named = _find_header(rows[:_SAMPLE_ROWS], names_paths)
    if at is None or (not is_named and (are_spaced or _looks_like_data(rows[at:][:_SAMPLE_ROWS]))):
        header, rows = [], list(itertools.dropwhile(lambda row: _is_title(row, rows), rows))
    else:
        header, rows = rows[at].cells, rows[at + 1 :]
    # Joined files repeat their header.
    rows = [row for row in rows if row.cells != header and not _is_comment(row)]
    named = bool(header)
    if not header and rows:
        _join_last_labels(rows, are_spaced)
        header = [f"column {number + 1}" for number in range(len(rows[0].cells))]
    while header and not header[-1]:
        header = header[:-1]

    table = Table(name, header, rows, named)
    for row in rows:
        if any(row.cells[len(header) :]):
            raise table.error(
                row,
                f"there are {len(row.cells)} cells, but {len(header)} columns. "
                "Name every column, and put quotation marks around a cell that holds a delimiter.",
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
