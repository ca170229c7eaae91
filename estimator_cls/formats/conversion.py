"""From a SavedModel to a TFLite or ONNX model that has been measured against it."""

import logging
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from estimator_cls.backbones.catalogue import NETWORKS
from estimator_cls.config import ExportConfig
from estimator_cls.data.image_records import seen_by
from estimator_cls.data.images.pictures import pattern
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.sampling import spread, targets_of
from estimator_cls.data.sources import read_encoded
from estimator_cls.errors import RunError, one_line
from estimator_cls.formats.frozen_graph import FAST_INT8, WEIGHTS_ONLY, FrozenGraph, freeze_export
from estimator_cls.formats.rounding import with_rounded_kernels
from estimator_cls.metrics.assessment import figures_of, tested
from estimator_cls.metrics.calibration import to_logits, to_probabilities
from estimator_cls.metrics.registry import class_metrics, headline_metric, measure, score
from estimator_cls.metrics.scores import Scores
from estimator_cls.models.decisions import read_validation_answers
from estimator_cls.predictors.comparison import (
    Comparison,
    Measurement,
    RefusedError,
    size_bytes,
)
from estimator_cls.predictors.exported import RUNTIME_NAMES, EdgePredictor, SavedModelPredictor
from estimator_cls.predictors.labelled import score_examples, targets_by_name, warn_if_learnt
from estimator_cls.runs.edge_files import OUTPUT, Description, described
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import StoredModel
from estimator_cls.support.terminal import muted

__all__ = ["Converted", "Converter", "calibration_sample", "convert_export", "convert_graph"]

_log = logging.getLogger(__name__)
# Of the test images on which a file is compared with an export that has learnt the others.
_FEWEST_TESTED = 500
# The hashes of more training images would be a large part of a small file.
_MOST_CARRIED_HASHES = 10_000
# A smaller change of the novelty by quantisation is not worth a second conversion.
_NOVELTY_DRIFT = 0.02


