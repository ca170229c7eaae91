"""Finding class names for the labels of TFRecords, which are numbers, text, or both."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from estimator_cls.config.data import DataConfig
from estimator_cls.data.layout import some
from estimator_cls.data.listing import Entry, Listing
from estimator_cls.errors import InputError

__all__ = ["Pending", "name_labels"]


class Pending(NamedTuple):
    """An entry whose labels have not yet been turned into class names."""

    entry: Entry
    labels: Sequence[int | str]
    texts: Sequence[str]
    box_id: str = ""


def name_labels(
    pending: list[Pending], declared: Sequence[str] | None, config: DataConfig, listing: Listing
) -> None:
    """Fill in `listing`'s entries and classes. `declared` names the numbers from 0."""
    pending = _from_multi_hot(_without_placeholders(pending))
    names = _names_by_number(pending, declared, config)
    for entry, labels, texts, _ in pending:
        label_names = [
            names[label] if isinstance(label, int) else label for label in labels
        ] or texts
        unique = tuple(dict.fromkeys(name for name in label_names if name))
        listing.multi_label |= len(unique) > 1
        listing.entries.append(entry._replace(labels=unique))
    listing.forget_unlabelled_splits()
    listing.classes = list(declared or [names[number] for number in sorted(names)])
    listing.ordered = bool(listing.classes)
    if not declared and sorted(names) != list(range(len(names))):
        listing.layout.warnings.append(
            f"The records' labels ({some(map(str, sorted(names)), 12)}) skip some numbers from 0 "
            f"to {max(names)}. Class ids count only the labels in use, so go by class names."
        )


def _without_placeholders(pending: list[Pending]) -> list[Pending]:
    """Drop the labels of a split in which each is -1, as TensorFlow Datasets marks no label."""
    labelled = {record.entry.split for record in pending if list(record.labels) != [-1]}
    return [
        record if record.entry.split in labelled else Pending(record.entry, (), ())
        for record in pending
    ]


def _from_multi_hot(pending: list[Pending]) -> list[Pending]:
    """Turn multi-hot labels, which are equally long lists of 0 and 1, into class numbers."""
    lists = {tuple(record.labels) for record in pending if record.labels}
    lengths = {len(labels) for labels in lists}
    binary = all(set(labels) <= {0, 1} for labels in lists)
    if len(lengths) != 1 or lengths == {1} or not binary or lists == {(0, 1)}:
        return pending
    return [
        record._replace(labels=[number for number, mark in enumerate(record.labels) if mark])
        for record in pending
    ]


def _names_by_number(
    pending: list[Pending], declared: Sequence[str] | None, config: DataConfig
) -> dict[int, str]:
    count = len(declared) if declared else config.records.num_classes
    known = set(declared or ())
    texts: dict[int, str] = {}
    numbers: set[int] = set()
    for entry, labels, entry_texts, _ in pending:
        paired = entry_texts if len(entry_texts) == len(labels) else [""] * len(labels)
        for label, text in zip(labels, paired, strict=True):
            if not isinstance(label, int):
                continue
            if text not in known and (label < 0 or (count and label >= count)):
                span = f"0 to {count - 1}" if count else "0 and up"
                raise InputError(
                    f"The record {entry.id} has the label {label}, which is out of range: the "
                    f"classes are {span}. Correct it, data.class_names or data.records.num_classes."
                )
            numbers.add(label)
            if text and texts.setdefault(label, text) != text:
                raise InputError(
                    f"The label {label} is called both {texts[label]!r} and, in the record "
                    f"{entry.id}, {text!r}. Write all the records with one list of classes."
                )
    if declared:
        return {n: texts[n] if texts.get(n) in known else declared[n] for n in numbers}
    uses = Counter(texts.values())  # ImageNet calls two classes "crane".
    texts = {n: text if uses[text] == 1 else f"{text} ({n})" for n, text in texts.items()}
    return {number: texts.get(number, str(number)) for number in numbers}
