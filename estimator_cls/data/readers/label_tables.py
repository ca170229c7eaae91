"""Finding the tables of labels in a folder, and choosing between them and its class folders."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.data.index import Skipped, split_named
from estimator_cls.data.layout import some
from estimator_cls.data.listing import Entry, Listing, printable
from estimator_cls.data.readers.columns import MissingColumnError, UnclearColumnError
from estimator_cls.data.readers.files import children, is_image_name, split_in_name, words
from estimator_cls.data.readers.locating import Finder
from estimator_cls.data.readers.table_files import ReadTable, parse_file, read_table
from estimator_cls.errors import InputError, counted
from estimator_cls.support.urls import local

__all__ = ["NOT_LISTED", "is_table_name", "read_lone_table", "read_tables"]

NOT_LISTED = "in no table"
# A file of these kinds is meant as a table, so its faults are reported.
_MANIFESTS = (".csv", ".tsv", ".jsonl", ".ndjson")
_MAYBE_TABLES = (".txt", ".lst", ".json", ".xml", ".manifest", ".parquet")
_NO_LABELS = re.compile(r"licen[cs]e|readme|credits|submission|predictions", re.IGNORECASE)
# Facts of a photo that are not its class, though they may be the only other column.
_METADATA = {
    *("license", "licence", "author", "photographer", "credit", "source", "url", "camera", "date"),
    *("width", "height", "size", "caption", "text", "description", "note", "notes", "comment"),
}
_TABLE_FOLDER = re.compile(r"meta|annot|label|list|split|sets|csv", re.IGNORECASE)
# A folder with more has a file for each image.
_MOST_TABLES = 40
_SAMPLE_BYTES, _SAMPLE_ROWS = 2**13, 50


def is_table_name(name: str) -> bool:
    """Tell whether a file may be a table of labels, going by its name."""
    return name.lower().endswith((*_MANIFESTS, *_MAYBE_TABLES)) and not _NO_LABELS.search(name)


def read_lone_table(path: Path, config: DataConfig) -> Listing:
    """List the images of a table that was given by name."""
    root = local(config.image_root).absolute() if config.image_root else path.parent
    finder = Finder(root)
    if not config.image_root and _TABLE_FOLDER.search(root.name) and not finder.images:
        finder = Finder(root.parent)
    listing = read_table(path, config, finder).listing
    listing.layout.reasons = [f"A table of labels, {printable(path.name)}."]
    if not listing.labels and config.manifest.label_column is None:
        _label_by_folder(listing)
    return listing


def _candidates(folder: Path, depth: int = 0) -> Iterator[Path]:
    """Yield what may be a table: at the top, in a subfolder, or deeper in a folder of tables."""
    folders, files = children(folder)
    stems = {name.rpartition(".")[0] for name in files if is_image_name(name)}
    names = [name for name in files if is_table_name(name)]
    names = [name for name in names if name.rpartition(".")[0] not in stems or _is_manifest(name)]
    names = [name for name in names if not is_image_name(name.rpartition(".")[0])]
    few = names if len(names) <= _MOST_TABLES else filter(_is_manifest, names)
    yield from filter(Path.is_file, (folder / name for name in few))
    if depth == 0 or (depth == 1 and _TABLE_FOLDER.search(folder.name)):
        for name in folders:
            yield from _candidates(folder / name, depth + 1)


def _is_manifest(name: str) -> bool:
    return name.lower().endswith(_MANIFESTS)


def _split_of(path: Path, root: Path) -> str | None:
    """Find the split in a table's name or in its folder's. `trainval` stays as it is."""
    if "trainval" in "".join(words(path.stem)):
        return "trainval"
    lists = (split_named(word.removesuffix("list")) for word in words(path.stem))
    folders = path.relative_to(root).parts[:-1]
    return split_in_name(path.stem) or next(
        filter(None, [*lists, *map(split_named, folders)]), None
    )


def _names_images(path: Path, config: DataConfig, finder: Finder) -> bool:
    """Tell whether most of a table's first rows name an image that is there."""
    start_only = path.suffix.lower() in (".txt", ".lst")
    rows = parse_file(path, config, _SAMPLE_BYTES if start_only else -1)[0].rows[:_SAMPLE_ROWS]
    images = {
        next((cell for cell in row.cells if isinstance(cell, str) and finder.knows(cell)), None)
        for row in rows
    }
    named = sum(any(isinstance(c, str) and finder.knows(c) for c in row.cells) for row in rows)
    return 2 * named >= len(rows) and len(images - {None}) >= min(2, len(rows))


