"""Turns a design into a real file, and measures it. Whatever was made before is used again."""

import contextlib
import hashlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from estimator_cls.backbones.lookup import network_of
from estimator_cls.config import Config, load_config
from estimator_cls.config.loading import Settings
from estimator_cls.data.images.pictures import pattern
from estimator_cls.data.index import DataIndex
from estimator_cls.data.sampling import spread
from estimator_cls.estimator.store import Store
from estimator_cls.formats.conversion import Converter, calibration_sample, convert_graph
from estimator_cls.metrics.registry import headline_metric, measure
from estimator_cls.metrics.scores import Scores
from estimator_cls.models import parts
from estimator_cls.models.spec import ModelSpec
from estimator_cls.predictors.comparison import latency_ms, size_bytes
from estimator_cls.predictors.exported import EdgePredictor, SavedModelPredictor
from estimator_cls.predictors.labelled import score_examples, warn_if_learnt
from estimator_cls.runs.edge_files import Description
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.frontier import Candidate
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.shrinking.designs import Design
from estimator_cls.support import atomic
from estimator_cls.support.checksums import checksum_of
from estimator_cls.support.terminal import quietly
from estimator_cls.training import completion
from estimator_cls.training.data_record import data_fingerprint
from estimator_cls.training.export_model import SAVED_MODEL
from estimator_cls.training.export_setup import answers_graph
from estimator_cls.training.pipeline import train_run
from estimator_cls.training.resume import stated_settings
from estimator_cls.training.stored_answers import read_split_answers

__all__ = ["Made", "Workshop"]

_log = logging.getLogger(__name__)
# More validation images would cost each candidate more time than their precision is worth.
_MOST_SCORED = 2000
# A trial is judged when it ends, and needs nothing but its best model.
_TRIAL: Settings = {
    "export.exporters": "best",
    "train.eval_every_epochs": 10**6,
    "train.keep_checkpoint_max": 1,
}
# Of the caller's own settings, the first are for every trial, and the second for a student.
_MACHINE, _RECIPE = ("project.cache_", "session."), ("train.", "data.augment.")


class Made(NamedTuple):
    """A measured candidate, and its file or SavedModel. One that was only timed has none."""

    design: Design
    precision: str | None
    candidate: Candidate
    path: Path | None


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


def _quietest(timed: Callable[[], float]) -> float:
    """Time twice. Other work on the machine comes in bursts, and can only add."""
    return min(timed(), timed())


def _figures(scores: Scores) -> dict[str, object]:
    metric = headline_metric(scores.rule.multi_label)
    value = measure(scores, [metric])[metric]
    return {"score": value, "interval": scores.headline_interval(), "loss": scores.loss()}


