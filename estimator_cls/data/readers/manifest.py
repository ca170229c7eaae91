"""The reader for a table of labels, or manifest: a file with a row for each image."""

import contextlib
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.data.index import Skipped, split_named
from estimator_cls.data.layout import Layout, some
from estimator_cls.data.listing import Box, Entry, Listing, printable
from estimator_cls.data.readers.columns import Columns, is_minus_one, plain, truth
from estimator_cls.data.readers.label_lists import split_cells
from estimator_cls.data.readers.locating import Located
from estimator_cls.data.readers.reading import OpenQuestionError
from estimator_cls.data.readers.table import Cell, Row, Table
from estimator_cls.errors import InputError, counted

__all__ = ["Locator", "list_table", "split_in_row"]

# Finds the images of some paths, each with the split and labels that may tell namesakes apart.
Locator = Callable[[Sequence[str], Sequence[Sequence[str]]], list[Located]]

_GREATEST_FRACTION = 1.5  # Labelling tools let a box reach a little over the edge.
# Columns of 0 and 1, with the split that 1 means and the one that 0 means.
_SPLIT_FLAGS = {
    "isvalid": ("val", "train"),
    **dict.fromkeys(("istrain", "istrainingimage"), ("train", "test")),
}
_Labels = tuple[str, ...] | None


def list_table(
    table: Table, columns: Columns, config: DataConfig, locator: Locator, split: str = "train"
) -> Listing:
    """List the images that a table names, in `split` if it has no split column."""
    if columns.question:
        raise columns.question
    if config.boxes and not columns.box:
        raise InputError(
            f"{table.name} has no box columns, but data.boxes is true. "
            "Name them in data.manifest.box_columns."
        )
    listing = Listing(classes=[table.header[at] for at in columns.classes] or table.class_names)
    listing.ordered = bool(listing.classes)
    listing.optional_classes = not config.manifest.class_columns
    labels = _labels(table, columns, config, listing.layout)
    label_columns = columns.classes if columns.label is None else [columns.label]
    blank_rows = []
    for at, row in enumerate(table.rows):
        is_blank = all(row.cells[column] == "" for column in label_columns)
        if row.is_skipped_task or (is_blank and config.manifest.blank == "skip"):
            labels[at] = None
        elif is_blank:
            blank_rows.append(at)
    whole_images = not columns.box or config.boxes is False
    boxes = [None] * len(table.rows) if whole_images else _boxes(table, columns, config)
    listing.multi_label = any(
        len(row_labels or ()) > 1 or (columns.classes and row_labels == ()) for row_labels in labels
    )
    may_merge = config.multi_label or listing.multi_label or (columns.box and whole_images)

    paths = [_text(table, row, columns.path) for row in table.rows]
    splits = [
        split_in_row(table, row, columns.split) if path and columns.split is not None else split
        for row, path in zip(table.rows, paths, strict=True)
    ]
    filled = [at for at, path in enumerate(paths) if path]
    hints = [(splits[at], *(labels[at] or ())) for at in filled]
    located = dict(zip(filled, locator([paths[at] for at in filled], hints), strict=True))
    seen: dict[tuple[str, str, Box | None], tuple[int, Row]] = {}
    boxes_seen: Counter[str] = Counter()
    for number, (row, row_labels, box) in enumerate(zip(table.rows, labels, boxes, strict=True)):
        if number not in located:
            place = f"{printable(os.path.basename(table.name))}, line {row.line}"
            listing.skipped.append(Skipped(place, "no path", at=len(listing.entries)))
            continue
        name, source, fault = located[number]
        if fault:
            listing.skipped.append(Skipped(name, fault, at=len(listing.entries)))
            listing.remedy = "Give the right folder as --image_root, or write longer paths."
            continue
        at, first = seen.setdefault((name, splits[number], box), (len(listing.entries), row))
        if first is row:
            if box:
                boxes_seen[name] += 1
                name = f"{name}#{boxes_seen[name]}"
            group = _text(table, row, columns.group) or None
            listing.entries.append(Entry(name, source, row_labels, splits[number], group, box))
            continue
        known = listing.entries[at].labels or ()
        if set(row_labels or ()) <= set(known):
            if row_labels:
                reason = f"listed twice: on lines {first.line} and {row.line}"
                listing.skipped.append(Skipped(name, reason, bad=False))
        elif may_merge or not known:
            merged = tuple(dict.fromkeys(known + (row_labels or ())))
            listing.entries[at] = listing.entries[at]._replace(labels=merged)
            listing.multi_label |= len(merged) > 1
        else:
            raise table.error(
                row,
                f"{name} is labelled {some(row_labels or ())} here and {some(known)} on line "
                f"{first.line}. Remove one row or, if images have several labels, set "
                "data.multi_label=true.",
            )

    listing.forget_unlabelled_splits()
    if not any(labels):
        listing.remedy = "Give it a label column, or name one in data.manifest.label_column."
    labelled = {entry.id for entry in listing.entries if entry.labels != ()}
    listing.blank_ids = {located[at].id for at in blank_rows if at in located} - labelled
    listing.layout.columns[Path(table.name).name] = _roles(table, columns)
    listing.layout.notes += table.notes
    if columns.group is not None and config.manifest.group_column is None:
        listing.layout.notes.append(
            f"Images that share their {table.header[columns.group]!r} stay on one side of a split. "
            "data.manifest.group_column=none turns that off."
        )
    return listing


