"""One `predict` call: from its data and model to its rows or its file."""

import contextlib
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from estimator_cls import atomic
from estimator_cls.config import Config, SessionConfig
from estimator_cls.data import streaming
from estimator_cls.errors import InputError, RunError
from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.inference.prediction_files import write_csv, write_jsonl, write_npz
from estimator_cls.inference.prediction_rows import Prediction, predictions
from estimator_cls.outputs import reading, reading_files, writing
from estimator_cls.predictors.interface import Predictor
from estimator_cls.predictors.opening import open_predictor
from estimator_cls.runs.model_paths import find_model
from estimator_cls.serving.remote_model import ServerPredictor

__all__ = ["STDOUT", "Labelling", "PredictionFile"]

_log = logging.getLogger(__name__)
STDOUT = Path("-")
_SUFFIXES = (".csv", ".jsonl", ".npz")


@dataclass(frozen=True)
class PredictionFile:
    """The file that `predict` wrote, and its number of rows."""

    path: Path
    rows: int
    # The rows that hold an error in place of a class.
    errors: int


@dataclass(frozen=True)
class Labelling:
    """The arguments of one `predict` call, checked."""

    model: str | Path | None
    server: str | None
    model_name: str
    # None means those of `config.data.path`.
    images: Sequence[str | Path | bytes] | None
    config: Config
    split: str | None
    top_k: int
    batch_size: int
    max_batches: int | None
    extras: Sequence[str]
    layers: Sequence[str]

    def __post_init__(self) -> None:
        if bool(self.model) == bool(self.server):
            raise InputError("Give either --model, or --server with an address.")
        if self.server and (self.extras or self.layers):
            raise InputError("For logits, embeddings or layers, give --model in place of --server.")
        if self.model:
            find_model(self.model)  # Listing the data takes a while, so a wrong path fails first.

    def rows(self) -> list[Prediction]:
        """Label the images, and return their rows."""
        with self._started() as (_, rows):
            return list(rows)

    def write(self, path: Path) -> PredictionFile:
        """Label the images into a file, or as CSV to stdout."""
        suffix = ".csv" if path == STDOUT else path.suffix.lower()
        self._check_output(path, suffix)
        count, errors, unknown, first = 0, 0, 0, ""

        def counted(rows: Iterable[Prediction]) -> Iterator[Prediction]:
            nonlocal count, errors, unknown, first
            for row in rows:
                count, unknown = count + 1, unknown + bool(row.unknown)
                if row.error:
                    errors, first = errors + 1, first or f"{row.id}: {row.error}"
                yield row

        with contextlib.ExitStack() as stack:
            stack.enter_context(writing(None if path == STDOUT else path))
            target = None if path == STDOUT else stack.enter_context(atomic.replacing(path))
            predictor, rows = stack.enter_context(self._started())
            self._write(counted(rows), target, suffix, predictor)
            if errors == count > 0:  # An earlier result is worth more than this one.
                raise RunError(
                    f"None of the {count:,} images could be labelled. The first was {first}. "
                    "Check --data and, for a manifest, --image_root."
                )
        if errors:
            amount = f"{errors:,} of {count:,}"
            _log.warning("%s rows say why they have no class. The first is %s.", amount, first)
        if unknown:
            _log.info("%d of %d images are `unknown`: unlike those of training.", unknown, count)
        return PredictionFile(path, count, errors)

    def _check_output(self, path: Path, suffix: str) -> None:
        if suffix not in _SUFFIXES or path.is_dir():
            raise InputError(f"--output {path}: give a file that ends in .csv, .jsonl or .npz.")
        if suffix != ".npz" and (self.extras or self.layers):
            raise InputError("Logits, embeddings and layers need an --output that ends in .npz.")
        with writing(None if path == STDOUT else path):  # Before its folder is made.
            if self.images is None:
                reading("the data", self.config.data.path)
            reading_files(
                "the data", (own for own in self.images or () if not isinstance(own, bytes))
            )

    def _write(
        self, rows: Iterable[Prediction], path: Path | None, suffix: str, predictor: Predictor
    ) -> None:
        if path and suffix == ".npz":
            write_npz(rows, path, predictor.class_names)
            return
        with (
            path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
            if path
            else contextlib.nullcontext(sys.stdout)
        ) as file:
            if suffix == ".csv":
                top_k = min(self.top_k, len(predictor.class_names))
                write_csv(rows, file, top_k, predictor.rule.multi_label, predictor.has_novelty)
            else:
                write_jsonl(rows, file, predictor.rule.multi_label, predictor.has_novelty)

    @contextlib.contextmanager
    def _started(self) -> Iterator[tuple[Predictor, Iterator[Prediction]]]:
        data = self.config.data
        listing = (
            streaming.listed(data, self.split, self.config.project.cache_dir)
            if self.images is None
            else contextlib.nullcontext((len(self.images), streaming.of_images(self.images)))
        )
        with listing as (count, images), self._predictor() as predictor:
            count = min(count, self.max_batches * self.batch_size) if self.max_batches else count
            rows = predictions(predictor, images, count, data, self.batch_size, self.top_k)
            with contextlib.closing(rows):
                yield predictor, rows

    def _predictor(self) -> Predictor:
        if self.model:
            model = find_model(self.model)
            return open_predictor(model, self.config.session, self.extras, self.layers)
        if "://" not in str(self.server):
            start_tensorflow(SessionConfig(gpu="none"))  # Or gRPC's stubs import it, noisily.
        return ServerPredictor(str(self.server), self.model_name)
