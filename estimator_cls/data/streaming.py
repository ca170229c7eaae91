"""Reading images in the data's own order, and checking each only when its turn comes.

Unlike `load_data`, this keeps no index in memory, needs no labels, and leaves out no bad file.
"""

import contextlib
import logging
import math
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from estimator_cls.config.data import DataConfig
from estimator_cls.data.convert import to_servable
from estimator_cls.data.images.probe import probe_all, probe_bytes
from estimator_cls.data.images.spec import Conversion
from estimator_cls.data.in_memory import Picture, encoded
from estimator_cls.data.index import SPLITS, Example, Skipped, Source, split_named
from estimator_cls.data.listing import Entry, Listing, printable
from estimator_cls.data.memo import stamp_of
from estimator_cls.data.readers import data_path, read_listing
from estimator_cls.data.readers.remote import fetch_images
from estimator_cls.data.sources import read_encoded
from estimator_cls.errors import InputError

__all__ = ["Item", "Pending", "list_images", "listed", "of_images", "read_item"]

_log = logging.getLogger(__name__)


class Item(NamedTuple):
    """An image as the exported graph takes it, or the reason why there is none."""

    id: str
    content: bytes = b""
    fault: str = ""


class _Pixels(NamedTuple):
    id: str
    picture: Image.Image | np.ndarray


# An image that has not been checked yet.
Pending = Entry | Item | _Pixels


@contextlib.contextmanager
def listed(
    config: DataConfig, split: str | None, cache_dir: Path | None
) -> Iterator[tuple[int, Iterator[Pending]]]:
    """Yield the number of images in `split` of `config.path` (None is all), and the images.

    The list waits in a nameless file, so that its memory is free again before a model is loaded.
    """
    with tempfile.TemporaryFile() as spool:
        count = 0
        for count, pending in enumerate(_in_order(config, split, cache_dir), 1):  # noqa: B007
            pickle.dump(pending, spool)
        spool.seek(0)
        yield count, (pickle.load(spool) for _ in range(count))


def of_images(images: Sequence[Picture], cache_dir: Path | None) -> Iterator[Pending]:
    """Wrap pictures as pending images, whose ids are the path or the position."""
    paths = fetch_images((image for image in images if isinstance(image, str | Path)), cache_dir)
    for position, image in enumerate(images):
        if isinstance(image, bytes):
            yield Item(str(position), image)
        elif isinstance(image, str | Path):
            yield Entry(printable(str(image)), Source(str(paths[image])), None)
        else:
            yield _Pixels(str(position), image)


def list_images(config: DataConfig, cache_dir: Path | None) -> Listing:
    """List the images of `config.path`, whether or not they have labels."""
    path = data_path(config)
    listing = read_listing(path, config, cache_dir, needs_labels=False)
    listing.layout.announce(labels=False)
    if not listing.entries:
        first = "".join(f" {item.id}: {item.reason}." for item in listing.skipped[:1])
        remedy = "--data takes an image, a folder, an archive, a manifest or TFRecords."
        raise InputError(f"{path} has no images.{first} {listing.remedy or remedy}")
    return listing


def _in_order(config: DataConfig, split: str | None, cache_dir: Path | None) -> Iterator[Pending]:
    listing = list_images(config, cache_dir)
    wanted = present = {entry.split for entry in listing.entries}
    if split and split.lower() != "all":
        name = split_named(split)
        if name is None or name not in present:
            choices = ", ".join([*(name for name in SPLITS if name in present), "all"])
            raise InputError(f"{config.path} has no split {split!r}. Choose one of: {choices}.")
        wanted = {name}
    if unused := [item for item in listing.skipped if not item.bad]:
        count, first = f"{len(unused):,}", unused[0]
        _log.info("%s entries get no row, such as %s: %s.", count, first.id, first.reason)
    bad: dict[int, list[Skipped]] = {}
    for item in listing.skipped:
        if item.bad and (item.split is None or item.split in wanted or wanted == present):
            bad.setdefault(len(listing.entries) if item.at is None else item.at, []).append(item)
    for position, entry in enumerate(listing.entries):
        yield from (Item(item.id, fault=item.reason) for item in bad.pop(position, ()))
        if entry.split in wanted:
            yield entry
    yield from (Item(item.id, fault=item.reason) for items in bad.values() for item in items)


def read_item(pending: Pending, config: DataConfig, conversion: Conversion, compact: bool) -> Item:
    """Read and check one image. A bad file gives an item with a `fault`, and does not raise.

    An image in memory becomes a file, which is `compact` if it has a network to cross.
    """
    limit = config.max_megapixels
    if isinstance(pending, _Pixels):
        name, measured = f"Image {pending.id}", bool(conversion.intensity_range)
        content = encoded(pending.picture, name, compact=compact, measured=measured)
        return Item(pending.id, to_servable(content, limit, **conversion._asdict()))
    try:
        if isinstance(pending, Entry):
            return _read_entry(pending, config, conversion)
        if fault := pending.fault or probe_bytes(pending.content, limit, conversion.bands).fault:
            return Item(pending.id, fault=fault)
        return Item(pending.id, to_servable(pending.content, limit, **conversion._asdict()))
    except InputError as error:
        return Item(pending.id, fault=str(error))


def _read_entry(entry: Entry, config: DataConfig, conversion: Conversion) -> Item:
    try:
        stamp_of(entry.source.path)  # Refuses a named pipe, which would never end.
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return Item(entry.id, fault="file not found")
    except OSError as error:
        return Item(entry.id, fault=f"cannot be read: {error.strerror}")
    (probe,) = probe_all([entry.source], config.max_megapixels, conversion.bands)
    if probe.fault:
        return Item(entry.id, fault=probe.fault)
    size = probe.width, probe.height
    box = entry.box.to_pixels(*size, config) if entry.box else None
    if entry.box and box is None:
        return Item(entry.id, fault="the box is empty or outside the image")
    megapixels = math.ceil(math.prod(size) / 1e6)
    example = Example(entry.id, (), "", *size, entry.source, megapixels=megapixels, box=box)
    return Item(entry.id, read_encoded(example, conversion))
