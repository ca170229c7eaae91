"""Fetches the data at a URL, and the images that a table names there."""

import os
import posixpath
import re
import tempfile
from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.data.index import Source
from estimator_cls.data.listing import Listing
from estimator_cls.data.readers.label_tables import read_lone_table
from estimator_cls.data.sampling import spread
from estimator_cls.errors import InputError
from estimator_cls.storage.staging import fetch, fetch_files
from estimator_cls.storage.store import StoreError
from estimator_cls.support.urls import as_url, origin_of

__all__ = ["fetch_beside", "fetch_listed", "fetch_url_rows"]

_SAMPLE = 8
# What may name the classes of a table or a shard beside it.
_SIDE_FILES = ("metadata.json", "features.json", "classes.txt", "labels.txt")
# One with a query or a password has had that hidden, and so cannot be fetched.
_ROW_URL = re.compile(r"[A-Za-z][\w.-]+://[^?@]+")


def fetch_beside(file: Path, cache_dir: Path | None) -> None:
    """Fetch the small files that belong with a file that was fetched alone."""
    if (folder := origin_of(file.parent)) and not folder.startswith("http"):
        fetch_files([f"{folder}/{name}" for name in _SIDE_FILES], cache_dir, guessed=True)


def fetch_listed(table: Path, config: DataConfig, cache_dir: Path | None) -> None:
    """Fetch the images that a table from a bucket names by paths from its folder, or one above.

    If it names them in another way, such as by ids, all of its folder is fetched.
    """
    if config.image_root or not (home := origin_of(table.parent)):
        return
    with tempfile.TemporaryDirectory() as empty:
        entries = read_lone_table(table, config.with_fallbacks(image_root=empty)).entries
    paths = (entry.source.path.removeprefix(f"{empty}/") for entry in entries)
    if not (names := [name for name in dict.fromkeys(paths) if "://" not in name]):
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
