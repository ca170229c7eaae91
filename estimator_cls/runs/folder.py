"""The layout of a run folder. No other module names the files in it."""

import contextlib
import json
import logging
import re
from collections.abc import Mapping, Sized
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, cast

from estimator_cls.config import Config, load_config
from estimator_cls.errors import InputError, check_format_version
from estimator_cls.estimator.checkpoints.directory import Checkpoints
from estimator_cls.estimator.versions import exports_folder, latest_version
from estimator_cls.runs.manifest import read_label_file, read_manifest
from estimator_cls.support.outputs import reading

__all__ = [
    "Calibration",
    "CrossValidation",
    "ExportEntry",
    "HistoryRow",
    "RunFolder",
    "Summary",
    "previous_run",
]

_log = logging.getLogger(__name__)
_FORMAT_VERSION = 2
_SPLITS = ("train", "val", "test")
# In an exporter's folder: why its last conversion gave no file.
_REFUSAL = "refused.txt"
# A `step`, its `stage`, a `split`, and the values that were logged there by their names.
HistoryRow = dict[str, Any]


class ExportEntry(TypedDict):
    """One export in a summary, with its validation metrics."""

    step: int
    metrics: dict[str, float]
    export: str


class Calibration(TypedDict, total=False):
    """The temperature, and each split's `error_before` and `error_after` it."""

    temperature: float
    val: dict[str, float]
    test: dict[str, float]


class CrossValidation(TypedDict):
    """The metrics of out-of-fold answers, and their 95% intervals."""

    folds: int
    images: int
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]


class Summary(TypedDict, total=False):
    """The content of `summary.json`, which docs/training.md describes."""

    format_version: int
    status: Literal["running", "finished", "failed", "interrupted"]
    steps: int
    examples: dict[str, int]
    best: ExportEntry | None
    final: ExportEntry | None
    test: dict[str, float] | None
    test_ap: dict[str, float]
    # By split, and then by class: `examples`, `precision`, `recall` and `f1`.
    per_class: dict[str, dict[str, dict[str, float | None]]]
    # The fields of each `Finding` in the best export's manifest, and the same list as sentences.
    findings: list[dict[str, Any]]
    warnings: list[str]
    cross_validation: CrossValidation
    # What `compare --json` gives for `train.previous_run` and this run.
    comparison: dict[str, Any]
    calibration: Calibration
    stop_reason: str | None
    error: str


