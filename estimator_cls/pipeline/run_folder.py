"""The files of a run folder, and whether a command may go on with what is there."""

import contextlib
import json
from importlib import metadata
from pathlib import Path
from typing import Any

from estimator_cls import atomic
from estimator_cls.config import Config, load_config, save_config
from estimator_cls.config.loading import flatten
from estimator_cls.data.classes import some
from estimator_cls.data.index import DataIndex
from estimator_cls.errors import InputError
from estimator_cls.estimator.checkpoints import Checkpoints
from estimator_cls.models.networks import network_name
from estimator_cls.pipeline.data_record import data_changes, in_recorded_order, write_data_record
from estimator_cls.pipeline.model_files import with_copies, without_originals

__all__ = ["RunFolder"]

_FORMAT_VERSION = 1
_WRITTEN = ("config.yaml", "labels.txt", "output.log", "metrics.jsonl", "checkpoints", "export")
# With any of these changed, the checkpoints or the best metric would mean something else.
_FIXED = (
    "model.",
    *(f"train.{key}" for key in ("trainable", "unfreeze_share", "seed", "preset", "monitor")),
    *(f"data.{key}" for key in ("val_fraction", "resize_", "crop_fraction", "grayscale", "multi_")),
    *(f"train.{key}" for key in ("optimizer.name", "ap_method", "quant")),
    *(f"plugins.{key}" for key in ("architecture", "objective", "optimizer")),
)
# These belong to the machine, not to the run.
_NOT_CARRIED = ("project.", "session.")
_CHANGES_THE_MATHS = ("session.sync_batch_norm", "session.deterministic")
_PACKAGES = ("estimator-cls", "tensorflow", "keras", "keras-hub", "numpy", "Pillow")
_START_AGAIN = "To start a new run, choose another --model_dir."


