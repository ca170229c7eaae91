"""A bucket's run folder on the local disk, where commands work in it as in any other.

The run's own files, such as its summary, are replaced as on a disk. A checkpoint or a version is
deleted from the bucket only if the run's record shows that we uploaded every file of it.
"""

import contextlib
import logging
import posixpath
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from estimator_cls.errors import InputError, RunError
from estimator_cls.estimator.disk import locked
from estimator_cls.runs.folder import RunFolder
from estimator_cls.storage import versions
from estimator_cls.storage.claim import Claim
from estimator_cls.storage.mirror import Mirror
from estimator_cls.storage.store import DeniedError, Stored, StoreError
from estimator_cls.storage.upload_record import UploadRecord
from estimator_cls.storage.versions import is_last, numbered_folder
from estimator_cls.support import atomic, cache

__all__ = ["WorkingCopy", "working_copy"]

_log = logging.getLogger(__name__)
_RUN = RunFolder(Path())
_OTHERS = (_RUN.report_file, _RUN.comparison_file, _RUN.tensorboard, _RUN.frontier_file)
_PARTS = tuple(f"{path}/" for path in (*_RUN.parts, *_OTHERS, _RUN.exports))
_RECORD = str(_RUN.uploads_file)
_Listing = Mapping[str, Stored]


def _is_part(key: str) -> bool:
    return f"{key}/".startswith(_PARTS)


def _folders_of(keys: Collection[str]) -> set[str]:
    """Find the checkpoints' and versions' folders in which some keys lie."""
    return set(map(numbered_folder, keys)) - {""}


def _whole_folders(keys: Collection[str]) -> set[str]:
    return {numbered_folder(key) for key in keys if is_last(key)}


def _upload_rank(key: str, listing: _Listing) -> int:
    """Rank a file for upload, lowest first, so that the bucket's run can always be resumed."""
    if key == str(_RUN.summary_file):  # It marks the folder as ours, and then as finished.
        return 4 if key in listing else 0
    if key.startswith(f"{_RUN.checkpoints.folder}/"):
        # A state that is rewritten says that the exports are done.
        return 4 if key in listing and is_last(key) else 2
    if key.startswith(f"{_RUN.exports}/"):
        return 3
    return 5 if key == str(_RUN.checksums_file) else 1


