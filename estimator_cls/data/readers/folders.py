"""Labels in paths: reading them by a pattern, and proposing the patterns that fit a tree."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from estimator_cls.config.loading import Settings
from estimator_cls.data.index import Skipped, split_named
from estimator_cls.data.layout import some
from estimator_cls.data.listing import Listing, printable
from estimator_cls.data.readers.files import (
    is_document,
    is_project_folder,
    is_store,
    only_store,
    split_in_name,
)
from estimator_cls.data.readers.inventory import Inventory
from estimator_cls.data.readers.pattern import OUTSIDE_PATTERN, Fields, Patterns, escaped
from estimator_cls.data.readers.tree import Folder, Tree
from estimator_cls.data.unread_formats import holds_pictures

__all__ = [
    "class_patterns",
    "folder_doubts",
    "labelled_by_names",
    "labels_by_folder",
    "path_offers",
    "read_by_patterns",
    "read_class_folders",
]

_CLASS_FOLDER = "{label}/**"
_NO_FIELDS = Fields(None, None, None, None)
_MONTH_OR_YEAR = re.compile(
    r"(19|20)\d\d|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(tember)?|oct(ober)?|nov(ember)?|dec(ember)?",
    re.IGNORECASE,
)
_CODE = (".py", ".ipynb", ".js", ".html", ".css", ".c", ".cpp", ".h", ".m", ".sh", ".tex", ".rst")
_MOST_OFFERS, _MOST_FIELDS = 3, 12


def read_by_patterns(
    files: Inventory, texts: Sequence[str], *, are_inferred: bool = False
) -> Listing:
    """List the photos with the labels that some patterns find in their paths.

    A photo that none matches is left out or, if the patterns `are_inferred`, has no label.
    """
    patterns, listing = Patterns(texts), Listing()

    def add(path: str) -> None:
        fields = patterns.match(path) or _NO_FIELDS
        if fields is _NO_FIELDS and not are_inferred:
            listing.skipped.append(Skipped(printable(path), OUTSIDE_PATTERN, bad=False))
            return
        split = fields.split or files.tree.split_of(path, fields.class_depth)
        entry = files.entry(path, (fields.label,) if fields.label else None, split)
        listing.entries.append(entry._replace(group=fields.group))

    for photo in files.selected if are_inferred else files.photos:
        add(photo)

    # A class that is empty, or in a format that is not read, must not vanish in silence.
    classes = listing.labels
    for path in files.empty_folders:
        fields = patterns.match(path)
        if fields and fields.label and fields.class_depth == path.count("/") - 1:
            classes.add(fields.label)
    for path in (*files.others, *files.documents):
        label = (patterns.match(path) or _NO_FIELDS).label
        if label and files.is_beside_its_photo(path):
            listing.skipped.append(Skipped(printable(path), "a photo's companion file", bad=False))
        elif label in classes and is_document(path):
            listing.skipped.append(Skipped(printable(path), "a document", bad=False))
        elif label in classes or (label and holds_pictures(path)):
            add(path)  # The scan will say what it is.
    listing.classes = sorted(classes)
    listing.layout.reasons = [f"Labels by the pattern {' or '.join(texts)}."]
    files.note_masks(listing)
    return listing


def read_class_folders(files: Inventory, patterns: Sequence[str]) -> Listing:
    """List the photos by the `class_patterns` of their tree."""
    if not patterns:
        return files.unlabelled()
    listing = read_by_patterns(files, patterns, are_inferred=True)
    listing.layout.reasons = [f"A folder for each class: {' and '.join(patterns)}."]
    return listing


def labels_by_folder(paths: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Label some images by their class folders, as if no other files were there."""
    relative = {path: path.lstrip("/") for path in paths}
    patterns = Patterns(class_patterns(Tree(relative.values())))
    fields = {path: patterns.match(relative[path]) for path in paths}
    labels = {path: found.label for path, found in fields.items() if found and found.label}
    return {} if only_store({*labels.values()}) else {p: (name,) for p, name in labels.items()}


def labelled_by_names(listing: Listing) -> Listing:
    """Label each image with the part of its file's name before the number."""
    labels = (_label_in_name(entry.id) for entry in listing.entries)
    listing.entries = [
        entry._replace(labels=(label,) if label else None)
        for entry, label in zip(listing.entries, labels, strict=True)
    ]
    listing.remedy, listing.layout.reasons = "", ["The class starts each file's name."]
    return listing


