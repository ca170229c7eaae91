"""The table of labels that a review fills in, and that `train` reads as it is."""

import contextlib
import csv
import functools
import io
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from estimator_cls.analysis.audit.corrections import label_cell
from estimator_cls.config import Config, DataConfig
from estimator_cls.data.classes import class_lookup
from estimator_cls.data.index import Source, inert_cell
from estimator_cls.data.layout import Layout
from estimator_cls.data.listing import Entry, Listing
from estimator_cls.data.memo import stamp_of
from estimator_cls.data.readers.columns import find_columns, names_paths, plain
from estimator_cls.data.readers.finishing import finished
from estimator_cls.data.readers.label_lists import split_cells
from estimator_cls.data.readers.locating import Finder
from estimator_cls.data.readers.manifest import split_in_row
from estimator_cls.data.readers.table import Table, decode_text, parse_delimited
from estimator_cls.data.sources import digest_of
from estimator_cls.errors import InputError
from estimator_cls.support import atomic, cache

__all__ = ["ONE_LABEL_EACH", "Answer", "LabelTable", "Row", "check_new_class", "photo_path"]

ONE_LABEL_EACH = (
    "`review` gives each whole image one label. For boxes or several labels, correct the table "
    "that `estimator-cls audit --output findings.csv` writes."
)
_SOURCE, _PICK, _CHECKED = _OUR_COLUMNS = "review_source", "review_pick", "review_checked"
_LONGEST_NAME = 200
_real_folder = functools.lru_cache(4096)(os.path.realpath)


class Answer(NamedTuple):
    """What is said of a photo. With a `source` and no label, it is left out."""

    label: str = ""
    # "given" by the data, chosen by a "person", or an accepted "suggestion".
    source: str = ""
    group: str = ""
    # Whether a person has looked into the doubts about it.
    checked: bool = False


class Row(NamedTuple):
    """One photo's answer, with what the page does not change."""

    answer: Answer = Answer()
    split: str = ""
    # It came labelled with the "data", was drawn at "random", or was chosen by the "page".
    pick: str = ""
    # The cells of a user's own columns.
    others: tuple[str, ...] = ()


def photo_path(path: str) -> str:
    """Spell a photo's path in the one way that it has in a review. A linked file keeps its name."""
    folder, name = os.path.split(path)
    return os.path.join(_real_folder(folder), name)


def _our_columns(table: Table) -> dict[str, int]:
    header = [plain(name) for name in table.header]
    return {name: header.index(plain(name)) for name in _OUR_COLUMNS if plain(name) in header}


def _read_back(cells: Mapping[str, str]) -> bool:
    """Whether `train` would read each class's cell as just that class."""
    with contextlib.suppress(InputError):
        read = split_cells(set(cells.values()), "label", DataConfig(), Layout())
        return all(read[cell] == (name,) for name, cell in cells.items())
    return False


def _label_cells(classes: Collection[str]) -> dict[str, str]:
    """Write each class as a cell. Beside `red` and `apple`, a bare `red apple` might be both."""
    bare = {name: label_cell([name], as_list=False) for name in classes}
    return bare if _read_back(bare) else {name: label_cell([name], True) for name in classes}


def check_new_class(name: str, classes: Collection[str], config: DataConfig) -> None:
    """Refuse a name that `train` would refuse or misread beside the other classes."""

    def listing(*names: str) -> Listing:
        return Listing([Entry("", Source(""), (each,)) for each in names])

    class_lookup([listing(*classes, name)], config)
    with contextlib.suppress(InputError):
        # A word such as `None` is doubted only beside two other classes.
        is_class = name in finished(listing(name, "a", "b"), config, ()).labels
        if is_class and len(name) <= _LONGEST_NAME and _read_back(_label_cells([*classes, name])):
            return
    raise InputError(f"{name[:_LONGEST_NAME]!r} would not be read back as a class. Rename it.")


