"""The reader for TFRecord files of `tf.train.Example`."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.data.index import Skipped, Source
from estimator_cls.data.layout import some
from estimator_cls.data.listing import IN_NO_SPLIT, Box, Entry, Listing, printable
from estimator_cls.data.readers.files import splits_of_files
from estimator_cls.data.readers.locating import locate
from estimator_cls.data.readers.record_labels import Pending, name_labels
from estimator_cls.data.readers.shard import Record, read_shard
from estimator_cls.data.tfrecord.metadata import read_metadata, read_tfds_names
from estimator_cls.errors import counted
from estimator_cls.support.urls import local, without_secrets

__all__ = ["read_records"]

_SHARD_NUMBER = re.compile(r"(.*)-\d+-of-(\d+)")


def read_records(
    files: Sequence[Path], root: Path, config: DataConfig, cache_dir: Path | None
) -> Listing:
    """List the examples in TFRecord `files`, which lie in `root` or in its split folders."""
    metadata = read_metadata(root)
    listing = Listing(multi_label=bool(metadata and metadata.multi_label))
    listing.layout.reasons = [f"TFRecords, in {counted(len(files), 'file')}."]
    listing.layout.warnings += _missing_shards(files)
    image_root = str(local(config.image_root or root).absolute())
    pending: list[Pending] = []
    keys: list[str] = []
    for path, split in splits_of_files(files, root).items():
        name = printable(path.relative_to(root).as_posix())
        if split is None:
            listing.skipped.append(Skipped(name, IN_NO_SPLIT, bad=False))
            continue
        shard = read_shard(path, config.records, cache_dir)
        keys = keys or shard.keys
        for number, record in enumerate(shard.records):
            place = f"{name}#{number}"
            if record.fault or not (record.offset or record.filename):
                reason = record.fault or "the record has no image"
                listing.skipped.append(Skipped(place, reason, at=len(pending), split=split))
                continue
            source = Source(shard.path, record.offset, record.length, config.records.raw_shape)
            if not record.offset:
                source = locate(record.filename, image_root).source
            record_id = without_secrets(record.id or record.filename or place)
            entry = Entry(record_id, source, (), split, record.group or None)
            pending += _examples_in(record, entry, config, listing, len(pending))
        expected = metadata.shards.get(name, 0) if metadata else 0
        reason = "damaged record: it is missing from its file"
        listing.skipped += [
            Skipped(f"{name}#{number}", reason, at=len(pending), split=split)
            for number in range(len(shard.records), expected)
        ]

    declared = metadata.class_names if metadata else config.class_names
    if not declared:
        declared = read_tfds_names(root, config.records)
        if declared:
            listing.optional_classes = True
    name_labels(_with_distinct_box_ids(pending), declared, config, listing)
    listing.remedy = _remedy(listing, keys, config)
    return listing


def _examples_in(
    record: Record, entry: Entry, config: DataConfig, listing: Listing, position: int
) -> list[Pending]:
    if not config.boxes:
        if record.labels or record.texts:
            return [Pending(entry, record.labels, record.texts)]
        return [Pending(entry, record.box_labels, record.box_texts)]
    if not record.box_corners:
        listing.skipped.append(Skipped(entry.id, "no box", bad=False))
        return []
    per_box = (record.box_labels, record.box_texts, record.box_ids)
    if any(box_values and len(box_values) != len(record.box_corners) for box_values in per_box):
        reason = "damaged record: its box lists differ in length"
        listing.skipped.append(Skipped(entry.id, reason, at=position, split=entry.split))
        return []
    examples = []
    for at, (xmin, ymin, xmax, ymax) in enumerate(record.box_corners):
        box_id = record.box_ids[at] if record.box_ids else ""
        boxed = entry._replace(id=f"{entry.id}#{box_id or at + 1}", box=Box(xmin, ymin, xmax, ymax))
        labels, texts = record.box_labels[at : at + 1], record.box_texts[at : at + 1]
        if not (labels or texts):
            labels, texts = record.labels, record.texts
        examples.append(Pending(boxed, labels, texts, box_id))
    return examples


def _with_distinct_box_ids(pending: list[Pending]) -> list[Pending]:
    """Name each box by its own id, unless those ids start again with each image."""
    uses = Counter(record.box_id for record in pending)
    if "" in uses or len(uses) < len(pending):
        return pending
    return [record._replace(entry=record.entry._replace(id=record.box_id)) for record in pending]


def _remedy(listing: Listing, keys: list[str], config: DataConfig) -> str:
    if keys and not any(entry.labels for entry in listing.entries):
        return (
            f"The first record has the keys {some(keys, 20)}. "
            "Name the right ones in data.records.image_key and data.records.label_key."
        )
    lengths = {entry.source.length for entry in listing.entries}
    length = lengths.pop() if len(lengths) == 1 else 0
    if config.records.raw_shape is None and length > 0:
        return (
            f"Every image has {length} bytes. If those are raw pixels, pass their shape: "
            "--set 'data.records.raw_shape=[height,width,channels]'."
        )
    return ""


def _missing_shards(files: Sequence[Path]) -> list[str]:
    matches = (_SHARD_NUMBER.match(path.name) for path in files)
    found = Counter((match[1], int(match[2])) for match in matches if match)
    return [
        f"Only {count} of the {total} shards of {printable(stem)} are there."
        for (stem, total), count in found.items()
        if count < total
    ]
