"""The requests that go to a store, each tried again before it fails with a plain message."""

import os
import re
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from estimator_cls import atomic
from estimator_cls.errors import InputError, RunError, one_line

__all__ = ["Store", "StoreError", "Stored", "in_parallel"]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_PAUSES = (0.5, 2.0, 6.0)
_THREADS = 16
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
# What the drivers call the facts that change with a file's content.
_STAMPS = ("ETag", "etag", "generation", "blob_id", "LastModified", "mtime", "modify", "created")
_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASSWORD|CONNECTION_STRING")


class StoreError(RunError):
    """A request to a store has failed several times."""


class Stored(NamedTuple):
    """A file in a store. Its `stamp` changes whenever it does."""

    size: int | None
    stamp: str


def in_parallel(
    work: Callable[[_Item], _Result], items: Sequence[_Item]
) -> Generator[_Result, None, None]:
    """Do many requests at once, and yield their results in order. A failure ends the rest."""
    pool = ThreadPoolExecutor(_THREADS)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)


def _stored(info: Mapping[str, object]) -> Stored:
    size = info.get("size")
    # Where a store gives no sign of a change, every file has to be fetched each time.
    stamp = next((str(info[name]) for name in _STAMPS if info.get(name)), str(time.time_ns()))
    return Stored(size if isinstance(size, int) else None, f"{size}:{stamp}")


def _without_secrets(error: Exception) -> str:
    text = re.sub(r"\?\S*=\S*", "", f"{type(error).__name__}: {error}")
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name.upper()) and len(value) > 3:
            text = text.replace(value, "***")
    return one_line(text, 300).rstrip(".")


class Store:
    """The files at or below one URL, by their keys from there. A lone file's key is ""."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url, scheme = url, url.partition(":")[0]
        if scheme not in fsspec.available_protocols():
            raise InputError(f"{url}: there is no kind of store called {scheme}. Try s3, gs or az.")
        try:
            fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            extra = _EXTRAS.get(scheme)
            remedy = f"Install it: pip install 'estimator-cls[{extra}]'" if extra else error
            raise InputError(f"{url} needs a driver that is not installed. {remedy}.") from None
        self._files, root = self._tried("open", lambda: fsspec.core.url_to_fs(url))
        self._root = root.rstrip("/")

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}" if key else self._root

    def _tried(self, verb: str, request: Callable[[], _Result], key: str = "") -> _Result:
        place, pauses = f"{self.url}/{key}".rstrip("/"), list(_PAUSES)
        while True:
            try:
                return request()
            except Exception as error:  # Each driver has types of its own.
                problem = f"Cannot {verb} {place} ({_without_secrets(error)})."
                if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                    remedy = "Check the credentials in the environment, and what they may do."
                    raise InputError(f"{problem} {remedy}") from None
                if not pauses or isinstance(error, FileNotFoundError):
                    remedy = "Check the URL and the connection, and run the same command again."
                    raise StoreError(f"{problem} {remedy}") from None
            time.sleep(pauses.pop(0))

    def _or_none(self, verb: str, request: Callable[[], _Result], key: str = "") -> _Result | None:
        def if_there() -> _Result | None:
            self._files.invalidate_cache()
            try:
                return request()
            except (FileNotFoundError, NotADirectoryError):
                return None

        return self._tried(verb, if_there, key)

    def file(self, key: str = "") -> Stored | None:
        """Look one file up. A folder is none."""
        info = self._or_none("read", lambda: self._files.info(self._path(key)), key)
        return _stored(info) if info and info["type"] != "directory" else None

    def listing(self, depth: int | None = None) -> dict[str, Stored]:
        """List the files below the URL, down to a `depth`, or else the one that it names."""
        if (lone := self.file()) and not self.url.startswith(("s3", "gs")):
            return {"": lone}
        found = self._or_none("list", lambda: self._files.find(self._root, depth, detail=True))
        start = f"{self._root.lstrip('/')}/"
        below = {
            name.lstrip("/").removeprefix(start): _stored(info)
            for name, info in (found or {}).items()
            if name.lstrip("/").startswith(start) and info["type"] != "directory"
        }
        # A console marks a folder with an empty file, and a key may be one that no path can be.
        folders = {key.rpartition("/")[0] for key in below}
        usable = {
            key: stored
            for key, stored in below.items()
            if key not in folders and not {"", ".", ".."} & {*key.split("/")}
        }
        return usable or ({"": lone} if lone else {})

    def read(self, key: str) -> bytes | None:
        """Read a small file, if it is there."""
        return self._or_none("read", lambda: self._files.cat_file(self._path(key)), key)

    def download(self, key: str, stored: Stored, file: Path) -> None:
        """Copy a file to the local disk, where it appears whole or not at all."""

        def request() -> None:
            with atomic.replacing(file, durable=False) as temporary:
                self._files.get_file(self._path(key), str(temporary))
                if stored.size not in (None, size := temporary.stat().st_size):
                    raise OSError(f"{size:,} of its {stored.size:,} bytes came")

        self._tried("read", request, key)

    def _with_folder(self, key: str) -> str:
        path = self._path(key)
        if not self._files.async_impl:  # The others are object stores, which have no folders.
            self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def upload(self, file: Path, key: str) -> None:
        """Copy a local file to the store."""
        self._tried("write", lambda: self._files.put_file(str(file), self._with_folder(key)), key)

    def copy(self, source: str, key: str, original: Path) -> None:
        """Copy a file within the store. If it cannot do so, the `original` is uploaded again."""

        def request() -> None:
            try:
                self._files.cp_file(self._path(source), self._with_folder(key))
            except NotImplementedError:
                self._files.put_file(str(original), self._path(key))

        self._tried("write", request, key)

    def delete(self, keys: Sequence[str]) -> None:
        """Delete files. Those that are gone already are no fault."""

        def one(key: str) -> None:
            self._or_none("delete", lambda: self._files.rm_file(self._path(key)), key)

        list(in_parallel(one, keys))
