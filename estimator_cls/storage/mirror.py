"""A URL's copy in the cache, which is brought up to date in either direction."""

import contextlib
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

from filelock import FileLock

from estimator_cls.errors import InputError
from estimator_cls.storage import versions
from estimator_cls.storage.store import Store, Stored, in_parallel
from estimator_cls.support import atomic, cache
from estimator_cls.support.meter import metered
from estimator_cls.support.records import RecordFormat
from estimator_cls.support.urls import copy_in

__all__ = ["Mirror"]

_FORMAT = RecordFormat(lambda fields: dict(fields["files"]))
# By a file's path in the bucket: its stamp there and its copy's, when the two were last alike.
_Ledger = dict[str, list[str]]


def _stamp(file: Path) -> str:
    with contextlib.suppress(OSError):
        status = file.stat()
        return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
    return ""


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


class Mirror:
    """The copy of a file or a folder, at `local`.

    Each `kind` has its own area: what is only read, run folders that are worked in, and outputs.
    So bringing one up to date never undoes the work in another.
    """

    def __init__(
        self,
        url: str,
        cache_dir: Path | None,
        kind: Literal["remote", "working", "outputs"] = "remote",
    ) -> None:
        self.store = Store(url)
        area = cache.entry(cache_dir, kind, "any").parent
        self.local = copy_in(area, url)
        self._bucket = cache.entry(cache_dir, kind, self.local.relative_to(area).parts[0])

    def _name(self, key: str) -> str:
        return (self.local / key).relative_to(self._bucket).as_posix()

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[_Ledger]:
        file, ledger = Path(f"{self._bucket}.json"), _Ledger()
        with FileLock(f"{self._bucket}.lock"):
            with contextlib.suppress(InputError):  # A later release's ledger is made again too.
                ledger |= _FORMAT.read(file) or {}
            before = dict(ledger)
            try:
                yield ledger
            finally:
                if ledger != before:
                    _FORMAT.write(file, {"files": ledger})

    def files(self) -> list[str]:
        """List the keys of the local files, without those that are still being written."""
        if self.local.is_file():
            return [""]
        paths = (Path(home, name) for home, _, names in os.walk(self.local) for name in names)
        keys = (path.relative_to(self.local).as_posix() for path in paths)
        return [key for key in keys if atomic.PARTIAL not in key]

    def _remove(self, key: str) -> None:
        file, area = self.local / key, self._bucket.parent
        atomic.remove(file)
        with contextlib.suppress(OSError):  # An empty folder would pass for a class or a version.
            for folder in itertools.takewhile(lambda above: above != area, file.parents):
                folder.rmdir()

    def pull(
        self,
        listing: Mapping[str, Stored],
        wanted: Collection[str] | None = None,
        checked: Collection[str] | None = None,
    ) -> None:
        """Fetch those of the `wanted` files that are missing here. The default is all.

        First it deletes those of the `checked` copies that differ from the store's `listing`. The
        default is all.
        """
        with self._ledger() as ledger:
            for key in self.files() if checked is None else checked:
                now = [key in listing and listing[key].stamp, _stamp(self.local / key)]
                if ledger.get(self._name(key)) != now:
                    ledger.pop(self._name(key), None)
                    self._remove(key)

            def fetch(key: str) -> list[str]:
                _remove_if_empty(self.local / key)  # A stand-in for a folder that has gone.
                self.store.download(listing[key], self.local / key)
                ledger[self._name(key)] = [listing[key].stamp, _stamp(self.local / key)]
                return [key]

            missing = [
                key
                for key in (listing if wanted is None else wanted)
                if not (self.local / key).is_file()
            ]
            if missing:
                title = f"Fetching {self.store.url}"
                with contextlib.closing(in_parallel(fetch, missing)) as fetched:
                    list(metered(fetched, len(missing), title))

    def show_folders(self, keys: Iterable[str]) -> None:
        """Make an empty stand-in for each top folder of some keys that was not fetched.

        The checks that refuse a folder in use then find here what they would find on a disk.
        """
        for folder, _, _ in os.walk(self.local, topdown=False):
            if atomic.PARTIAL not in folder:
                _remove_if_empty(Path(folder))  # An earlier stand-in.
        for name in {key.partition("/")[0] for key in keys if "/" in key}:
            (self.local / name).mkdir(parents=True, exist_ok=True)

    def changed(self) -> dict[str, str]:
        """Find the files written here since their last fetch or upload, with their stamps."""
        stamps = {key: _stamp(self.local / key) for key in self.files()}
        with self._ledger() as ledger:
            known = {key: ledger.get(self._name(key), [])[1:] for key in stamps}
        return {key: stamp for key, stamp in stamps.items() if known[key] != [stamp]}

    def unseen(self, listing: Mapping[str, Stored]) -> set[str]:
        """Find the store's files that, as they now are, were not fetched to or sent from here."""
        with self._ledger() as ledger:
            known = {key: ledger.get(self._name(key), [])[:1] for key in listing}
        # An upload has an empty stamp until the store has been listed again.
        return {key for key, stamp in known.items() if stamp not in ([listing[key].stamp], [""])}

    def note_alike(self, stored_stamps: Mapping[str, str]) -> None:
        """Note that some local files are now the same as the store's files with these stamps."""
        with self._ledger() as ledger:
            for key, stamp in stored_stamps.items():
                ledger[self._name(key)] = [stamp, _stamp(self.local / key)]

    def push(
        self, keys: Collection[str], turn: Callable[[str], int] = lambda _: 0
    ) -> dict[str, Stored]:
        """Upload some files, those of a lower `turn` first, and return the store's new listing.

        A new SavedModel goes as a whole.
        """
        stamps = {key: _stamp(self.local / key) for key in keys}

        def upload(key: str) -> None:
            self.store.upload(self.local / key, key)

        def order(key: str) -> tuple[int, str, bool]:
            folder = versions.numbered_folder(key)
            if f"{folder}/{versions.GRAPH}" in stamps:
                return turn(key), folder, False
            return turn(key), "", versions.is_last(key)

        for (_, version, _), group in itertools.groupby(sorted(keys, key=order), order):
            batch = list(group)
            if version:
                versions.publish(self.store, self.local / version, version)
            else:
                list(in_parallel(upload, batch))
            with self._ledger() as ledger:
                ledger |= {self._name(key): ["", stamps[key]] for key in batch}
        listing = self.store.listing()
        with self._ledger() as ledger:  # With the store's stamps, they need not be fetched back.
            arrived = listing.keys() & keys
            ledger |= {self._name(key): [listing[key].stamp, stamps[key]] for key in arrived}
        return listing
