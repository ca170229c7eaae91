"""Makes files from one loaded export, and measures each against it."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from estimator_cls.conversion.memory import releasing_memory
from estimator_cls.data.image_records import seen_by
from estimator_cls.data.images.pictures import pattern
from estimator_cls.data.images.portable_resize import framing_of
from estimator_cls.data.images.spec import ImageSpec
from estimator_cls.data.index import Example
from estimator_cls.data.sampling import spread
from estimator_cls.data.sources import read_encoded
from estimator_cls.errors import InputError, RunError, one_line
from estimator_cls.estimator.checkpoints.tensor_files import without_wildcards
from estimator_cls.formats.frozen_graph import FrozenGraph, freeze
from estimator_cls.formats.record import (
    FAST_INT8,
    OUTPUT,
    WEIGHTS_ONLY,
    Calibration,
    FileFormat,
)
from estimator_cls.formats.registry import FILE_FORMATS
from estimator_cls.formats.rounding import with_rounded_kernels
from estimator_cls.metrics.assessment import figures_of, tested
from estimator_cls.metrics.registry import class_metrics, measure, score
from estimator_cls.metrics.scores import Scores
from estimator_cls.predictors.comparison import Comparison, Measurement, size_bytes
from estimator_cls.predictors.exported import EdgePredictor, SavedModelPredictor
from estimator_cls.predictors.labelled import score_examples, targets_by_name
from estimator_cls.runs.edge_files import Description, with_description
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import StoredModel
from estimator_cls.support.terminal import muted

__all__ = [
    "ConvertedFile",
    "Converter",
    "applied_quantization",
    "convert_graph",
]

_log = logging.getLogger(__name__)
# On at least so many test images, a file is compared with an export that has learnt the others.
_FEWEST_TESTED = 500
# The hashes of more training images would be a large part of a small file.
_MOST_CARRIED_HASHES = 10_000
# A smaller change of the novelty by quantisation is not worth a second conversion.
_NOVELTY_DRIFT = 0.02


class ConvertedFile(NamedTuple):
    """A file's content, its answers on the held-out images, and how it compares there."""

    file_format: FileFormat
    content: bytes
    scores: Scores
    comparison: Comparison
    description: Description


class Converter:
    """Makes files from one loaded export, and measures each against it on the images `val`.

    Args:
        original: The export.
        val: The images to measure on.
        calibration: Training images, from which `int8` takes the activations' ranges.
        held_out: What `held_out_probabilities` gives for `val`. Unless it is empty, a file is
            scored on those answers, each moved as the conversion moves the export's own.
        graph: What to convert in place of the export's graph. Files are still compared with the
            export.
    """

    def __init__(
        self,
        original: SavedModelPredictor,
        val: Sequence[Example],
        calibration: Sequence[Example],
        held_out: Mapping[str, np.ndarray],
        graph: FrozenGraph | None = None,
    ) -> None:
        self._original, self._export = original, original.model.path
        self._val, self._calibration_images = val, calibration
        self._held_out = np.array([held_out[image.digest] for image in val]) if held_out else None
        self._metric = original.rule.task.headline_metric
        # Data of other classes fails here, before the slow work.
        targets_by_name(val, original.class_names, original.rule.task)
        with releasing_memory(size_bytes(self._export)):
            self.graph = graph or _freeze_export(self._export, original.spec)

    def convert(self, file_format: FileFormat, precision: str | None) -> ConvertedFile:
        """Make a file and measure it. `precision` is None or one of the format's quantisations."""
        description = self._description(precision)
        content = convert_graph(self.graph, file_format, precision, self._calibration)
        predictor = EdgePredictor(file_format.name, content, file_format, description)
        before, baseline = self._original_scores, self._original_measurement
        after = score_examples(predictor, self._val, f"Scoring in {file_format.runtime}")

        drift = _novelty_drift(before, after, description.info.get("unknown_rate", 0))
        if abs(drift - 1) > _NOVELTY_DRIFT and precision and after.novelty is not None:
            _log.info(
                "Quantising moves the novelty by %+.0f%%; scaling it back.", 100 * (drift - 1)
            )
            scaled = self.graph.with_novelty_scaled(1 / drift)
            content = convert_graph(scaled, file_format, precision, self._calibration)
            predictor = EdgePredictor(file_format.name, content, file_format, description)
            after.novelty = after.novelty / drift

        scores, labels = self._as_held_out(after), description.labels
        description.metrics = score(scores) | class_metrics(scores, labels)
        digests = [example.digest for example in self._val]
        description.figures = figures_of("val", digests, scores, labels)
        spec = predictor.spec
        answers = predictor.answer_pixels(pattern(spec.height, spec.width)[None])
        description.pattern_answer = answers[OUTPUT][0].tolist()
        description.pattern_novelty = float(answers["novelty"][0]) if "novelty" in answers else None
        content = with_description(content, file_format, description)

        measured = Measurement(
            name=f"{file_format.name} {precision or 'float32'}",
            size_bytes=len(content),
            latency_ms=predictor.latency_ms(),
            score=description.metrics[self._metric],
        )
        difference = _largest_difference(before, after)
        comparison = Comparison(self._metric, len(self._val), baseline, measured, difference)
        return ConvertedFile(file_format, content, scores, comparison, description)

    def with_test_figures(self, file: ConvertedFile, test: Sequence[Example]) -> ConvertedFile:
        """Score a finished file on the test split, and put those figures into it.

        If the export has learnt from the validation images, the two are compared here instead.
        """
        file_format, content, _, comparison, description = file
        predictor = EdgePredictor(file_format.name, content, file_format, description)
        scores = score_examples(predictor, test, "Scoring the test split")
        digests = [example.digest for example in test]
        description = tested(description, digests, scores, description.labels)
        content = with_description(content, file_format, description)
        measured = replace(comparison.converted, size_bytes=len(content))
        comparison = replace(comparison, converted=measured)
        if self._original.info.get("learnt_validation"):
            rows = spread(len(test), max(len(self._val), _FEWEST_TESTED))
            sample = [test[at] for at in rows]
            before = score_examples(self._original, sample, "Scoring the SavedModel")
            after = scores.subset(rows)
            comparison = Comparison(
                self._metric,
                len(sample),
                replace(comparison.original, score=self._headline(before)),
                replace(measured, score=self._headline(after)),
                _largest_difference(before, after),
            )
        return ConvertedFile(file_format, content, scores, comparison, description)

    def _description(self, precision: str | None) -> Description:
        """Start a file's description with what the export says of itself."""
        manifest = read_manifest(self._export)
        description = Description(
            id=manifest.id,
            origin=manifest.origin,
            step=manifest.step,
            model=manifest.model,
            findings=manifest.findings,
            usual=manifest.usual,
            labels=list(self._original.class_names),
            quantize="int8" if precision in (WEIGHTS_ONLY, FAST_INT8) else precision,
        )
        seen = seen_by(StoredModel("saved_model", self._export, None), ())
        if seen and len(seen.trained) <= _MOST_CARRIED_HASHES:
            description.trained_on = " ".join(sorted(seen.trained))
            validated = sorted(seen.validated - seen.trained)
            description.validated_on = " ".join(validated[:_MOST_CARRIED_HASHES])
        return description

    def _calibration(self) -> Iterator[np.ndarray]:
        for example in self._calibration_images:
            yield self._original.pixels([read_encoded(example, self._original.conversion)])

    def _headline(self, scores: Scores) -> float:
        return measure(scores, [self._metric])[self._metric]

    @cached_property
    def _original_scores(self) -> Scores:
        return score_examples(self._original, self._val, "Scoring the SavedModel")

    @cached_property
    def _original_measurement(self) -> Measurement:
        value = self._headline(self._as_held_out(self._original_scores))
        latency = self._original.latency_ms()
        return Measurement("SavedModel float32", size_bytes(self._export), latency, value)

    def _as_held_out(self, scores: Scores) -> Scores:
        """Add to the held-out logits, if there are any, how `scores` differ from the export's."""
        if self._held_out is None:
            return scores
        task = scores.rule.task
        held_out = task.logits(self._held_out)
        original = task.logits(self._original_scores.probabilities)
        converted = task.logits(scores.probabilities)
        return Scores(
            task.probabilities(held_out + converted - original).astype(np.float32),
            scores.targets,
            scores.rule,
            scores.ap_method,
            novelty=scores.novelty,
            objects=scores.objects,
        )