def _read_one(
    path: Path, config: DataConfig, finder: Finder, named: str | None, default: str
) -> ReadTable:
    """Read one of a folder's tables, whose name may give its split."""
    split = (named or default).replace("trainval", "train")
    try:
        return read_table(path, config, finder, split)
    except MissingColumnError as error:
        # The settings are for the table of labels, and not for a split's list of images.
        if not named or (named != "test" and len(parse_file(path, config)[0].header) > 1):
            raise
        unset: dict[str, str | None] = {error.key: None}
        if error.key in ("label_column", "class_columns"):
            unset["label_column"] = "none"
        config = config.model_copy(update={"manifest": config.manifest.model_copy(update=unset)})
        table = _read_one(path, config, finder, named, default)
        table.listing.layout.notes.append(str(error))
        return table


def read_tables(
    root: Path,
    config: DataConfig,
    by_folders: Callable[[], Listing | None],
    *,
    skip: Sequence[str] = (),
    split: str = "train",
) -> Listing | None:
    """List a folder by its tables, or return None if it has none.

    `by_folders` lists it by its class folders, or gives None if its folders are no classes. That
    listing is returned if the tables add nothing to it. Tables in `skip` folders are not read.
    """
    paths = [p for p in _candidates(root) if p.relative_to(root).parts[0] not in skip]
    if config.labels_from == "folders":
        paths = [path for path in paths if path.parent == root and _is_manifest(path.name)]
    if not paths:
        return None
    finder = Finder(local(config.image_root).absolute() if config.image_root else root)
    tables, faults = [], {}
    for path in paths:
        try:
            if _names_images(path, config, finder):
                tables.append(_read_one(path, config, finder, _split_of(path, root), split))
        except InputError as error:
            is_meant = _is_manifest(path.name) or isinstance(error, UnclearColumnError)
            with contextlib.suppress(InputError):
                is_meant = is_meant or _names_images(path, config, finder)
            if is_meant:
                faults[path] = error
    if not (tables or faults or any(_is_manifest(path.name) for path in paths)):
        return None

    folders = by_folders()
    try:
        listing, used = (
            _combined(tables, faults, root, split, config) if tables or faults else (None, [])
        )
    except InputError as error:
        if folders is None:
            raise
        # A list in a class folder is that class's own, such as its boxes.
        if any(
            path.parent.name not in folders.classes or _is_manifest(path.name)
            for path in faults or paths
        ):
            folders.layout.warnings.append(
                f"Labels come from the folders, as no table was used. {error}"
            )
        return folders
    if listing is None:
        manifests = [path for path in paths if _is_manifest(path.name) and path.parent == root]
        # Its images are elsewhere, which the scan will say.
        return folders or (read_lone_table(manifests[0], config) if manifests else None)
    if not listing.labels:
        _label_by_folder(listing, folders)
    objection = _why_folders_win(listing, used, folders, config) if folders else None
    if folders and objection is not None:
        if objection:
            folders.layout.warnings.append(
                f"Labels come from the folders, as {objection}. To use that table, pass --data "
                f"{used[0].path}."
            )
        return folders
    _describe(listing, used, [candidate.path for candidate in tables] + list(faults), root, folders)
    listed = {os.path.normpath(entry.source.path) for entry in listing.entries}
    listing.skipped += [
        Skipped(printable(image), NOT_LISTED, bad=False)
        for image in (finder.images if finder.root == root else ())
        if f"{root}/{image}" not in listed
    ]
    return listing


