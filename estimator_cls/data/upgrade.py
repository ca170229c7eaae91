"""Reads the data of a run of an earlier release as that release did.

Such a run has not stored how it read its data, and today's readers may read it otherwise. But its
`examples.json` has a hash of each image with its split and labels, from which those are recovered.
"""

import contextlib
import csv
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.data.data_record import data_changes, read_data_record
from estimator_cls.data.image_records import example_mark
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.loading import index_listings
from estimator_cls.data.readers import all_readings, data_path
from estimator_cls.data.readers.reading import with_settings
from estimator_cls.errors import InputError
from estimator_cls.runs.folder import RunFolder
from estimator_cls.support.urls import Location

__all__ = ["as_first_read"]

_log = logging.getLogger(__name__)
# What the earlier readers took for granted.
_LENIENT = {
    "data.keep_masks": True,
    "data.no_label": [],
    "data.manifest.encoding": "cp1252",
    "data.archive_encoding": "cp437",
}


def as_first_read(
    run: RunFolder, config: DataConfig, cache_dir: Path | None, load: Callable[[], DataIndex]
) -> DataIndex:
    """Return what `load` reads today, unless unchanged data now reads in another way."""
    try:
        index = load()
    except InputError:
        recovered = _recovered(run, config, cache_dir)
        if recovered is None:
            raise
        return recovered
    if index.class_names == run.read_labels() and not data_changes(run.examples_file, index):
        return index
    return _recovered(run, config, cache_dir) or index


def _candidates(path: Location, config: DataConfig, cache_dir: Path | None) -> Iterator[DataIndex]:
    """Yield every way to read the data, whether or not today's rule would take it."""
    config = config.model_copy(update={"strict": False})
    for settings in ({}, *({key: value} for key, value in _LENIENT.items())):
        with contextlib.suppress(InputError):
            lenient = with_settings(config, settings)
            for reading in all_readings(path, lenient, cache_dir, needs_labels=False):
                with contextlib.suppress(InputError):
                    listings = [(path, reading.listing)]
                    yield from index_listings(listings, lenient, cache_dir, keeps_all=True)


def _recovered(run: RunFolder, config: DataConfig, cache_dir: Path | None) -> DataIndex | None:
    """Rebuild the run's splits from its record. Return None if the data has changed since."""
    record, names = read_data_record(run.examples_file), run.read_labels()
    candidates = list(_candidates(data_path(config), config, cache_dir))
    if not (record and candidates):
        return None
    others = _candidates(config.eval_path, config, cache_dir) if config.eval_path else ()
    recorded_ids = set(record.ids.values())
    examples = [e for index in (*candidates, *others) for e in index.select("all")]
    found = _marked([e for e in examples if e.id in recorded_ids], names, record.ids)
    if found.keys() != record.ids.keys():
        return None
    splits: dict[str, list[Example]] = {"train": [], "val": []}
    for mark in record.ids:
        splits[found[mark][0]].append(found[mark][1])

    labels_then = {example.id: set(example.label_names) for _, example in found.values()}

    def agreement(index: DataIndex) -> int:
        return sum(labels_then.get(e.id) == set(e.label_names) for e in index.select("all"))

    closest = max(candidates, key=agreement)
    if _has_changed(closest, labels_then, names, run):
        return None
    tested = [
        _with_labels(example, [names.index(name) for name in example.label_names], names)
        for example in closest.splits.get("test", ())
        if example.id not in recorded_ids
        and set(example.label_names) <= set(names)
        and (example.label_names or closest.multi_label)
    ]
    _log.warning(
        "%s keeps the labels that an earlier release read. A new run would read the data in "
        "another way, which `estimator-cls describe` shows.",
        run.path,
    )
    splits |= {"test": tested} if tested else {}
    return DataIndex(
        closest.name,
        names,
        multi_label=bool(config.multi_label)
        or any(len(each) != 1 for each in labels_then.values()),
        splits=splits,
        skipped=[item for item in closest.skipped if item.id not in recorded_ids],
        val_drawn=not ("val" in closest.splits or config.eval_path),
        conversion=closest.conversion,
        readings=None,
    )


def _with_labels(example: Example, numbers: Sequence[int], names: Sequence[str]) -> Example:
    labels = tuple(sorted(numbers))
    return dataclasses.replace(example, labels=labels, label_names=tuple(names[n] for n in labels))


def _marked(
    examples: Sequence[Example], names: Sequence[str], marks: Mapping[str, str]
) -> dict[str, tuple[str, Example]]:
    """Find the split and the labelled example behind each mark, by trying labels until one fits."""
    numbers = {name: number for number, name in enumerate(names)}
    found: dict[str, tuple[str, Example]] = {}

    def try_labels(example: Example, labels: tuple[int, ...]) -> None:
        for split in ("train", "val"):
            for copy in itertools.count(1):
                mark = example_mark(split, example.digest, labels, copy)
                if mark not in marks:
                    break
                labelled = _with_labels(dataclasses.replace(example, id=marks[mark]), labels, names)
                found.setdefault(mark, (split, labelled))

    for example in examples:
        known = (numbers[name] for name in example.label_names if name in numbers)
        try_labels(example, tuple(sorted(known)))
    missing = {marks[mark] for mark in marks.keys() - found.keys()}
    # Lists such as [0, 1, 0] were read as both of the classes 0 and 1.
    guesses = [(), tuple(numbers.values()), *((number,) for number in numbers.values())]
    for example in {(e.id, e.digest): e for e in examples if e.id in missing}.values():
        for labels in guesses:
            try_labels(example, labels)
    return found


def _has_changed(
    index: DataIndex, labels_then: Mapping[str, set[str]], names: Sequence[str], run: RunFolder
) -> bool:
    """Tell whether the user has added images of the run's classes, or corrected their labels."""
    skipped: set[str] = set()
    with contextlib.suppress(OSError), run.skipped_file.open(encoding="utf-8", newline="") as file:
        skipped = {row["id"] for row in csv.DictReader(file)}
    has_same_classes = set(index.class_names) == set(names)
    for example in (*index.splits.get("train", ()), *index.splits.get("val", ())):
        labels = set(example.label_names)
        if not labels or not labels <= set(names) or example.id in skipped:
            continue
        if example.id not in labels_then or (
            has_same_classes and labels != labels_then[example.id]
        ):
            return True
    return False
