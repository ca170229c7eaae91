"""From a SavedModel to a TFLite or ONNX model that has been measured against it."""

import logging
import math
import random
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np

from estimator_cls.config import ExportConfig
from estimator_cls.data.index import Example
from estimator_cls.data.pattern import pattern
from estimator_cls.data.sources import read_encoded
from estimator_cls.errors import RunError
from estimator_cls.exporters.frozen_graph import FrozenGraph, UnsupportedOpsError, freeze_export
from estimator_cls.exporters.rounding import with_rounded_kernels
from estimator_cls.models.catalogue import NETWORKS
from estimator_cls.models.metrics import score
from estimator_cls.serving.edge.comparison import Comparison, Measurement, RefusedError
from estimator_cls.serving.edge.description import INPUT, OUTPUT, Description, described
from estimator_cls.serving.edge.runtimes import RUNTIME_NAMES, Runner
from estimator_cls.serving.edge.silence import muted
from estimator_cls.serving.predictors import EdgePredictor, Predictor, SavedModelPredictor
from estimator_cls.serving.scoring import probabilities_of, require_finite, targets_by_name

__all__ = ["convert_export"]

_log = logging.getLogger(__name__)
_TIMED_CALLS, _TIMED_SECONDS = 20, 2.0


@dataclass(frozen=True)
class _Scored:
    probabilities: np.ndarray
    metrics: dict[str, float]
    latency_ms: float


def convert_export(
    export: Path,
    file_format: str,
    config: ExportConfig,
    train: Sequence[Example],
    val: Sequence[Example],
    graph: FrozenGraph | None = None,
) -> tuple[bytes, Comparison]:
    """The file's content, and how it compares. Raises `RefusedError` if it is not good enough.

    `graph` is converted in place of the export's own, which remains the yardstick.
    """
    with SavedModelPredictor(export) as original:
        notes, names = original.notes, original.class_names
        targets = targets_by_name(val, names, original.multi_label)
        image = pattern(original.spec.height, original.spec.width)[None].astype(np.float32)

        def scored(predictor: Predictor, run_pixels: Runner, title: str) -> _Scored:
            answers = probabilities_of(lambda files: predictor.run(files)[OUTPUT], val, title)
            require_finite(answers, val)
            rules = notes.get("thresholds"), notes.get("ap_method")
            metrics = score(answers, targets, original.multi_label, *rules)
            return _Scored(answers, metrics, _latency_ms(lambda: run_pixels(image)))

        def calibration() -> Iterator[np.ndarray]:
            for example in _calibration_sample(train, config.calibration_images):
                yield original.pixels([read_encoded(example)])

        def run_float(pixels: np.ndarray) -> np.ndarray:
            return original.model.run("pixels", {INPUT: pixels}, [OUTPUT])[OUTPUT]

        _log.info("Converting step %d to %s %s.", original.step, _precision(config), file_format)
        graph, method = graph or freeze_export(export), config.quantize
        if method == "int8" and graph.has_attention:
            _log.info(
                "A transformer's activations fit no fixed 8-bit range. Its weight products run in "
                "8 bits with a range for each token, and the rest stays float32."
            )
            method = "dynamic"
        model = _convert(graph, file_format, method, calibration)
        before = scored(original, run_float, "Scoring the SavedModel")

    description = Description(
        step=original.step or 0, model=dict(notes), labels=list(names), quantize=config.quantize
    )
    converted = EdgePredictor(file_format, model, file_format, description)
    after = scored(converted, converted.run_pixels, f"Scoring in {RUNTIME_NAMES[file_format]}")
    description.metrics = after.metrics
    description.pattern_answer = converted.run_pixels(image)[0].tolist()
    content = described(model, file_format, description)

    metric = "map" if original.multi_label else "accuracy"
    float_size = sum(file.stat().st_size for file in _weights_and_graph(export))
    comparison = Comparison(
        metric,
        len(val),
        Measurement("SavedModel float32", float_size, before.latency_ms, before.metrics[metric]),
        Measurement(
            f"{file_format} {_precision(config)}",
            len(content),
            after.latency_ms,
            after.metrics[metric],
        ),
        float(np.abs(after.probabilities - before.probabilities).max()),
    )
    network = NETWORKS.get(notes.get("network", ""))
    can_adapt = bool(network and network.simulates_int8 and not graph.has_ranges)
    _judge(comparison, config, _remedy(method, file_format, can_adapt))
    return content, comparison


def _precision(config: ExportConfig) -> str:
    return config.quantize or "float32"


def _weights_and_graph(export: Path) -> list[Path]:
    return [export / "saved_model.pb", *(export / "variables").iterdir()]


def _convert(
    graph: FrozenGraph,
    file_format: str,
    quantize: str | None,
    calibration: Callable[[], Iterator[np.ndarray]],
) -> bytes:
    if quantize in ("dynamic", "int8") and not graph.has_ranges:
        graph = with_rounded_kernels(graph)
    try:
        with muted():
            if file_format == "tflite":
                from estimator_cls.exporters.to_tflite import to_tflite

                return to_tflite(graph, quantize, calibration)
            from estimator_cls.exporters.to_onnx import to_onnx

            return to_onnx(graph, quantize, calibration)
    except Exception as error:  # The converters raise many types, most of them private.
        ops = set(re.findall(r"'tf\.(\w+)' op", str(error)))
        reason = " ".join(str(UnsupportedOpsError(ops) if ops else error).split())[:400]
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


def _latency_ms(call: Callable[[], object]) -> float:
    call()  # The first call builds kernels.
    times: list[float] = []
    while len(times) < _TIMED_CALLS and math.fsum(times) < _TIMED_SECONDS:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def _remedy(method: str | None, file_format: str, can_adapt: bool) -> str:
    """What to do about a quantisation that loses too much, for this network and format."""
    if method == "float16":
        return "Export without --quantize"
    if method == "int8" and file_format == "tflite":
        adapt = ", or quantisation-aware training (train.quant)" if can_adapt else ""
        return f"Use --quantize dynamic or float16{adapt}"
    return "Use --quantize float16"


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
    elif lost > config.max_accuracy_drop + 1e-9:
        raise RefusedError(
            f"The {name} file was refused: it loses {lost:.2f} points of {comparison.metric} on "
            f"{comparison.examples:,} validation images, and the limit is "
            f"{config.max_accuracy_drop:g}. {remedy}; or accept the loss with "
            "export.max_accuracy_drop (export's --max_accuracy_drop).",
            comparison,
        )