class Converted(NamedTuple):
    """A file's content, its answers on the held-out images, and how it compares there."""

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
        graph: What to convert in place of the export's own graph, which remains the yardstick.
        held_out: If the export has learnt from `val`, each image's probabilities under the fit
            without it. A file is then scored on those, moved as the conversion moves the export's.
    """

    def __init__(
        self,
        original: SavedModelPredictor,
        val: Sequence[Example],
        calibration: Sequence[Example],
        graph: FrozenGraph | None = None,
        held_out: np.ndarray | None = None,
    ) -> None:
        self._original, self._val, self._held_out = original, val, held_out
        self._export, self._calibration_images = original.model.path, calibration
        self._metric = headline_metric(original.rule.multi_label)
        self._image = pattern(original.spec.height, original.spec.width)[None].astype(np.float32)
        # Other classes fail at once.
        targets_by_name(val, original.class_names, original.rule.multi_label)
        self.graph = graph or freeze_export(self._export)

    def _calibration(self) -> Iterator[np.ndarray]:
        for example in self._calibration_images:
            yield self._original.pixels([read_encoded(example, self._original.conversion)])

    @cached_property
    def _before(self) -> Scores:
        return score_examples(self._original, self._val, "Scoring the SavedModel")

    @cached_property
    def _yardstick(self) -> Measurement:
        value = measure(self._as_held_out(self._before), [self._metric])[self._metric]
        latency = self._original.latency_ms()
        return Measurement("SavedModel float32", size_bytes(self._export), latency, value)

    def _as_held_out(self, scores: Scores) -> Scores:
        if self._held_out is None:
            return scores
        multi_label, before = scores.rule.multi_label, self._before.probabilities
        held, old, new = (
            to_logits(own, multi_label) for own in (self._held_out, before, scores.probabilities)
        )
        moved = to_probabilities(held + new - old, multi_label).astype(np.float32)
        return Scores(
            moved,
            scores.targets,
            scores.rule,
            scores.ap_method,
            novelty=scores.novelty,
            objects=scores.objects,
        )

    def convert(self, file_format: str, precision: str | None) -> Converted:
        """Make a file. `precision` is what `--quantize` takes, or one of ONNX's own."""
        manifest, graph = read_manifest(self._export), self.graph
        labels = list(self._original.class_names)
        model = convert_graph(graph, file_format, precision, self._calibration)
        quantize = "int8" if precision in (WEIGHTS_ONLY, FAST_INT8) else precision
        description = Description(
            step=manifest.step,
            model=manifest.model,
            findings=manifest.findings,
            labels=labels,
            quantize=quantize,
        )
        seen = seen_by(StoredModel("saved_model", self._export, None), ())
        if seen and len(seen.trained) <= _MOST_CARRIED_HASHES:
            description.trained_on = " ".join(sorted(seen.trained))
            validated = sorted(seen.validated - seen.trained)
            description.validated_on = " ".join(validated[:_MOST_CARRIED_HASHES])

        before, yardstick = self._before, self._yardstick
        converted = EdgePredictor(file_format, model, file_format, description)
        after = score_examples(converted, self._val, f"Scoring in {RUNTIME_NAMES[file_format]}")
        drift = _novelty_drift(before, after, manifest.info.get("unknown_rate", 0))
        if abs(drift - 1) > _NOVELTY_DRIFT and quantize and after.novelty is not None:
            _log.info(
                "Quantising moves the novelty by %+.0f%%; scaling it back.", 100 * (drift - 1)
            )
            scaled = graph.with_novelty_scaled(1 / drift)
            model = convert_graph(scaled, file_format, precision, self._calibration)
            converted = EdgePredictor(file_format, model, file_format, description)
            after.novelty = after.novelty / drift
        scores = self._as_held_out(after)
        description.metrics = score(scores) | class_metrics(scores, labels)
        description.figures = figures_of("val", [e.digest for e in self._val], scores, labels)
        answers = converted.answer_pixels(self._image)
        description.pattern_answer = answers[OUTPUT][0].tolist()
        description.pattern_novelty = float(answers["novelty"][0]) if "novelty" in answers else None
        content = described(model, file_format, description)
        name, value = f"{file_format} {precision or 'float32'}", description.metrics[self._metric]
        measured = Measurement(name, len(content), converted.latency_ms(), value)
        difference = float(np.abs(after.probabilities - before.probabilities).max())
        comparison = Comparison(self._metric, len(self._val), yardstick, measured, difference)
        return Converted(content, scores, comparison, description)

    def on_test(self, converted: Converted, file_format: str, test: Sequence[Example]) -> Converted:
        """Put a finished file's test figures into it.

        If the export has learnt from the validation images, the two are compared here as well.
        """
        content, _, comparison, description = converted
        file = EdgePredictor(file_format, content, file_format, description)
        scores = score_examples(file, test, "Scoring the test split")
        description = tested(description, [e.digest for e in test], scores, description.labels)
        content = described(content, file_format, description)
        measured = replace(comparison.converted, size_bytes=len(content))
        comparison = replace(comparison, converted=measured)
        if self._original.info.get("learnt_validation"):
            rows = spread(len(test), max(len(self._val), _FEWEST_TESTED))
            before = score_examples(
                self._original, [test[at] for at in rows], "Scoring the SavedModel"
            )
            after = scores.subset(rows)
            old, new = (measure(one, [self._metric])[self._metric] for one in (before, after))
            comparison = Comparison(
                self._metric,
                len(rows),
                replace(comparison.original, score=old),
                replace(measured, score=new),
                float(np.abs(after.probabilities - before.probabilities).max()),
            )
        return Converted(content, scores, comparison, description)


def convert_export(
    export: Path,
    file_format: str,
    config: ExportConfig,
    data: DataIndex,
    graph: FrozenGraph | None = None,
    run: RunFolder | None = None,
) -> tuple[bytes, Comparison]:
    """Return the file's content, and how it compares on held-out images of `data`.

    `graph` is converted in place of the export's own, which remains the yardstick. `run` is the
    export's. Every choice is made on the validation images, and the test split only measures the
    result. Raises `RefusedError` if the file is not good enough.
    """
    val, method = data.splits["val"], config.quantize
    with SavedModelPredictor.open(export) as original:
        test, held_out = data.splits.get("test"), _held_out(original, run, val)
        if held_out is None and not test:
            warn_if_learnt(original, "val")
        _log.info("Converting step %d to %s %s.", original.step, method or "float32", file_format)
        calibration = calibration_sample(data.splits["train"], config.calibration_images)
        converter = Converter(original, val, calibration, graph, held_out)
        if method == "int8" and converter.graph.has_attention:
            _log.info(
                "A transformer's activations fit no fixed 8-bit range. Its weight products run in "
                "8 bits with a range for each token, and the rest stays float32."
            )
            method = "dynamic"
        converted = converter.convert(file_format, config.quantize)
        onnx_int8 = (file_format, config.quantize) == ("onnx", "int8")
        if onnx_int8 and _loses_too_much(converted.comparison, config):
            lost = converted.comparison.points_lost
            _log.info("8-bit activations lose %.2f points, so they stay float32.", lost)
            converted = converter.convert("onnx", WEIGHTS_ONLY)
        if test:
            converted = converter.on_test(converted, file_format, test)
    network = NETWORKS.get(original.info.get("network", ""))
    can_adapt = bool(network and network.simulates_int8 and not converter.graph.has_ranges)
    _judge(converted.comparison, config, _remedy(method, file_format, can_adapt))
    return converted.content, converted.comparison


