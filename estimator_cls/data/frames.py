"""Writes labelled images that are in memory as a table in the cache, to be read like any other."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from estimator_cls.config.data import DataConfig
from estimator_cls.data.in_memory import as_picture, encoded, image_column, rows_of
from estimator_cls.data.index import split_named
from estimator_cls.data.memo import build_once
from estimator_cls.data.readers.remote import is_url
from estimator_cls.data.sources import digest_of
from estimator_cls.errors import InputError
from estimator_cls.support import cache

__all__ = ["as_table"]

_Row = dict[str, Any]


def _plain(cell: object) -> object:
    """Give a cell as JSON has it. One that is missing, or that a table cannot hold, is None."""
    if isinstance(cell, np.generic | np.ndarray):
        cell = cell.tolist() if cell.ndim < 2 else None
    if isinstance(cell, list | tuple | set):
        items = [_plain(item) for item in (sorted(cell) if isinstance(cell, set) else cell)]
        # A list of nothing but gaps is itself a gap, and not an image of no class.
        return [str(item) for item in items if item is not None] or (None if items else [])
    if isinstance(cell, float):  # One gap makes floats of a column's whole numbers.
        return int(cell) if cell.is_integer() else cell if np.isfinite(cell) else None
    return cell if isinstance(cell, str | int) else None


def _named_rows(table: Any, rows: Iterator[_Row]) -> Iterator[_Row]:
    """Put a Hugging Face data set's class names in place of their numbers."""
    features = table.features if hasattr(table, "cast_column") else None
    inner = {key: getattr(feature, "feature", feature) for key, feature in (features or {}).items()}
    names = {key: feature.names for key, feature in inner.items() if hasattr(feature, "names")}
    for row in rows:
        for key, class_names in names.items():
            numbers = np.atleast_1d(-1 if row[key] is None else row[key]).tolist()
            row[key] = None if numbers == [-1] else [class_names[number] for number in numbers]
        yield row


def _paired(images: Any, labels: Any) -> Iterator[_Row]:
    labels = labels.to_numpy() if hasattr(labels, "to_numpy") else labels
    if isinstance(labels, np.ndarray) and labels.ndim == 2 and labels.shape[1] > 1:
        if not np.isin(labels, (0, 1)).all():
            raise InputError("Labels in a matrix must be 0 or 1, with a column for each class.")
        labels = [np.flatnonzero(row) for row in labels]
    images, labels = list(images), list(labels)
    if len(images) != len(labels):
        raise InputError(
            f"There are {len(images):,} images and {len(labels):,} labels. Match them."
        )
    for image, label in zip(images, labels, strict=True):
        # In a list, a name that has a comma or a space stays one name.
        yield {"image": image, "label": [label] if isinstance(label, str) else label}


def _rows(data: Any, labels: Any) -> Iterator[_Row]:
    if isinstance(data, tuple) and len(data) == 2 and labels is None:
        data, labels = data
    rows = rows_of(data)
    if rows is not None:
        if labels is not None:
            raise InputError("A table has its labels in a column. Add them there, as `label`.")
        yield from _named_rows(data, rows)
    elif isinstance(data, Mapping):
        for name, part in data.items():
            split = split_named(str(name))
            if not split:
                raise InputError(f"The data has a part called {name!r}. Use train, val and test.")
            yield from (row | {"split": split} for row in _rows(part, None))
    elif labels is not None and isinstance(data, Iterable):
        yield from _paired(data, labels)
    else:
        raise InputError(
            f"The data is a {type(data).__name__} without labels. Give a path, a DataFrame, a "
            "Hugging Face data set, or a pair of images and labels."
        )


def _write(rows: Iterator[_Row], folder: Path, config: DataConfig) -> str:
    """Write the images that are no files yet into a folder, and return the table's text."""
    column, lines = "", []
    for position, row in enumerate(rows):
        column = column or image_column(row, config.manifest.path_column)
        picture, order = as_picture(row.pop(column)), tuple[str, ...]()
        if isinstance(picture, str | Path):
            stays = config.image_root or is_url(picture)
            path = str(picture) if stays else os.path.abspath(os.path.expanduser(picture))
            order = tuple(path.split("/"))
        elif picture is None:
            path = ""
        else:
            if not isinstance(picture, bytes):
                measured = bool(config.intensity_range)
                picture = encoded(picture, f"Image {position}", compact=True, measured=measured)
            # The ending only shows that it is an image. Its content says which kind.
            path = f"{position}-{digest_of(picture)[:12]}.png"
            (folder / path).write_bytes(picture)
        cells = {name: _plain(cell) for name, cell in row.items()}
        lines.append((order, json.dumps(cells | {config.manifest.path_column or "path": path})))
    if not lines:
        raise InputError("The data has no rows. Give some labelled images.")
    # In a folder's order, so that the same files give the same batches.
    return "".join(f"{line}\n" for _, line in sorted(lines, key=lambda pair: pair[0]))


def as_table(data: Any, labels: Any, config: DataConfig, cache_dir: Path | None) -> Path:
    """Write a DataFrame, a Hugging Face data set, images with labels, or a dict of these by split.

    The same data gets the same path again, so that a run on it can be resumed.
    """
    with tempfile.TemporaryDirectory(dir=cache.entry(cache_dir, "given", "any").parent) as staging:
        text = _write(_rows(data, labels), Path(staging), config)
        Path(staging, "images.jsonl").write_text(text)
        folder = cache.entry(cache_dir, "given", digest_of(text.encode()))

        def build(target: Path) -> None:
            shutil.move(staging, target)

        build_once(cache_dir, folder, build)
    return folder / "images.jsonl"
