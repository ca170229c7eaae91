"""Splitting the cells of a label column, which may hold single labels or lists."""

import ast
import logging
import re
from collections import Counter
from collections.abc import Collection

from estimator_cls.config.data import DataConfig
from estimator_cls.data.readers.columns import plain
from estimator_cls.data.readers.table import Cell

__all__ = ["split_cells"]

_PLURALS = ("labels", "tags", "classes", "categories")
_log = logging.getLogger(__name__)


def split_cells(
    cells: Collection[Cell], column: str, config: DataConfig
) -> dict[Cell, tuple[str, ...]]:
    """Map each of the distinct `cells` to the labels in it."""
    lists = {cell: listed for cell in cells if (listed := _as_list(cell)) is not None}
    texts = {cell for cell in cells if isinstance(cell, str) and cell not in lists}
    if given := config.manifest.label_delimiter:
        delimiters = {"none": [], "space": [" "]}.get(given.lower(), [given])
    elif config.multi_label is False:
        delimiters = []
    elif delimiters := _guess_delimiters(texts, column, bool(config.multi_label)):
        shown = " or ".join(map(repr, delimiters))
        _log.info("Reading %r as lists of labels with %s between them.", column, shown)
    pattern = "|".join(map(re.escape, delimiters))
    lists.update({text: tuple(re.split(pattern, text) if pattern else [text]) for text in texts})
    return {
        cell: tuple(dict.fromkeys(label.strip() for label in labels if label.strip()))
        for cell, labels in lists.items()
    }


def _as_list(cell: Cell) -> tuple[str, ...] | None:
    """Read a JSON array, or a list as pandas writes one into a cell: ['cat', 'dog']."""
    if isinstance(cell, tuple):
        return cell
    if not re.fullmatch(r"""\[\s*(('[^'\\]*'|"[^"\\]*"|\d+)\s*(,\s*|(?=\])))*\]""", cell):
        return None
    try:
        return tuple(map(str, ast.literal_eval(cell)))
    except (SyntaxError, ValueError):
        return None


def _guess_delimiters(texts: set[str], column: str, expect_lists: bool) -> list[str]:
    """Guess what separates labels. Each mark needs evidence, as it may be part of a name."""
    expect_lists = expect_lists or plain(column) in _PLURALS

    def joins_known_labels(delimiter: str | None) -> bool:
        lists = (text.split(delimiter) for text in texts)
        return any(len(parts) > 1 and all(p.strip() in texts for p in parts) for parts in lists)

    def share_parts(delimiters: str) -> bool:
        lists = (re.split(f"[{delimiters}]", text) for text in texts)
        parts = Counter(part for own in lists for part in set(map(str.strip, own)) if part)
        return max(parts.values(), default=0) > 1

    marks = [mark for mark in ";|" if any(mark in text for text in texts)]
    if marks and (expect_lists or share_parts(";|")):
        return marks
    if any("," in text for text in texts) and (expect_lists or joins_known_labels(",")):
        return [","]
    if expect_lists and joins_known_labels(None):
        return [" "]
    for delimiter in [*marks, ",", *([" "] if expect_lists else [])]:
        if delimiter in marks or share_parts(delimiter):
            _log.warning(
                "Each cell of %r is read as one label. If %r separates labels there, set "
                "data.manifest.label_delimiter.",
                column,
                delimiter,
            )
    return []
