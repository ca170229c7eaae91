"""Keeps some of the images that a model has answered, for `monitor` and `review`.

A capture folder has each image under its hash, and a record of it in the hidden `.capture` folder,
where no reader of data takes the model's answers for labels.
"""

import collections
import datetime
import logging
import math
import os
import random
import struct
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from estimator_cls.data.sources import digest_of
from estimator_cls.errors import InputError, one_line, require_positive
from estimator_cls.serving.json_tensors import plain_rows
from estimator_cls.support import atomic
from estimator_cls.support.records import RecordFormat
from estimator_cls.support.urls import as_url
from estimator_cls.tasks import task_of

__all__ = [
    "BLANK_PROBE",
    "Capture",
    "CaptureRecord",
    "confidences",
    "decisions",
    "pin",
    "read_record",
]

_log = logging.getLogger(__name__)
_RECORDS = ".capture"
_DOUBTFUL_BELOW = 0.8
# The first images are all drawn, so that a quiet server has a sample too. The share then falls.
_DRAWN_AT_FIRST, _LEAST_SHARE = 50, 0.02
_MOST_WAITING_BYTES = 64 * 2**20
# The folder is measured again after this share of its cap, as other processes may write there too.
_SHARE_AT_ONCE = 0.05
_BLOCK_BYTES = 4096
_SUFFIXES = {b"\xff\xd8": ".jpg", b"\x89P": ".png", b"GI": ".gif", b"RI": ".webp", b"BM": ".bmp"}
# A white pixel as a BMP file, which a client sends to learn the classes' names. It is no photo, so
# the server neither keeps nor counts it.
BLANK_PROBE = b"BM" + struct.pack("<3I3i2H6i", 58, 0, 54, 40, 1, 1, 1, 24, *[0] * 6) + b"\xff" * 4


class CaptureRecord(pydantic.BaseModel):
    """What a model answered for a captured image."""

    time: datetime.datetime
    model: str
    version: int | None
    answer: dict[str, Any]
    # Whether it was drawn at random. The others were kept for their answers, and are no sample.
    random: bool


_FORMAT = RecordFormat(CaptureRecord.model_validate)


def _record_file(image: Path, suffix: str = ".json") -> Path:
    return image.parent / _RECORDS / f"{image.name}{suffix}"


def read_record(image: str | Path) -> CaptureRecord | None:
    """Read an image's record. It is None for an image that was not captured."""
    return _FORMAT.read(_record_file(Path(image)))


def pin(image: str | Path) -> None:
    """Keep a captured image from being deleted to make room. Any other image needs nothing."""
    if _record_file(Path(image)).exists():
        _record_file(Path(image), ".keep").touch()


def _output(outputs: Mapping[str, np.ndarray], kind: str, rank: int) -> np.ndarray | None:
    """Find an output by its type and rank, because a config may have renamed it."""
    fitting = [
        name for name, rows in outputs.items() if (rows.dtype.kind, rows.ndim) == (kind, rank)
    ]
    return outputs[min(fitting, key=lambda name: name == "peak")] if fitting else None


