"""The requests that go to a store, each tried again before it fails with a plain message."""

import os
import re
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from estimator_cls.errors import InputError, RunError, one_line
from estimator_cls.support import atomic

__all__ = ["DeniedError", "Store", "StoreError", "Stored", "in_parallel", "local_key"]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_PAUSES = (0.5, 2.0, 6.0)
_THREADS = 16
# How long a store may take to finish a copy that it has accepted, and how often we look.
_COPY_SECONDS, _COPY_PAUSE = 120.0, 0.5
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
# What the drivers call the facts that change with a file's content.
_STAMPS = (
    *("ETag", "etag", "generation", "blob_id"),
    *("LastModified", "Last-Modified", "mtime", "modify", "created"),
)
_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASSWORD|CONNECTION_STRING")


class StoreError(RunError):
    """A request to a store has failed several times."""


class DeniedError(InputError):
    """A store has refused a request for lack of credentials or permissions."""


class Stored(NamedTuple):
    """A file in a store. Its `stamp` changes whenever it does."""

    size: int | None
    stamp: str
    # As the store spells it, which may be in a way that no local path can, such as `a//b`.
    key: str


def local_key(key: str) -> str:
    """Spell a key as the path of its local copy, in which `a//b` and `a/./b` are both `a/b`."""
    return "/".join(part for part in key.split("/") if part not in ("", "."))


def in_parallel(
    work: Callable[[_Item], _Result], items: Sequence[_Item]
) -> Generator[_Result, None, None]:
    """Do many requests at once, and yield their results in order. A failure ends the rest."""
    pool = ThreadPoolExecutor(_THREADS)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)


def _stored(key: str, info: Mapping[str, object]) -> Stored:
    size = info.get("size")
    # Where a store gives no sign of a change, every file has to be fetched each time.
    stamp = next((str(info[name]) for name in _STAMPS if info.get(name)), str(time.time_ns()))
    return Stored(size if isinstance(size, int) else None, f"{size}:{stamp}", key)


def _status(error: BaseException | None) -> int | None:
    """Find the HTTP status of a driver's error, as aiohttp, gcsfs and adlfs each give it."""
    values = (getattr(error, name, None) for name in ("status", "code", "status_code"))
    return next((value for value in values if isinstance(value, int)), None)


