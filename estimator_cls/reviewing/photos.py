"""Gathers a review's photos: those of `--data`, of the table, and of a run."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from estimator_cls.analysis.audit.corrections import check_listable
from estimator_cls.config import Config
from estimator_cls.data.index import DataIndex, Example, Source
from estimator_cls.data.layout import some
from estimator_cls.data.listing import NOT_LISTED, Entry, Listing
from estimator_cls.data.loading import index_listings
from estimator_cls.data.splits import hold_out
from estimator_cls.data.streaming import list_images
from estimator_cls.errors import InputError, counted
from estimator_cls.metrics.neighbours import MOST_IMAGES
from estimator_cls.reviewing.label_table import ONE_LABEL_EACH, Answer, LabelTable, Row, photo_path
from estimator_cls.serving.capture import read_record
from estimator_cls.support import cache
from estimator_cls.support.outputs import reading, writing
from estimator_cls.training.labelled_data import runs_data

__all__ = ["RANDOM_SHARE", "Photo", "gather_photos"]

_log = logging.getLogger(__name__)
# The share of the unlabelled photos that only chance may pick, and the most that this need be.
RANDOM_SHARE, _MOST_RANDOM = 0.2, 500


class Photo(NamedTuple):
    """A photo under review. Its example's id is its path."""

    example: Example
    # Its row until it has one in the table.
    blank_row: Row

    @property
    def is_random(self) -> bool:
        """Whether it is set aside for the random sample, and so is never chosen by the page."""
        return self.blank_row.pick == "random"


def _check_files(entries: Sequence[Entry], config: Config) -> None:
    """Refuse data that a table of whole photos with one label each could not go on naming."""
    temporary = f"{cache.entry(config.project.cache_dir, 'locks', 'review').parents[1]}{os.sep}"
    for entry in entries:
        path, _, length, _ = entry.source
        if entry.box or len(entry.labels or ()) > 1:
            raise InputError(f"{entry.id}: {ONE_LABEL_EACH}")
        if length >= 0 or path.startswith(temporary):
            raise InputError(
                f"A table names files that stay where they are, and {entry.id} is in an archive, a "
                "bucket or a file of records. Put the photos in a folder, and give that as --data."
            )


def _data_entries(table: LabelTable, config: Config) -> list[Entry]:
    """List the photos of `--data`, with those that a table of its own does not name."""
    with writing(table.file):
        listing = list_images(config.data, config.project.cache_dir)
    unlisted = (item.id for item in listing.skipped if item.reason == NOT_LISTED)
    root = os.path.abspath(str(config.data.path))
    entries = [
        *listing.entries,
        *(Entry(name, Source(f"{root}/{name}"), None) for name in unlisted),
    ]
    _check_files(entries, config)
    return entries


def _run_entries(run: str | Path, table: LabelTable, config: Config) -> list[Entry]:
    """List a run's own photos, each in the split that the run had it in."""
    index, theirs = runs_data(run, Config(project=config.project, session=config.session))
    if theirs.data.path and os.path.isdir(theirs.data.path):
        with writing(table.file):
            reading("the data", theirs.data.path)
    entries = [
        Entry(example.id, example.source, example.label_names, split, example.group)
        for split, examples in index.splits.items()
        for example in examples
    ]
    if index.multi_label or any(example.box for example in index.select("all")):
        raise InputError(f"{run}: {ONE_LABEL_EACH}")
    _check_files(entries, config)
    return entries


def _rows_of(entries: Sequence[Entry]) -> dict[str, Row]:
    has_splits = any(entry.split != "train" for entry in entries)
    rows = {}
    for entry in entries:
        (label,) = entry.labels or ("",)
        answer = Answer(label, "given" * bool(label), entry.group or "")
        row = Row(answer, entry.split * has_splits, "data" * bool(label))
        rows[photo_path(entry.source.path)] = row
    return rows


def _with_validation(
    rows: Mapping[str, Row], examples: Sequence[Example], config: Config
) -> dict[str, Row]:
    """Draw a validation split among the given labels, as `train` would.

    It would not once the table has a few random photos, and those alone would have to do.
    """
    given = {path: row for path, row in rows.items() if row.pick == "data" and row.answer.label}
    if any(row.split == "val" for row in given.values()):
        return {}
    classes = sorted({row.answer.label for row in given.values()})
    pool = [
        dataclasses.replace(e, labels=(classes.index(row.answer.label),), group=group or None)
        for e in examples
        if (row := given.get(e.id)) and row.split != "test"
        for group in [row.answer.group]
    ]
    try:
        _, val = hold_out(pool, config.data.val_fraction, config.train.seed)
    except InputError:  # They are too few.
        return {}
    return {example.id: given[example.id]._replace(split="val") for example in val}


def _usable(paths: Sequence[str], table: LabelTable, config: Config) -> DataIndex:
    if len(paths) > MOST_IMAGES:
        raise InputError(
            f"These are {len(paths):,} photos, and a review takes up to {MOST_IMAGES:,}. Choose "
            "some of them with --pattern."
        )
    listing = Listing([Entry(path, Source(path), None) for path in paths])
    data, cache_dir = config.data.model_copy(update={"good": None}), config.project.cache_dir
    (index,) = index_listings([(table.file, listing)], data, cache_dir, keeps_all=True)
    faults = some((f"{item.id}: {item.reason}" for item in index.skipped), 3)
    if not index.splits:
        raise InputError(f"There is no photo to review. Give a folder of them as --data. {faults}")
    if faults:
        _log.warning(
            "%s not shown: %s", counted(len(index.skipped), "file is", "files are"), faults
        )
    check_listable(index)
    return index


def gather_photos(
    table: LabelTable, run: str | Path | None, config: Config
) -> tuple[list[Photo], DataIndex]:
    """List the usable photos, and give the table the labels that they come with."""
    known = _rows_of(_data_entries(table, config)) if config.data.path else {}
    try:
        trained = _rows_of(_run_entries(run, table, config)) if run else {}
    except InputError as error:
        if not (known or table.rows):
            raise
        trained = {}
        _log.warning("The table will not have the run's own photos. %s", error)
    for path, row in trained.items():  # The run knows the splits, and the data the newest labels.
        newer = known.get(path, Row())
        known[path] = newer._replace(split=newer.split or row.split) if newer.pick else row
    given = {path: row for path, row in known.items() if row.pick}
    table.fall_back_on(given)
    index = _usable([*dict.fromkeys([*table.rows, *known])], table, config)

    examples = index.select("all")
    unlabelled = sum(table.rows.get(e.id, Row()).pick != "data" for e in examples)
    if unlabelled:
        table.fall_back_on(given | _with_validation(table.rows, examples, config))
    share, photos = min(RANDOM_SHARE, _MOST_RANDOM / max(unlabelled, 1)), []
    for example in examples:
        row = table.rows.get(example.id) or known.get(example.id, Row())
        # Of captured images, only some were drawn at random.
        is_drawn = int(example.digest[:8], 16) < share * 16**8 and row.split in ("", "train")
        record = read_record(example.source.path) if is_drawn else None
        pick = row.pick or ("random" if is_drawn and (not record or record.random) else "page")
        photos.append(
            Photo(example, row._replace(answer=Answer(group=row.answer.group), pick=pick))
        )
    return photos, index
