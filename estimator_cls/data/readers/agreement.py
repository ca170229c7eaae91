"""How a table's labels stand to the class folders that its images lie in."""

import os
import re
from collections.abc import Collection, Hashable

from estimator_cls.data.listing import Listing
from estimator_cls.data.readers.folders import labels_by_folder
from estimator_cls.data.readers.label_tables import file_of

__all__ = ["Agreement"]


class Agreement:
    """A comparison of two listings of one folder, by its tables and by its class folders."""

    def __init__(self, by_table: Listing, by_folders: Listing) -> None:
        self._by_table = by_table
        self._in_folders = {file_of(entry): entry for entry in by_folders.entries if entry.labels}
        self._folder_classes = sorted(by_folders.labels)
        pairs = ((entry, self._in_folders.get(file_of(entry))) for entry in by_table.entries)
        # Each image that both label: its entry from the table, and that from its folder.
        self._shared = [(listed, filed) for listed, filed in pairs if listed.labels and filed]
        self._renaming = {(listed.labels, filed.labels) for listed, filed in self._shared}

    @property
    def repeats_folders(self) -> bool:
        """Whether the table's labels are just its folders' names, or numbers for them."""
        return _is_one_to_one(self._renaming) and all(
            _letters(labels) in _letters(folder) for labels, folder in self._renaming
        )

    @property
    def adds_nothing(self) -> bool:
        """Whether the table gives each image of the folders what they give, and no more."""
        unshared = (e for e in self._by_table.entries if file_of(e) not in self._in_folders)
        return (
            len(self._shared) == len(self._in_folders)
            and all(
                (listed.split, listed.group, listed.box) == (filed.split, filed.group, None)
                for listed, filed in self._shared
            )
            and not any(entry.labels and os.path.isfile(entry.source.path) for entry in unshared)
        )

    def rival_classes(self, are_folders_trusted: bool) -> list[str]:
        """List the folders that may be the images' classes, though the table gives others."""
        entries = [entry for entry in self._by_table.entries if entry.labels]
        in_folder = labels_by_folder([entry.id for entry in entries])
        names = sorted({name for (name,) in in_folder.values()})
        if len(names) < 2:
            is_within_one_class = are_folders_trusted and self._shared
            return self._folder_classes if is_within_one_class and self._folder_classes[1:] else []
        # The folders may stand for the table's own classes, or for its splits.
        classes = {(entry.labels, in_folder.get(entry.id)) for entry in entries}
        splits = {(entry.split, in_folder.get(entry.id)) for entry in entries}
        return [] if _is_one_to_one(classes) or _is_one_to_one(splits) else names

    def complete_table(self) -> None:
        """Add to the table's listing the class folders that it leaves aside, unless they differ.

        A table that sorts the images into other splits is whole, for the splits that it has.
        """
        listing = self._by_table
        if self._shared and not self.repeats_folders:
            return
        labelled = {file_of(entry): entry.split for entry in listing.entries if entry.labels}
        keeps_splits = all(listed.split == filed.split for listed, filed in self._shared)
        whole_splits = set() if self._shared and keeps_splits else set(labelled.values())
        # A list without labels still gives its images their split.
        splits = {file_of(entry): entry.split for entry in listing.entries}
        added = {
            file: entry._replace(split=splits.get(file, entry.split))
            for file, entry in self._in_folders.items()
            if file not in labelled and splits.get(file, entry.split) not in whole_splits
        }
        folder_names = dict(self._renaming)
        listing.classes = [(folder_names.get((name,)) or [name])[0] for name in listing.classes]
        listing.entries = [
            entry._replace(labels=folder_names.get(entry.labels, entry.labels))
            for entry in listing.entries
            if file_of(entry) not in added
        ]
        if added:
            listing.entries += added.values()
            listing.layout.reasons.append("Class folders label the other images.")


def _is_one_to_one(pairs: Collection[tuple[Hashable, Hashable]]) -> bool:
    """Tell whether two ways of sorting some images differ only in their words."""
    return 0 < len(pairs) == len(dict(pairs)) == len({second for _, second in pairs})


def _letters(labels: tuple[str, ...] | None) -> str:
    return re.sub(r"[\W\d_]+", "", "".join(labels or ()).casefold())
