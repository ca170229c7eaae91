"""Which examples a run trains and validates on and how it read them, for a resume to check."""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import pydantic

from estimator_cls.config.loading import Settings
from estimator_cls.data.image_records import example_mark
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.layout import some
from estimator_cls.runs import upgrade
from estimator_cls.support.records import RecordFormat

__all__ = [
    "data_changes",
    "data_fingerprint",
    "in_recorded_order",
    "read_data_record",
    "recorded_fingerprint",
    "recorded_order",
    "write_data_record",
]

_SPLITS = ("train", "val")


class DataRecord(pydantic.BaseModel):
    """What a run has stored of its data."""

    # Each example's id by its mark, in the run's order.
    ids: dict[str, str]
    # See `DataIndex.readings`.
    readings: list[Settings] | None


_FORMAT = RecordFormat(DataRecord.model_validate, 2, {1: upgrade.examples_from_1})


def _marked(examples: Sequence[Example], split: str) -> Iterator[tuple[str, Example]]:
    """Each example with a hash of its split, content and labels, which a rename leaves alone."""
    copies: Counter[tuple[str, tuple[int, ...]]] = Counter()
    for example in examples:
        facts = example.digest, example.labels
        copies[facts] += 1
        yield example_mark(split, *facts, copies[facts]), example


def _marks(index: DataIndex) -> dict[str, str]:
    marked = (pair for split in _SPLITS for pair in _marked(index.splits[split], split))
    return {mark: example.id for mark, example in marked}


def read_data_record(path: Path) -> DataRecord | None:
    """Read a run's record, or return None if it is missing."""
    return _FORMAT.read(
        path,
        "Changes to the run's data would go unnoticed. Restore it from a copy or, if the data is "
        "as it was, delete it.",
    )


def data_fingerprint(index: DataIndex) -> str:
    """Equal for the same classes, and the same examples in the same order."""
    return hashlib.sha256(json.dumps([index.class_names, *_marks(index)]).encode()).hexdigest()


def recorded_fingerprint(record: DataRecord, class_names: Sequence[str]) -> str:
    """Equal for the same classes, and the same examples in any order."""
    return hashlib.sha256(json.dumps([class_names, sorted(record.ids)]).encode()).hexdigest()[:16]


def write_data_record(path: Path, index: DataIndex) -> None:
    """Record the training and validation examples in their order, and how they were read."""
    _FORMAT.write(path, {"ids": _marks(index), "readings": index.readings})


def data_changes(path: Path, index: DataIndex) -> str:
    """How `index` differs from the record, in words; empty if it does not, or there is none."""
    record = read_data_record(path)
    if record is None:
        return ""
    before, now = record.ids, _marks(index)
    gone = {before[mark] for mark in before.keys() - now.keys()}
    new = {now[mark] for mark in now.keys() - before.keys()}
    kinds = {
        "new": new - gone,
        "gone": gone - new,
        "changed, relabelled or in another split": new & gone,
    }
    return "; ".join(
        f"{len(ids):,} {kind} ({some(sorted(ids), 3)})" for kind, ids in kinds.items() if ids
    )


def recorded_order(path: Path, split: str, examples: Sequence[Example]) -> tuple[Example, ...]:
    """Sort one split's examples as they were recorded, whatever they are called now."""
    record = read_data_record(path)
    positions = {mark: at for at, mark in enumerate(record.ids if record else ())}
    marked = sorted(_marked(examples, split), key=lambda pair: positions.get(pair[0], 0))
    return tuple(example for _, example in marked)


def in_recorded_order(path: Path, index: DataIndex) -> DataIndex:
    """Sort the examples as they were recorded, since batches are drawn by position."""
    ordered = {split: recorded_order(path, split, index.splits[split]) for split in _SPLITS}
    return dataclasses.replace(index, splits={**index.splits, **ordered})
