"""Finding the file that a table's row names, however its path was written."""

import filecmp
import functools
import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

from estimator_cls.config.data import DataConfig
from estimator_cls.data.index import Source
from estimator_cls.data.layout import some
from estimator_cls.data.listing import printable
from estimator_cls.data.readers.files import IMAGE_SUFFIXES, is_image_name, split_in_name
from estimator_cls.data.readers.inventory import Inventory
from estimator_cls.data.readers.masks import is_mask_folder

__all__ = ["Finder", "Located", "locate"]

# A URL, or an absolute path, which may come from another machine.
_FOREIGN = re.compile(r"[A-Za-z][\w+.-]*:/+|/")
# The zeros before a number that is a whole name, which a spreadsheet drops.
_PADDING = re.compile(r"(?<![^/])0+(?=\d+$)")
_SAMPLE = 50
# More files of one name than this are not compared.
_MOST_COPIES = 3


class Located(NamedTuple):
    """An image's id and file. If several files fit, `fault` names them."""

    id: str
    source: Source
    fault: str = ""


def locate(written: str, root: str) -> Located:
    """Find the id and the file of a path from `root`, perhaps written on another system."""
    name = written.replace("\\", "/")
    if re.match(r"[A-Za-z]:/|/", name) and not os.path.isfile(name):
        # Absolute on another machine: take the longest ending, folder included, that is here.
        parts = name.split("/")
        endings = ("/".join(parts[start:]) for start in range(1, len(parts) - 1))
        name = next((end for end in endings if end and os.path.isfile(f"{root}/{end}")), name)
    if not (name == written and name.isascii() and is_image_name(name)):
        forms = [name, written, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
        # Under a locale that is not UTF-8, Python spells the same name with escapes.
        forms.append(os.fsdecode(name.encode(errors="backslashreplace")))
        forms += [name + suffix for suffix in (*IMAGE_SUFFIXES, ".JPG", ".JPEG", ".PNG")]
        name = next((form for form in forms if os.path.isfile(os.path.join(root, form))), name)
    shown = name if "://" in name else posixpath.normpath(name).removeprefix(f"{root}/")
    return Located(printable(shown), Source(os.path.join(root, name)))


def _without_suffix(path: str) -> str:
    return path.rpartition(".")[0] if is_image_name(path) else path


def _endings(path: str) -> Iterator[str]:
    """Yield ever shorter endings of a path: `a/b/01.jpg` gives `a/b/1`, `b/1` and `1`."""
    path = _PADDING.sub("", unicodedata.normalize("NFC", _without_suffix(path)))
    while path:
        yield path
        path = path.partition("/")[2]


def _as_path(written: str) -> str:
    """Drop a URL's scheme, query and escapes, and whatever starts an absolute path."""
    path = written.replace("\\", "/")
    if start := _FOREIGN.match(path):
        before, _, query = path[start.end() :].partition("?")
        # A labelling tool may serve a file as `/files/?d=path`.
        path = query.partition("=")[2] if before.endswith("/") else before
        path = unquote(path) if query or start[0].startswith("http") else path
    return posixpath.normpath(path)


def _hints_in(path: str) -> set[str]:
    """Return the hints that a file matches: its folders, their splits, and "", which all match."""
    folders = path.split("/")[:-1]
    return {"", *folders, *filter(None, map(split_in_name, folders))}


def _as_written(files: list[str], path: str, table_folders: Sequence[str]) -> list[str]:
    """Prefer the files that have a path's very place, then its very name, and are no masks."""
    place, name = "/".join([*table_folders, path]), posixpath.basename(path)
    there = [file for file in files if place in (file, _without_suffix(file))]
    named = [f for f in files if name in map(posixpath.basename, (f, _without_suffix(f)))]
    photos = [file for file in named or files if not is_mask_folder(posixpath.dirname(file))]
    return there or photos or named or files


class Finder:
    """Finds an image below a folder from the end of its path. It lists the folder on first use."""

    def __init__(self, root: Path, list_files: Callable[[], Inventory]) -> None:
        self.root = root
        self._list_files = functools.cache(list_files)
        self._by_hint: dict[str, dict[str, list[str]]] = {}

    @classmethod
    def below(cls, root: Path, config: DataConfig) -> Self:
        """Make a finder for a folder that may hold much else, some of it locked."""
        return cls(root, lambda: Inventory(root, config, skips_locked=True))

    @property
    def files(self) -> Inventory:
        """The files below the root."""
        return self._list_files()

    @functools.cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for image in self.files.selected:
            for ending in _endings(image):
                found[ending].append(image)
        return found

    @functools.cached_property
    def _by_folder(self) -> dict[str, dict[str, list[str]]]:
        """By a folder's name and then its path, the images in it or further down."""
        found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for image in self.files.selected:
            folders = image.split("/")[:-1]
            for depth, name in enumerate(folders, 1):
                found[name]["/".join(["", *folders[:depth]])].append(image)
        return found

    def in_folder(self, written: str) -> list[str]:
        """List the images in the folder that a cell names. There are none if several fit."""
        path = "/" + written.replace("\\", "/").strip("/")
        named = self._by_folder.get(path.rpartition("/")[2], {})
        fitting = [each for each in named if each.endswith(path) or path.endswith(each)]
        return named[fitting[0]] if len(fitting) == 1 else []

    def knows(self, written: str) -> bool:
        """Tell whether some image has the name that a cell ends in."""
        return any(ending in self._by_ending for ending in _endings(_as_path(written)))

    def find_all(
        self, names: Sequence[str], hints: Sequence[Sequence[str]], folder: Path
    ) -> list[Located]:
        """Find the images that a table in `folder` names.

        Paths start from `folder`, or from one above it. If neither holds for most, each is taken
        for the ending of a path, and its `hints`, such as its split, choose among those that fit.
        """
        sample = names[:: max(len(names) // _SAMPLE, 1)]

        def holds_most(base: Path) -> bool:
            files = (locate(name, str(base)).source.path for name in sample)
            return 2 * sum(map(os.path.isfile, files)) >= len(sample)

        # An id without a suffix may fit a mask too, or lack the zeros of only some files.
        are_ids = not any(posixpath.splitext(name)[1] for name in sample)
        if are_ids or not holds_most(folder):
            if 2 * sum(map(self.knows, sample)) >= len(sample):
                return self._search(names, hints, folder)
            folder = next(filter(holds_most, (folder, *folder.parents)), folder)
        located = [locate(name, str(folder)) for name in names]
        if folder == self.root or not folder.is_relative_to(self.root):
            return located
        prefix = printable(folder.relative_to(self.root).as_posix())
        return [
            image
            if "://" in image.id
            else image._replace(id=posixpath.normpath(posixpath.join(prefix, image.id)))
            for image in located
        ]

    def _search(
        self, names: Sequence[str], hints: Sequence[Sequence[str]], folder: Path
    ) -> list[Located]:
        paths = {name: _as_path(name) for name in names}
        uses = Counter(end for path in set(paths.values()) for end in _endings(path))
        table_folders = (
            folder.relative_to(self.root).parts if folder.is_relative_to(self.root) else ()
        )

        def find(name: str, hints: Sequence[str]) -> Located:
            for dropped, ending in enumerate(_endings(paths[name])):
                if dropped and uses[ending] > 1:
                    break  # The folders that are gone told it from another row's image.
                fitting = self._by_ending.get(ending)
                if not fitting:
                    continue
                if dropped and not _FOREIGN.match(name.replace("\\", "/")):
                    # Only the folders above the root may be gone: `cat/1` is not `dog/1`.
                    fitting = [file for file in fitting if file.count("/") == ending.count("/")]
                else:
                    fitting = self._narrowed(ending, [*table_folders, *hints])
                if 1 < len(fitting) <= _SAMPLE:
                    fitting = _as_written(fitting, paths[name], table_folders)
                if fitting:
                    return self._one_of(fitting, name)
            return locate(name, str(folder))

        return [find(name, hint) for name, hint in zip(names, hints, strict=True)]

    def _narrowed(self, ending: str, hints: Sequence[str]) -> list[str]:
        """Narrow down the files with an ending: prefer those in hinted folders."""
        fitting = self._by_ending[ending]
        if len(fitting) == 1:
            return fitting
        groups = self._by_hint.get(ending)
        if groups is None:
            groups = self._by_hint[ending] = {}
            for file in fitting:
                for hint in _hints_in(file):
                    groups.setdefault(hint, []).append(file)
        fitting = min((groups[hint] for hint in ("", *hints) if hint in groups), key=len)
        if len(fitting) <= _SAMPLE:
            for hint in hints:
                fitting = [file for file in fitting if hint in _hints_in(file)] or fitting
        return fitting

    def _one_of(self, files: Sequence[str], name: str) -> Located:
        first, *others = (f"{self.root}/{file}" for file in files[: _MOST_COPIES + 1])
        copies = len(others) < _MOST_COPIES and all(filecmp.cmp(first, o, False) for o in others)
        if copies:
            return Located(printable(files[0]), Source(first))
        shown = some(map(printable, files[:2]))
        return Located(printable(name), Source(first), f"several files fit: {shown}")
