"""A run's record of the checkpoints and versions that it has uploaded, and so may delete."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from estimator_cls.storage.store import Stored
from estimator_cls.support.records import RecordFormat

__all__ = ["UploadRecord"]

_FORMAT = RecordFormat(lambda fields: dict[str, str | None](fields["stamps"]))


class UploadRecord:
    """The store's stamp of each file that we wrote. A record that is damaged shows none."""

    def __init__(self, file: Path) -> None:
        self._file = file
        # A file is entered as None before its upload, so that what a kill leaves is known as ours.
        self._stamps = _FORMAT.read(file) or {}

    def _save(self, stamps: dict[str, str | None]) -> None:
        if stamps != self._stamps:
            _FORMAT.write(self._file, {"stamps": stamps})
            self._stamps = stamps

    @property
    def keys(self) -> set[str]:
        """The files that we wrote, or set out to write."""
        return set(self._stamps)

    def expect(self, keys: Iterable[str]) -> None:
        """Enter files that are about to be uploaded."""
        self._save(self._stamps | dict.fromkeys(keys))

    def settle(self, listing: Mapping[str, Stored]) -> None:
        """Stamp the files that have arrived, and forget those that are gone or were replaced."""
        self._save(
            {
                key: listing[key].stamp
                for key, stamp in self._stamps.items()
                if key in listing and stamp in (None, listing[key].stamp)
            }
        )