def _label_in_name(path: str) -> str:
    """Return the part of a file's name before its number, such as `cat` in `cat.12.jpg`."""
    return re.sub(r"[\W_]*\d+\)?$", "", posixpath.splitext(posixpath.basename(path))[0])


def _class_homes(
    folder: Folder, known_classes: Collection[str] = (), is_in_split: bool = False
) -> list[Folder]:
    """Find the folders whose subfolders are the classes: one, or one for each split."""
    inner = list(folder.folders.values())
    if splits := [child for child in inner if child.split]:
        return [home for split in splits for home in _class_homes(split, known_classes, True)]
    if len(inner) == 1 and inner[0].name not in known_classes:
        only = inner[0]
        # A split may well have one class, whose photos lie in folders.
        only_wraps = _is_mostly_nested(only) and not is_in_split
        if only_wraps or is_store(only.name) or only.name == folder.name:
            return _class_homes(only, known_classes, is_in_split)
    return [folder] if inner else []


def _is_mostly_nested(folder: Folder) -> bool:
    return 4 * folder.own_photos <= folder.photos


def class_patterns(
    tree: Tree, known_classes: Collection[str] = (), start: Folder | None = None
) -> list[str]:
    """Write the patterns that take a tree's first choice of folders for its classes."""
    homes = [home.path for home in _class_homes(start or tree.top, known_classes)]
    parent = start or tree.top
    while len(parent.folders) == 1 and not any(child.split for child in parent.folders.values()):
        (parent,) = parent.folders.values()
    rests = {home.removeprefix(parent.path).partition("/")[2] for home in homes}
    are_all_splits = all(child.split for child in parent.folders.values())
    if are_all_splits and len(homes) == len(parent.folders) and len(rests) == 1:
        return [f"{escaped(parent.path)}{{split}}/{escaped(rests.pop())}{_CLASS_FOLDER}"]
    return [escaped(home) + _CLASS_FOLDER for home in homes]


def _inner_classes(folder: Folder) -> set[str]:
    """Find the folders inside a class folder that might be the real classes."""
    homes = _class_homes(folder) if _is_mostly_nested(folder) else []
    names = {name for home in homes for name in home.folders}
    are_single_photos = len(names) > max(10, folder.photos / 2)
    if len(names) < 2 or are_single_photos or only_store(names):
        return set()
    return set() if all(map(_MONTH_OR_YEAR.fullmatch, names)) else names


def _doubted_classes(files: Inventory, homes: Sequence[Folder]) -> dict[str, str]:
    """Say of each class folder that does not look like one, by its name, why not."""
    code = Counter(
        path[: slash.end()]
        for path in (*files.documents, *files.others)
        if path.lower().endswith(_CODE)
        for slash in re.finditer("/", path)
    )
    doubts: dict[str, str] = {}
    for folder in (folder for home in homes for folder in home.folders.values()):
        shown = repr(printable(folder.path[:-1]))
        if inner := sorted(map(printable, _inner_classes(folder))):
            doubt = f"{shown} holds the folders {some(inner, 3)}, which may be the classes."
        elif is_project_folder(folder.name) or code[folder.path] >= folder.photos:
            doubt = f"{shown} may be a part of a project, and not a class."
        else:
            continue
        doubts.setdefault(folder.name, doubt)
    return doubts


def folder_doubts(files: Inventory, known_classes: Collection[str]) -> list[str]:
    """Say what speaks against taking the first choice of folders for the classes."""
    tree = files.selected_tree
    homes = _class_homes(tree.top, known_classes)
    names = sorted({name for home in homes for name in home.folders} - set(known_classes))
    shown = some(map(printable, names), 3)
    splits = set(map(split_in_name, names))
    if len(names) > 1 and only_store(names):
        return [f"The folders {shown} seem to store the images, and not to be their classes."]
    if None not in splits and len(splits) > 1:
        return [f"The folders {shown} look like splits, and not like classes."]
    if _are_numbered(names) and _names_cut_across_folders(files.selected):
        return [f"The folders {shown} may be batches, with the classes in the files' names."]
    doubted = _doubted_classes(files, homes)
    doubts = [doubted[name] for name in names if name in doubted]
    for parent, split in _lone_splits(tree, homes):
        others = sorted(map(printable, parent.folders.keys() - {split.name}))
        doubts.append(
            f"{printable(split.path[:-1])!r} may be a split, or a class beside {some(others, 3)}."
        )
    return doubts


