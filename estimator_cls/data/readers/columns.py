"""Finding which column of a manifest holds the paths, labels, splits, groups and boxes."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from estimator_cls.config.data import ManifestConfig
from estimator_cls.data.index import split_named
from estimator_cls.data.layout import some
from estimator_cls.data.readers.files import is_image_name
from estimator_cls.data.readers.table import Cell, Table
from estimator_cls.errors import InputError, did_you_mean

__all__ = [
    "LABEL_NAMES",
    "Columns",
    "MissingColumnError",
    "UnclearColumnError",
    "find_columns",
    "is_minus_one",
    "last_key",
    "names_paths",
    "plain",
    "truth",
]

# Names as `plain` gives them, the likeliest first.
_PATHS = (
    *("path", "imagepath", "filepath", "imgpath", "filename", "file", "fname", "imagefile"),
    *("imagename", "image", "img", "photo"),
)
_VAGUE_PATHS = ("imageid", "name", "id")
LABEL_NAMES = (
    *("label", "labels", "class", "classes", "classname", "labelname", "category", "categories"),
    *("tags", "tag", "target", "classid", "labelid", "choice", "choices", "displayname"),
    "taxonomy",
)
_SPLITS = ("split", "isvalid", "istrain", "istrainingimage")
_VAGUE_SPLITS = ("set", "subset", "partition", "dataset", "usage", "phase")
_FOLDS = ("partition", "fold", "kfold")
_GROUPS = ("group", "groupid", "patient", "patientid", "subjectid")
_IDS = ("id", "index", "unnamed0", "imageid")
_CONFIDENCES = ("confidence", "present")
# What a labelling tool's model suggested, and nobody confirmed.
_UNCONFIRMED = ("predictions.", "drafts.")
_BOXES = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("x1", "y1", "x2", "y2"),
    ("left", "top", "right", "bottom"),
)
_TRUTHS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "false", "no", "n", ""), False),
}


class UnclearColumnError(InputError):
    """The error for a table in which several columns might have one role."""


class MissingColumnError(InputError):
    """The error for a table that lacks a column which the setting `key` names."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class Columns(NamedTuple):
    """The positions of a manifest's columns, by their role."""

    path: int
    label: int | None
    classes: list[int]
    split: int | None
    group: int | None
    box: list[int]
    confidence: int | None
    named_labels: bool
    """Whether a setting, a name or a row of flags says which the labels are."""


def plain(name: str) -> str:
    """Strip a column name of case, spaces and punctuation, so that `File Name` is `filename`."""
    return re.sub(r"[\W_]+", "", name.casefold())


def last_key(name: str) -> str:
    """Give the last key of a nested value's name, such as `value.choices`, as `plain` does."""
    return "" if name.startswith(_UNCONFIRMED) else plain(name.rpartition(".")[2])


def is_minus_one(cell: Cell) -> bool:
    """Tell whether a cell holds -1, which marks a label as uncertain or missing."""
    return isinstance(cell, str) and bool(re.fullmatch(r"[-\u2212]1([.,]0*)?", cell))


def truth(cell: Cell) -> bool | None:
    """Read a cell of a 0/1 column as a bool, or as None if it holds something else."""
    if not isinstance(cell, str):
        return None
    word = cell.lower()
    if word in _TRUTHS:
        return _TRUTHS[word]
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return None


def names_paths(name: str, config: ManifestConfig) -> bool:
    """Tell whether `name` is the path column that the settings give, or a usual name for one."""
    if config.path_column:
        return plain(name) == plain(config.path_column)
    return plain(name) in _PATHS


def find_columns(
    table: Table, config: ManifestConfig, names_image: Callable[[str], bool]
) -> Columns:
    """Find each role's column, from `config` where it names one and by guessing otherwise.

    `names_image` tells whether some image has a cell's name. It is the last resort.
    """
    finder = _Finder(table)
    chosen: dict[str, int | None] = {}
    for key in ("path_column", "label_column", "split_column", "group_column", "confidence_column"):
        name = getattr(config, key)
        if name is not None:
            chosen[key] = None if name.lower() == "none" else finder.named(name, key)
    classes = [finder.named(name, "class_columns") for name in config.class_columns or ()]
    box = [finder.named(name, "box_columns") for name in config.box_columns or ()]

    path = chosen.get("path_column")
    if path is None:
        path = finder.guess_path(names_image)
    split = chosen["split_column"] if "split_column" in chosen else finder.guess_split()
    group = chosen["group_column"] if "group_column" in chosen else finder.take(_GROUPS)
    box = box or finder.guess_box()
    label, named = chosen.get("label_column"), True
    if "label_column" not in chosen and not classes:
        label = finder.take_label()
        if label is None:
            label, classes = finder.guess_labels()
            named = bool(classes)
    confidence = chosen.get("confidence_column")
    if "confidence_column" not in chosen and label is not None:
        confidence = finder.take(_CONFIDENCES)
    return Columns(path, label, classes, split, group, box, confidence, named)


def _is_number(cell: Cell) -> bool:
    return isinstance(cell, str) and bool(re.fullmatch(r"-?[\d.]+", cell))


