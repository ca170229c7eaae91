"""Size, latency and accuracy of a run's model in each format and quantisation.

python -m benchmarks.formats RUN [KIND ...]      # a kind is onnx, or tflite-int8, and so on
"""

import json
import sys
from pathlib import Path

from estimator_cls import api
from estimator_cls.config import Config
from estimator_cls.predictors.comparison import Measurement

KINDS = [
    f"{file_format}{ending}"
    for file_format in ("tflite", "onnx")
    for ending in ("", "-float16", "-dynamic", "-int8")
]


def print_row(measured: Measurement, difference: float, test_accuracy: float) -> None:
    """Print one row of a Markdown table."""
    print(
        f"| {measured.name} | {measured.size_bytes / 1e6:.1f} | {measured.latency_ms:.0f} | "
        f"{measured.score:.1%} | {difference:.2g} | {test_accuracy:.1%} |",
        flush=True,
    )


def main(run: Path, kinds: list[str]) -> None:
    """Export each kind at the default limits, validate it, and score it on the test split."""
    saved = json.loads((run / "summary.json").read_bytes())
    print("| File | Size, MB | Latency, ms | Validation | Largest change | Test |")
    for kind in kinds:
        file_format, _, quantize = kind.partition("-")
        try:
            result = api.export(run, format=file_format, quantize=quantize or None, config=Config())
        except api.RefusedError as error:
            print(error, flush=True)
            continue
        from estimator_cls.serving.validation import validate_export

        assert result.comparison and validate_export(result.path).passed
        if kind == kinds[0]:
            print_row(result.comparison.original, 0, saved["test"]["accuracy"])
        accuracy = api.evaluate(result.path, config=Config()).accuracy
        print_row(result.comparison.converted, result.comparison.largest_difference, accuracy)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or KINDS)
