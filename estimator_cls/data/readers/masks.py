"""Telling masks from the photos that they belong to."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image

from estimator_cls.data.convert import ImageError, open_image
from estimator_cls.data.readers.files import is_image_name, words

__all__ = ["find_masks", "says_mask"]

_MASK_WORDS = {
    *("mask", "masks", "seg", "segs", "segmentation", "segmentations", "trimap", "trimaps"),
    *("gt", "groundtruth", "truth", "superpixels"),
}
# A stem such as `a_mask` or `a-seg_2`, or such as `mask_a`.
_TAGGED = re.compile(r"(?P<stem>.+?)[ _.-]+(?P<tag>[A-Za-z]+)([ _.-]*\d)?")
_PREFIXED = re.compile(r"(?P<tag>[A-Za-z]+)[ _.-]+(?P<stem>.+)")
_LOSSY = (".jpg", ".jpeg", ".jfif", ".heic", ".avif")
_MOST_COLORS, _MOST_OPENED, _MOST_MEGAPIXELS = 32, 5, 64


def says_mask(name: str) -> bool:
    """Tell whether a name, or a path of folders, has a word such as `masks` in it."""
    return not _MASK_WORDS.isdisjoint(words(name))


def find_masks(root: Path, files: Iterable[str], class_of: Callable[[str], str]) -> set[str]:
    """Find the masks among `files`, which are paths below `root`.

    A mask has the stem of a photo in its class, perhaps with a word added. Either its name or its
    folder says what it is, or it is a drawing of a few colours. In a folder that may be a class
    of its own, such as `mask/`, both must hold.
    """
    parts = {file: _parts(file, class_of(file)) for file in files if is_image_name(file)}
    near: dict[tuple[str, str], list[str]] = defaultdict(list)
    anywhere: dict[str, str] = {}
    for file, (class_name, folder, stem) in parts.items():
        if not says_mask(folder):
            near[class_name, stem].append(file)
            if not says_mask(class_name):
                anywhere[stem] = file

    masks: set[str] = set()
    # Files that are stored alike, each with a photo. A few are opened for all of them.
    suspects: dict[tuple[str, ...], list[tuple[str, str]]] = defaultdict(list)
    for file, (class_name, folder, stem) in parts.items():
        tagged = (pattern.fullmatch(stem) for pattern in (_TAGGED, _PREFIXED))
        for base, tag in [
            (stem, ""),
            *((match["stem"], match["tag"]) for match in tagged if match),
        ]:
            photo = next(
                (other for other in near.get((class_name, base), ()) if other != file), None
            )
            if photo and (says_mask(folder) or says_mask(tag)):
                masks.add(file)
            elif not file.lower().endswith(_LOSSY):
                apart = class_name if says_mask(class_name) and not photo else ""
                if photo := anywhere.get(base) if apart else photo:
                    kind = apart, posixpath.basename(folder), tag, posixpath.splitext(file)[1]
                    suspects[kind].append((file, photo))
    for pairs in suspects.values():
        sample = pairs[:: -(-len(pairs) // _MOST_OPENED)]
        if all(_is_drawn_on(root / file, root / photo) for file, photo in sample):
            masks.update(file for file, _ in pairs)
    return masks


def _parts(file: str, class_folder: str) -> tuple[str, str, str]:
    """Split a path into its class, its folders below that, and its stem."""
    folder, _, name = file.removeprefix(f"{class_folder}/").rpartition("/")
    return class_folder, folder, name.rpartition(".")[0]


def _is_drawn_on(mask: Path, photo: Path) -> bool:
    """Tell whether the first image looks like a mask of the second: same size, few colours."""

    def look(path: Path) -> tuple[tuple[int, int], bool]:
        if not path.is_file() or path.stat().st_size > _MOST_MEGAPIXELS * 2**20:
            raise ImageError("not worth opening")
        with open_image(path.read_bytes(), _MOST_MEGAPIXELS) as image:
            colors: Image.Image = image.convert("I") if image.mode.startswith("I") else image
            return image.size, colors.getcolors(_MOST_COLORS) is not None

    try:
        size, few_colors = look(mask)
        return few_colors and look(photo) == (size, False)
    except (ImageError, OSError):
        return False
