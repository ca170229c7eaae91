"""What `describe` tells of a data set."""

import dataclasses
import html
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from estimator_cls.config.data import DataConfig
from estimator_cls.data.classes import check_trainable
from estimator_cls.data.index import DataIndex
from estimator_cls.data.layout import Layout, some
from estimator_cls.data.loading import data_fault, index_listings
from estimator_cls.data.readers import data_path, read_listing
from estimator_cls.errors import InputError, counted
from estimator_cls.support.results import Record, Result
from estimator_cls.support.tables import table

__all__ = ["DataDescription", "describe_data"]

_FORMAT_VERSION = 2
_MOST_CHECKED = 200
_MOST_CLASS_ROWS = 100


@dataclass(frozen=True, repr=False)
class DataDescription(Result):
    """How a data set is read: its layout, its splits and classes, and what is left out."""

    path: str
    layout: Layout
    multi_label: bool
    splits: dict[str, int]
    classes: dict[str, dict[str, int]]
    """Each class's images in each split, in the model's order of classes."""
    left_out: dict[str, list[str]]
    """Ids by the reason for leaving them out."""
    unchecked: int
    """How many images were only looked for, and not decoded."""
    intensity_range: tuple[float, float] | None
    bands: tuple[int, ...] | None
    error: str | None
    """Why too little of it is usable, if so."""
    not_trainable: str | None
    """Why `train` would refuse it, though it can be scored."""

    def to_json(self) -> dict[str, Any]:
        """Give it as plain values, with the layout's fields at the top."""
        fields = dataclasses.asdict(self)
        layout = fields.pop("layout")
        layout["reading"] = layout.pop("settings")
        start = {"format_version": _FORMAT_VERSION, "layout": " ".join(layout.pop("reasons"))}
        return start | fields | layout

    def _headline(self) -> str:
        images, classes = sum(self.splits.values()), counted(len(self.classes), "class", "classes")
        left_out = sum(map(len, self.left_out.values()))
        return f"{counted(images, 'image')} in {classes}, and {left_out:,} left out"

    def _records(self) -> Iterator[Record]:
        return ({"class": name, **counts} for name, counts in self.classes.items())

    def _below(self) -> str:
        lines = (part for part in self.parts() if isinstance(part, str) and part)
        return f"<p>{'<br>'.join(map(html.escape, lines))}</p>"

    def parts(self) -> Iterator[RenderableType]:
        """Give the lines and the table to print."""
        yield f"Layout: {' '.join(self.layout.reasons)}"
        yield from self.layout.column_lines(limit=10**9)
        yield from self.layout.notes
        kind = "any number of labels" if self.multi_label else "one label"
        images, classes = sum(self.splits.values()), len(self.classes)
        yield ""
        yield f"{counted(images, 'image')} in {counted(classes, 'class', 'classes')}, {kind} each."
        if self.splits:
            shown = [*list(self.classes.items())[:_MOST_CLASS_ROWS], ("(all)", self.splits)]
            rows = (
                [name, *(f"{by_split[split]:,}" for split in self.splits)]
                for name, by_split in shown
            )
            yield table(["Class", *self.splits], rows)
        if classes > _MOST_CLASS_ROWS:
            yield f"--json has the other {classes - _MOST_CLASS_ROWS:,} classes."
        if "train" in self.splits and "val" not in self.splits:
            yield "There is no validation split, so `train` holds some training images out."
        yield ""
        for reason, ids in self.left_out.items():
            yield f"Left out, {len(ids):,}, {reason}: {some(ids, 3)}."
        if not self.left_out:
            yield "Nothing is left out."
        if self.unchecked:
            yield f"{counted(self.unchecked, 'image')} were not decoded. --check_all decodes all."
        yield from (f"Warning: {warning}" for warning in self.layout.warnings)
        if self.not_trainable:
            yield f"`train` would refuse it: {self.not_trainable}"


def _leak_warnings(index: DataIndex) -> Iterator[str]:
    """Word each way in which the given splits share images or groups with training."""
    train = index.splits.get("train", ())
    digests, groups = {e.digest for e in train} - {""}, {e.group for e in train} - {None}
    for name in ("val", "test"):
        examples = index.splits.get(name, ())
        kinds = {
            "are also training images": [e.id for e in examples if e.digest in digests],
            "share a group with training images": [e.id for e in examples if e.group in groups],
        }
        for kind, ids in kinds.items():
            if ids:
                yield f"{len(ids)} {name} images {kind}, and cannot test a model: {some(ids, 3)}."


def describe_data(config: DataConfig, cache_dir: Path | None, check_all: bool) -> DataDescription:
    """Read the data as `train` does, but decode only a sample of it unless `check_all`."""
    path = data_path(config)
    most = None if check_all else _MOST_CHECKED
    listing = read_listing(path, config, cache_dir)
    (index,) = index_listings([(path, listing)], config, cache_dir, most_checked=most)
    index.layout.warnings += _leak_warnings(index)
    error, not_trainable = data_fault(index, path, config, listing.remedy) or None, None
    try:
        check_trainable(index, config)
    except InputError as refusal:
        not_trainable = None if error else str(refusal)
    counts = {
        split: Counter(name for example in examples for name in example.label_names)
        for split, examples in index.splits.items()
    }
    left_out: dict[str, list[str]] = {}
    for item in index.skipped:
        left_out.setdefault(item.reason.partition(":")[0], []).append(item.id)
    return DataDescription(
        path=str(path),
        layout=index.layout,
        multi_label=index.multi_label,
        splits={split: len(examples) for split, examples in index.splits.items()},
        classes={
            name: {s: by_class[name] for s, by_class in counts.items()}
            for name in index.class_names
        },
        left_out=left_out,
        unchecked=sum(not example.image_digest for example in index.select("all")),
        intensity_range=index.conversion.intensity_range,
        bands=index.conversion.bands,
        error=error,
        not_trainable=not_trainable,
    )
