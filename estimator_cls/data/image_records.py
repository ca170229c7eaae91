"""Which images a model has learnt from, and on which side of its run's split each one lay.

An image is known by a short hash of its file's content, from which no picture can be made.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from estimator_cls.data.index import Example
from estimator_cls.errors import InputError
from estimator_cls.runs import upgrade
from estimator_cls.runs.edge_files import Description
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import TRAINED_ON_FILE
from estimator_cls.runs.model_paths import StoredModel
from estimator_cls.support.records import RecordFormat

__all__ = [
    "Seen",
    "content_hash",
    "example_mark",
    "has_records",
    "read_sides",
    "seen_by",
    "write_hashes",
]

# A relabelled image is looked for under each class's mark, which with more would take too long.
_MOST_TRIED_CLASSES = 100


class Seen(NamedTuple):
    """The content hashes of the images that have shaped a model, and so cannot test it."""

    trained: set[str]
    # They chose its step, its temperature and its thresholds.
    validated: set[str]


def content_hash(example: Example) -> str:
    """Identify the whole image, whatever its path, label or box. A copy has its original's."""
    return (example.copy_of or example.image_digest or example.digest)[:12]


def example_mark(split: str, digest: str, labels: tuple[int, ...], copy: int = 1) -> str:
    """Hash an example's split, content and labels, as a run's `examples.json` lists it."""
    return hashlib.sha256(f"{split} {digest} {labels} {copy}".encode()).hexdigest()[:16]


def _format_of(*names: str) -> RecordFormat[list[set[str]]]:
    """Describe a file that has some named lists of hashes."""
    return RecordFormat(
        lambda fields: [set(fields[name]) for name in names], 2, {1: upgrade.image_lists_from_1}
    )


def write_hashes(path: Path, lists: Mapping[str, Iterable[str]]) -> None:
    """Write some named lists of content hashes."""
    fields = {name: sorted(set(hashes)) for name, hashes in lists.items()}
    _format_of(*fields).write(path, fields)


def _read(path: Path, *names: str) -> list[set[str]]:
    remedy = "Restore it from a copy, or train again."
    lists = _format_of(*names).read(path, remedy)
    if lists is None:
        raise InputError(f"{path} is missing. {remedy}")
    return lists


def has_records(run: RunFolder) -> bool:
    """Whether the run's lists of its sides and of what it learnt from are there and sound."""
    try:
        return bool(_read(run.split_file, "train", "val") and _read(run.trained_on_file, "images"))
    except InputError:
        return False


def _marked(run: RunFolder, split: str, examples: Sequence[Example]) -> set[str]:
    """Find the examples that were in a split of a run that has only its `examples.json`."""
    (marks,), names = _read(run.examples_file, "ids"), run.read_labels()
    numbers = {name: number for number, name in enumerate(names)}
    others = [(number,) for number in range(len(names)) if len(names) <= _MOST_TRIED_CLASSES]

    def listed(example: Example) -> bool:
        label_numbers = tuple(
            sorted(numbers[name] for name in example.label_names if name in numbers)
        )
        return any(
            example_mark(split, example.digest, one) in marks for one in (label_numbers, *others)
        )

    return {content_hash(example) for example in examples if listed(example)}


def read_sides(run: RunFolder, examples: Sequence[Example]) -> dict[str, str]:
    """Say by content hash whether a run had an image in `train` or in `val`, if at all."""
    if run.split_file.exists():
        train, val = _read(run.split_file, "train", "val")
    else:
        train, val = (_marked(run, split, examples) for split in ("train", "val"))
    return dict.fromkeys(val, "val") | dict.fromkeys(train, "train")


def seen_by(model: StoredModel, examples: Sequence[Example]) -> Seen | None:
    """Hash the images that have shaped a model, or return None if nothing records them.

    For a run that has only its `examples.json`, they are just those among `examples`.
    """
    run, seen = model.run, None
    if model.kind == "edge_file":
        carried = model.manifest()
        if isinstance(carried, Description) and carried.trained_on is not None:
            seen = Seen(set(carried.trained_on.split()), set(carried.validated_on.split()))
    for file in (model.path / TRAINED_ON_FILE, *([run.trained_on_file] if run else [])):
        if not seen and file.exists():
            seen = Seen(*_read(file, "images", "validated"))
    if run and run.examples_file.exists() and not (seen and seen.validated):
        # A list of format 1 lacks the validation images, which the run still has.
        sides = read_sides(run, examples)
        train, val = ({h for h, side in sides.items() if side == name} for name in ("train", "val"))
        return Seen(seen.trained if seen else train, val)
    return seen
