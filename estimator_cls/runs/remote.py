"""Run folders and models in a bucket: fetching what a command needs, and uploading what it made."""

import contextlib
import posixpath
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from estimator_cls import atomic, cache
from estimator_cls.errors import InputError, RunError
from estimator_cls.estimator.disk import locked
from estimator_cls.runs.folder import RunFolder
from estimator_cls.storage import versions
from estimator_cls.storage.mirror import Mirror
from estimator_cls.storage.store import Store, StoreError
from estimator_cls.urls import as_path, as_url

__all__ = ["WorkingCopy", "editing_run", "fetch_model", "working_copy"]

_RUN = RunFolder(Path())
_CHECKPOINTS, _EXPORTS = str(_RUN.checkpoints.folder), str(_RUN.exports)
# Names the trainer that last took the run over, since a bucket has no locks.
_TRAINER = "trainer.txt"
_OTHERS = (_RUN.report_file, _RUN.comparison_file, _RUN.tensorboard, _RUN.frontier_file)
_PARTS = tuple(f"{path}/" for path in (*_RUN.parts, *_OTHERS, _EXPORTS))


def _within(key: str, folder: str | Path) -> bool:
    return not str(folder) or f"{key}/".startswith(f"{folder}/")


def _run_and_rest(url: str) -> tuple[str, str]:
    """Split a URL into its run folder and the path in it. Outside a run, the second is empty."""
    found = re.fullmatch(rf"(.*[^/])/((?:{_EXPORTS}|{_CHECKPOINTS})(?:/.*)?)", url)
    if found and Store(found[1]).file(str(_RUN.config_file)):
        return found[1], found[2]
    return url, ""


def fetch_model(given: str | Path, cache_dir: Path | None, checkpoints: bool = False) -> Path:
    """Give a local path for anything that `--model` takes, with its run's `checkpoints` if asked.

    Of a folder of versions, only the newest whole one is fetched.
    """
    if not (url := as_url(given)):
        return as_path(given)
    root, rest = _run_and_rest(url)
    mirror = Mirror(root, cache_dir)
    listing = mirror.store.listing()
    folders = [rest] if rest in listing or posixpath.join(rest, versions.GRAPH) in listing else []
    for parent in (rest, f"{_EXPORTS}/best"):
        folders += list(versions.whole_folders(listing, parent).values())[-1:]
    if checkpoints or _within(rest, _CHECKPOINTS):
        folders += versions.whole_folders(listing, _CHECKPOINTS).values()
    if versions.is_last(f"{rest}/model.onnx") and rest.startswith(_EXPORTS):
        folders.append(rest)  # One version, of whichever format.
    folders += [
        str(part) for part in (*_RUN.parts, _RUN.frontier_file) if str(part) != _CHECKPOINTS
    ]
    folders += ["model.tflite", "model.onnx"]
    mirror.pull(listing, [key for key in listing if any(_within(key, own) for own in folders)])
    return mirror.local / rest


class WorkingCopy:
    """A bucket's run folder on the local disk, at `path`. Only one that `trains` deletes there."""

    def __init__(self, mirror: Mirror, trains: bool) -> None:
        self.path, self._mirror, self._store = mirror.local, mirror, mirror.store
        self._trains, self._token = trains, f"{uuid.uuid4().hex}\n".encode()
        listing, self._found = self._store.listing(), self._store.read(_TRAINER)
        if "" in listing:
            raise InputError(f"{self._store.url} is a file. Give a run folder.")
        whole = {"", *(versions.numbered_folder(key) for key in listing if versions.is_last(key))}
        left = set(versions.abandoned(listing, only_writer=True))
        wanted = [
            key
            for key in listing
            if self._is_part(key) and key not in left and versions.numbered_folder(key) in whole
        ]
        # If the last trainer was on this disk, it may have left what it could not upload.
        mark = self.path / _TRAINER
        ahead = mark.is_file() and self._found in mark.read_bytes().splitlines(keepends=True)
        mirror.pull(listing, wanted, [] if ahead else self._files())
        if not ahead:
            atomic.remove(mark)

    @staticmethod
    def _is_part(key: str) -> bool:
        return f"{key}/".startswith(_PARTS)

    def _files(self) -> list[str]:
        return list(filter(self._is_part, self._mirror.files()))

    def _claim(self) -> None:
        mark, named = self.path / _TRAINER, self._store.read(_TRAINER)
        if named == self._token and mark.exists():
            return
        if named != self._found:
            raise RunError(
                f"Another process has taken {self._store.url} over, or its local copy is gone, so "
                "this one stops. Once no other trains there, the same command resumes."
            )
        # Both names, since it may never be known whether the upload has arrived.
        atomic.write_bytes(mark, (self._found or b"") + self._token)
        with atomic.replacing(self.path / "claim") as claim:
            claim.write_bytes(self._token)
            self._store.upload(claim, _TRAINER)
        atomic.remove(self.path / "claim")

    def upload(self) -> None:
        """Bring the bucket up to date, in an order that leaves it resumable at every moment."""
        keys = set(filter(self._is_part, self._mirror.changed()))
        if RunFolder(self.path).foreign_files() or not (present := set(self._files())):
            return
        listing = self._store.listing()
        if self._trains:
            keys |= present - listing.keys()
            if keys:
                self._claim()
                self._store.delete(left := versions.abandoned(listing, only_writer=True))
                listing = {key: own for key, own in listing.items() if key not in left}

        def turn(key: str) -> int:
            if key == str(_RUN.summary_file):  # It marks the folder as ours, and then as finished.
                return 4 if key in listing else 0
            if _within(key, _CHECKPOINTS):  # A state that is rewritten says that exports are done.
                return 4 if key in listing and versions.is_last(key) else 2
            return 3 if _within(key, _EXPORTS) else 5 if key == str(_RUN.checksums_file) else 1

        self._mirror.push(keys, turn)
        if self._trains and keys:
            ours = {folder for key in present if (folder := versions.numbered_folder(key))}
            trained = {posixpath.dirname(folder) for folder in ours}
            old = [
                key
                for key in listing.keys() - present
                if (folder := versions.numbered_folder(key)) not in ("", *ours)
                and posixpath.dirname(folder) in trained
            ]
            self._store.delete(list(filter(versions.is_last, old)))
            self._store.delete(old)


@contextlib.contextmanager
def working_copy(url: str, cache_dir: Path | None, trains: bool) -> Iterator[WorkingCopy]:
    """Fetch a run folder, and upload what has changed when the block ends, however it does."""
    mirror = Mirror(url, cache_dir, written=True)
    lock = cache.entry(cache_dir, "locks", uuid.uuid5(uuid.NAMESPACE_URL, url).hex)
    with locked(lock, name=url):
        copy = WorkingCopy(mirror, trains)
        try:
            yield copy
        except BaseException:
            with contextlib.suppress(RunError, InputError):  # The first failure is the one to tell.
                copy.upload()
            raise
        try:
            copy.upload()
        except StoreError as error:
            raise StoreError(f"{error} Until then, the cache keeps what was made.") from None


@contextlib.contextmanager
def editing_run(given: str | Path, cache_dir: Path | None) -> Iterator[Path]:
    """Give a local path for a `--model` into whose run folder a command writes."""
    root, rest = _run_and_rest(url) if (url := as_url(given)) else ("", "")
    if not (rest or (root and Store(root).file(str(_RUN.config_file)))):
        yield fetch_model(given, cache_dir)
        return
    with working_copy(root, cache_dir, trains=False) as copy:
        yield copy.path / rest
