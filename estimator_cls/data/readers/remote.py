"""Fetches the data at a URL, and the images that a table names there.

This is the one module of `data` that knows of buckets. The readers see only local paths.
"""

import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.data.index import Source
from estimator_cls.data.listing import Listing, printable
from estimator_cls.data.readers.archive import is_archive
from estimator_cls.data.readers.label_tables import paths_in_table
from estimator_cls.data.sampling import spread
from estimator_cls.errors import InputError
from estimator_cls.storage.staging import fetch, fetch_files
from estimator_cls.storage.store import StoreError
from estimator_cls.support.urls import Location, Url, as_url, origin_of

__all__ = ["fetch_data", "fetch_images", "fetch_listed", "fetch_url_rows", "is_url", "name_in_url"]

_SAMPLE = 8
# What may name the classes of a table or a shard beside it.
_SIDE_FILES = ("metadata.json", "features.json", "classes.txt", "labels.txt")
# One with a query or a password has had that hidden, and so cannot be fetched.
_ROW_URL = re.compile(r"[A-Za-z][\w.-]+://[^?@]+")


def is_url(path: str | Path) -> bool:
    """Whether a path names a place in a bucket or on the web."""
    return as_url(path) is not None


def name_in_url(path: Url) -> str:
    """Name the data at a URL: the last part before any wildcard, without its file suffix."""
    url = as_url(path) or ""
    if "*" in url:
        url = url.partition("*")[0].rpartition("/")[0]
    return printable(url.rpartition("/")[2].lstrip(".").partition(".")[0])


def fetch_data(
    path: Location, config: DataConfig, cache_dir: Path | None
) -> tuple[Path, DataConfig]:
    """Return the local path of the data, and settings whose `image_root` is local too."""
    if config.image_root:
        image_root = fetch(config.image_root, cache_dir)
        if not image_root.is_dir():
            raise InputError(f"{image_root} is not a folder. Check --image_root.")
        config = config.model_copy(update={"image_root": image_root})
    local = fetch(path, cache_dir)
    if local.is_file() and not is_archive(local):
        _fetch_side_files(local, cache_dir)
    return local, config


def _fetch_side_files(file: Path, cache_dir: Path | None) -> None:
    """Fetch the small files that belong with a file that was fetched alone."""
    folder = origin_of(file.parent)
    if folder and not folder.startswith("http"):
        fetch_files([f"{folder}/{name}" for name in _SIDE_FILES], cache_dir, guessed=True)


def fetch_images(paths: Iterable[str | Path], cache_dir: Path | None) -> dict[str | Path, Path]:
    """Return each image's local path, after fetching those that are URLs."""
    urls = {path: as_url(path) for path in paths}
    copies = fetch_files(set(filter(None, urls.values())), cache_dir)
    return {path: copies[url] if url else Path(path).expanduser() for path, url in urls.items()}


def fetch_listed(table: Path, config: DataConfig, cache_dir: Path | None) -> None:
    """Fetch the images that a table from a bucket names by paths from its folder, or one above.

    If it names them in another way, such as by ids, all of its folder is fetched.
    """
    home = origin_of(table.parent)
    if config.image_root or not home:
        return
    names = [name for name in dict.fromkeys(paths_in_table(table, config)) if "://" not in name]
    if not names:
        return
    for base in filter(origin_of, table.parents):
        places = (origin_of(os.path.normpath(base / name)) for name in names)
        urls = [url for url in places if url]
        guesses = [urls[at] for at in spread(len(urls), _SAMPLE)]
        sample = fetch_files(guesses, cache_dir, guessed=True)
        if 2 * sum(map(Path.is_file, sample.values())) > len(sample):
            fetch_files(urls, cache_dir)
            return
    fetch(home, cache_dir)


def fetch_url_rows(listing: Listing, cache_dir: Path | None) -> None:
    """Fetch the images that rows give as URLs, unless most have copies beside the table."""
    urls = {
        at: entry.id.rpartition("#")[0] if entry.box else entry.id
        for at, entry in enumerate(listing.entries)
        if _ROW_URL.fullmatch(entry.id) and not os.path.isfile(entry.source.path)
    }
    if 2 * len(urls) <= len(listing.entries):
        return
    try:
        copies = fetch_files(filter(as_url, urls.values()), cache_dir)
    except (InputError, StoreError) as error:
        name = posixpath.basename(next(iter(urls.values())))
        remedy = f"If {name} and the others have local copies, pass their folder as --image_root."
        raise type(error)(f"{error} {remedy}") from None
    for at, url in urls.items():
        listing.entries[at] = listing.entries[at]._replace(source=Source(str(copies[url])))
