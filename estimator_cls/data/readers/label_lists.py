"""Splitting the cells of a label column, which may hold single labels or lists."""

import ast
import contextlib
import json
import re
from collections import Counter
from collections.abc import Collection

from estimator_cls.config.data import DataConfig
from estimator_cls.data.layout import Layout
from estimator_cls.data.readers.columns import LABEL_NAMES, last_key, plain, truth
from estimator_cls.data.readers.reading import OpenQuestionError
from estimator_cls.data.readers.structured import flattened
from estimator_cls.data.readers.table import Cell
from estimator_cls.errors import InputError, one_line

__all__ = ["split_cells"]

_PLURALS = ("labels", "tags", "classes", "categories")
_NESTED = re.compile(
    r"""\[\s*(\]|[\[{'"]|(-?[\d.e+-]+|[Tt]rue|[Ff]alse|None)\s*[,\] ])|\{\s*['"]"""
)
_FRACTION = re.compile(r"[01](\.\d*)?|\d(\.\d+)?e-\d+")
_BITS = re.compile(r"[01](\.0*)?(\s*[ ,]\s*[01](\.0*)?)+")
# The share of cells that must be another cell and one more word, for words to be labels.
_EXTENDED_SHARE = 0.2


def split_cells(
    cells: Collection[Cell], column: str, config: DataConfig, layout: Layout
) -> dict[Cell, tuple[str, ...]]:
    """Map each of the distinct `cells` to the labels in it, and note in `layout` how."""
    parsed = {cell: _as_list(cell, column) for cell in cells}
    lists = {cell: labels for cell, labels in parsed.items() if labels is not None}
    texts = {cell for cell in cells if isinstance(cell, str) and cell not in lists}
    if given := config.manifest.label_delimiter:
        delimiters = {"none": [], "space": [" "]}.get(given.lower(), [given])
    elif config.multi_label is False:
        delimiters = []
    elif delimiters := _guess_delimiters(texts, column, bool(config.multi_label)):
        layout.notes.append(
            f"Reading {column!r} as lists of labels with {' or '.join(map(repr, delimiters))} "
            "between them. data.manifest.label_delimiter=none keeps each cell whole."
        )
    pattern = "|".join(map(re.escape, delimiters))
    lists.update({text: tuple(re.split(pattern, text) if pattern else [text]) for text in texts})
    lists = {cell: tuple(filter(None, map(str.strip, parts))) for cell, parts in lists.items()}
    return _from_one_hot(lists, column, layout) or {
        cell: tuple(dict.fromkeys(labels)) for cell, labels in lists.items()
    }


def _from_one_hot(
    lists: dict[Cell, tuple[str, ...]], column: str, layout: Layout
) -> dict[Cell, tuple[str, ...]] | None:
    """Turn lists such as [0, 1, 0], which have a place for each class, into class numbers."""
    vectors = {parts for parts in lists.values() if parts}
    if len({*map(len, vectors)}) != 1 or len(next(iter(vectors))) < 2:
        return None
    values = {part for parts in vectors for part in parts}
    if all(_FRACTION.fullmatch(value) for value in values) and None in map(truth, values):
        raise InputError(
            f"{column!r} holds scores, such as {', '.join(min(vectors))}, and no labels. Write "
            "each image's class, or 0 and 1."
        )
    if None in map(truth, values) or values & {"x", "y", "n"} or vectors == {("0", "1")}:
        return None
    layout.notes.append(f"{column!r} has a 0 or 1 for each class. The classes count from 0.")
    return {
        cell: tuple(str(number) for number, part in enumerate(parts) if truth(part))
        for cell, parts in lists.items()
    }


def _as_list(cell: Cell, column: str) -> tuple[str, ...] | None:
    """Read the labels in a cell of JSON, or of a list as pandas or NumPy writes one."""
    if isinstance(cell, tuple):
        return cell
    if not (_NESTED.match(cell) and cell.endswith(("]", "}"))):
        return None
    try:
        values = flattened(_literal(cell))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        values = {}
    named = [key for key in values if last_key(key) in (*LABEL_NAMES, "name")]
    keys = named or list(values)
    if len(keys) != 1:
        raise InputError(
            f"{column!r} holds {one_line(cell, 100)}, and it is not clear what the labels in that "
            'are. Write a list such as ["cat", "dog"], or pick another data.manifest.label_column.'
        )
    labels = values[keys[0]]
    return labels if isinstance(labels, tuple) else (labels,)


def _literal(text: str) -> object:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return ast.literal_eval(
        re.sub(r"(?<=[\w.'])\s+(?=[\dTF'])", ",", text) if "," not in text else text
    )


def _are_words_labels(texts: set[str], column: str, expect_lists: bool) -> bool:
    """Tell whether each word is a label (`forest water`), or part of one name (`bald eagle`)."""
    cells = {frozenset(text.split()) for text in texts if text}
    uses = Counter(word for cell in cells for word in cell)
    if max(map(len, cells), default=0) < 2 or max(uses.values()) < 2:
        return False
    if all(word.isdecimal() for word in uses):
        return True
    extended = sum(len(cell) > 2 and any(cell - {w} in cells for w in cell) for cell in cells)
    uneven = len({*map(len, cells)}) > 1
    combined = uneven and (len(cells) > len(uses) or plain(column) == "tags")
    return expect_lists and (combined or extended >= _EXTENDED_SHARE * len(cells))


def _guess_delimiters(texts: set[str], column: str, expect_lists: bool) -> list[str]:
    """Find what separates labels. A mark may be part of a name, so a doubtful one is a question."""
    if any(texts) and all(_BITS.fullmatch(text) for text in texts if text):
        return [",", " "]
    expect_lists = expect_lists or plain(column) in _PLURALS

    def joins_known_labels(delimiter: str | None) -> bool:
        lists = (text.split(delimiter) for text in texts)
        return any(len(parts) > 1 and all(p.strip() in texts for p in parts) for parts in lists)

    def share_parts(delimiters: str) -> bool:
        lists = (re.split(f"[{delimiters}]", text) for text in texts)
        parts = Counter(
            part for cell_parts in lists for part in set(map(str.strip, cell_parts)) if part
        )
        return max(parts.values(), default=0) > 1

    marks = [mark for mark in ";|" if any(mark in text for text in texts)]
    if marks and (expect_lists or share_parts(";|")):
        return marks
    if any("," in text for text in texts) and (expect_lists or joins_known_labels(",")):
        return [","]
    if (expect_lists and joins_known_labels(None)) or _are_words_labels(
        texts, column, expect_lists
    ):
        return [" "]
    doubtful = [*marks, *[","] * share_parts(",")]
    if joins_known_labels(None) or _are_words_labels(texts, column, True):
        doubtful.append("space")
    if doubtful:
        key, mark = "data.manifest.label_delimiter", doubtful[0]
        raise OpenQuestionError(
            f"In {column!r}, {'a space' if mark == 'space' else repr(mark)} may separate labels, "
            "or be part of a name.",
            [{key: mark}, {key: "none"}],
            f"Set {key}.",
        )
    return []
