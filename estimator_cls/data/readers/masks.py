"""Telling masks from the photos that they belong to.

A name only makes a file a suspect, since `mask/` may be a class. Its pixels decide.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from estimator_cls.data.convert import ImageError, open_image
from estimator_cls.data.readers.files import words
from estimator_cls.data.sampling import spread

__all__ = ["find_masks", "is_mask_folder", "photos_stem"]

_MASK_WORDS = {
    *("mask", "masks", "seg", "segs", "segmentation", "segmentations", "trimap", "trimaps"),
    *("gt", "groundtruth", "truth", "superpixels"),
}
_MASK_FOLDER_WORDS = {
    *_MASK_WORDS,
    *("label", "labels", "ann", "annotation", "annotations", "segmentationclass"),
    "segmentationobject",
}
# A stem such as `a_mask` or `a-seg_2`, or such as `mask_a`.
_TAGGED = re.compile(r"(?P<stem>.+?)[ _.-]+(?P<tag>[A-Za-z]+)([ _.-]*\d)?")
_PREFIXED = re.compile(r"(?P<tag>[A-Za-z]+)[ _.-]+(?P<stem>.+)")
_LOSSY = (".jpg", ".jpeg", ".jfif", ".heic", ".avif")
_MOST_COLOURS, _MOST_OPENED, _MOST_MEGAPIXELS = 32, 7, 64
# Soft edges and JPEG's ringing leave most of a mask within this many levels of black or white.
_MARGIN, _MOST_MIDTONES = 24, 0.3


class _Look(NamedTuple):
    size: tuple[int, int]
    has_few_colours: bool
    midtones: float
    """The share of the pixels that are neither black nor white."""


class _Suspect(NamedTuple):
    file: str
    photo: str
    is_named_as_mask: bool


def find_masks(root: Path, images: Sequence[str]) -> set[str]:
    """Find the masks among `images`, which are paths below `root`."""
    masks: set[str] = set()
    # Files that are stored alike. A few are opened for all of them.
    kinds: dict[tuple[str, ...], list[_Suspect]] = defaultdict(list)
    for tag, suspect in _suspects(images):
        folder = posixpath.dirname(suspect.file)
        if _says_mask(tag) and folder == posixpath.dirname(suspect.photo):
            masks.add(suspect.file)  # It may be the photo with its background cut away.
        else:
            suffix = posixpath.splitext(suspect.file)[1]
            kinds[posixpath.basename(folder), tag, suffix].append(suspect)
    for suspects in kinds.values():
        verdicts = [_is_mask(root, suspects[at]) for at in spread(len(suspects), _MOST_OPENED)]
        if 2 * sum(verdicts) > len(verdicts) and all(s.is_named_as_mask for s in suspects):
            masks.update(suspect.file for suspect in suspects)
        elif any(verdicts):
            masks.update(s.file for s in suspects if all(verdicts) or _is_mask(root, s))
    return masks | _in_folders_of_masks(images, masks)


def _says_mask(name: str) -> bool:
    return not _MASK_WORDS.isdisjoint(words(name))


def _tags(stem: str) -> list[tuple[str, str]]:
    """List the ways to read a file's stem as another stem and a tag."""
    matches = filter(None, (_TAGGED.fullmatch(stem), _PREFIXED.fullmatch(stem)))
    return [(match["stem"], match["tag"]) for match in matches]


def photos_stem(masks_stem: str) -> str:
    """Take from a mask's stem the word that marks it as one."""
    untagged = (stem for stem, tag in _tags(masks_stem) if tag.lower() in _MASK_FOLDER_WORDS)
    return next(untagged, masks_stem)


def is_mask_folder(path: str) -> bool:
    """Tell whether a path of folders has a word such as `masks` in it."""
    return not _MASK_FOLDER_WORDS.isdisjoint(words(path))


def _suspects(images: Sequence[str]) -> Iterator[tuple[str, _Suspect]]:
    """Yield each file that has the stem of another, with the word that it adds, if any."""
    # By stem, and by the folder that holds the file, the one above that, and the top.
    namesakes: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    parts = [(file, *posixpath.split(posixpath.splitext(file)[0])) for file in images]
    marked = {folder: is_mask_folder(folder) for folder in {folder for _, folder, _ in parts}}
    for file, folder, stem in sorted(parts, key=lambda part: marked[part[1]]):
        for place in (folder, f"{posixpath.dirname(folder)}/*", None):
            namesakes[stem, place].append(file)

    for file, folder, stem in parts:
        for base, tag in [(stem, ""), *_tags(stem)]:
            is_named = marked[folder] or _says_mask(tag)
            if not is_named and file.lower().endswith(_LOSSY):
                continue
            # `photo/1.jpg` and `sketch/1.png` are two classes, so only a name reaches further.
            places = [folder, *[f"{posixpath.dirname(folder)}/*"] * (is_named or bool(tag))]
            others = (
                other
                for place in (*places, *[None] * is_named)
                for other in namesakes.get((base, place), ())[:2]
                if other != file
            )
            photo = min(others, key=lambda other: marked[posixpath.dirname(other)], default=None)
            if photo:
                yield tag, _Suspect(file, photo, is_named)


def _in_folders_of_masks(images: Sequence[str], masks: set[str]) -> set[str]:
    """Find the files whose photo is missing, in a folder such as `masks/` that is mostly masks."""
    by_folder = defaultdict(list)
    for file in images if masks else ():
        by_folder[posixpath.dirname(file)].append(file)
    return {
        file
        for folder, files in by_folder.items()
        if is_mask_folder(folder) and len(masks.intersection(files)) > 0.75 * len(files)
        for file in files
    }


def _is_mask(root: Path, suspect: _Suspect) -> bool:
    """Tell whether a file is a drawing in a few tones, and its photo is not."""
    try:
        mask, photo = _look(root / suspect.file), _look(root / suspect.photo)
    except (ImageError, OSError):
        return False
    is_drawn = (mask.has_few_colours and not photo.has_few_colours) or (
        mask.midtones <= _MOST_MIDTONES and 2 * mask.midtones < photo.midtones
    )
    return is_drawn and (suspect.is_named_as_mask or mask.size == photo.size)


def _look(path: Path) -> _Look:
    if not path.is_file() or path.stat().st_size > _MOST_MEGAPIXELS * 2**20:
        raise ImageError("not worth opening")
    with open_image(path.read_bytes(), _MOST_MEGAPIXELS) as image:
        exact: Image.Image = image.convert("I") if image.mode.startswith("I") else image
        small = exact.resize((128, 128), Image.Resampling.NEAREST)
        pixels = np.asarray(small.convert("RGB"))
        is_extreme = (pixels < _MARGIN).all(axis=-1) | (pixels > 255 - _MARGIN).all(axis=-1)
        return _Look(image.size, bool(exact.getcolors(_MOST_COLOURS)), 1 - is_extreme.mean())