class _Finder:
    """A search among a table's columns, in which a column that is taken is not guessed again."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._free = {at: plain(name) for at, name in enumerate(table.header)}

    def _values(self, at: int) -> set[Cell]:
        return {row.cells[at] for row in self._table.rows} - {""}

    def _unclear(self, what: str, key: str) -> InputError:
        table = self._table
        first = "" if table.named else f" The first row: {some(table.rows[0].cells, 20)}."
        return UnclearColumnError(
            f"{table.name}: it is not clear which column holds {what}. The columns: "
            f"{some(table.header, 20)}.{first} Pass --set 'data.manifest.{key}=NAME'."
        )

    def _claim(self, matches: Sequence[int]) -> int:
        if any(self._values(at) != self._values(matches[0]) for at in matches[1:]):
            name = self._table.header[matches[0]]
            raise InputError(f"{self._table.name} has two columns named {name!r}. Rename one.")
        for at in matches:
            self._free.pop(at, None)
        return matches[0]

    def named(self, name: str, key: str) -> int:
        """Take the column that the setting `key` names, or raise `InputError`."""
        header = self._table.header
        matches = [at for at, other in enumerate(header) if other == name]
        matches = matches or [at for at, other in enumerate(header) if plain(other) == plain(name)]
        if not matches:
            raise MissingColumnError(
                f"{self._table.name} has no column {name!r} (data.manifest.{key})."
                f"{did_you_mean(name, header)} The columns: {some(header, 20)}.",
                key,
            )
        return self._claim(matches)

    def take(self, names: Sequence[str]) -> int | None:
        """Take the unused column whose name comes first in `names`, if there is one."""
        for name in names:
            if matches := [at for at, other in self._free.items() if other == name]:
                return self._claim(matches)
        return None

    def guess_path(self, names_image: Callable[[str], bool]) -> int:
        """Take the column of image paths, going by its content and then by its name."""
        sample = self._table.rows[:100]
        by_content = [
            at
            for at in self._free
            if any(is_image_name(str(row.cells[at]).partition("?")[0]) for row in sample)
        ]
        if len(by_content) == 1:
            return self._claim(by_content)
        at = self.take(_PATHS if by_content else (*_PATHS, *_VAGUE_PATHS))
        if at is not None:
            return at
        if nested := [at for at in by_content if last_key(self._table.header[at]) in _PATHS]:
            return self._claim(nested[:1])
        cells = {at: {str(row.cells[at]) for row in sample} for at in by_content or self._free}
        # The first column in which most cells are different images.
        for at, column_cells in cells.items():
            if 2 * sum(map(names_image, column_cells)) > len(sample):
                return self._claim([at])
        raise self._unclear("the image paths", "path_column")

    def guess_split(self) -> int | None:
        """Take the column of splits, if any, going by its name and then by its content."""
        found = self.take(_SPLITS)
        if found is not None:
            return found
        for at, name in self._free.items():
            values = self._values(at) if name not in LABEL_NAMES else set()
            splits = [split_named(str(value)) for value in values if value != "UNASSIGNED"]
            if any(splits) and (name in _VAGUE_SPLITS or (all(splits) and len(self._free) > 1)):
                return self._claim([at])
        return None

    def guess_box(self) -> list[int]:
        """Take the four columns of box edges, if a usual set of their names is there."""
        for names in _BOXES:
            if set(names) <= set(self._free.values()):
                taken = (self.take([name]) for name in names)
                return [at for at in taken if at is not None]
        return []

    def take_label(self) -> int | None:
        """Take the column whose name, or whose last key, says that it holds labels."""
        label = self.take(LABEL_NAMES)
        if label is not None:
            return label
        header = self._table.header
        nested = [at for at in self._free if last_key(header[at]) in LABEL_NAMES]
        return self._claim(nested) if len(nested) == 1 else None

    def _without_ids_and_boxes(self, rest: list[int]) -> list[int]:
        """Drop the columns that cannot be labels: row numbers, and numbers after a text column."""
        numeric = {at for at in rest if all(map(_is_number, self._values(at)))}
        if 0 in numeric and len(self._values(0)) == len(self._table.rows) > 2:
            rest = rest[1:]
        return rest[:1] if rest and numeric >= {*rest[1:]} and rest[0] not in numeric else rest

    def guess_labels(self) -> tuple[int | None, list[int]]:
        """Find the one column that is left for the labels, or the 0/1 columns of the classes."""
        # A column without a name is the row number that pandas and R write.
        rest = [at for at, name in self._free.items() if self._table.header[at]]
        rest = [at for at in rest if self._free[at] not in (*_IDS, *_CONFIDENCES)]
        if not self._table.named:
            rest = self._without_ids_and_boxes(rest)
        if len(rest) == 1 and self._free[rest[0]] in _FOLDS:
            return None, []
        if len(rest) <= 1:
            return (rest[0] if rest else None), []
        # Mostly 0/1 is enough here, so that one wrong cell is reported and costs no class.
        rows = self._table.rows
        binary = [
            at
            for at in rest
            if 2
            * sum(truth(row.cells[at]) is None and not is_minus_one(row.cells[at]) for row in rows)
            < sum(row.cells[at] != "" for row in rows)
        ]
        # Beside two flags, a column of a few recurring names is as likely to be the label.
        categorical = (
            1 < len(self._values(at)) <= len(rows) / 2 for at in rest if at not in binary
        )
        if len(binary) < (2 if self._table.named else len(rest)) or any(categorical):
            raise self._unclear("the labels", "label_column")
        return None, binary