class WorkingCopy:
    """The local copy, at `path`, of a run folder in a bucket.

    It deletes files in the bucket only if it `trains`.
    """

    def __init__(self, mirror: Mirror, cache_dir: Path | None, trains: bool) -> None:
        self.path, self._mirror, self._store = mirror.local, mirror, mirror.store
        self._trains, self.claim = trains, Claim(mirror.store, mirror.local)
        if trains:
            self.claim.wait_until_free()
        listing = self._store.listing()
        if "" in listing:
            raise InputError(f"{self._store.url} is a file. Give a run folder.")
        if self.claim.is_marked and not self.claim.was_here:
            self._set_aside(cache_dir)
        # What the last trainer could not upload stays, and only a trainer uploads it.
        self._inherited = mirror.changed() if self.claim.was_here else {}
        self._fetch(listing)

    def _files(self) -> set[str]:
        return set(filter(_is_part, self._mirror.files()))

    def _unsent(self) -> set[str]:
        return set(filter(_is_part, self._mirror.changed()))

    def _set_aside(self, cache_dir: Path | None) -> None:
        """Save the checkpoints that were never uploaded, now that the bucket's run has moved on."""
        if not _folders_of(self._unsent()):
            atomic.remove(self.path / cache.UNSENT_MARK)
            return
        aside = cache.entry(cache_dir, "set-aside", f"{self.path.name}-{time.time_ns()}")
        self.path.rename(aside)
        _log.warning(
            "%s has changed since this machine trained there. The checkpoints that it could not "
            "upload are now in the run folder %s. Delete that if they are not needed.",
            self._store.url,
            aside,
        )

    def _fetch(self, listing: _Listing) -> None:
        """Bring the copy up to date, without the checkpoints and versions that are not whole."""
        unfinished = _folders_of(self._inherited)
        others = self._files().difference(self._inherited)
        checked = [key for key in others if numbered_folder(key) not in unfinished]
        parts = list(filter(_is_part, listing))
        self._mirror.pull(listing, [key for key in parts if "/" not in key], checked)
        self._mirror.show_folders(parts)
        run = RunFolder(self.path)
        if run.is_run or run.config_file.exists():  # Another tool's folder may be huge.
            whole = {"", *_whole_folders(parts)}
            wanted = [key for key in parts if numbered_folder(key) in whole]
            self._mirror.pull(listing, [key for key in wanted if not versions.is_staged(key)], ())

    def upload(self) -> None:
        """Upload new local files. A trainer also deletes from the bucket what it has dropped."""
        if not self._trains:
            self._upload_edits()
        elif self.claim.is_held or self.claim.is_marked or self._unsent():
            self._upload_training()

    def _upload_edits(self) -> None:
        written = self._mirror.changed().items() - self._inherited.items()
        if edits := {key for key, _ in written if _is_part(key)}:
            listing = self._store.listing()
            self._push(self._make_room(edits, listing, ours=()), listing)

    def _push(self, keys: Collection[str], listing: _Listing) -> dict[str, Stored]:
        return (
            self._mirror.push(keys, lambda key: _upload_rank(key, listing)) if keys else {**listing}
        )

    def _upload_training(self) -> None:
        record = UploadRecord(self.path / _RECORD)
        self.claim.hold()
        unsent, listing = self._unsent(), self._store.listing()
        recorded_folders = _folders_of(record.keys)
        record.settle(listing)
        unsent -= self._drop_amendments_to_deleted_versions(unsent, listing)
        # A checkpoint that the bucket has lost must not get its new state alone.
        touched = _folders_of(unsent)
        unsent |= {key for key in self._files() - listing.keys() if numbered_folder(key) in touched}
        unsent = self._make_room(unsent, listing, record.keys)
        record.expect(filter(numbered_folder, unsent))
        listing = self._push(unsent | ({_RECORD} & self._unsent()), listing)
        record.settle(listing)
        self.claim.hold()
        try:
            versions.clear_killed_uploads(self._store, listing, recorded_folders)
            deleted = self._delete_dropped(listing, record.keys)
            record.settle({key: listing[key] for key in listing.keys() - deleted})
        except (StoreError, DeniedError) as error:
            _log.warning("Old checkpoints and versions stay in the bucket for now. %s", error)
        self._push({_RECORD} & self._unsent(), listing)

    def _drop_amendments_to_deleted_versions(self, unsent: set[str], listing: _Listing) -> set[str]:
        """Skip the new manifests of versions that the user has deleted, and return their keys."""
        deleted = _folders_of(unsent) - _whole_folders(unsent) - _whole_folders(listing)
        deleted = {folder for folder in deleted if folder.startswith(f"{_RUN.exports}/")}
        dropped = {key for key in unsent if numbered_folder(key) in deleted}
        self._mirror.note_alike(dict.fromkeys(dropped, ""))
        return dropped

    def _make_room(self, unsent: set[str], listing: _Listing, ours: Collection[str]) -> set[str]:
        """Keep uploads from overwriting files that we did not write. Return the keys to upload."""
        clashing = [key for key in unsent if key in listing and numbered_folder(key)]
        alike = {key: listing[key].stamp for key in clashing if self._is_alike(key, listing[key])}
        self._mirror.note_alike(alike)
        foreign = self._mirror.unseen({key: listing[key] for key in clashing}).difference(ours)
        if taken := _folders_of(foreign) & _whole_folders(listing):
            raise StoreError(
                f"This run has its own {min(taken)} to upload, but {self._store.url} holds one "
                "that it did not write. Move that one, and run the same command again."
            )
        # Half of a checkpoint or version must not stop the run, yet it is not ours to destroy.
        now = time.time_ns()
        for key in foreign:
            folder = numbered_folder(key)
            parent, number = posixpath.split(folder)
            aside = f"{parent}/damaged-{number}-{now}{key.removeprefix(folder)}"
            self._store.copy(listing[key].key, aside, listing[key].size)
        return unsent - alike.keys()

    def _is_alike(self, key: str, stored: Stored) -> bool:
        file = self.path / key
        return stored.size == file.stat().st_size and self._store.read(key) == file.read_bytes()

    def _delete_dropped(self, listing: _Listing, ours: Collection[str]) -> list[str]:
        """Delete our checkpoints and versions that the copy has dropped. Return their keys."""
        local, whole = _folders_of(self._files()), _whole_folders(listing)
        dropped = _folders_of(ours) - local - _folders_of(listing.keys() - ours)
        # Training never drops its last one, so if none is left here, the cache has lost them.
        replaced_in = {posixpath.dirname(folder) for folder in local & whole}
        dropped -= {folder for folder in whole if posixpath.dirname(folder) not in replaced_in}
        keys = [key for key in ours if numbered_folder(key) in dropped]
        self._store.delete([key for key in keys if is_last(key)])
        self._store.delete([key for key in keys if not is_last(key)])
        return keys


@contextlib.contextmanager
def working_copy(url: str, cache_dir: Path | None, trains: bool) -> Iterator[WorkingCopy]:
    """Fetch a run folder, and upload what has changed when the block ends.

    A trainer claims the run with its first `upload`. If the block fails before that, or if any
    other command is refused, the bucket is left as it was.
    """
    mirror = Mirror(url, cache_dir, "working")
    lock = cache.entry(cache_dir, "locks", uuid.uuid5(uuid.NAMESPACE_URL, url).hex)
    with locked(lock, name=url):
        copy, all_uploaded = WorkingCopy(mirror, cache_dir, trains), False
        try:
            yield copy
        except BaseException as error:
            has_begun = copy.claim.is_held if trains else not isinstance(error, InputError)
            if has_begun:
                with contextlib.suppress(RunError, InputError):  # The first failure is told.
                    copy.upload()
                    all_uploaded = True
            raise
        else:
            try:
                copy.upload()
            except (StoreError, DeniedError) as error:
                if not (trains and copy.claim.is_marked):
                    raise
                raise StoreError(f"{error} Until then, the cache keeps what was made.") from None
            all_uploaded = True
        finally:
            copy.claim.release(all_uploaded)
