"""Finding which column of a manifest holds the paths, labels, splits, groups and boxes."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from estimator_cls.config.data import ManifestConfig
from estimator_cls.config.loading import Settings
from estimator_cls.data.index import split_named
from estimator_cls.data.layout import some
from estimator_cls.data.readers.files import is_image_name, words
from estimator_cls.data.readers.reading import OpenQuestionError
from estimator_cls.data.readers.table import Cell, Table
from estimator_cls.data.unread_formats import ARRAYS_REMEDY
from estimator_cls.errors import InputError, did_you_mean

__all__ = [
    "LABEL_NAMES",
    "Columns",
    "MissingColumnError",
    "find_columns",
    "is_metadata",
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
# These may also name what is photographed, as `category` does beside `defect_type`.
_VAGUE_LABELS = ("category", "categories", "tags", "tag")
_SPLITS = ("split", "isvalid", "istrain", "istrainingimage")
_VAGUE_SPLITS = ("set", "subset", "partition", "dataset", "usage", "phase")
_FOLDS = ("partition", "fold", "kfold")
_GROUPS = ("group", "groupid", "patient", "patientid", "subjectid")
_IDS = ("id", "index", "unnamed0", "imageid")
# Facts of a photo that are not its class, though they may be the only other column.
_METADATA = {
    *("license", "licence", "author", "photographer", "credit", "source", "url", "camera", "date"),
    *("width", "height", "size", "caption", "text", "description", "note", "notes", "comment"),
    *("reason", "format", "mode", "annotator"),
}
_ENTITY = re.compile(
    r"patient|lesion|subject|study|case|slide|video|specimen|person|session|serial"
)
_FEWEST_GROUPS, _MOST_COMPARED = 4, 30
_PIXELS = re.compile(r"\[?(\d{1,3}[ ,]+){63}|(data:image/\w+;base64,)?[A-Za-z0-9+/]{80}")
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
    are_labels_declared: bool
    """Whether a setting, the column's name or the form of a list says which the labels are."""
    may_hold_classes: bool
    """Whether any column looks like classes, and not like a caption or an author."""
    question: OpenQuestionError | None
    """Set if several columns may hold the labels, in which case none is taken."""


def plain(name: str) -> str:
    """Strip a column name of case, spaces and punctuation, so that `File Name` is `filename`."""
    return re.sub(r"[\W_]+", "", name.casefold())


def last_key(name: str) -> str:
    """Give the last key of a nested value's name, such as `value.choices`, as `plain` does."""
    return "" if name.startswith(_UNCONFIRMED) else plain(name.rpartition(".")[2])


def is_metadata(name: str) -> bool:
    """Tell whether a column's name is that of a fact about a photo, such as its author."""
    return not _METADATA.isdisjoint(words(name))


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
    labels = _Labels(chosen.get("label_column"), classes, are_declared=True)
    if "label_column" not in chosen and not classes:
        labels = finder.find_labels()
    if "group_column" not in chosen and group is None and not labels.question:
        group = finder.guess_group(path, labels)
    confidence = chosen.get("confidence_column")
    if "confidence_column" not in chosen and labels.column is not None:
        confidence = finder.take(_CONFIDENCES)
    is_declared = labels.are_declared and (labels.column is not None or bool(labels.classes))
    may_hold_classes = bool(
        is_declared
        or labels.classes
        or (labels.question and labels.question.answers)
        or (labels.column is not None and finder.looks_like_classes(labels.column))
    )
    return Columns(
        *(path, labels.column, labels.classes, split, group, box, confidence),
        *(is_declared, may_hold_classes, labels.question),
    )


class _Labels(NamedTuple):
    """Where a table's labels are: in one column, or in a column for each class."""

    column: int | None
    classes: list[int]
    are_declared: bool = False
    question: OpenQuestionError | None = None


def _is_number(cell: Cell) -> bool:
    return isinstance(cell, str) and bool(re.fullmatch(r"-?[\d.]+", cell))