def _is_denial(error: Exception) -> bool:
    return (
        isinstance(error, PermissionError)
        or _status(error) in (401, 403)
        or "Credentials" in type(error).__name__
        or str(error).startswith("Forbidden")  # The 403 of gcsfs is a plain OSError.
    )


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
                if _is_denial(error):
                    remedy = "Check the credentials in the environment, and what they may do."
                    raise DeniedError(f"{problem} {remedy}") from None
                if not pauses or isinstance(error, FileNotFoundError):
                    remedy = "Check the URL and the connection, and run the same command again."
                    raise StoreError(f"{problem} {remedy}") from None
            time.sleep(pauses.pop(0))

    def _or_none(self, verb: str, request: Callable[[], _Result], key: str = "") -> _Result | None:
        def if_there() -> _Result | None:
            self._files.invalidate_cache()
            try:
                return request()
            except (FileNotFoundError, NotADirectoryError) as error:
                # The HTTP driver calls every failure "not found", and has the real one as cause.
                cause = error.__cause__ if self.url.startswith("http") else None
                if cause and _status(cause) not in (400, 404, 410):
                    raise cause from None
                return None

        return self._tried(verb, if_there, key)

    def file(self, key: str = "") -> Stored | None:
        """Look one file up. A folder is none."""
        info = self._or_none("read", lambda: self._files.info(self._path(key)), key)
        return _stored(key, info) if info and info["type"] != "directory" else None

    def listing(
        self, depth: int | None = None, needed: Callable[[str], bool] = lambda key: False
    ) -> dict[str, Stored]:
        """List the files below the URL, down to a `depth`, or else the one that it names.

        They are listed by `local_key`. A file that can have no local copy is left out, unless it
        is `needed`, which is an error.
        """
        lone = self.file()
        # Only in S3 and GCS can a file and a folder share a name.
        if lone and not self.url.startswith(("s3", "gs", "gcs")):
            return {"": lone}
        try:
            # By keyword: the second argument of gcsfs and adlfs is `withdirs`.
            found = self._or_none(
                "list", lambda: self._files.find(self._root, maxdepth=depth, detail=True)
            )
        except DeniedError:
            if lone:  # Reading a file takes no permission to list.
                return {"": lone}
            raise
        start = f"{self._root.lstrip('/')}/"
        files = [
            _stored(name.lstrip("/").removeprefix(start), info)
            for name, info in (found or {}).items()
            if name.lstrip("/").startswith(start) and info["type"] != "directory"
        ]
        # adlfs takes no notice of `maxdepth`.
        files = [file for file in files if depth is None or file.key.count("/") < depth]
        return self._by_local_key(files, needed) or ({"": lone} if lone else {})

    def _by_local_key(
        self, files: Sequence[Stored], needed: Callable[[str], bool]
    ) -> dict[str, Stored]:
        folders = {""}
        for file in files:
            folder = local_key(file.key).rpartition("/")[0]
            while folder not in folders:
                folders.add(folder)
                folder = folder.rpartition("/")[0]
        usable: dict[str, Stored] = {}
        # The shortest first, so that `a/b` has its own name and `a//b` does not take it.
        for file in sorted(files, key=lambda file: len(file.key)):
            key = local_key(file.key)
            if file.key.endswith("/") or (key in folders and not file.size):
                continue  # A console marks a folder with an empty file.
            if key not in folders and key not in usable and ".." not in key.split("/"):
                usable[key] = file
            elif needed(key):
                raise InputError(
                    f"{self.url}/{file.key} cannot be copied to a disk, where its name would lead "
                    "to another file or folder. Rename or delete it."
                )
        return dict(sorted(usable.items()))

    def read(self, key: str) -> bytes | None:
        """Read a small file, if it is there."""
        return self._or_none("read", lambda: self._files.cat_file(self._path(key)), key)

    def download(self, stored: Stored, file: Path) -> None:
        """Copy a file to the local disk, where it appears whole or not at all."""

        def request() -> None:
            with atomic.replacing(file, durable=False) as temporary:
                self._files.get_file(self._path(stored.key), str(temporary))
                size = temporary.stat().st_size
                if stored.size not in (None, size):
                    raise OSError(f"{size:,} of its {stored.size:,} bytes came")

        self._tried("read", request, stored.key)

    def _with_folder(self, key: str) -> str:
        path = self._path(key)
        if not self._files.async_impl:  # The others are object stores, which have no folders.
            self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def upload(self, file: Path, key: str) -> None:
        """Copy a local file to the store."""
        self._tried("write", lambda: self._files.put_file(str(file), self._with_folder(key)), key)

    def write(self, key: str, content: bytes) -> None:
        """Write a small file."""
        self._tried("write", lambda: self._files.pipe_file(self._with_folder(key), content), key)

    def copy(self, source: str, key: str, size: int | None) -> None:
        """Copy a file within the store, and wait until all of its `size` bytes are there."""

        def request() -> None:
            try:
                self._files.cp_file(self._path(source), self._with_folder(key))
            except NotImplementedError:
                self._files.pipe_file(self._path(key), self._files.cat_file(self._path(source)))

        self._tried("write", request, key)
        # adlfs only starts the copy, and Azure shows an empty file until it is done.
        deadline = time.monotonic() + _COPY_SECONDS
        while True:
            copied = self.file(key)
            if copied and copied.size == size:
                return
            if time.monotonic() > deadline:
                raise StoreError(
                    f"The store has not finished its copy to {self.url}/{key}. "
                    "Run the same command again."
                )
            time.sleep(_COPY_PAUSE)

    def delete(self, keys: Sequence[str]) -> None:
        """Delete files. Those that are gone already are no fault."""

        def one(key: str) -> None:
            self._or_none("delete", lambda: self._files.rm_file(self._path(key)), key)

        list(in_parallel(one, keys))