def applied_quantization(
    graph: FrozenGraph, file_format: FileFormat, quantize: str | None
) -> str | None:
    """Return `quantize`, or "dynamic" for a transformer's "int8": no fixed range suits those."""
    if quantize == "int8" and graph.has_attention and "dynamic" in file_format.quantizations:
        return "dynamic"
    return quantize


def convert_graph(
    graph: FrozenGraph, file_format: FileFormat, quantize: str | None, calibration: Calibration
) -> bytes:
    """Convert a graph to a file's content, which has no description yet."""
    quantize = applied_quantization(graph, file_format, quantize)
    if quantize and quantize != "float16" and not graph.has_ranges:
        graph = with_rounded_kernels(graph, file_format.largest_weight(quantize))
    try:
        with releasing_memory(graph.graph_def.ByteSize()), muted():
            return file_format.convert(graph, quantize, calibration)
    except Exception as error:  # The converters raise many types, most of them private.
        ops = ", ".join(sorted(set(re.findall(r"'tf\.(\w+)' op", str(error)))))
        reason = one_line(f"it has no {ops}" if ops else error, 400)
        others = "".join(f"--format {name}, " for name in FILE_FORMATS if name != file_format.name)
        raise RunError(
            f"The model cannot be converted to {file_format.name}: {reason}. Try {others}or "
            "a network that `estimator-cls networks` lists."
        ) from error


def _freeze_export(export: Path, spec: ImageSpec) -> FrozenGraph:
    """Freeze a SavedModel's `pixels` signature, which needs no code of the run."""
    with without_wildcards(export) as plain:
        model = tf.saved_model.load(str(plain))
    if "pixels" not in model.signatures:
        raise InputError(f"{export} has no pixels signature. Give an export that train wrote.")
    signature = model.signatures["pixels"]
    return freeze(lambda image: signature(image=image), spec.height, spec.width, framing_of(spec))


def _largest_difference(before: Scores, after: Scores) -> float:
    return float(np.abs(after.probabilities - before.probabilities).max())


def _novelty_drift(before: Scores, after: Scores, unknown_rate: float) -> float:
    """Return the factor by which a conversion has raised the novelty of the most novel images."""
    if before.novelty is None or after.novelty is None or not before.novelty.all():
        return 1.0
    near_edge = max(round(2 * unknown_rate * len(before.novelty)), 5)
    old = np.median(np.sort(before.novelty)[-near_edge:])
    new = np.median(np.sort(after.novelty)[-near_edge:])
    return float(new / old) if np.isfinite(new) and new > 0 else 1.0