def _shown(value: Any) -> str:
    if not isinstance(value, tuple):
        return str(value)
    return ("x" if isinstance(value[0], int) else ",").join(map(str, value)) if value else "empty"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path)
        self._summary = path / "summary.json"
        self._data_record = path / "model_files" / "examples.json"
        # The saved settings that the command at hand changes, in words.
        self.changes: dict[str, str] = {}

    @property
    def started(self) -> bool:
        """Until the first checkpoint, nothing binds a later command."""
        return bool(self.checkpoints.steps())

    def check_ours(self, data_path: Path | None) -> None:
        if data_path and self.path.resolve().is_relative_to(data_path.resolve()):
            raise InputError(
                f"The run folder {self.path} is inside the data folder {data_path}, where it "
                "would be read as a class. Choose a --model_dir outside it."
            )
        taken = [name for name in _WRITTEN if (self.path / name).exists()]
        if taken and not self._summary.exists():
            raise InputError(
                f"{self.path} holds {taken[0]} but no summary.json, so it is not a run folder, "
                "and training would overwrite it. Choose another --model_dir."
            )
        if not self.started and any(self.path.glob("export/*/[0-9]*")):
            raise InputError(
                f"{self.path} holds exports but no checkpoints, so its run cannot go on, and a "
                f"new one would be mixed up with it. {_START_AGAIN}"
            )

    def resumed(self, config: Config) -> Config:
        """The saved settings, with those that `config` states laid over them."""
        if not self.started:
            return config
        saved = flatten(load_config(self.path / "config.yaml"))
        stated = {k: v for k, v in flatten(config, only_set=True).items() if v is not None}
        stated = without_originals(stated, saved)
        if network := stated.get("model.network"):
            stated["model.network"] = network_name(network)
        if saved["model.network"] == "small_cnn" and not saved["model.pretrained"]:
            stated.pop("model.pretrained", None)  # It has no published weights either way.
        carried = {key: value for key, value in saved.items() if not key.startswith(_NOT_CARRIED)}
        carried |= {key: saved[key] for key in _CHANGES_THE_MATHS}
        self.changes = {
            key: f"{key} is {_shown(carried[key])} there and {_shown(value)} here"
            for key, value in stated.items()
            if key in carried and carried[key] != value and not isinstance(value, Path)
        }
        if refused := [text for key, text in self.changes.items() if key.startswith(_FIXED)]:
            raise InputError(f"{self.path} holds another run: {'; '.join(refused)}. {_START_AGAIN}")
        if "train.moving_average_decay" in self.changes and not saved["train.moving_average_decay"]:
            raise InputError(
                f"{self.path} has kept no moving averages. Start a new run that does, with "
                f"another --model_dir and --set train.warm_start.path={self.path}."
            )
        return load_config(overrides=stated, base=load_config(overrides=carried))

    def resumed_data(self, index: DataIndex) -> DataIndex:
        """The examples as the run has seen them so far. Other ones are refused."""
        if not self.started:
            return index
        names = index.class_names
        saved = (self.path / "labels.txt").read_text("utf-8").removesuffix("\n").split("\n")
        if saved != list(names):
            differences = [
                f"{where} has {some(extra)}"
                for where, ours, theirs in (
                    ("only the run", saved, names),
                    ("only the data", names, saved),
                )
                if (extra := sorted(set(ours) - set(theirs)))
            ]
            detail = "; ".join(differences) or "their order differs"
            raise InputError(f"{self.path} was trained on other classes: {detail}. {_START_AGAIN}")
        # Its best score would be compared with scores on other images, or on its training images.
        if changes := data_changes(self._data_record, index):
            raise InputError(
                f"The images differ from those that {self.path} was trained on: {changes}. "
                f"{_START_AGAIN} Features that are already cached are not computed again."
            )
        return in_recorded_order(self._data_record, index)

    def finished(self, planned_steps: int) -> bool:
        if not self.started or self.read_summary().get("status") != "finished":
            return False
        try:
            progress = self.checkpoints.read_progress(self.checkpoints.steps()[-1])
        except (OSError, LookupError):
            return False
        longer = {"train.max_steps", "train.epochs"} & set(self.changes)
        return bool(progress.stop_reason) and not (longer and progress.goes_on_with(planned_steps))

    def stop_reason(self) -> str | None:
        return self.checkpoints.read_progress(self.checkpoints.steps()[-1]).stop_reason

    def read_summary(self) -> dict[str, Any]:
        try:
            summary = dict(json.loads(self._summary.read_bytes()))
        except (TypeError, ValueError):
            return {}  # The next run writes it again.
        if summary.get("format_version") != _FORMAT_VERSION:
            raise InputError(
                f"{self._summary} has format_version {summary.get('format_version')}, and this "
                f"release reads {_FORMAT_VERSION}. Upgrade estimator-cls."
            )
        return summary

    def summary(self, status: str, index: DataIndex, **results: Any) -> dict[str, Any]:
        return {
            "format_version": _FORMAT_VERSION,
            "status": status,
            "steps": max(self.checkpoints.steps(), default=0),
            "examples": {
                name: len(index.splits.get(name, ())) for name in ("train", "val", "test")
            },
            "best": None,
            "test": None,
            **results,
        }

    def write_summary(self, status: str, index: DataIndex, **results: Any) -> dict[str, Any]:
        atomic.write_json(self._summary, summary := self.summary(status, index, **results))
        return summary

    def begin(self, config: Config, index: DataIndex) -> None:
        self.write_summary("running", index)  # First: it marks the folder as ours.
        atomic.remove_leftovers(self.path)
        save_config(with_copies(config, self.path / "model_files"), self.path / "config.yaml")
        atomic.write_text(self.path / "labels.txt", "".join(f"{n}\n" for n in index.class_names))
        index.write_skipped(self.path / "skipped.csv")
        write_data_record(self._data_record, index)
        versions = []
        for package in _PACKAGES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions.append(f"{package}=={metadata.version(package)}\n")
        atomic.write_text(self.path / "model_files" / "packages.txt", "".join(versions))
