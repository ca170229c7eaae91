"""Reading a folder: every reader proposes a reading, which must account for what is there."""

import contextlib
import functools
import itertools
import posixpath
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.config.loading import Settings
from estimator_cls.data.index import Skipped
from estimator_cls.data.layout import some
from estimator_cls.data.listing import NOT_LISTED, Listing, printable
from estimator_cls.data.readers import folders
from estimator_cls.data.readers.agreement import Agreement
from estimator_cls.data.readers.columns import is_metadata
from estimator_cls.data.readers.files import is_meant_as_table
from estimator_cls.data.readers.finishing import UNLABELLED, apply_pattern, finished
from estimator_cls.data.readers.inventory import Inventory
from estimator_cls.data.readers.label_tables import TableSet, file_of, find_tables, lone_tables
from estimator_cls.data.readers.locating import Finder
from estimator_cls.data.readers.packages import Packages
from estimator_cls.data.readers.pattern import Patterns
from estimator_cls.data.readers.reading import Reading, can_train, readings_of
from estimator_cls.data.readers.unread_labels import unread_files, unread_labels
from estimator_cls.errors import InputError, counted
from estimator_cls.support.urls import local

__all__ = ["FolderReader"]

_MOST_NAMED_TABLES, _MOST_OFFERED_TABLES = 12, 4


def _can_be_split(listing: Listing) -> bool:
    """Tell whether the groups, if any, leave some class an image to validate on."""
    groups = {entry.group for entry in listing.entries if entry.group}
    return not groups or len(groups) > len(listing.labels)