class _Finder:
    """A search among a table's columns, in which a column that is taken is not guessed again."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._free = {at: plain(name) for at, name in enumerate(table.header)}

    def _values(self, at: int) -> set[Cell]:
        return {row.cells[at] for row in self._table.rows} - {""}

    def _cells(self, at: int) -> list[Cell]:
        return [row.cells[at] for row in self._table.rows]

    def _unclear(self, what: str, key: str, answers: Sequence[Settings] = ()) -> OpenQuestionError:
        table = self._table
        first = "" if table.named else f" The first row: {some(table.rows[0].cells, 20)}."
        return OpenQuestionError(
            f"{table.name}: it is not clear which column holds {what}. The columns: "
            f"{some(table.header, 20)}.{first}",
            answers,
            f"Pass --set 'data.manifest.{key}=NAME'.",
        )

    def looks_like_classes(self, at: int) -> bool:
        """Tell whether a column has a few values that recur, and is no fact such as an author."""
        cells = [cell for cell in self._cells(at) if cell]
        parts = {part for cell in set(cells) for part in re.split("[;|]", str(cell))}
        return not is_metadata(self._table.header[at]) and 1 < len(parts) <= max(2, len(cells) / 2)

    def _divide_alike(self, one: int, other: int) -> bool:
        """Tell whether two columns say the same in other words, as a class's name and number do."""
        cells, others = self._cells(one), self._cells(other)
        return len(set(zip(cells, others, strict=True))) == len(set(cells)) == len(set(others))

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
        cells = {at: {str(row.cells[at]) for row in sample} for at in by_content or self._free}
        # The columns in which most cells are different images.
        naming = [at for at in cells if 2 * sum(map(names_image, cells[at])) > len(sample)]
        if not (by_content or naming):
            self._refuse_pixels()
        at = self.take(_PATHS if by_content else (*_PATHS, *_VAGUE_PATHS))
        if at is not None:
            return at
        if nested := [at for at in by_content if last_key(self._table.header[at]) in _PATHS]:
            return self._claim(nested[:1])
        if naming:
            return self._claim(naming[:1])
        raise self._unclear("the image paths", "path_column")

    def _refuse_pixels(self) -> None:
        table, cells = self._table, self._table.rows[0].cells
        holders = [
            repr(name)
            for name, cell in zip(table.header, cells, strict=True)
            if _PIXELS.match(" ".join(cell[:64]) if isinstance(cell, tuple) else cell)
        ]
        if holders or sum(map(_is_number, cells)) >= 64:
            raise InputError(
                f"{table.name} holds the pixels themselves, in "
                f"{holders[0] if holders else 'a column each'}, and names no image files. Load it "
                f"with pandas, reshape each row's pixels, {ARRAYS_REMEDY}"
            )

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

    def find_labels(self) -> _Labels:
        """Take the column whose name says that it holds labels, or else those that are left."""
        header = self._table.header
        declared = [at for at in self._free if self._free[at] in LABEL_NAMES]
        declared = declared or [at for at in self._free if last_key(header[at]) in LABEL_NAMES]
        declared.sort(key=lambda at: LABEL_NAMES.index(last_key(header[at]) or "label"))
        if not declared:
            return self._guess_labels()
        first = declared[0]
        # A column such as `corrected_label` gives the same classes to other images.
        rivals = [
            at
            for at, name in self._free.items()
            if self._free[first] in name != self._free[first]
            and self._values(at) <= self._values(first)
            and any(a and a != b for a, b in zip(self._cells(at), self._cells(first), strict=True))
        ]
        if rivals:
            return self._ask([first, *rivals], [])
        if self._free[first] in _VAGUE_LABELS:
            declared += [at for at in self._free if at not in declared and self._names_kinds(at)]
        if self._free[first] in ("label", "labels") or len(self._distinct(declared)) == 1:
            twins = [at for at in declared if self._free[at] == self._free[first]]
            return _Labels(self._claim(twins), [], are_declared=True)
        return self._ask(declared, [])

    def _names_kinds(self, at: int) -> bool:
        """Tell whether a column has a few recurring words that are no patients, parts or folds."""
        name = self._free[at]
        is_grouping = _ENTITY.search(name) or name.endswith("id") or name in _FOLDS
        is_numeric = all(map(_is_number, self._values(at)))
        return self.looks_like_classes(at) and not (is_grouping or is_numeric)

    def _distinct(self, columns: Sequence[int]) -> list[int]:
        """Keep one of the columns that say the same, a name rather than a number."""
        kept: list[int] = []
        for at in sorted(columns, key=lambda at: all(map(_is_number, self._values(at)))):
            recurs = self.looks_like_classes(at)
            if not (recurs and any(self._divide_alike(at, other) for other in kept)):
                kept.append(at)
        return kept

    def _ask(self, columns: Sequence[int], flags: Sequence[int]) -> _Labels:
        header = self._table.header
        answers: list[Settings] = [
            {"data.manifest.label_column": header[at]}
            for at in sorted(columns, key=lambda at: (at in flags, len(self._values(at))))
            if self.looks_like_classes(at)
        ]
        if len(flags) > 1:
            answers.insert(0, {"data.manifest.class_columns": [header[at] for at in flags]})
        return _Labels(None, [], question=self._unclear("the labels", "label_column", answers))

    def _guess_labels(self) -> _Labels:
        """Find the one column that is left for the labels, or the 0/1 columns of the classes."""
        table, rows = self._table, self._table.rows
        # A column without a name is the row number that pandas and R write.
        rest = [at for at, name in self._free.items() if table.header[at]]
        rest = [at for at in rest if self._free[at] not in (*_IDS, *_CONFIDENCES, *_FOLDS)]
        # Mostly 0/1 is enough here, so that one wrong cell is reported and costs no class.
        flags = [
            at
            for at in rest
            if 2 * sum(truth(cell) is None and not is_minus_one(cell) for cell in self._cells(at))
            < sum(map(bool, self._cells(at)))
        ]
        if not table.named and flags != rest:
            rest, flags = self._without_ids_and_boxes(rest), []
        # Beside two flags, a column of a few recurring names is as likely to be the label.
        recurring = (1 < len(self._values(at)) <= len(rows) / 2 for at in rest if at not in flags)
        if len(flags) > 1 and not any(recurring):
            return _Labels(None, flags)
        rest = self._distinct(rest) if len(rest) <= _MOST_COMPARED else rest
        if len(rest) > 1:
            return self._ask(rest, flags)
        if not rest:
            return _Labels(None, [])
        is_list = not table.named and self.looks_like_classes(rest[0])
        return _Labels(self._claim(rest), [], are_declared=is_list)

    def _without_ids_and_boxes(self, rest: list[int]) -> list[int]:
        """Drop from a list without a header its row numbers, and four last numbers for a box."""
        numeric = {at for at in rest if all(map(_is_number, self._values(at)))}
        if 0 in numeric and len(self._values(0)) == len(self._table.rows) > 2:
            rest = rest[1:]
        return rest[:-4] if len(rest) in (4, 5) and numeric >= {*rest[-4:]} else rest

    def guess_group(self, path: int, labels: _Labels) -> int | None:
        """Take the column, such as `lesion_id`, that says which images show the same thing."""
        label_columns = labels.classes if labels.column is None else [labels.column]
        rows = list({row.cells[path]: row.cells for row in self._table.rows}.values())
        row_labels = [tuple(cells[at] for at in label_columns) for cells in rows]
        class_count, group_counts = len(set(row_labels)), {}
        for at, name in self._free.items():
            pairs = [(cells[at], label) for cells, label in zip(rows, row_labels, strict=True)]
            pairs = [pair for pair in pairs if pair[0]]
            sizes = Counter(cell for cell, _ in pairs)
            if at in label_columns or not _FEWEST_GROUPS <= len(sizes) < len(pairs):
                continue
            is_of_one_class = len(set(pairs)) == len(sizes)
            # A number that two images share by chance, such as an age, spans classes somewhere.
            shared_count = sum(size > 1 for size in sizes.values())
            is_telling = is_of_one_class and shared_count >= max(5, 2 * class_count)
            is_named = _ENTITY.search(name) or (name.endswith("id") and len(sizes) > class_count)
            is_another_label = is_of_one_class and len(sizes) <= class_count
            if (is_telling or is_named) and not is_another_label:
                group_counts[at] = (not _ENTITY.search(name), len(sizes))
        # A patient has several lesions, so the coarser column keeps both together.
        return min(group_counts, key=group_counts.__getitem__, default=None)
