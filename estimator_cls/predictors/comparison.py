"""A converted model's size, speed and score, beside those of the SavedModel that it came from."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from estimator_cls.errors import RunError

__all__ = ["Comparison", "Measurement", "RefusedError", "latency_ms", "size_bytes"]

_TIMED_CALLS, _TIMED_SECONDS = 100, 1.5


def latency_ms(call: Callable[[], object]) -> float:
    """Time a few calls, and take their median."""
    call()  # The first call builds kernels.
    times: list[float] = []
    while len(times) < _TIMED_CALLS and math.fsum(times) < _TIMED_SECONDS:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def size_bytes(model: Path) -> int:
    """Measure a model's file, a SavedModel's graph and variables, or a checkpoint's files."""
    saved = [model / "saved_model.pb", *model.glob("variables/*")]
    parts = (file for file in model.parent.iterdir() if file.name.startswith(f"{model.name}."))
    files = [model] if model.is_file() else saved if model.is_dir() else parts
    return sum(file.stat().st_size for file in files)


@dataclass(frozen=True)
class Measurement:
    """One model's size, speed and score."""

    name: str
    size_bytes: int
    # The median for one image that is already at the model's size.
    latency_ms: float
    score: float


@dataclass(frozen=True)
class Comparison:
    """A converted model beside the SavedModel, on the same held-out images."""

    # What `score` is: "accuracy" or "map".
    metric: str
    examples: int
    original: Measurement
    converted: Measurement
    # Between the two models' probabilities, over all examples and classes.
    largest_difference: float

    @property
    def points_lost(self) -> float:
        """How much lower the converted model scores, in percentage points."""
        return 100 * (self.original.score - self.converted.score)

    def table(self) -> str:
        """Format both models' figures for a terminal."""
        heading = "mAP" if self.metric == "map" else "Accuracy"
        rows = [
            f"{one.name:20}{one.size_bytes / 1e6:10.2f}{one.latency_ms:14.1f}{one.score:10.2%}"
            for one in (self.original, self.converted)
        ]
        return "\n".join(
            [
                f"{'Model':20}{'Size, MB':>10}{'Latency, ms':>14}{heading:>10}",
                *rows,
                f"On {self.examples:,} held-out images, probabilities differ by up to "
                f"{self.largest_difference:.2g}.",
            ]
        )


class RefusedError(RunError):
    """The converted model is too far from the original, so no file was written."""

    def __init__(self, reason: str, comparison: Comparison) -> None:
        super().__init__(f"{reason}\n{comparison.table()}")
        self.comparison = comparison