def decisions(outputs: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """Mark the classes that each image was given. It is None if the outputs do not say."""
    predicted, class_ids = _output(outputs, "b", 2), _output(outputs, "i", 1)
    probabilities = _output(outputs, "f", 2)
    if probabilities is None:
        return None
    if predicted is not None:
        return predicted
    if class_ids is None:
        return None
    return np.asarray(class_ids[:, None] == np.arange(probabilities.shape[1]))


def confidences(outputs: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """Compute how sure each image's answer is. It is None if the outputs do not say."""
    probabilities, given = _output(outputs, "f", 2), decisions(outputs)
    if probabilities is None or given is None:
        return None
    return task_of(_output(outputs, "b", 2) is not None).confidence(probabilities, given)


def _disk_bytes(size: int) -> int:
    """Estimate what an image of a size takes on disk, with its record."""
    return (math.ceil(size / _BLOCK_BYTES) + 1) * _BLOCK_BYTES


class Capture:
    """Writes a model's doubtful, unknown and randomly drawn images on a thread of its own.

    The oldest make room under the cap. If the disk is full or slow, images are dropped.
    """

    def __init__(self, folder: str | Path, gigabytes: float) -> None:
        require_positive(capture_gb=gigabytes)
        if as_url(folder):
            raise InputError(f"Images are captured on this machine. Give a folder, not {folder}.")
        self._folder, self._cap = Path(folder).expanduser().absolute(), gigabytes * 1e9
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot capture images in {folder}: {error.strerror}. Choose another folder."
            ) from error
        self._seen = collections.Counter[str]()
        self._dice = random.Random()
        self._waiting: collections.deque[tuple[int, Callable[[], None]]] = collections.deque()
        self._waiting_bytes, self._room = 0, 0.0
        self._changed = threading.Condition()
        self._is_closing = self._has_warned = False
        self._writer = threading.Thread(target=self._write_all, name="capture", daemon=True)
        self._writer.start()

    def offer(
        self,
        files: Sequence[bytes],
        outputs: Mapping[str, np.ndarray],
        model: str,
        version: Callable[[], int | None],
    ) -> None:
        """Queue those of a request's images that are to be kept. It neither waits nor fails."""
        sureness, now = confidences(outputs), datetime.datetime.now(datetime.UTC)
        if sureness is None:
            return
        are_wanted = (sureness < _DOUBTFUL_BELOW) | outputs.get("unknown", False)

        def writing(at: int, is_drawn: bool) -> Callable[[], None]:
            file, row = files[at], {name: rows[at : at + 1] for name, rows in outputs.items()}

            def write() -> None:
                facts = {"time": now, "model": model, "version": version(), "random": is_drawn}
                self._write(file, CaptureRecord(**facts, answer=plain_rows(row)[0]))

            return write

        with self._changed:
            for at, file in enumerate(files):
                self._seen[model] += 1
                share = max(_DRAWN_AT_FIRST / self._seen[model], _LEAST_SHARE)
                is_drawn, size = self._dice.random() < share, _disk_bytes(len(file))
                has_place = self._waiting_bytes + size <= _MOST_WAITING_BYTES
                if (is_drawn or are_wanted[at]) and has_place:
                    self._waiting.append((size, writing(at, is_drawn)))
                    self._waiting_bytes += size
                    self._changed.notify()

    def close(self) -> None:
        """Write what is waiting, and end the thread."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._writer.join()

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closing)
                if not self._waiting:
                    return
                size, write = self._waiting.popleft()
                self._waiting_bytes -= size
            try:
                write()
            except Exception as error:  # The next image may be written, and answers go on anyway.
                self._warn_once(one_line(getattr(error, "strerror", None) or error))

    def _warn_once(self, reason: str) -> None:
        if not self._has_warned:
            _log.warning("Images are not being captured in %s: %s.", self._folder, reason)
        self._has_warned = True

    def _write(self, content: bytes, record: CaptureRecord) -> None:
        image = self._folder / f"{digest_of(content)[:16]}{_SUFFIXES.get(content[:2], '')}"
        size, is_new = _disk_bytes(len(content)), not image.exists()
        if not (is_new or record.random):
            return
        if is_new and self._room < size:
            self._room = self._make_room(max(size, _SHARE_AT_ONCE * self._cap))
            if self._room < size:
                self._warn_once("reviewed images or this one exceed its cap. Raise capture_gb")
                return
        # The record comes first, since an image without one would never be deleted.
        with atomic.replacing(_record_file(image), durable=False) as temporary:
            temporary.write_bytes(_FORMAT.dumps(record.model_dump(mode="json")))
        if is_new:
            self._room -= size
            with atomic.replacing(image, durable=False) as temporary:
                temporary.write_bytes(content)
        self._has_warned = False

    def _make_room(self, wanted: float) -> float:
        """Delete the oldest captured images until some bytes are free. Return how many are."""
        captured = sorted(self._captured())
        free = self._cap - sum(size for _, size, _ in captured)
        for _, size, image in captured if wanted <= self._cap else ():
            if free >= wanted:
                break
            if not _record_file(image, ".keep").exists():
                atomic.remove(image)
                atomic.remove(_record_file(image))
                free += size
        return min(free, wanted)

    def _captured(self) -> Iterable[tuple[int, int, Path]]:
        """Yield the time, the size and the path of each image that has a record."""
        for record in (self._folder / _RECORDS).glob("[!.]*.json"):
            image = self._folder / record.stem
            try:
                yield record.stat().st_mtime_ns, _disk_bytes(os.path.getsize(image)), image
            except FileNotFoundError:  # It could not be written, or someone has moved it.
                yield 0, _BLOCK_BYTES, image
