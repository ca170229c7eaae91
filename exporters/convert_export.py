"""From a SavedModel to a TFLite or ONNX model that has been measured against it."""

import logging
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from estimator_cls.config import ExportConfig
from estimator_cls.data.image_records import trained_on
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.pictures import pattern
from estimator_cls.data.sampling import spread
from estimator_cls.data.sources import read_encoded
from estimator_cls.errors import RunError, one_line
from estimator_cls.exporters.frozen_graph import WEIGHTS_ONLY, FrozenGraph, freeze_export
from estimator_cls.exporters.rounding import with_rounded_kernels
from estimator_cls.metrics.registry import class_metrics, headline_metric, measure, score
from estimator_cls.metrics.scores import Scores
from estimator_cls.models.networks.catalogue import NETWORKS
from estimator_cls.predictors.comparison import (
    Comparison,
    Measurement,
    RefusedError,
    latency_ms,
    size_bytes,
)
from estimator_cls.predictors.exported import RUNTIME_NAMES, EdgePredictor, SavedModelPredictor
from estimator_cls.predictors.labelled import score_examples, targets_by_name, warn_if_learnt
from estimator_cls.runs.edge_files import INPUT, OUTPUT, Description, described
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import StoredModel
from estimator_cls.terminal import muted

__all__ = ["convert_export"]

_log = logging.getLogger(__name__)
# Of a test split that stands in for the validation images.
_FEWEST_TESTED = 500
# The hashes of more training images would be a large part of a small file.
_MOST_CARRIED_HASHES = 10_000
# A smaller change of the novelty by quantisation is not worth a second conversion.
_NOVELTY_DRIFT = 0.02


def convert_export(
    export: Path,
    file_format: str,
    config: ExportConfig,
    data: DataIndex,
    graph: FrozenGraph | None = None,
) -> tuple[bytes, Comparison]:
    """Return the file's content, and how it compares on held-out images of `data`.

    `graph` is converted in place of the export's own, which remains the yardstick. Raises
    `RefusedError` if the file is not good enough.
    """
    val, precision = data.splits["val"], config.quantize or "float32"
    with SavedModelPredictor.open(export) as original:
        manifest, labels = read_manifest(export), list(original.class_names)
        if manifest.info.get("learnt_validation") and (test := data.splits.get("test")):
            # It is sure of the images that it has learnt from, so they would hide any damage.
            val = [test[at] for at in spread(len(test), max(len(val), _FEWEST_TESTED))]
        else:
            warn_if_learnt(original, "val")
        targets_by_name(val, labels, original.rule.multi_label)  # Other classes fail at once.
        metric = headline_metric(original.rule.multi_label)
        image = pattern(original.spec.height, original.spec.width)[None].astype(np.float32)

        def calibration() -> Iterator[np.ndarray]:
            for example in _calibration_sample(data.splits["train"], config.calibration_images):
                yield original.pixels([read_encoded(example, original.conversion)])

        _log.info("Converting step %d to %s %s.", manifest.step, precision, file_format)
        graph, method = graph or freeze_export(export), config.quantize
        if method == "int8" and graph.has_attention:
            _log.info(
                "A transformer's activations fit no fixed 8-bit range. Its weight products run in "
                "8 bits with a range for each token, and the rest stays float32."
            )
            method = "dynamic"
        first = _convert(graph, file_format, method, calibration)
        before = score_examples(original, val, "Scoring the SavedModel")
        yardstick = Measurement(
            "SavedModel float32",
            size_bytes(export),
            latency_ms(lambda: original.model.run("pixels", {INPUT: image}, [OUTPUT])),
            measure(before, [metric])[metric],
        )

    learnt = trained_on(StoredModel("saved_model", export, None), ())
    description = Description(
        step=manifest.step, model=manifest.model, labels=labels, quantize=config.quantize
    )
    if learnt is not None and len(learnt) <= _MOST_CARRIED_HASHES:
        description.trained_on = " ".join(sorted(learnt))

    def compared(model: bytes, method: str | None, precision: str) -> tuple[bytes, Comparison]:
        converted = EdgePredictor(file_format, model, file_format, description)
        after = score_examples(converted, val, f"Scoring in {RUNTIME_NAMES[file_format]}")
        drift = _novelty_drift(before, after, manifest.info.get("unknown_rate", 0))
        if abs(drift - 1) > _NOVELTY_DRIFT and config.quantize and after.novelty is not None:
            _log.info(
                "Quantising moves the novelty by %+.0f%%; scaling it back.", 100 * (drift - 1)
            )
            model = _convert(graph.with_novelty_scaled(1 / drift), file_format, method, calibration)
            converted = EdgePredictor(file_format, model, file_format, description)
            after.novelty = after.novelty / drift
        description.metrics = score(after) | class_metrics(after, labels)
        answers = converted.answer_pixels(image)
        description.pattern_answer = answers[OUTPUT][0].tolist()
        description.pattern_novelty = float(answers["novelty"][0]) if "novelty" in answers else None
        content, name = described(model, file_format, description), f"{file_format} {precision}"
        latency = latency_ms(lambda: converted.run_pixels(image))
        measured = Measurement(name, len(content), latency, description.metrics[metric])
        difference = float(np.abs(after.probabilities - before.probabilities).max())
        return content, Comparison(metric, len(val), yardstick, measured, difference)

    content, comparison = compared(first, method, precision)
    if (file_format, precision) == ("onnx", "int8") and _loses_too_much(comparison, config):
        _log.info(
            "8-bit activations lose %.2f points, so they stay float32.", comparison.points_lost
        )
        second = _convert(graph, "onnx", WEIGHTS_ONLY, calibration)
        content, comparison = compared(second, WEIGHTS_ONLY, WEIGHTS_ONLY)
    network = NETWORKS.get(manifest.info.get("network", ""))
    can_adapt = bool(network and network.simulates_int8 and not graph.has_ranges)
    _judge(comparison, config, _remedy(method, file_format, can_adapt))
    return content, comparison


def _novelty_drift(before: Scores, after: Scores, rate: float) -> float:
    """The factor by which a conversion has raised the novelty of the images near its edge."""
    if before.novelty is None or after.novelty is None or not before.novelty.all():
        return 1.0
    near_edge = max(round(2 * rate * len(before.novelty)), 5)
    old, new = (np.median(np.sort(own)[-near_edge:]) for own in (before.novelty, after.novelty))
    return float(new / old) if np.isfinite(new) and new > 0 else 1.0


def _convert(
    graph: FrozenGraph,
    file_format: str,
    quantize: str | None,
    calibration: Callable[[], Iterator[np.ndarray]],
) -> bytes:
    if quantize not in (None, "float16") and not graph.has_ranges:
        graph = with_rounded_kernels(graph)
    try:
        with muted():
            if file_format == "tflite":
                from estimator_cls.exporters.to_tflite import to_tflite

                return to_tflite(graph, quantize, calibration)
            from estimator_cls.exporters.to_onnx import to_onnx

            return to_onnx(graph, quantize, calibration)
    except Exception as error:  # The converters raise many types, most of them private.
        ops = ", ".join(sorted(set(re.findall(r"'tf\.(\w+)' op", str(error)))))
        reason = one_line(f"it has no {ops}" if ops else error, 400)
        other = "onnx" if file_format == "tflite" else "tflite"
        raise RunError(
            f"The model cannot be converted to {file_format}: {reason}. Try --format {other}, or "
            "a network that `estimator-cls networks` lists."
        ) from error


def _calibration_sample(examples: Sequence[Example], count: int) -> list[Example]:
    """The classes take turns, so that a rare one's range of values is seen too."""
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
