"""The reader for a manifest: a CSV, TSV or JSON Lines file that lists the images."""

import contextlib
import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.data.classes import some
from estimator_cls.data.index import Skipped, split_named
from estimator_cls.data.listing import Box, Entry, Listing, printable
from estimator_cls.data.readers.columns import Columns, find_columns, names_paths, plain, truth
from estimator_cls.data.readers.files import locate
from estimator_cls.data.readers.label_lists import split_cells
from estimator_cls.data.readers.table import Row, Table, parse_table
from estimator_cls.errors import InputError

__all__ = ["MANIFEST_SUFFIXES", "read_manifest"]

MANIFEST_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
_GREATEST_FRACTION = 1.5  # Labelling tools let a box reach a little over the edge.
_log = logging.getLogger(__name__)
_LARGEST_BYTES = 2**30


def read_manifest(path: Path, config: DataConfig, default_split: str = "train") -> Listing:
    """List the images that a manifest names, in `default_split` if it has no split column."""
    settings = config.manifest
    if path.stat().st_size > _LARGEST_BYTES:
        raise InputError(
            f"{path} is over 1 GiB, and is no archive or TFRecords. If it is a manifest, drop the "
            "columns that are not needed, or write the data as TFRecords."
        )
    table = parse_table(
        path.read_bytes(), str(path), lambda name: names_paths(name, settings), settings.encoding
    )
    columns = find_columns(table, settings)
    if config.boxes and not columns.box:
        raise InputError(
            f"{path} has no box columns, but data.boxes is true. "
            "Name them in data.manifest.box_columns."
        )
    _report(table, columns)
    labels = _labels(table, columns, config)
    whole_images = not columns.box or config.boxes is False
    boxes = [None] * len(table.rows) if whole_images else _boxes(table, columns, config)
    listing = Listing(
        classes=[table.header[at] for at in columns.classes], ordered=bool(columns.classes)
    )
    listing.multi_label = any(len(own) > 1 or (columns.classes and not own) for own in labels)
    may_merge = config.multi_label or listing.multi_label or (columns.box and whole_images)

    root = str((config.image_root or path.parent).absolute())
    seen: dict[tuple[str, str, Box | None], tuple[int, Row]] = {}
    boxes_seen: Counter[str] = Counter()
    for row, own, box in zip(table.rows, labels, boxes, strict=True):
        if not (written := _text(table, row, columns.path)):
            place = f"{printable(path.name)}, line {row.line}"
            listing.skipped.append(Skipped(place, "no path", at=len(listing.entries)))
            continue
        name, source = locate(written, root)
        split = default_split if columns.split is None else _split(table, row, columns.split)
        at, first = seen.setdefault((name, split, box), (len(listing.entries), row))
        if first is row:
            if box:
                boxes_seen[name] += 1
                name = f"{name}#{boxes_seen[name]}"
            group = _text(table, row, columns.group) or None
            listing.entries.append(Entry(name, source, own, split, group, box))
        elif set(own) <= set(known := listing.entries[at].labels or ()):
            reason = f"listed twice: on lines {first.line} and {row.line}"
            listing.skipped.append(Skipped(name, reason, bad=False))
        elif may_merge or not known:
            merged = tuple(dict.fromkeys(known + own))
            listing.entries[at] = listing.entries[at]._replace(labels=merged)
            listing.multi_label |= len(merged) > 1
        else:
            raise table.error(
                row,
                f"{name} is labelled {some(own)} here and {some(known)} on line {first.line}. "
                "Remove one row or, if images have several labels, set data.multi_label=true.",
            )

    listing.forget_unlabelled_splits()
    if not any(labels):
        listing.remedy = "Give it a label column, or name one in data.manifest.label_column."
    return listing


def _report(table: Table, columns: Columns) -> None:
    """Say what was guessed, so that a wrong guess is seen."""
    roles: dict[str, Sequence[int | None]] = {
        "paths": [columns.path],
        "labels": [columns.label, *columns.classes],
        "splits": [columns.split],
        "groups": [columns.group],
        "boxes": columns.box,
    }
    used = {at for positions in roles.values() for at in positions}
    roles["unused"] = [at for at in range(len(table.header)) if at not in used]
    parts = []
    for role, positions in roles.items():
        if names := [table.header[at] for at in positions if at is not None]:
            parts.append(f"{role}: {some(names)}")
    _log.info("Columns of %s: %s.", Path(table.name).name, "; ".join(parts))


def _text(table: Table, row: Row, column: int | None) -> str:
    cell = "" if column is None else row.cells[column]
    if column is not None and not isinstance(cell, str):
        raise table.error(row, f"{table.header[column]!r} is a list. Give it one value.")
    return str(cell)


def _labels(table: Table, columns: Columns, config: DataConfig) -> list[tuple[str, ...]]:
    if columns.label is not None:
        cells = [row.cells[columns.label] for row in table.rows]
        labels = split_cells(set(cells), table.header[columns.label], config)
        return [labels[cell] for cell in cells]
    return [
        tuple(table.header[at] for at in columns.classes if _is_set(table, row, at))
        for row in table.rows
    ]


def _is_set(table: Table, row: Row, column: int) -> bool:
    if (value := truth(row.cells[column])) is None:
        raise table.error(
            row,
            f"{table.header[column]!r} is {row.cells[column]!r}, not 0 or 1. "
            "Correct it or, if this is no class, list the classes in data.manifest.class_columns.",
        )
    return value


def _split(table: Table, row: Row, column: int) -> str:
    if plain(table.header[column]) == "isvalid":  # fastai's column.
        return "val" if _is_set(table, row, column) else "train"
    if split := split_named(_text(table, row, column)):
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
            if math.isfinite(number := float(digits.replace(",", "."))):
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