class RunFolder:
    """The paths of a run's files. The folder need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path)
        self.exports = exports_folder(path)
        self.config_file = path / "config.yaml"
        self.labels_file = path / "labels.txt"
        self.summary_file = path / "summary.json"
        self.metrics_file = path / "metrics.jsonl"
        self.log_file = path / "output.log"
        self.skipped_file = path / "skipped.csv"
        self.report_file = path / "report.html"
        self.comparison_file = path / "compare.html"
        self.answers_file = path / "answers.npz"
        self.tensorboard = path / "tensorboard"
        self.shrink_folder = path / "shrink"
        self.frontier_file = self.shrink_folder / "frontier.json"
        self.model_files = path / "model_files"
        self.examples_file = self.model_files / "examples.json"
        self.split_file = self.model_files / "split.json"
        self.trained_on_file = self.model_files / "trained_on.json"
        self.held_out_file = self.model_files / "held_out.json"
        self.network_file = self.model_files / "network.json"
        self.packages_file = self.model_files / "packages.txt"
        self.teacher_file = self.model_files / "teacher.npz"
        self.checksums_file = self.model_files / "checksums.json"
        self.uploads_file = self.model_files / "uploads.json"
        # What other commands read or must leave alone. The pages and curves they may write.
        self.parts = (
            *(self.config_file, self.labels_file, self.summary_file, self.metrics_file),
            *(self.log_file, self.skipped_file, self.answers_file, self.model_files),
            self.checkpoints.folder,
        )

    @classmethod
    def containing(cls, path: str | Path) -> Self | None:
        """Find the run that `path` is, or among whose checkpoints or exports it lies."""
        path = Path(path).expanduser().absolute()
        for run in map(cls, (path, *path.parents)):
            inside = any(map(path.is_relative_to, (run.checkpoints.folder, run.exports)))
            if (inside or run.path == path) and run.is_run:
                reading("the run", *run.parts, *run.exports.glob("*/[0-9]*"))
                return run
        return None

    @property
    def is_run(self) -> bool:
        """Whether `train` has begun here: there is a summary, or a config and a checkpoint."""
        summary = self._stored_summary()
        counts = summary.get("examples")
        if "status" in summary and isinstance(counts, dict) and {*counts} == {*_SPLITS}:
            return True
        with contextlib.suppress(OSError), self.config_file.open("rb") as file:
            saved = re.search(rb"(?m)^format_version: ", file.read(2**16))
            return bool(saved and any(self.checkpoints.folder.glob("[0-9]*/model.ckpt.*")))
        return False

    def foreign_files(self) -> list[Path]:
        """List what training would replace or write into, unless this is a run already."""
        others = (self.report_file, self.comparison_file, self.tensorboard, self.exports)
        taken = [path for path in (*self.parts, *others) if path.exists() or path.is_symlink()]
        with contextlib.suppress(OSError), self.skipped_file.open("rb") as file:
            if re.fullmatch(rb'id,reason\n"?', file.read(11)):  # All that a refused run leaves.
                taken.remove(self.skipped_file)
        return [] if self.is_run else taken

    @property
    def started(self) -> bool:
        """Whether there is a checkpoint. Until then, a later command may change any setting."""
        return bool(self.checkpoints.steps())

    def read_config(self) -> Config:
        """Read the settings that the run was trained with."""
        return load_config(self.config_file)

    def read_labels(self) -> tuple[str, ...]:
        """Read the class names, in index order."""
        return tuple(read_label_file(self.labels_file, "Copy it from an export's assets.extra."))

    def _stored_summary(self) -> Summary:
        with contextlib.suppress(OSError, TypeError, ValueError):
            found = dict(json.loads(self.summary_file.read_bytes()))
            if "format_version" in found:
                return cast(Summary, found)
        return {}

    def read_summary(self) -> Summary:
        """Read the summary. It is empty if it is missing or damaged; training writes it again."""
        if summary := self._stored_summary():
            check_format_version(self.summary_file, summary["format_version"], _FORMAT_VERSION)
        return summary

    def new_summary(self, splits: Mapping[str, Sized], results: Summary) -> Summary:
        """Complete `results` with the step and the number of examples in each split."""
        return {
            "format_version": _FORMAT_VERSION,
            "status": results["status"],
            "steps": max(self.checkpoints.steps(), default=0),
            "examples": {name: len(splits.get(name, ())) for name in _SPLITS},
            "best": None,
            "test": None,
            **results,
        }

    def read_history(self) -> list[HistoryRow]:
        """Read the rows of the metrics file, without any that a kill cut short."""
        rows, file = [], self.metrics_file
        for line in file.read_bytes().splitlines() if file.exists() else ():
            with contextlib.suppress(ValueError, TypeError):
                row = dict(json.loads(line))
                if {"step", "stage", "split"} <= row.keys():
                    rows.append(row)
        return rows

    def newest_export(self, exporter: str = "best") -> Path | None:
        """The newest version that an exporter has published, if any."""
        return latest_version(self.exports / exporter)

    def refusal_file(self, exporter: str) -> Path:
        """The file in which a TFLite or ONNX exporter says why it wrote nothing."""
        return self.exports / exporter / _REFUSAL

    def best_step(self) -> int:
        """The step of the run's best model: that of its best export, which is what gets served.

        Before the first export, or if that checkpoint is gone, it is the best one that is left.
        """
        steps = self.checkpoints.steps()
        if not steps:
            raise InputError(f"{self.path} has no checkpoint yet. Train first.")
        export = self.newest_export()
        exported = read_manifest(export).step if export else None
        if exported in steps:
            return exported
        state = self.checkpoints.newest_state()
        best = state and state.callbacks.get("exporter best:1", {}).get("best")
        step = int(best["global_step"]) if best else steps[-1]
        if exported is not None:
            _log.warning(
                "The best export's checkpoint, %d, is gone. Using step %d.", exported, step
            )
        return step


def previous_run(config: Config) -> RunFolder | None:
    """Find the run that `train.previous_run` names. Raise `InputError` if it is not usable."""
    path = config.train.previous_run
    if not path:
        return None
    run = RunFolder.containing(path)
    if not (run and run.examples_file.exists() and run.newest_export()):
        raise InputError(
            f"--previous {path} is no run with an export. Give an earlier --model_dir."
        )
    return run
