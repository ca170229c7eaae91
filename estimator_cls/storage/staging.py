"""Gives a local path for an input or an output. A path that is local already stays as it is."""

import contextlib
import fnmatch
import functools
import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from estimator_cls.errors import InputError, counted
from estimator_cls.storage import versions
from estimator_cls.storage.mirror import Mirror
from estimator_cls.storage.store import (
    DeniedError,
    Store,
    Stored,
    StoreError,
    in_parallel,
    local_key,
)
from estimator_cls.support import atomic
from estimator_cls.support.outputs import writing
from estimator_cls.support.urls import as_url

__all__ = ["deliver_text", "delivering", "fetch", "fetch_files", "fetch_versions"]

_log = logging.getLogger(__name__)


def fetch(given: str | Path, cache_dir: Path | None) -> Path:
    """Fetch a file, a folder, or the files that a pattern with `*` matches."""
    url = as_url(given)
    if not url:
        return Path(given).expanduser()
    root, pattern = str(url), ""
    if found := re.fullmatch(r"([^*]*)/([^/]*\*.*)", url):
        root, pattern = found.groups()

    def is_wanted(key: str) -> bool:
        # This matches more than the pattern does, which the caller then applies to the copies.
        return fnmatch.fnmatch(key, pattern.replace("**/", "*") or "*")

    mirror = Mirror(root, cache_dir)
    listing = mirror.store.listing(needed=is_wanted)
    mirror.pull(listing, [key for key in listing if is_wanted(key) or key.endswith(".json")])
    return mirror.local / pattern


def _look_up(store: Store, key: str) -> Stored | DeniedError | None:
    try:
        return store.file(key)
    except DeniedError as denial:
        return denial


def fetch_files(
    urls: Iterable[str], cache_dir: Path | None, guessed: bool = False
) -> dict[str, Path]:
    """Fetch single files without listing their folders. One that is not there has no copy.

    S3 answers 403 for a missing file to whoever may not list the bucket. So a denial counts as a
    missing file if others can be read, or if the URLs were only `guessed`.
    """
    by_bucket: dict[str, dict[str, str]] = defaultdict(dict)
    for url in urls:
        bucket, key = re.findall(r"(?s)([^:]+:/+[^/]+)/?(.*)", as_url(url) or "")[0]
        by_bucket[bucket][url] = key
    copies: dict[str, Path] = {}
    denials: list[DeniedError] = []
    for bucket, keys_by_url in by_bucket.items():
        mirror, keys = Mirror(bucket, cache_dir), list(dict.fromkeys(keys_by_url.values()))
        found: dict[str, Stored] = {}
        for answer in in_parallel(functools.partial(_look_up, mirror.store), keys):
            if isinstance(answer, DeniedError):
                denials.append(answer)
            elif answer and found.setdefault(local_key(answer.key), answer) != answer:
                raise InputError(
                    f"{bucket}/{answer.key} and {bucket}/{found[local_key(answer.key)].key} would "
                    "be one file on a disk. Rename one."
                )
        mirror.pull(found, checked=[local_key(key) for key in keys])
        copies |= {url: mirror.local / local_key(key) for url, key in keys_by_url.items()}
    if denials and not guessed:
        if not any(copy.is_file() for copy in copies.values()):
            raise denials[0]
        _log.warning("Counting %s as missing. %s", counted(len(denials), "file"), denials[0])
    return copies


def fetch_versions(
    url: str, cache_dir: Path | None, select: Callable[[Iterable[int]], list[int]]
) -> dict[int, Path]:
    """Fetch those of a folder's whole versions that `select` picks."""
    mirror = Mirror(url, cache_dir)
    listing = mirror.store.listing()
    whole = versions.whole_folders(listing, "")
    chosen = {whole[number] for number in select(whole)}
    mirror.pull(listing, [key for key in listing if versions.numbered_folder(key) in chosen])
    return {int(folder): mirror.local / folder for folder in chosen}


@contextlib.contextmanager
def delivering(given: str | Path, cache_dir: Path | None) -> Iterator[Path]:
    """Yield the path at which to write an output, and upload that if the block succeeds.

    A folder comes with enough of what the store has there to tell whose it is, and to number a
    new version.
    """
    url = as_url(given)
    if not url:
        path = Path(given).expanduser()
        with writing(path):
            yield path
        return
    mirror = Mirror(url, cache_dir, "outputs")
    listing = mirror.store.listing()
    newest = list(versions.whole_folders(listing, "").values())[-1:]
    last = [key for key in listing if versions.is_last(key) and posixpath.dirname(key) in newest]
    mirror.pull(listing, [*last, *(key for key in listing if key and "/" not in key)])
    mirror.show_folders(listing)
    with writing(mirror.local):
        yield mirror.local
    written = mirror.changed()
    if not written:
        return
    # A file that the user names is replaced, as on a disk. In a folder, the command has judged
    # only the files that it was shown.
    if taken := mirror.unseen(mirror.store.listing()).intersection(written) - {""}:
        raise StoreError(
            f"Something else has written {url}/{min(taken)}, so nothing was uploaded. "
            "Run the same command again."
        )
    listing = mirror.push(written)
    with contextlib.suppress(StoreError, DeniedError):  # The output is there, which is what counts.
        versions.clear_killed_uploads(mirror.store, listing)


def deliver_text(given: str | Path, text: str, cache_dir: Path | None) -> None:
    """Write a text file, here or in a store."""
    with delivering(given, cache_dir) as path:
        atomic.write_text(path, text)
