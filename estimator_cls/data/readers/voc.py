"""The reader for Pascal VOC folders: Annotations, JPEGImages and perhaps ImageSets/Main."""

import os
from pathlib import Path
from xml.etree import ElementTree

from estimator_cls.config.data import DataConfig
from estimator_cls.data.index import Skipped, Source, split_named
from estimator_cls.data.listing import Box, Entry, Listing, printable
from estimator_cls.data.readers.files import children, is_image_name, walk
from estimator_cls.errors import InputError

__all__ = ["is_voc", "read_voc"]


def _child(folder: Path, *names: str) -> Path | None:
    """Find a subfolder by any of `names`, in any letter case."""
    found = {name.lower(): name for name in children(folder)[0]}
    return next((folder / found[name] for name in names if name in found), None)


def _folders(root: Path) -> tuple[Path, Path] | None:
    annotations, images = _child(root, "annotations"), _child(root, "jpegimages", "images")
    return (annotations, images) if annotations and images else None


def is_voc(root: Path) -> bool:
    """Tell whether `root` has a folder of images, and beside it an XML file named after one."""
    folders = _folders(root)
    if not folders:
        return False
    stems = {name[:-4] for name in walk(folders[0]) if name.lower().endswith(".xml")}
    return bool(stems) and any(os.path.splitext(name)[0] in stems for name in walk(folders[1]))


def _by_stem(folder: Path) -> dict[str, str]:
    files = (name for name in walk(folder) if not name.endswith("/"))
    names = sorted(files, key=lambda name: is_image_name(name) or name.endswith(".xml"))
    return {os.path.splitext(name)[0]: name for name in names}


def _image_sets(root: Path) -> dict[str, str] | None:
    """Read the split of each listed image, or return None if there are no lists."""
    sets = _child(root, "imagesets")
    if sets is None:
        return None
    folder = _child(sets, "main") or sets
    splits: dict[str, str] = {}
    trainval: dict[str, str] = {}
    for name in children(folder)[1]:
        stem, suffix = os.path.splitext(name.lower())
        split = split_named(stem)
        if suffix != ".txt" or not (split or stem == "trainval"):
            continue
        for line in os.fsdecode((folder / name).read_bytes()).removeprefix("\ufeff").splitlines():
            image = line.strip()
            if not image:
                continue
            image = os.path.splitext(image)[0] if is_image_name(image) else image
            if split is None:
                trainval[image] = "train"
            elif splits.setdefault(image, split) != split:
                raise InputError(
                    f"{folder} lists {printable(image)} for both {splits[image]} and {split}. "
                    "Keep it in one list."
                )
    return {**trainval, **splits} or None


def _objects(annotation: Path, config: DataConfig) -> list[tuple[str, Box | None]]:
    objects = []
    for element in ElementTree.parse(annotation).getroot().findall("object"):
        difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        name = element.findtext("name", "").strip()
        if not name:
            raise ValueError("an object has no name")
        if difficult and not config.voc_difficult:
            continue
        box = None
        if config.boxes:
            left, top, right, bottom = (
                float(element.findtext(f"bndbox/{edge}", ""))
                for edge in ("xmin", "ymin", "xmax", "ymax")
            )
            box = Box(left - 1, top - 1, right, bottom, in_pixels=True)  # VOC counts from 1.
        objects.append((name, box))
    return objects


def read_voc(root: Path, config: DataConfig, default_split: str | None = None) -> Listing:
    """List a VOC folder's images with their objects as labels, or each box if `config.boxes`."""
    folders = _folders(root)
    assert folders, "is_voc was asked first"
    annotations, images = (_by_stem(folder) for folder in folders)
    splits = _image_sets(root)
    listing = Listing(multi_label=not config.boxes)
    listing.layout.reasons = ["Pascal VOC: an XML file for each image."]
    image_stems = (stem for stem, file in images.items() if is_image_name(file))
    for stem in sorted({*annotations, *image_stems, *(splits or ())}):
        file = images.get(stem, f"{stem}.jpg")
        name = printable(f"{folders[1].name}/{file}")
        source = Source(f"{folders[1]}/{file}")
        split = (default_split or "train") if splits is None else splits.get(stem)
        if split is None:
            listing.skipped.append(Skipped(name, "in no image set", bad=False))
            continue
        if stem not in annotations:
            listing.entries.append(Entry(name, source, None, split))
            continue
        try:
            objects = _objects(folders[0] / annotations[stem], config)
        except (ElementTree.ParseError, ValueError, LookupError, OSError) as error:
            reason = f"damaged annotation: {printable(annotations[stem])}: {error}"
            listing.skipped.append(Skipped(name, reason, at=len(listing.entries), split=split))
            continue
        if not config.boxes:
            labels = tuple(sorted({label for label, _ in objects}))
            listing.entries.append(Entry(name, source, labels, split))
        elif not objects:
            listing.skipped.append(Skipped(name, "no box", bad=False))
        else:
            listing.entries += [
                Entry(f"{name}#{number}", source, (label,), split, box=box)
                for number, (label, box) in enumerate(objects, 1)
            ]
    return listing