def _roles(table: Table, columns: Columns) -> dict[str, list[str]]:
    roles: dict[str, Sequence[int | None]] = {
        "paths": [columns.path],
        "labels": [columns.label, *columns.classes],
        "splits": [columns.split],
        "groups": [columns.group],
        "boxes": columns.box,
        "confidence": [columns.confidence],
    }
    used = {at for positions in roles.values() for at in positions}
    roles["unused"] = [at for at in range(len(table.header)) if at not in used]
    names = {
        role: [table.header[at] for at in positions if at is not None]
        for role, positions in roles.items()
    }
    return {role: headings for role, headings in names.items() if headings}


def _text(table: Table, row: Row, column: int | None) -> str:
    cell = "" if column is None else row.cells[column]
    if column is not None and not isinstance(cell, str):
        raise table.error(row, f"{table.header[column]!r} is a list. Give it one value.")
    return str(cell)


def _labels(table: Table, columns: Columns, config: DataConfig, layout: Layout) -> list[_Labels]:
    """Read each row's labels, or None for a row that says nothing of its image."""
    uncertain = config.manifest.uncertain
    if columns.label is None:
        return [_flagged(table, row, columns.classes, uncertain) for row in table.rows]
    column, cells = table.header[columns.label], [row.cells[columns.label] for row in table.rows]
    try:
        lists: dict[Cell, _Labels] = dict(split_cells(set(cells), column, config, layout))
    except InputError as error:
        raise error.reworded(lambda text: f"{table.name}: {text}") from None
    marks = set(filter(is_minus_one, lists))
    if uncertain in ("skip", "negative") or len(marks) == len(lists):
        lists |= dict.fromkeys(marks, () if uncertain == "negative" else None)
    labels = [lists[cell] for cell in cells]
    confidence = columns.confidence
    if confidence is not None:
        stated = ((at, row.cells[confidence]) for at, row in enumerate(table.rows))
        if absent := [at for at, cell in stated if cell and truth(cell) is False]:
            for at in absent:
                labels[at] = ()
            layout.notes.append(
                f"{table.header[confidence]!r} is 0 in {counted(len(absent), 'row')}, whose labels "
                "count as absent. To keep them, pass --set data.manifest.confidence_column=none."
            )
    return labels


def _flagged(table: Table, row: Row, classes: Sequence[int], uncertain: str | None) -> _Labels:
    if doubtful := {at for at in classes if is_minus_one(row.cells[at])}:
        if uncertain is None:
            key, column = "data.manifest.uncertain", table.header[min(doubtful)]
            raise OpenQuestionError(
                str(table.error(row, f"{column!r} is -1, which may mean uncertain or absent.")),
                [{key: meaning} for meaning in ("negative", "positive", "skip")],
                f"Say what it counts as with --set {key}=negative, positive or skip.",
            )
        if uncertain == "skip":
            return None
    return tuple(
        table.header[at]
        for at in classes
        if (uncertain == "positive" if at in doubtful else _is_set(table, row, at))
    )


def _is_set(table: Table, row: Row, column: int) -> bool:
    value = truth(row.cells[column])
    if value is None:
        raise table.error(
            row,
            f"{table.header[column]!r} is {row.cells[column]!r}, not 0 or 1. "
            "Correct it or, if this is no class, list the classes in data.manifest.class_columns.",
        )
    return value


def split_in_row(table: Table, row: Row, column: int) -> str:
    """Read the split that a row's cell stands for."""
    if meanings := _SPLIT_FLAGS.get(plain(table.header[column])):
        return meanings[not _is_set(table, row, column)]
    cell = _text(table, row, column)
    split = "train" if cell == "UNASSIGNED" else split_named(cell)
    if split:
        return split
    raise table.error(
        row,
        f"{table.header[column]!r} is {row.cells[column]!r}, not train, val or test. "
        "Correct it, or ignore the column with --set data.manifest.split_column=none.",
    )


def _number(table: Table, row: Row, column: int) -> float:
    text = _text(table, row, column)
    if not re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):  # That comma may mark thousands or decimals.
        with contextlib.suppress(ValueError):
            # Of two kinds of mark, the first groups thousands.
            digits = re.sub(r"\s|,(?=.*\.)|\.(?=.*,)", "", text).replace("\u2212", "-")
            number = float(digits.replace(",", "."))
            if math.isfinite(number):
                return number
    raise table.error(
        row, f"{table.header[column]!r} is {text!r}. Write a plain number, such as 1250 or 0.25."
    )


def _boxes(table: Table, columns: Columns, config: DataConfig) -> list[Box | None]:
    """Read each row's box, or None for the whole image where its four cells are blank."""
    corners = [
        [_number(table, row, at) for at in columns.box]
        if any(row.cells[at] for at in columns.box)
        else None
        for row in table.rows
    ]
    greatest = max((max(box) for box in corners if box), default=0)
    units = config.manifest.box_units or ("pixels" if greatest > _GREATEST_FRACTION else "fraction")
    return [Box(c[0], c[1], c[2], c[3], units == "pixels") if c else None for c in corners]
