"""A data set's photos as a tree of folders, and which of those folders are splits."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from estimator_cls.data.index import split_named
from estimator_cls.data.readers.files import only_store, split_in_name, without_split_words

__all__ = ["Folder", "Tree"]


@dataclass
class Folder:
    """A folder that holds photos, itself or further down."""

    name: str
    path: str
    """From the top of the data, with a slash at the end. The top's own is empty."""
    folders: dict[str, "Folder"] = field(default_factory=dict)
    own_photos: int = 0
    photos: int = 0
    """Its own photos and those further down."""
    split: str | None = None
    """The split that the folder stands for, if it is a split folder."""


class Tree:
    """The folders of some photos, given by their relative paths. It never looks at the disk."""

    def __init__(self, paths: Iterable[str]) -> None:
        counts: dict[str, int] = defaultdict(int)
        for path in paths:
            counts[path.rpartition("/")[0]] += 1
        self.top = Folder("", "")
        for path, count in counts.items():
            folder = self.top
            folder.photos += count
            for name in filter(None, path.split("/")):
                folder = folder.folders.setdefault(name, Folder(name, f"{folder.path}{name}/"))
                folder.photos += count
            folder.own_photos += count
        _mark_splits(self.top, is_in_split=False)

    def folders(self) -> Iterator[Folder]:
        """Yield every folder, each before those in it."""
        pending = [self.top]
        for folder in pending:
            pending += folder.folders.values()
            yield folder

    def split_of(self, path: str, class_depth: int | None = None) -> str | None:
        """Find the split whose folder holds a file. The folder at `class_depth` is no split."""
        folder, split = self.top, None
        for depth, name in enumerate(path.split("/")[:-1]):
            if name not in folder.folders:
                break
            folder = folder.folders[name]
            if folder.split and depth != class_depth:
                split = folder.split
        return split


def _mark_splits(parent: Folder, is_in_split: bool) -> None:
    splits = _split_folders(parent)
    # Inside a split, a lone `train` is a class or a wrapper.
    if not is_in_split or len(set(splits.values())) > 1:
        for name, split in splits.items():
            parent.folders[name].split = split
    for folder in parent.folders.values():
        _mark_splits(folder, is_in_split or bool(folder.split))


def _split_folders(parent: Folder) -> dict[str, str]:
    """Return the split of each subfolder that stands for one.

    A folder such as `test` that holds nothing but photos may be a class, and `train` is a vehicle.
    """
    named = {name: split_named(name) for name in parent.folders}
    splits = {name: split for name, split in named.items() if split} | _loosely_named(parent)
    if [*splits.values()] == ["train"] and len(named) > 1:
        inner = parent.folders[next(iter(splits))].folders
        return splits if len(inner) > 1 and not only_store(inner) else {}
    holds_folders = any(parent.folders[name].folders for name in splits)
    has_company = len(splits) > 1 and "train" in splits.values()
    return splits if holds_folders or has_company or len(splits) == len(named) else {}


def _loosely_named(parent: Folder) -> dict[str, str]:
    """Find split folders with more in their names, such as `seg_test` or `val2017`.

    Each must match a training folder in the rest of its name, or in the folders that it holds.
    """
    guesses = {name: split_in_name(name) for name in parent.folders}
    training = next((name for name, split in guesses.items() if split == "train"), None)
    if training is None:
        return {}

    def rest(name: str) -> str:
        return re.sub(r"[\W\d_]+", "", without_split_words(name))

    classes = parent.folders[training].folders.keys()
    splits = {
        name: split
        for name, split in guesses.items()
        if split
        and (rest(name) == rest(training) or len(classes & parent.folders[name].folders.keys()) > 1)
    }
    # In `cat_train`, `cat_test` and `dog_train`, the rest of the name is the class.
    training_count = list(guesses.values()).count("train")
    has_all_training = list(splits.values()).count("train") == training_count
    return splits if has_all_training and len(set(splits.values())) > 1 else {}
