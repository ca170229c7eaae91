"""Gives a local path for an input or an output. A path that is local already stays as it is."""

import contextlib
import fnmatch
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from estimator_cls import atomic
from estimator_cls.outputs import writing
from estimator_cls.storage import versions
from estimator_cls.storage.mirror import Mirror
from estimator_cls.storage.store import in_parallel
from estimator_cls.urls import as_path, as_url

__all__ = ["deliver_text", "delivering", "fetch", "fetch_files", "fetch_versions"]


def fetch(given: str | Path, cache_dir: Path | None) -> Path:
    """Fetch a file, a folder, or the files that a pattern with `*` matches."""
    if not (url := as_url(given)):
        return as_path(given)
    root, pattern = url, ""
    if found := re.fullmatch(r"([^*]*)/([^/]*\*.*)", url):
        root, pattern = found.groups()
    mirror = Mirror(root, cache_dir)
    listing = mirror.store.listing()
    # These match more than the pattern does, which the caller then applies to the copies.
    loose = (pattern.replace("**/", "*") or "*", "*.json")
    mirror.pull(listing, {key for own in loose for key in fnmatch.filter(listing, own)})
    return mirror.local / pattern


def fetch_files(urls: Iterable[str], cache_dir: Path | None) -> dict[str, Path]:
    """Fetch single files without listing their folders. One that is not there has no copy."""
    by_bucket: dict[str, dict[str, str]] = defaultdict(dict)
    copies: dict[str, Path] = {}
    for url in urls:
        bucket, key = re.findall(r"(?s)([^:]+:/+[^/]+)/?(.*)", as_url(url) or "")[0]
        by_bucket[bucket][key] = url
    for bucket, keys in by_bucket.items():
        mirror = Mirror(bucket, cache_dir)
        found = zip(keys, in_parallel(mirror.store.file, list(keys)), strict=True)
        mirror.pull({key: stored for key, stored in found if stored}, checked=keys)
        copies |= {url: mirror.local / key for key, url in keys.items()}
    return copies


def fetch_versions(
    url: str, cache_dir: Path | None, select: Callable[[Iterable[int]], list[int]]
) -> dict[int, Path]:
    """Fetch those of a folder's whole versions that `select` picks."""
    mirror = Mirror(url, cache_dir)
    whole = versions.whole_folders(listing := mirror.store.listing(), "")
    chosen = {whole[number] for number in select(whole)}
    mirror.pull(listing, [key for key in listing if versions.numbered_folder(key) in chosen])
    return {int(folder): mirror.local / folder for folder in chosen}


@contextlib.contextmanager
def delivering(given: str | Path, cache_dir: Path | None) -> Iterator[Path]:
    """Yield the path at which to write an output, and upload that if the block succeeds.

    A folder comes with enough of what the store has there to tell whose it is, and to number a
    new version.
    """
    if not (url := as_url(given)):
        with writing(path := as_path(given)):
            yield path
        return
    mirror = Mirror(url, cache_dir, written=True)
    listing = mirror.store.listing()
    newest = list(versions.whole_folders(listing, "").values())[-1:]
    last = [key for key in listing if versions.is_last(key) and posixpath.dirname(key) in newest]
    wanted = [*last, *(key for key in listing if key and "/" not in key)]
    smallest = sorted(filter(None, listing), key=lambda key: listing[key].size or 0)[:1]
    mirror.pull(listing, wanted or smallest)  # A folder that is in use must not look empty.
    with writing(mirror.local):
        yield mirror.local
    mirror.push(mirror.changed())
    mirror.store.delete(versions.abandoned(listing, only_writer=False))


def deliver_text(given: str | Path, text: str, cache_dir: Path | None) -> None:
    """Write a text file, here or in a store."""
    with delivering(given, cache_dir) as path:
        atomic.write_text(path, text)
