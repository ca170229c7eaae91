"""Pairs photos with the masks of their defects, which serve only to score where a model points."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from estimator_cls.data.convert import ImageError, open_image, upright_rgb
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.listing import A_MASK
from estimator_cls.data.readers.files import is_image_name
from estimator_cls.data.readers.masks import photos_stem
from estimator_cls.errors import InputError
from estimator_cls.support.urls import Location

__all__ = ["check_masks_folder", "peak_hits"]


def check_masks_folder(folder: Location | None) -> None:
    """Raise `InputError` unless `data.masks` is unset or a folder on this machine."""
    if folder and not (isinstance(folder, Path) and folder.is_dir()):
        raise InputError(f"--masks {folder} is no folder on this machine. Check the path.")


def _masks_within(index: DataIndex, examples: Sequence[Example]) -> Iterable[Path]:
    """List the masks that the data's reader has left out. Their ids start where the photos' do."""
    roots = (e.source.path.removesuffix(e.id) for e in examples if e.source.path.endswith(e.id))
    root = next(roots, None)
    return [Path(root, item.id) for item in index.skipped if root and item.reason == A_MASK]


def _paired(examples: Sequence[Example], masks: Iterable[Path]) -> dict[int, Path]:
    """Find each example's mask by its name, and by its folder's where several classes share one."""
    by_stem = defaultdict(list)
    for mask in masks:
        for stem in {mask.stem, photos_stem(mask.stem)}:  # A photo's own name may have such a word.
            by_stem[stem].append(mask)
    photos, found = [Path(example.source.path) for example in examples], {}
    folders = {photo.parent.name for photo in photos}
    for at, photo in enumerate(photos):
        alike = by_stem[photo.stem]
        own = [mask for mask in alike if mask.parent.name == photo.parent.name]
        own = own or [mask for mask in alike if mask.parent.name not in folders]
        if len(own) == 1 and not examples[at].box:
            found[at] = own[0]
    return found


def _marked(path: Path) -> np.ndarray:
    """Read where a mask is not black. A JPEG's ringing stays under half of its brightest."""
    try:
        with open_image(path.read_bytes(), 256) as image:
            levels = np.asarray(upright_rgb(image)).max(axis=2)
    except (ImageError, OSError) as error:
        raise InputError(
            f"The mask {path} cannot be read ({error}). Repair or remove it."
        ) from error
    is_lossy = path.suffix.lower() in (".jpg", ".jpeg")
    return np.asarray(levels > (levels.max() // 2 if is_lossy else 0))


def peak_hits(
    index: DataIndex,
    examples: Sequence[Example],
    peaks: np.ndarray,
    patch: tuple[float, float],
    folder: Location | None,
) -> list[bool]:
    """Say for each example whose mask marks something whether its peak lies within a patch of that.

    Args:
        index: The data, which may hold the masks.
        examples: The photos.
        peaks: Each one's x and y, in its own pixels.
        patch: A patch's width and height, as shares of a photo's.
        folder: Where the masks are, if not within the data.
    """
    if isinstance(folder, Path):
        masks: Iterable[Path] = (path for path in folder.rglob("*") if is_image_name(path.name))
    else:
        masks = _masks_within(index, examples)
    hits = []
    for at, path in _paired(examples, masks).items():
        marked = _marked(path)
        places = (np.argwhere(marked)[:, ::-1] + 0.5) / marked.shape[::-1]
        peak = peaks[at] / (examples[at].width, examples[at].height)
        if len(places):
            hits.append(bool((np.abs(places - peak) <= patch).all(axis=1).any()))
    return hits
