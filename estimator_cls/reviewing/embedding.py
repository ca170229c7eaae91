"""Runs the network over a review's photos in the background, so that labelling starts at once."""

import dataclasses
import logging
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from estimator_cls.analysis.audit.data_audit import (
    cached_features,
    has_published_start,
    published_extractor,
)
from estimator_cls.config import Config
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.errors import one_line
from estimator_cls.metrics.neighbours import near_groups
from estimator_cls.reviewing.learner import points_of

if TYPE_CHECKING:
    from estimator_cls.features.extractor import Extractor
    from estimator_cls.models.saved_run import SavedRun

__all__ = ["Embedded", "Embedder", "extractor_for"]

_log = logging.getLogger(__name__)
# The photos that are ready grow by as many again, but within these bounds.
_FIRST_PHOTOS, _MOST_AT_ONCE = 192, 2000


class Embedded(NamedTuple):
    """What is known of the first so many photos."""

    # As the audit takes them.
    readouts: Sequence[np.ndarray]
    points: np.ndarray
    # The same number for photos that seem to show one object.
    objects: np.ndarray


def extractor_for(index: DataIndex, run: "SavedRun | None", config: Config) -> "Extractor":
    """Load the network whose cached features `train` shares: a run's first, or else the usual."""
    uses_runs = run and has_published_start(run) and not config.model.network
    names = run.model.class_names if run and uses_runs else ("one", "other")
    # A recipe is drafted for labelled images, but no label moves the network's input.
    examples = [
        dataclasses.replace(example, labels=(number,), label_names=(names[number],))
        for at, example in enumerate(index.select("all"))
        for number in [at % len(names)]
    ]
    index = dataclasses.replace(index, class_names=names, splits={"train": examples})
    if run and uses_runs:
        machine = {"project": config.project, "session": config.session}
        return published_extractor(run.config.model_copy(update=machine), index, run.folder)
    return published_extractor(config, index)


class Embedder:
    """Embeds some examples in their order. The first are `ready` once it is made."""

    def __init__(self, extractor: "Extractor", examples: Sequence[Example]) -> None:
        self._extractor, self._examples = extractor, examples
        self._readouts: list[list[np.ndarray]] = []
        self._stopping = threading.Event()
        # Why the rest will not be ready, if it has failed.
        self.failure = ""
        self._extend(_FIRST_PHOTOS)
        self._thread = threading.Thread(target=self._embed_the_rest, name="embedder", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Return when all the photos are ready."""
        self._thread.join()

    def stop(self) -> None:
        """End after the present few photos."""
        self._stopping.set()
        self._thread.join()

    def _embed_the_rest(self) -> None:
        try:
            while len(self.ready.points) < len(self._examples) and not self._stopping.is_set():
                self._extend(min(len(self.ready.points), _MOST_AT_ONCE))
        except Exception as error:  # The answers so far are safe, and more can still be given.
            self.failure = f"The other photos cannot be looked at: {one_line(error)}."
            _log.warning("%s", self.failure)

    def _extend(self, count: int) -> None:
        done = sum(len(parts[0]) for parts in self._readouts)
        new = self._examples[done : done + count]
        for start in range(0, len(new), _FIRST_PHOTOS):
            if self._stopping.is_set():
                return
            examples = new[start : start + _FIRST_PHOTOS]
            readers = cached_features(self._extractor, examples)
            self._readouts.append([read(np.arange(len(examples))) for read in readers])
        self._readouts = [[np.concatenate(parts) for parts in zip(*self._readouts, strict=True)]]
        (readouts,) = self._readouts
        objects = near_groups(readouts[0], np.zeros((len(readouts[0]), 1)))
        self.ready = Embedded(readouts, points_of(readouts), objects)
