"""Writing an index as sharded TFRecords, in the `image/encoded` schema."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.sources import read_unconverted
from estimator_cls.data.tfrecord.example import serialize_example
from estimator_cls.data.tfrecord.framing import frame
from estimator_cls.data.tfrecord.metadata import Metadata, write_metadata
from estimator_cls.errors import InputError
from estimator_cls.support import atomic

__all__ = ["check_output", "write_records"]

_SHARD_BYTES = 128 * 2**20


def check_output(folder: Path) -> None:
    """Raise `InputError` unless `folder` is new or empty."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use. Remove it, or give --output a new or empty folder.")


def write_records(index: DataIndex, folder: Path, shards: int | None = None) -> Metadata:
    """Write `shards` files for each split, or by default one for every 128 MB or so."""
    check_output(folder)
    counts = {}
    with atomic.replacing(folder.resolve()) as temporary:
        temporary.mkdir()
        for split, examples in index.splits.items():
            if split == "train":  # Mixes the classes, for tools that read from front to back.
                examples = sorted(examples, key=lambda example: example.digest)
            total = min(shards or _shard_count(examples), len(examples))
            for number in range(total):
                name = f"{split}-{number:05d}-of-{total:05d}.tfrecord"
                start, stop = number * len(examples) // total, (number + 1) * len(examples) // total
                with (temporary / name).open("wb") as file:
                    file.writelines(frame(_serialize(example)) for example in examples[start:stop])
                counts[name] = stop - start
        metadata = Metadata(
            class_names=list(index.class_names),
            multi_label=index.multi_label,
            examples={split: len(examples) for split, examples in index.splits.items()},
            shards=counts,
        )
        write_metadata(temporary, metadata)
        index.write_skipped(temporary / "skipped.csv")
    return metadata


def _shard_count(examples: Sequence[Example]) -> int:
    sources = [example.source for example in examples]
    size = sum(
        source.length if source.length >= 0 else os.path.getsize(source.path) for source in sources
    )
    return max(math.ceil(size / _SHARD_BYTES), 1)


def _serialize(example: Example) -> bytes:
    # A box is written as its crop, so only a group can still tie it to its image's other boxes.
    group = example.group or (example.image_digest if example.box else None)
    return serialize_example(
        {
            "image/encoded": [read_unconverted(example)],
            "image/id": [example.id.encode()],
            "image/height": [example.height],
            "image/width": [example.width],
            "image/class/label": example.labels,
            "image/class/text": [name.encode() for name in example.label_names],
            "image/group": [group.encode(errors="backslashreplace")] if group else [],
        }
    )