class FolderReader:
    """The readings of one folder.

    `read` follows settings that leave nothing open. `readings` proposes such settings, so each
    reading that is shown has been read just as its command would read it.
    """

    def __init__(
        self, root: Path, config: DataConfig, cache_dir: Path | None, known_classes: Collection[str]
    ) -> None:
        self.files = Inventory(root, config)
        self._config = config
        self._known_classes = known_classes
        self._packages = Packages(self.files, config, cache_dir)
        self._class_patterns = folders.class_patterns(self.files.selected_tree, known_classes)

    def read(self, config: DataConfig) -> Listing:
        """List the folder in the way that `config` states."""
        if Patterns(config.pattern).names_labels and not config.label_files:
            listing = folders.read_by_patterns(self.files, config.pattern or ())
            return finished(listing, config, self._known_classes)
        if config.labels_from == "folders":
            listing = folders.read_class_folders(self.files, self._class_patterns)
        elif config.labels_from == "file_names":
            listing = self._read_file_names(config)
        elif config.label_files and self._packages.has(config.label_files):
            listing = self._packages.read(config.label_files, config)
        else:
            listing = self._read_tables(config)
        return finished(apply_pattern(listing, config), config, self._known_classes)

    def readings(self) -> list[Reading]:
        """Read the folder in each way that fits it, and say what each leaves unexplained."""
        config = self._config
        if config.labels_from or config.label_files or Patterns(config.pattern).names_labels:
            return self._read_as({})
        readings = self._proposed()
        sound = [reading for reading in readings if not reading.doubts]
        if len(sound) == 1 and (can_train(sound[0]) or self._known_classes):
            return sound
        offers = self._offers()
        for reading in sound if offers else ():
            if not can_train(reading):
                reading.doubts.append(f"{some(reading.listing.labels)} would be the only class.")
        for offer in () if readings else offers:
            offer.doubts += unread_labels(self.files)
        unlikely = [r for r in readings if self._folder_doubts and r.listing is self._by_folders]
        likely = [reading for reading in readings if reading not in unlikely]
        return [*likely, *offers, *unlikely] or self._without_labels()

    def _proposed(self) -> list[Reading]:
        """Read by the tables, each package and the class folders. Each must explain the others."""
        by_folders = None
        if self._by_folders.labels:
            unread = unread_labels(self.files, beside_class_folders=True)
            by_folders = Reading(self._by_folders, [*self._folder_doubts, *unread])
        by_source = {
            name: self._read_as({"data.label_files": [name]}) for name in self._packages.names
        }
        faults = list(self._found_tables[1].values())
        try:
            if by_tables := self._table_readings(by_folders):
                by_source[some((file.name for file in self._tables.files), 3)] = by_tables
        except InputError as error:
            faults.append(error)

        readings = [*itertools.chain(*by_source.values()), *filter(None, [by_folders])]
        if faults and not readings:
            raise faults[0]
        for reading in readings:
            unexplained = (name for name, its in by_source.items() if reading not in its)
            reading.doubts += [f"There are labels in {name}." for name in unexplained]
            reading.doubts += [*map(str, faults), *self._strays(reading.listing)]
        return readings

    def _read_as(self, settings: Settings) -> list[Reading]:
        return readings_of(settings, self.read, self._config)

    @functools.cached_property
    def _by_folders(self) -> Listing:
        listing = self.read(self._config.model_copy(update={"labels_from": "folders"}))
        # The patterns give the same reading even after other folders have come.
        listing.layout.settings = (
            {"data.labels_from": "folders"}
            if self._config.pattern
            else {"data.pattern": self._class_patterns}
        )
        return listing

    @functools.cached_property
    def _folder_doubts(self) -> list[str]:
        return folders.folder_doubts(self.files, self._known_classes)

    @functools.cached_property
    def _finder(self) -> Finder:
        if not self._config.image_root:
            return Finder(self.files.root, lambda: self.files)
        return Finder.below(local(self._config.image_root).absolute(), self._config)

    @functools.cached_property
    def _found_tables(self) -> tuple[TableSet, dict[str, InputError]]:
        names = [*self._packages.tables, *self.files.tables]
        names = [name for name in names if not self._packages.includes(name)]
        stated = self._config.label_files or ()
        names += [name for name in stated if name not in names and name in self.files.documents]
        files, faults = find_tables(self.files.root, names, self._finder, self._config)
        has_class_folders = len(self._class_patterns) > 0 and not self._folder_doubts
        return TableSet(files, self._finder, has_class_folders), faults

    @property
    def _tables(self) -> TableSet:
        return self._found_tables[0]

    def _table_readings(self, by_folders: Reading | None) -> list[Reading]:
        """Read by the tables, unless they add nothing to the class folders."""
        files, manifest = self._tables.files, self._config.manifest
        columns = self._tables.columns(self._config).values()
        has_classes = any(each.may_hold_classes for each in columns)
        has_splits = any(file.split for file in files) or any(
            each.split is not None or each.group is not None for each in columns
        )
        if not files or (by_folders and not (has_classes or has_splits)):
            return []
        settings: Settings = {"data.label_files": [file.name for file in files]}
        if len(files) > _MOST_NAMED_TABLES:
            settings = {"data.labels_from": "tables"}
        readings = [each for each in self._read_as(settings) if each.listing.labels]
        is_declared = any(each.are_labels_declared for each in columns)
        facts = [
            file.table.header[each.label]
            for file, each in zip(files, columns, strict=True)
            if each.label is not None and not each.are_labels_declared
        ]
        for reading in readings:
            if facts and all(map(is_metadata, facts)):
                reading.doubts.append(f"The column {facts[0]!r} may not hold the classes.")
            agreement = Agreement(reading.listing, self._by_folders)
            if agreement.repeats_folders and len(readings) == 1:
                # Only a table that declares its labels can vouch for doubtful folders.
                reading.doubts += [] if is_declared else self._folder_doubts
                if agreement.adds_nothing and by_folders and not by_folders.doubts:
                    return []
            elif not (manifest.label_column or manifest.class_columns):
                rivals = agreement.rival_classes(are_folders_trusted=not self._folder_doubts)
                if rivals and not (is_declared and self._seem_to_store(rivals, reading.listing)):
                    doubt = f"The folders {some(rivals, 3)} may be the classes, unlike the table's."
                    reading.doubts.append(doubt)
        return readings

    def _seem_to_store(self, folder_names: Sequence[str], by_table: Listing) -> bool:
        """Tell whether folders give way to a column called `label`, as `lot7` and `lot8` do."""
        # Hugging Face's convention is that `metadata.csv` beats the folders.
        is_convention = all(file.path.stem == "metadata" for file in self._tables.files)
        are_numbered = all(re.search(r"\d", name) for name in folder_names)
        return (is_convention or are_numbered) and by_table.labels.isdisjoint(folder_names)

    def _read_tables(self, config: DataConfig) -> Listing:
        tables, faults = self._found_tables
        for name, fault in faults.items():
            if name in (config.label_files or [name]):
                raise fault
        if not (tables.files or config.label_files):
            raise InputError(f"No table in {self.files.root} names its images. Pass it as --data.")
        is_own = self._finder.root == self.files.root
        listing = tables.read(config, uses_split_folders=is_own)
        if is_own:
            if not self._folder_doubts:
                Agreement(listing, self._by_folders).complete_table()
            self._note_unlisted(listing)
        return listing

    def _read_file_names(self, config: DataConfig) -> Listing:
        """Take the labels from the files' names, and the splits from any lists."""
        listing = self.files.unlabelled()
        if any(file.split for file in self._tables.files):
            unlabelled = config.manifest.model_copy(update={"label_column": "none"})
            listing = self._tables.read(config.model_copy(update={"manifest": unlabelled}), True)
            self._note_unlisted(listing)
        return folders.labelled_by_names(listing)

    def _note_unlisted(self, listing: Listing) -> None:
        listed, root = set(map(file_of, listing.entries)), posixpath.normpath(self.files.root)
        listing.skipped += [
            Skipped(printable(photo), NOT_LISTED, bad=False)
            for photo in self.files.selected
            if f"{root}/{photo}" not in listed
        ]
        self.files.note_masks(listing)

    def _strays(self, listing: Listing) -> list[str]:
        """Object to a reading that leaves most of the photos unexplained.

        A photo may lack a label beside labelled ones, in a held-out split, or in `unlabelled/`.
        """
        root = posixpath.normpath(self.files.root)
        labelled = [entry for entry in listing.entries if entry.labels is not None]
        held_out = (entry for entry in listing.entries if entry.split != "train")
        explained = {posixpath.dirname(file_of(entry)) for entry in (*labelled, *held_out)}
        strays = [
            folder
            for folder in self.files.selected_tree.folders()
            if folder.own_photos
            and posixpath.normpath(f"{root}/{folder.path}") not in explained
            and self.files.tree.split_of(folder.path) in (None, "train")
            and not any(map(UNLABELLED.fullmatch, folder.path.split("/")))
        ]
        count = sum(folder.own_photos for folder in strays)
        if count <= len(labelled):
            return []
        place = (
            printable(max(strays, key=lambda folder: folder.own_photos).path) or "the top folder"
        )
        return [f"One reading gives {counted(count, 'image')} no label, such as those in {place}."]

    def _offers(self) -> list[Reading]:
        """Read the folder in the ways that only the user can know to be right."""
        proposals = [] if self._config.pattern else list(folders.path_offers(self.files))
        tables = sorted(self._tables.files, key=lambda file: -len(file.table.rows))
        if len(tables) > 1:
            proposals += [{"data.label_files": [f.name]} for f in tables[:_MOST_OFFERED_TABLES]]
        offers = []
        for settings in proposals:
            with contextlib.suppress(InputError):
                offers += self._read_as(settings)
        offers.sort(key=lambda offer: -sum(bool(entry.labels) for entry in offer.listing.entries))
        return [
            Reading(offer.listing, is_offer=True)
            for offer in offers
            if can_train(offer)
            and _can_be_split(offer.listing)
            and any(e.labels and e.split == "train" for e in offer.listing.entries)
        ]

    def _without_labels(self) -> list[Reading]:
        """List a folder that gives no labels, with the likeliest reason as its remedy."""
        reasons = unread_labels(self.files)
        tops = [name for name in self.files.tables if "/" not in name and is_meant_as_table(name)]
        if tops and not (reasons or self._tables.files):
            # Its images are elsewhere, which the scan will say.
            files = lone_tables(self.files.root / tops[0], self._finder, self._config)
            tables = TableSet(files, self._finder, are_optional=False)
            return readings_of(
                {},
                lambda config: finished(tables.read(config, False), config, self._known_classes),
                self._config,
            )
        listing = self.files.unlabelled()
        listing.skipped += unread_files(self.files)
        listing.remedy = " ".join(reasons)
        if listing.entries and not reasons:
            listing.remedy = (
                "There are no class folders, and no table with a label column. Put each image in a "
                "folder named after its class, pass a table of labels as --data, or name the label "
                "in the images' paths with --pattern."
            )
        return [Reading(listing)]