def _combined(
    tables: list[ReadTable],
    faults: dict[Path, InputError],
    root: Path,
    default: str,
    config: DataConfig,
) -> tuple[Listing, list[ReadTable]]:
    """Join the tables that belong together. Return their listing, and the tables used."""
    named = {candidate.path: _split_of(candidate.path, root) for candidate in tables}
    labelled = [candidate for candidate in tables if candidate.listing.labels]
    of_splits = [candidate for candidate in tables if named[candidate.path]]
    # A table that failed may have been the one that matters.
    for path, error in faults.items():
        if not labelled or (_split_of(path, root) not in named.values() and _split_of(path, root)):
            raise error
    if not labelled or any(named[candidate.path] for candidate in labelled):
        chosen = of_splits or tables
    else:
        chosen = labelled
    chosen.sort(
        key=lambda candidate: (named[candidate.path] == "trainval", -len(candidate.listing.labels))
    )
    used: list[ReadTable] = []
    seen: dict[str, tuple[Entry, ReadTable]] = {}
    for candidate in chosen:
        entries = candidate.listing.entries
        before = [(entry, *seen[entry.id]) for entry in entries if entry.id in seen]
        if named[candidate.path] == "trainval" or all(
            _adds_nothing(new, old) for new, old, _ in before
        ):
            candidate.listing.entries = [entry for entry in entries if entry.id not in seen]
        elif any(new.split == old.split for new, old, _ in before) or not candidate.listing.labels:
            pair = some(str(table.path.relative_to(root)) for table in (before[0][2], candidate))
            raise InputError(
                f"{root} holds several manifests that disagree: {pair}. Pass one, as in --data "
                f"{before[0][2].path}."
            )
        if candidate.listing.entries or not entries:
            used.append(candidate)
            seen |= {entry.id: (entry, candidate) for entry in candidate.listing.entries}
    listing = Listing.joined([candidate.listing for candidate in used])
    if (
        chosen is labelled
        and not config.labels_from
        and all(candidate.columns.split is None for candidate in used)
    ):
        # A table that has every image, and more columns, is not just one split's list.
        lists = [
            candidate
            for candidate in of_splits
            if candidate.columns.split is not None
            or len(candidate.table.header) == 1
            or len(candidate.table.rows) < len(listing.entries)
        ]
        lists.sort(key=lambda candidate: named[candidate.path] != "trainval")
        listing = _with_splits(listing, lists, default)
        used += lists
    return listing, used


def _adds_nothing(new: Entry, old: Entry) -> bool:
    return new.split == old.split and {*(new.labels or ())} <= {*(old.labels or ())}


def _with_splits(listing: Listing, lists: Sequence[ReadTable], default: str) -> Listing:
    """Assign splits to a table's images, from the split `lists` or else from their folders."""
    splits = {entry.id: entry.split for candidate in lists for entry in candidate.listing.entries}
    if not splits:
        tops = {entry.id: split_named(entry.id.partition("/")[0]) for entry in listing.entries}
        if "train" in tops.values() and len({*tops.values()}) > 1:
            splits = {name: split for name, split in tops.items() if split}
    listing.entries = [
        entry._replace(split=splits.get(entry.id, default)) for entry in listing.entries
    ]
    return listing


