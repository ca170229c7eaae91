"""How the chief and the evaluator, who share only the run folder, know that the other lives."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from estimator_cls.config import SessionConfig
from estimator_cls.errors import RunError
from estimator_cls.estimator.checkpoints.directory import Checkpoints

__all__ = ["Heartbeat", "beating", "lost_contact"]

_T = TypeVar("_T")
_BEAT_SECS = 0.5
_POLL_SECS = 0.05
_GONE = b"gone"


def lost_contact(peer: str) -> str:
    """The message for a task of the cluster that has gone."""
    return (
        f"Lost contact with {peer}; its own output may say why. Start every task again, and the "
        "run resumes from its last checkpoint."
    )


def _file_of(model_dir: Path, task: str) -> Path:
    return Checkpoints(model_dir).folder / f".{task}-pulse"


@contextlib.contextmanager
def beating(model_dir: Path, task: str, last: bool = True) -> Iterator[None]:
    """Keep rewriting the task's heartbeat file during the block.

    Listeners watch its content and not its time, because hosts' clocks may differ. Afterwards the
    file says that the task has gone, but only if this is its `last` such block.
    """
    done = threading.Event()

    def write(mark: bytes) -> None:
        with contextlib.suppress(OSError):  # The other side reports the silence.
            # In place and at one length, so that it goes on when the disk is full.
            descriptor = os.open(_file_of(model_dir, task), os.O_WRONLY | os.O_CREAT, 0o666)
            with open(descriptor, "wb") as file:
                file.write(mark + uuid.uuid4().hex.encode())

    def beat() -> None:
        while not done.wait(_BEAT_SECS):
            write(b"here")

    write(b"here")
    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        if last:
            write(_GONE)


class Heartbeat:
    """Watches another task's heartbeat file, ignoring what an earlier start left in it."""

    def __init__(self, model_dir: Path, task: str, session: SessionConfig) -> None:
        self._file, self._task, self._session = _file_of(model_dir, task), task, session
        self._last = self._read()
        self._changed_at = self._read_at = time.monotonic()
        self.seen = False

    def _read(self) -> bytes:
        try:
            return self._file.read_bytes()
        except OSError:
            return b""

    def check(self) -> None:
        """Raise `RunError` if the task has ended, fallen silent or never come."""
        now = time.monotonic()
        if now - self._read_at < _BEAT_SECS / 2:
            return
        self._read_at = now
        content = self._read()
        if content != self._last:
            self._last, self._changed_at, self.seen = content, now, True
        silence, session = now - self._changed_at, self._session
        if not self.seen and silence > session.join_timeout_secs:
            raise RunError(
                f"There was no sign of the {self._task} in {self._file.parent.parent} within "
                f"{session.join_timeout_secs:g} s. Start it with that --model_dir, on a disk that "
                "all tasks share, or raise session.join_timeout_secs."
            )
        # A second evaluator that was refused says "gone" too, and the first soon writes over it.
        patience = 3 * _BEAT_SECS if self._last.startswith(_GONE) else session.peer_timeout_secs
        if self.seen and silence > patience:
            raise RunError(lost_contact(f"the {self._task}"))

    def wait_for(self, look: Callable[[], _T | None]) -> _T:
        """Call `look` until it returns a true value. Raise `RunError` if the task is lost first."""
        while True:
            if found := look():
                return found
            try:
                self.check()
            except RunError:
                if found := look():  # Its last act before an ordinary exit.
                    return found
                raise
            time.sleep(_POLL_SECS)