def _are_numbered(names: Collection[str]) -> bool:
    """Tell whether some folders' names are one word with a number, as `line1` and `line2` are."""
    stems = {re.sub(r"\d+", "0", name) for name in names}
    return len(names) > len(stems) == 1 and any(map(str.isalpha, stems.pop()))


def _names_cut_across_folders(photos: Sequence[str]) -> bool:
    """Tell whether the files' names start with a few words, which their folders do not follow."""
    labels = [_label_in_name(photo) for photo in photos]
    pairs = set(zip(map(posixpath.dirname, photos), labels, strict=True))
    return all(labels) and _may_be_classes(labels) and len(pairs) >= 2 * len(dict(pairs))


def _lone_splits(tree: Tree, homes: Sequence[Folder]) -> Iterator[tuple[Folder, Folder]]:
    """Yield, with its parent, each split folder above the classes whose siblings are no splits."""
    for parent in tree.folders():
        splits = [child for child in parent.folders.values() if child.split]
        is_lone = len(splits) == 1 < len(parent.folders)
        if is_lone and any(home.path.startswith(parent.path) for home in homes):
            yield parent, splits[0]


def path_offers(files: Inventory) -> Iterator[Settings]:
    """Propose the other ways in which the paths might give labels. None is taken unasked."""
    tree = files.tree
    homes, first_choice = _class_homes(tree.top), class_patterns(tree)
    doubted = _doubted_classes(files, homes)
    names = {name for home in homes for name in home.folders}
    options: list[list[str]] = []
    branching = [
        folder
        for folder in tree.folders()
        if len(folder.folders) > 1 and not tree.split_of(folder.path) and folder is not tree.top
    ]
    for folder in sorted(branching, key=lambda folder: -folder.photos)[:_MOST_OFFERS]:
        options.append(class_patterns(tree, start=folder))
    inner = [_inner_classes(folder) for folder in homes[0].folders.values()] if homes else []
    if inner and all(inner):
        # Folders whose names recur in every class are no objects.
        endings = [*["{label}/{group}/**"] * (not set.intersection(*inner)), "*/{label}/**"]
        options += [
            [text.removesuffix(_CLASS_FOLDER) + end for text in first_choice] for end in endings
        ]
        options.append(["**/{label}/*"])
    options += [[escaped(parent.path) + _CLASS_FOLDER] for parent, _ in _lone_splits(tree, homes)]
    name_no_classes = len(names) < 2 or only_store(names) or all(map(split_in_name, names))
    if (name_no_classes or _are_numbered(names)) and not any(inner):
        stems = [posixpath.splitext(posixpath.basename(photo))[0] for photo in files.photos]
        options += [[f"**/{name}.*"] for name in _field_patterns(stems)]
        if not only_store(names):
            folders = [photo.rpartition("/")[0].rpartition("/")[2] for photo in files.photos]
            options += [[f"**/{name}/*"] for name in _field_patterns(folders)]
        labels = [label for label in map(_label_in_name, stems) if label]
        if 2 * len(labels) > len(stems) and _may_be_classes(labels):
            yield {"data.labels_from": "file_names"}
    if doubted and len(names - doubted.keys()) > 1:
        yield {"data.labels_from": "folders", "data.no_label": sorted(doubted)}
    yield from ({"data.pattern": texts} for texts in options if texts)


def _may_be_classes(values: Sequence[str]) -> bool:
    distinct = set(values)
    return 1 < len(distinct) <= len(values) / 2 and not all(map(split_named, distinct))


def _field_patterns(names: Sequence[str]) -> list[str]:
    """Write a pattern for each field that may be a label, in names such as `20_1_0`."""
    patterns = []
    for separator in "_-. ":
        rows = [name.split(separator) for name in names]
        width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
        if not 1 < width <= _MOST_FIELDS or count < 0.9 * len(rows):
            continue
        columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
        blank = ["{split}" if all(map(split_named, set(column))) else "{_}" for column in columns]
        # The fields with the fewest values come first.
        for at in sorted(range(width), key=lambda at: len(set(columns[at]))):
            if _may_be_classes(columns[at]):
                patterns.append(separator.join([*blank[:at], "{label}", *blank[at + 1 :]]))
    return patterns[: _MOST_OFFERS + 1]