def _label_by_folder(listing: Listing, folders: Listing | None = None) -> None:
    """Label a table's bare paths from `folders`, or else by the first folder level that varies."""
    if folders:
        known = {entry.source.path: entry.labels for entry in folders.entries}
        labels = [known.get(os.path.normpath(entry.source.path)) for entry in listing.entries]
    else:
        paths = [entry.id.split("/")[:-1] for entry in listing.entries]
        paths = [[name for name in path if not split_in_name(name)] for path in paths]
        depth = sum(
            1 for _ in itertools.takewhile(lambda n: len({*n}) == 1, zip(*paths, strict=False))
        )
        labels = [tuple(path[depth : depth + 1]) or None for path in paths]
    if len(set(labels) - {None}) > 1:
        pairs = zip(listing.entries, labels, strict=True)
        listing.entries = [entry._replace(labels=folder_labels) for entry, folder_labels in pairs]
        listing.layout.notes.append("The table has no labels, so the images' folders give them.")
        listing.remedy = ""


def _why_folders_win(
    listing: Listing, used: Sequence[ReadTable], folders: Listing, config: DataConfig
) -> str | None:
    """Say why the class folders give the labels and the tables do not.

    The reason is "" if both give the same labels, and None if the tables should be used.
    """
    table, columns = used[0].table, used[0].columns
    name = printable(used[0].path.name)
    by_file = {entry.source.path: entry for entry in folders.entries if entry.labels}
    pairs = [(entry, by_file.get(os.path.normpath(entry.source.path))) for entry in listing.entries]
    shared = [(entry, other) for entry, other in pairs if other and entry.labels]
    links = {(entry.labels, other.labels) for entry, other in shared}
    agree = (
        len(links)
        == len({table_labels for table_labels, _ in links})
        == len({other for _, other in links})
    )
    adds = any(entry.split != other.split or entry.group or entry.box for entry, other in shared)
    loose = {entry.source.path for entry in folders.entries if not entry.labels}
    adds |= any(entry.labels and os.path.normpath(entry.source.path) in loose for entry, _ in pairs)
    if config.labels_from == "folders":
        return ""
    if agree and len(links) > 1 and not adds and _are_alike(links):
        return ""
    if not {entry.split for entry in listing.entries} & {entry.split for entry in by_file.values()}:
        return None
    touched = {other.split for _, other in shared}
    count = sum(entry.split in touched for entry in by_file.values()) or len(by_file)
    if 2 * len(shared) <= count:
        return f"{name} labels only {len(shared):,} of their {counted(count, 'image')}"
    if not columns.named_labels and columns.label is not None:
        column = table.header[columns.label]
        if _METADATA & {*words(column)} or len(listing.labels) > max(len(shared) / 2, 2):
            return f"{column!r} in {name} does not look like a class"
    if agree and all(label.isdecimal() for label in listing.labels):
        names = dict(links)
        listing.entries = [
            e._replace(labels=names.get(e.labels, e.labels)) for e in listing.entries
        ]
    return None


def _are_alike(links: set[tuple[tuple[str, ...] | None, tuple[str, ...] | None]]) -> bool:
    """Tell whether a table's labels are just its folders' names, or numbers for them."""

    def letters(labels: tuple[str, ...] | None) -> str:
        return re.sub(r"[\W\d_]+", "", "".join(labels or ()).casefold())

    return all(letters(label) in letters(folder) for label, folder in links)


def _describe(
    listing: Listing,
    used: Sequence[ReadTable],
    found: Sequence[Path],
    root: Path,
    folders: Listing | None,
) -> None:
    def names(paths: Sequence[Path]) -> str:
        return some(printable(path.relative_to(root).as_posix()) for path in paths)

    layout, paths = listing.layout, [candidate.path for candidate in used]
    kind = "A table that names" if len(paths) == 1 else "Tables that name"
    layout.reasons = [f"{kind} the images: {names(paths)}."]
    if unused := [path for path in found if path not in paths]:
        layout.notes.append(f"These name images too, and were not used: {names(unused)}.")
    if folders and not listing.labels <= folders.labels:
        layout.warnings.append(
            "Labels come from the table, and not from the folders. If those are the classes, pass "
            "--set data.labels_from=folders."
        )