class LabelTable:
    """The rows of a CSV file by their photos' paths. Others may change the file meanwhile.

    Args:
        file: The table, which need not exist yet.
        photo_folder: Where to look for photos that the table names by the ends of their paths.
        config: Says how a user's own table is read, and where locks are kept.
    """

    def __init__(self, file: Path, photo_folder: Path | None, config: Config) -> None:
        self.file, self._config = Path(os.path.realpath(file)), config.data
        self._finder = Finder.below(photo_folder or self.file.parent, config.data)
        name = f"review-{digest_of(bytes(self.file))}"
        self._lock = FileLock(cache.entry(config.project.cache_dir, "locks", name))
        self._saved: dict[str, Row] = {}
        self._given: Mapping[str, Row] = {}
        self._other_columns: list[str] = []
        self._stamp, self._is_ours = "", True
        self.rows: dict[str, Row] = {}
        self.refresh()

    def fall_back_on(self, given: Mapping[str, Row]) -> None:
        """Take the `given` rows for the photos that the table says nothing of."""
        self._given = given
        self._merge()

    def refresh(self) -> None:
        """Read the file again if it has changed."""
        if self.file.exists() and (stamp := stamp_of(self.file)) != self._stamp:
            encoding, name = self._config.manifest.encoding, str(self.file)
            text = decode_text(self.file.read_bytes(), name, encoding)
            is_path = functools.partial(names_paths, config=self._config.manifest)
            table = parse_delimited(text, name, is_path)
            self._saved = self._rows_of(table) if table.rows else {}
            self._stamp, self._is_ours = stamp, _SOURCE in _our_columns(table) or not table.rows
            self._merge()

    @contextlib.contextmanager
    def editing(self) -> Iterator[dict[str, Row]]:
        """Yield the newest rows to change. They are on disk, and count, when the block ends."""
        with self._lock:
            self.refresh()
            rows = dict(self.rows)
            yield rows
            if not self._is_ours:
                atomic.write_bytes(self._backup_file(), self.file.read_bytes())
                self._is_ours = True
            atomic.write_text(self.file, self._text(rows))
            atomic.sync_entries(self.file.parent)
            self.rows, self._saved, self._stamp = rows, rows, stamp_of(self.file)

    def _backup_file(self) -> Path:
        digest = digest_of(self.file.read_bytes())[:8]
        return self.file.with_name(f"{self.file.name}.before-review-{digest}")

    def _merge(self) -> None:
        self.rows = dict(self._saved)
        for path, given in self._given.items():
            saved = self._saved.get(path, Row())
            if saved.answer.source:
                self.rows[path] = saved._replace(split=saved.split or given.split)
            else:
                self.rows[path] = given._replace(others=saved.others)

    def _rows_of(self, table: Table) -> dict[str, Row]:
        columns = find_columns(table, self._config.manifest, self._finder.knows)
        if columns.question:
            raise columns.question
        if columns.classes or columns.box:
            raise InputError(f"{table.name}: {ONE_LABEL_EACH}")
        ours = _our_columns(table)
        label_column = None if columns.label in ours.values() else columns.label
        roles = {columns.path, label_column, columns.split, columns.group, *ours.values()}
        others = [at for at in range(len(table.header)) if at not in roles]
        self._other_columns = [table.header[at] for at in others]

        def column(at: int | None) -> list[str]:
            return ["" if at is None else str(row.cells[at]) for row in table.rows]

        written, cells, groups = map(column, (columns.path, label_column, columns.group))
        sources, picks, checks = (column(ours.get(name)) for name in _OUR_COLUMNS)
        heading = "label" if label_column is None else table.header[label_column]
        try:
            labels = split_cells(set(cells), heading, self._config, Layout())
        except InputError as error:
            raise error.reworded(lambda text: f"{table.name}: {text}") from None
        located = self._finder.find_all(written, [()] * len(written), self.file.parent)
        rows: dict[str, Row] = {}
        for at, (row, photo) in enumerate(zip(table.rows, located, strict=True)):
            label, *more = labels[cells[at]] or [""]
            path = photo_path(photo.source.path)
            if more:
                raise table.error(row, ONE_LABEL_EACH)
            if photo.fault or not written[at] or "://" in written[at]:
                fault = photo.fault or "it names no file on this machine"
                raise table.error(row, f"{fault}. Write the photo's whole path.")
            if path in rows and rows[path].answer.label != label:
                raise table.error(row, f"{written[at]} has another label above. Remove one row.")
            source = sources[at] or "given" * bool(label)
            rows[path] = Row(
                Answer(label, source, groups[at], bool(checks[at])),
                "" if columns.split is None else split_in_row(table, row, columns.split),
                picks[at] or "data" * bool(label),
                tuple(str(row.cells[other]) for other in others),
            )
        return rows

    def _text(self, rows: Mapping[str, Row]) -> str:
        cells = _label_cells({row.answer.label for row in rows.values()} - {""})
        splits, has_groups = _splits(rows), any(row.answer.group for row in rows.values())
        text, folder = io.StringIO(), f"{self.file.parent}{os.sep}"
        text.write("\ufeff")  # Without it, Excel does not take the file for UTF-8.
        writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
        header = ["path", "label", *["split"] * bool(splits), *["group"] * has_groups]
        writer.writerow([*header, *_OUR_COLUMNS, *self._other_columns])
        for path, (answer, _, pick, others) in rows.items():
            short = path.removeprefix(folder)
            writer.writerow(
                [
                    short if inert_cell(short) == short == short.strip() else f"./{short}",
                    cells.get(answer.label, ""),
                    *([splits[path]] if splits else []),
                    *[inert_cell(answer.group)] * has_groups,
                    *(answer.source, pick, "yes" * answer.checked),
                    *(others or [""] * len(self._other_columns)),
                ]
            )
        return text.getvalue()


def _splits(rows: Mapping[str, Row]) -> dict[str, str]:
    """Give each row its split, or none at all, in which case `train` draws its own.

    A photo that was drawn at random validates, unless its class has nothing else to train on.
    """
    if not any(row.split or row.pick == "random" for row in rows.values()):
        return {}
    splits = {path: row.split or "train" for path, row in rows.items() if row.pick != "random"}
    trained = {rows[path].answer.label for path, split in splits.items() if split == "train"}
    for path, row in rows.items():
        if row.pick == "random":
            splits[path] = "val" if row.answer.label in trained else "train"
            trained.add(row.answer.label)
    return splits
