"""One review: it answers the page's requests, and saves what the page sends."""

import functools
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import pydantic
from PIL import Image

from estimator_cls.config import Config
from estimator_cls.data.images.pictures import picture_of
from estimator_cls.data.sources import digest_of
from estimator_cls.errors import InputError
from estimator_cls.predictors.opening import started_run
from estimator_cls.reviewing import questions
from estimator_cls.reviewing.doubts import Doubts
from estimator_cls.reviewing.embedding import Embedder, extractor_for
from estimator_cls.reviewing.label_table import Answer, LabelTable, check_new_class
from estimator_cls.reviewing.photos import gather_photos
from estimator_cls.reviewing.standing import Standing
from estimator_cls.serving.capture import pin

if TYPE_CHECKING:
    from estimator_cls.analysis.explain.heat_mapper import HeatMapper

__all__ = ["Asking", "Change", "Session"]

_CHECKED_AT_ONCE = 10


class Asking(pydantic.BaseModel):
    """The page's request for questions."""

    queue: Literal["label", "accept", "check", "browse"]
    skipped: list[str] = []
    # The class to browse.
    label: str = ""


class Change(pydantic.BaseModel):
    """A photo's new answer, and the one that the page showed before."""

    id: str
    was: Answer
    now: Answer


class Session:
    """The photos of `config.data.path`, of a table of `labels` and of a `run`, under review.

    Any thread may call it.
    """

    def __init__(self, labels: Path, run: str | Path | None, config: Config) -> None:
        folder = config.data.image_root or config.data.path
        folder = folder.absolute() if isinstance(folder, Path) and folder.is_dir() else None
        self.table, self._config = LabelTable(labels, folder, config), config
        # Tells a page whether this is still the review that it was opened for.
        self.key = digest_of(os.fsencode(self.table.file))[:16]
        photos, index = gather_photos(self.table, run, config)
        if self.table.rows and not self.table.file.exists():
            with self.table.editing():
                pass
        # The labelled ones are embedded first, and each kind in an order that favours no folder.
        rows = self.table.rows
        photos.sort(key=lambda photo: (photo.example.id not in rows, photo.example.digest[::-1]))
        self._photos, examples = photos, [photo.example for photo in photos]
        self._ids = [digest_of(os.fsencode(example.id))[:16] for example in examples]
        self._positions = {photo_id: at for at, photo_id in enumerate(self._ids)}
        self._root = os.path.commonpath([os.path.dirname(example.id) for example in examples])

        self._run = started_run(run, config.session) if run else None
        self._doubts = Doubts(examples, self._run, config)
        self.embedder = Embedder(extractor_for(index, self._run, config), examples)
        self._saving, self._fitting, self._drawing = (threading.Lock() for _ in range(3))

    def standing(self) -> Standing:
        """Take in the table as it is now."""
        with self._saving:
            self.table.refresh()
            return Standing(self._photos, self.table.rows, self.embedder.ready)

    def ask(self, asking: Asking) -> dict[str, object]:
        """Fit the model again, and give the next questions of a queue with the review's state."""
        standing, waiting = self.standing(), None
        skipped = {self._positions[each] for each in asking.skipped if each in self._positions}
        with self._fitting:
            if asking.queue == "check":
                asked = self._doubts.open_questions(standing, skipped)
                asked, waiting = asked[:_CHECKED_AT_ONCE], len(asked)
            elif asking.queue == "browse":
                asked = questions.to_browse(standing, skipped, asking.label)
            elif asking.queue == "accept":
                asked = questions.to_accept(standing, skipped)
            else:
                asked = questions.to_label(standing, skipped)
            accuracy = standing.accuracy
        return {
            "questions": [
                {**each._asdict(), "photos": [self._shown(standing, at) for at in each.photos]}
                for each in asked
            ],
            "waiting": waiting,
            "table": str(self.table.file),
            "classes": sorted(standing.class_sizes.items()),
            "photos": len(self._photos),
            "ready": standing.ready,
            "answered": sum(bool(answer.source) for answer in standing.answers),
            "accuracy": accuracy and accuracy._asdict(),
            "hasHeatMaps": bool(self._run and not self._run.model.plugins.model_fn),
            "failure": self.embedder.failure,
        }

    def _shown(self, standing: Standing, at: int) -> dict[str, object]:
        name = os.path.relpath(self._photos[at].example.id, self._root)
        return {"id": self._ids[at], "name": name, "answer": standing.answers[at]}

    def save(self, changes: Sequence[Change]) -> list[str]:
        """Write the changes to disk, except those of photos whose answers have changed meanwhile.

        Returns:
            The ids of those photos.

        Raises:
            InputError: A photo is not under review, or a class cannot have that name.
        """
        outdated = []
        with self._saving, self.table.editing() as rows:
            classes = {row.answer.label for row in rows.values()} - {""}
            for change in changes:
                if change.id not in self._positions:
                    raise InputError("That photo is no longer under review. Reload the page.")
                example, blank_row = self._photos[self._positions[change.id]]
                row, label = rows.get(example.id, blank_row), change.now.label
                if row.answer not in (change.was, change.now):  # The page may send one twice.
                    outdated.append(change.id)
                    continue
                if label and label not in classes:
                    check_new_class(label, classes, self._config.data)
                    classes.add(label)
                pin(example.source.path)
                rows[example.id] = row._replace(answer=change.now, pick=row.pick or blank_row.pick)
                if change.now == blank_row.answer and not row.others:
                    del rows[example.id]
        return outdated

    def picture(self, photo_id: str, side: int) -> Image.Image:
        """Decode a photo. Raise `KeyError` unless it is under review."""
        return picture_of(self._photos[self._positions[photo_id]].example, side)

    def heat_map(self, photo_id: str) -> Image.Image:
        """Draw where the run finds its answer in a photo. Raise `KeyError` if there is none."""
        example = self._photos[self._positions[photo_id]].example
        with self._drawing:
            (drawing,) = self._heat_mapper.draw([example])
        return drawing.picture

    @functools.cached_property
    def _heat_mapper(self) -> "HeatMapper":
        from estimator_cls.analysis.explain.heat_mapper import HeatMapper  # It loads TensorFlow.

        if not self._run:
            raise KeyError("There is no run.")
        return HeatMapper(self._run)
