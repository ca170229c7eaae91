"""A run's record of the checkpoints and versions that it has uploaded, and so may delete."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from estimator_cls.errors import check_format_version
from estimator_cls.storage.store import Stored
from estimator_cls.support import atomic

__all__ = ["UploadRecord"]

_FORMAT_VERSION = 1


class UploadRecord:
    """The store's stamp of each file that we wrote. A record that is damaged shows none."""

    def __init__(self, file: Path) -> None:
        self._file, version = file, _FORMAT_VERSION
        # A file is entered as None before its upload, so that what a kill leaves is known as ours.
        self._stamps: dict[str, str | None] = {}
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(file.read_bytes())
            version = stored["format_version"]
            self._stamps = dict(stored["stamps"])
        check_format_version(file, version, _FORMAT_VERSION)

    def _save(self, stamps: dict[str, str | None]) -> None:
        if stamps != self._stamps:
            atomic.write_json(self._file, {"format_version": _FORMAT_VERSION, "stamps": stamps})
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