def _held_out(
    original: SavedModelPredictor, run: RunFolder | None, val: Sequence[Example]
) -> np.ndarray | None:
    """Read what an export that has learnt from `val` answers for each image without it.

    It is sure of the images that it has learnt from, so its own answers would hide any damage.
    """
    if not (original.info.get("learnt_validation") and run and original.step):
        return None
    if original.step not in run.checkpoints.steps():
        return None
    logits, targets, _ = read_validation_answers(run.checkpoints.prefix(original.step))
    same_images = np.array_equal(targets, targets_of(val, len(original.class_names)))
    return original.rule.probabilities(logits) if same_images else None


def _novelty_drift(before: Scores, after: Scores, rate: float) -> float:
    """The factor by which a conversion has raised the novelty of the images near its edge."""
    if before.novelty is None or after.novelty is None or not before.novelty.all():
        return 1.0
    near_edge = max(round(2 * rate * len(before.novelty)), 5)
    old, new = (np.median(np.sort(own)[-near_edge:]) for own in (before.novelty, after.novelty))
    return float(new / old) if np.isfinite(new) and new > 0 else 1.0


def convert_graph(
    graph: FrozenGraph,
    file_format: str,
    quantize: str | None,
    calibration: Callable[[], Iterator[np.ndarray]],
) -> bytes:
    """Convert a graph to a bare file. `calibration` gives pixels, if `int8` needs any."""
    if quantize == "int8" and graph.has_attention:
        quantize = "dynamic"
    if quantize not in (None, "float16") and not graph.has_ranges:
        seven_bits = (file_format, quantize) == ("onnx", "int8")  # `to_onnx` says why.
        graph = with_rounded_kernels(graph, 64 if seven_bits else 127)
    try:
        with muted():
            if file_format == "tflite":
                from estimator_cls.formats.tflite import to_tflite

                return to_tflite(graph, quantize, calibration)
            from estimator_cls.formats.onnx import to_onnx

            return to_onnx(graph, quantize, calibration)
    except Exception as error:  # The converters raise many types, most of them private.
        ops = ", ".join(sorted(set(re.findall(r"'tf\.(\w+)' op", str(error)))))
        reason = one_line(f"it has no {ops}" if ops else error, 400)
        other = "onnx" if file_format == "tflite" else "tflite"
        raise RunError(
            f"The model cannot be converted to {file_format}: {reason}. Try --format {other}, or "
            "a network that `estimator-cls networks` lists."
        ) from error


def calibration_sample(examples: Sequence[Example], count: int) -> list[Example]:
    """Pick images class by class in turn, so that a rare one's range of values is seen too."""
    by_labels = defaultdict(list)
    for example in random.Random(0).sample(list(examples), len(examples)):
        by_labels[example.labels].append(example)
    return [e for turn in zip_longest(*by_labels.values()) for e in turn if e is not None][:count]


def _remedy(method: str | None, file_format: str, can_adapt: bool) -> str:
    """What to do about a quantisation that loses too much, for this network and format."""
    if method == "float16":
        return "Export without --quantize"
    if method == "int8" and file_format == "tflite":
        adapt = ", or quantisation-aware training (train.quant)" if can_adapt else ""
        return f"Use --quantize dynamic or float16{adapt}"
    return "Use --quantize float16"


def _loses_too_much(comparison: Comparison, config: ExportConfig) -> bool:
    return comparison.points_lost > config.max_accuracy_drop + 1e-9


def _judge(comparison: Comparison, config: ExportConfig, remedy: str) -> None:
    name, lost = comparison.converted.name, comparison.points_lost
    if not config.quantize:
        if comparison.largest_difference > config.tolerance:
            raise RefusedError(
                f"The {name} file was refused: its probabilities differ from the SavedModel's by "
                f"up to {comparison.largest_difference:.2g}, and export.tolerance is "
                f"{config.tolerance:g}. Try the other format, or raise that setting.",
                comparison,
            )
    elif _loses_too_much(comparison, config):
        raise RefusedError(
            f"The {name} file was refused: it loses {lost:.2f} points of {comparison.metric} on "
            f"{comparison.examples:,} held-out images, and the limit is "
            f"{config.max_accuracy_drop:g}. {remedy}; or accept the loss with "
            "export.max_accuracy_drop (export's --max_accuracy_drop).",
            comparison,
        )