class Workshop:
    """Makes candidates in one format from a run's best `export`, in a folder inside the run."""

    def __init__(
        self, run: RunFolder, export: Path, index: DataIndex, file_format: str, config: Config
    ) -> None:
        self._run, self._export, self._index = run, export, index
        self._format, self._config = file_format, config
        stated = stated_settings(config).items()
        self._machine = {key: value for key, value in stated if key.startswith(_MACHINE)}
        self._recipe = {key: value for key, value in stated if key.startswith(_RECIPE)}
        val = index.splits["val"]
        self.val = [val[at] for at in spread(len(val), _MOST_SCORED)]
        key = _digest(export.name, data_fingerprint(index), config.export.calibration_images)
        self._folder = run.shrink_folder / f"step-{read_manifest(export).step}-{key}"
        # The converter of the export that was last worked on, since the next file may be its too.
        self._open = contextlib.ExitStack()
        self._converters: dict[Path, Converter] = {}

    def close(self) -> None:
        """Unload the export that was last converted."""
        self._converters.clear()
        self._open.close()

    def _name(self, design: Design) -> str:
        name = re.sub(r"\W+", "-", design.title)
        differs = design.student and self._recipe
        return f"{name}-{_digest(sorted(self._recipe.items()))}" if differs else name

    def _record(self, design: Design, precision: str | None, file_format: str) -> Path:
        return self._folder / f"{self._name(design)}-{precision or 'float32'}.{file_format}.json"

    def has_made(self, design: Design, precision: str | None) -> bool:
        """Whether an earlier search has left this candidate, so that it costs no time."""
        return self._record(design, precision, self._format).exists()

    def full_model(self, design: Design) -> Made:
        """Measure the run's own SavedModel."""
        return self._made(design, None, SAVED_MODEL, None)

    def make(self, design: Design, precision: str | None, seconds: float | None = None) -> Made:
        """Train a design if it needs that, within `seconds`, then convert and measure it."""
        return self._made(design, precision, self._format, seconds)

    def _made(
        self, design: Design, precision: str | None, file_format: str, seconds: float | None
    ) -> Made:
        started, record = time.monotonic(), self._record(design, precision, file_format)
        known, title = Candidate.read(record), f"{design.title}, {precision or 'float32'}"
        if file_format == SAVED_MODEL:
            run, path = self._trained(design, seconds)
            with SavedModelPredictor.open(path) as model:
                checksum = checksum_of(path / "variables/variables.index")
                latency = _quietest(model.latency_ms)
                is_new = not known or known.checksum != checksum
                scores = self._validation_scores(run, model) if is_new else None
        elif known and known.checksum == checksum_of(path := record.with_suffix("")):
            # The earlier search may have run on another machine.
            scores, latency = None, _quietest(EdgePredictor.open(path).latency_ms)
        else:
            converter = self._converter(*self._trained(design, seconds))
            content, scores, comparison, _ = converter.convert(file_format, precision)
            atomic.write_bytes(path := record.with_suffix(""), content)
            checksum = checksum_of(path)
            latency = min(comparison.converted.latency_ms, EdgePredictor.open(path).latency_ms())
        if scores is not None:
            measured = {"name": title, "size_mb": size_bytes(path) / 1e6, "latency_ms": latency}
            made = {"seconds": time.monotonic() - started, "checksum": checksum}
            known = Candidate.model_validate(measured | made | _figures(scores))
            known.write(record)
        assert known
        return Made(design, precision, known.model_copy(update={"latency_ms": latency}), path)

    def _trained(self, design: Design, seconds: float | None) -> tuple[RunFolder, Path]:
        """Run or resume a design's training, and return its run and its export."""
        if design.settings is None:
            return self._run, self._export
        run = RunFolder(self._folder / self._name(design))
        settings = design.settings | _TRIAL | self._machine | {"project.model_dir": run.path}
        if design.student:
            settings |= self._recipe | {"train.time_budget": seconds}
        config = load_config(overrides=settings)
        if not run.checksums_file.exists() or {*completion.lacking(run, config)} - {
            run.report_file
        }:
            self.close()
            with quietly(logging.WARNING):
                train_run(config, (), lambda *_: None, self._index)
        return run, run.newest_export() or run.exports

    def _held_out(self, run: RunFolder, model: SavedModelPredictor) -> np.ndarray | None:
        """Read what a model that has learnt the validation images would answer without each."""
        if not model.info.get("learnt_validation"):
            return None
        stored = read_split_answers(run, read_manifest(model.model.path), self._index).get("val")
        rows = (
            dict(zip(stored.examples, stored.scores.probabilities, strict=True)) if stored else {}
        )
        if rows.keys() >= {*self.val}:
            return np.array([rows[example] for example in self.val])
        warn_if_learnt(model, "val")
        return None

    def _validation_scores(self, run: RunFolder, model: SavedModelPredictor) -> Scores:
        held_out = self._held_out(run, model)
        known = (
            {}
            if held_out is None
            else {e.digest: p for e, p in zip(self.val, held_out, strict=True)}
        )
        return score_examples(model, self.val, "Scoring the SavedModel", known=known)

    def _converter(self, run: RunFolder, export: Path) -> Converter:
        if export not in self._converters:
            self.close()
            model = self._open.enter_context(SavedModelPredictor.open(export))
            count = self._config.export.calibration_images
            calibration = calibration_sample(self._index.splits["train"], count)
            held_out = self._held_out(run, model)
            self._converters[export] = Converter(model, self.val, calibration, held_out=held_out)
        return self._converters[export]

    def time_untrained(self, design: Design, precision: str | None) -> Made:
        """Convert a design with random weights, to learn in seconds whether training it can pay."""
        started, config = time.monotonic(), load_config(overrides=design.settings)
        model = ModelSpec.from_config(config, network_of(config), self._index.class_names)
        with Store(tf.distribute.get_strategy(), 0).tracing():
            objects = (
                parts.get_classifier(model),
                parts.get_decisions(model),
                parts.get_novelty(model),
            )
        if novelty := objects[2]:  # A converter would drop a branch that is all zeros.
            for variable in novelty.variables:
                variable.assign(np.random.default_rng(0).random(variable.shape))
        graph = answers_graph(model, *objects)
        image = pattern(*design.size)[None].astype(np.float32)

        def calibration() -> Iterator[np.ndarray]:
            yield image

        if self._format == SAVED_MODEL:
            size, function = graph.graph_def.ByteSize(), graph.function()
            latency = latency_ms(lambda: function(image))
        else:
            content = convert_graph(graph, self._format, precision, calibration)
            description = Description(labels=list(model.class_names))
            file = EdgePredictor(design.title, content, self._format, description)
            size, latency = len(content), latency_ms(lambda: file.run_pixels(image))
        candidate = Candidate(
            name=f"{design.title}, {precision or 'float32'}",
            size_mb=size / 1e6,
            latency_ms=latency,
            seconds=time.monotonic() - started,
        )
        return Made(design, precision, candidate, None)
