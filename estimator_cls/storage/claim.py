"""A trainer's claim on a run folder in a bucket, which has no locks.

The trainer names itself in a file there, and rewrites the file every few seconds. Another that
finds the file watches it: a change shows that the trainer is alive, and a long silence that it is
dead. No two machines' clocks are compared.
"""

import contextlib
import logging
import re
import threading
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from estimator_cls.errors import InputError, RunError
from estimator_cls.storage.store import DeniedError, Store, StoreError
from estimator_cls.support import atomic, cache
from estimator_cls.support.records import RecordFormat

__all__ = ["Claim"]

_log = logging.getLogger(__name__)
_FILE = "trainer.txt"
_BEAT_SECONDS = 10.0
_SILENT_SECONDS = 120.0


class _Heartbeat(NamedTuple):
    """What the bucket's file says. Without the file, no trainer is named."""

    trainer: str = ""
    beat: int = 0
    running: bool = False


_FORMAT = RecordFormat(
    lambda fields: _Heartbeat(*(fields[name] for name in _Heartbeat._fields)), version=2
)


class Claim:
    """Who trains in a bucket's run folder, of which `local` is this machine's copy.

    The copy's mark lists the trainers that have worked in it since it was last uploaded in full.
    """

    def __init__(self, store: Store, local: Path) -> None:
        self._store, self._mark = store, local / cache.UNSENT_MARK
        self._name = uuid.uuid4().hex
        self._last = self._read()
        self._lock, self._ending = threading.Lock(), threading.Event()

    @property
    def is_held(self) -> bool:
        """Whether this process has taken the run."""
        return self._last.trainer == self._name

    @property
    def is_marked(self) -> bool:
        """Whether the local copy may hold work that was never uploaded."""
        return self._mark.is_file()

    @property
    def was_here(self) -> bool:
        """Whether the bucket's last trainer worked in the local copy, and has left it marked."""
        return self._last.trainer in self._local_trainers()

    def _local_trainers(self) -> list[str]:
        return self._mark.read_text(errors="replace").split() if self.is_marked else []

    def _read(self) -> _Heartbeat:
        content, place = self._store.read(_FILE), f"{self._store.url}/{_FILE}"
        if content is None:
            return _Heartbeat()
        if re.fullmatch(rb"[0-9a-f]{32}\n", content):  # Version 1 has only the name.
            return _Heartbeat(content.decode().strip())
        heartbeat = _FORMAT.loads(content, place)
        if heartbeat is None:
            raise InputError(
                f"{place} is not a file of ours, and training would write there. "
                "Move it, or choose another --model_dir."
            )
        return heartbeat

    def _write(self, running: bool) -> None:
        heartbeat = _Heartbeat(self._name, self._last.beat + 1, running)
        self._store.write(_FILE, _FORMAT.dumps(heartbeat._asdict()))
        self._last = heartbeat

    def wait_until_free(self) -> None:
        """Raise `InputError` if another trainer is alive. This writes nothing.

        The caller has locked the local copy, so a trainer that worked in it is known to be dead.
        """
        if not self._last.running or self.was_here:
            return
        _log.info(
            "A trainer has claimed %s. If it stays silent for %d s, this one takes over.",
            self._store.url,
            _SILENT_SECONDS,
        )
        first, deadline = self._last, time.monotonic() + _SILENT_SECONDS
        while self._last == first and time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 10)
            self._last = self._read()
        if self._last != first and self._last.running:
            raise InputError(
                f"Another process is training in {self._store.url}. Wait for it to end, or choose "
                "another --model_dir."
            )

    def hold(self) -> None:
        """Take the run, or check that it is still ours. Raise `RunError` if another has it."""
        with self._lock:
            found = self._read()
            if found.trainer == self._name and self.is_held and self.is_marked:
                return
            # Our own name may be there from a write whose answer was lost.
            if self.is_held or (found != self._last and found.trainer != self._name):
                raise RunError(
                    f"Another process has taken {self._store.url} over, or the run was deleted "
                    "there or in the cache, so this one stops. Once no other trains there, the "
                    "same command resumes."
                )
            earlier = self._local_trainers()
            atomic.write_text(self._mark, "".join(f"{name}\n" for name in (*earlier, self._name)))
            try:
                self._write(running=True)
            except DeniedError:
                if not earlier:
                    atomic.remove(self._mark)
                raise
        threading.Thread(target=self._keep_beating, daemon=True).start()

    def _keep_beating(self) -> None:
        while not self._ending.wait(_BEAT_SECONDS):
            # The next upload reports a store that fails, or a run that was taken over.
            with self._lock, contextlib.suppress(StoreError, InputError):
                if not self._ending.is_set() and self._read().trainer == self._name:
                    self._write(running=True)

    def release(self, all_uploaded: bool) -> None:
        """Let the next trainer start at once. If the store fails, one elsewhere has to wait."""
        self._ending.set()
        with self._lock, contextlib.suppress(StoreError, InputError):
            if self.is_held and self._read().trainer == self._name:
                self._write(running=False)
                if all_uploaded:
                    atomic.remove(self._mark)
