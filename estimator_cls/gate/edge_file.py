"""A converted file under test, and the checks that only such a file has."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from estimator_cls.data.images.pictures import pattern
from estimator_cls.data.index import Example
from estimator_cls.errors import InputError
from estimator_cls.formats.record import OUTPUT
from estimator_cls.gate.options import ValidationOptions
from estimator_cls.gate.outcomes import Failed, Skipped
from estimator_cls.metrics.scores import Scores
from estimator_cls.predictors.exported import EdgePredictor
from estimator_cls.predictors.interface import Answers
from estimator_cls.runs.edge_files import Description, format_of_file, read_description
from estimator_cls.runs.findings import Finding
from estimator_cls.runs.manifest import Figures

__all__ = ["EdgeFile", "finite", "labels", "load", "manifest", "recorded_answers", "requests"]

# Integer kernels round differently from one CPU to the next.
_QUANTISED_TOLERANCE = 0.05


class EdgeFile:
    """A converted file under test. The quality checks use it as they do an `Export`."""

    def __init__(self, path: Path, options: ValidationOptions) -> None:
        self.path = path
        self.options = options
        self.findings: Sequence[Finding] = ()
        self.figures: Figures | None = None
        self.scored: tuple[Sequence[Example], Scores] | None = None
        self.pattern_answers: Answers = {}  # Set by the `requests` check.
        self._predictor: EdgePredictor | None = None

    @cached_property
    def manifest(self) -> Description:
        """The manifest inside the file."""
        try:
            return read_description(self.path)
        except InputError:
            raise Skipped("the file has no readable manifest") from None

    @property
    def multi_label(self) -> bool:
        """Whether an image may have several classes, by the manifest or else by the data."""
        index = self.options.data
        return bool(self.manifest.info.get("multi_label", index is not None and index.multi_label))

    @property
    def predictor(self) -> EdgePredictor:
        """The loaded file, as a classifier of image files."""
        if self._predictor is None:
            raise Skipped("the file did not load")
        return self._predictor

    @property
    def answer(self) -> np.ndarray:
        """The file's probabilities for the made-up pattern."""
        if not self.pattern_answers:
            raise Skipped("the file gave no answer")
        return np.asarray(self.pattern_answers[OUTPUT][0])

    def load(self) -> None:
        """Load the file in its runtime."""
        content, description = self.path.read_bytes(), read_description(self.path)
        file_format = format_of_file(self.path)
        self._predictor = EdgePredictor(str(self.path), content, file_format, description)

    def close(self) -> None:
        """Release the runtime."""
        self._predictor = None

    def class_names(self) -> list[str] | None:
        """Read the class names from the file."""
        return read_description(self.path).labels

    def recorded(self) -> Description:
        """Read the manifest, with the figures that were measured when the file was written."""
        return read_description(self.path)


def manifest(file: EdgeFile) -> str:
    """Check that the file's manifest can be read."""
    found = read_description(file.path)
    return f"format {found.format_version}, step {found.step}, {found.quantize or 'float32'}"


def load(file: EdgeFile) -> str:
    """Check that the file loads in its runtime."""
    file.load()
    return f"loads in {format_of_file(file.path).runtime}"


def requests(file: EdgeFile) -> str:
    """Check that the file answers a made-up image of the size that its manifest gives."""
    spec = file.predictor.spec
    file.pattern_answers = file.predictor.answer_pixels(pattern(spec.height, spec.width)[None])
    return f"answers to {spec.height}x{spec.width} pixels, the size in its resize rule"


def finite(file: EdgeFile) -> str:
    """Check that the answer holds no NaN or infinity."""
    if not np.isfinite(file.answer).all():
        raise Failed("its answer holds NaN or infinity")
    return "no NaN or infinity"


def labels(file: EdgeFile) -> str:
    """Check that the file has one output for each label."""
    outputs, names = len(file.answer), len(file.manifest.labels)
    if outputs != names:
        raise Failed(f"it has {outputs} outputs and {names} labels")
    return f"{names} classes"


def recorded_answers(file: EdgeFile) -> str:
    """Check that the file still gives the answer that was recorded at export."""
    answer, recorded = file.answer, np.array(file.manifest.pattern_answer)
    integer = file.manifest.quantize in ("dynamic", "int8")
    tolerance = max(file.options.tolerance, _QUANTISED_TOLERANCE if integer else 0)
    if answer.shape != recorded.shape:
        raise Failed(f"it has {len(answer)} outputs, and {len(recorded)} were recorded")
    difference = np.abs(answer - recorded).max()
    if not difference <= tolerance:  # Not `>`, which would let NaN pass.
        raise Failed(f"its answer differs from the recorded one by {difference:.3g}")
    expected = file.manifest.pattern_novelty
    if expected is not None:
        novelty = float(file.pattern_answers.get("novelty", [np.nan])[0])
        if not abs(novelty - expected) <= tolerance * (1 + expected):
            raise Failed(f"its novelty is {novelty:.4g}, and {expected:.4g} was recorded")
    return f"within {tolerance:g} of its answer at export"
