"""`train`, and what it returns."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from estimator_cls.api.arguments import Data, Settings, build_config
from estimator_cls.config import Config
from estimator_cls.data.loading import BadDataError
from estimator_cls.errors import InputError
from estimator_cls.estimator.callbacks import SessionRunHook
from estimator_cls.estimator.contract import EstimatorSpec
from estimator_cls.estimator.distributed.cluster import task_from_environment
from estimator_cls.formats.registry import FILE_FORMATS
from estimator_cls.metrics.registry import METRICS
from estimator_cls.plugins import reference_to
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.model_paths import find_export, find_model
from estimator_cls.runs.remote import with_models_fetched
from estimator_cls.runs.working_copy import working_copy
from estimator_cls.support import cache
from estimator_cls.support.outputs import reading, writing
from estimator_cls.support.results import Record, Result, framed
from estimator_cls.support.urls import Url
from estimator_cls.training.data_source import run_name

if TYPE_CHECKING:
    import keras

__all__ = ["TrainResult", "train"]


@dataclass(frozen=True, repr=False)
class TrainResult(Result):
    """A finished run: its folder and its summary."""

    # For a run in a bucket, its copy on this machine.
    model_dir: Path
    # The content of the run's summary.json.
    summary: Mapping[str, Any]

    @property
    def best_export(self) -> Path:
        """The newest version of the best model, which is the one to serve."""
        return find_export(self.model_dir)

    @property
    def final_export(self) -> Path | None:
        """The export of the last weights, unless the config leaves that exporter out."""
        return RunFolder(self.model_dir).newest_export("final")

    @property
    def edge_files(self) -> dict[str, Path]:
        """The best model's TFLite and ONNX files by format, if the config listed them."""
        run = RunFolder(self.model_dir)
        versions = {
            name: run.newest_export(name) for name in FILE_FORMATS if name not in self.refusals
        }
        return {name: find_model(version).path for name, version in versions.items() if version}

    @property
    def refusals(self) -> dict[str, str]:
        """By format, why a listed file was not written."""
        notes = {name: RunFolder(self.model_dir).refusal_file(name) for name in FILE_FORMATS}
        return {name: note.read_text("utf-8") for name, note in notes.items() if note.exists()}

    def _headline(self) -> str:
        summary, words = self.summary, [str(self.model_dir)]
        for split, metrics in (
            ("validation", summary["best"]["metrics"]),
            ("test", summary["test"]),
        ):
            for name in ("accuracy", "map") if metrics else ():
                if name in summary["best"]["metrics"]:
                    words.append(f"{split} {name} {METRICS[name].shown(metrics[name])}")
        return ", ".join(words)

    def _records(self) -> Iterator[Record]:
        for split, classes in self.summary.get("per_class", {}).items():
            for name, figures in classes.items():
                yield {"split": split, "class": name, **figures}

    def _below(self) -> str:
        page = RunFolder(self.model_dir).report_file
        return framed(page.read_text("utf-8", "replace")) if page.is_file() else ""


@contextlib.contextmanager
def _listing_bad_files_here(run: RunFolder, cache_dir: Path | None) -> Iterator[None]:
    """A run that is refused uploads nothing, so its list of bad files needs a local place."""
    try:
        yield
    except BadDataError as error:
        listed = cache.entry(cache_dir, "skipped", f"{run.path.name}.csv")
        error.index.write_skipped(listed)
        message = str(error).replace(str(run.skipped_file), str(listed))
        raise BadDataError(message, error.index) from None


@contextlib.contextmanager
def _run_in_bucket(url: Url, config: Config) -> Iterator[tuple[Path, SessionRunHook]]:
    """Yield the local copy of a bucket's run folder, and the hook that uploads what it gains."""
    from estimator_cls.hooks.upload import UploadHook

    task, cache_dir = task_from_environment(), config.project.cache_dir
    if len(task.members) > 1 or task.has_evaluator:
        raise InputError(
            f"The tasks of a cluster need a --model_dir on a disk that they share, not {url}. "
            "Publish from there with `validate --push_to`."
        )
    with writing(url):
        reading("the data", config.data.path, config.data.eval_path)
    with (
        working_copy(url, cache_dir, trains=True) as copy,
        _listing_bad_files_here(RunFolder(copy.path), cache_dir),
    ):
        yield copy.path, UploadHook(copy.upload)


def train(
    data: Data | None = None,
    model_dir: str | Path | None = None,
    *,
    config: Config | None = None,
    settings: Settings | None = None,
    hooks: Sequence[SessionRunHook] = (),
    network: "str | Path | keras.Model | None" = None,
    labels: Iterable[Any] | None = None,
    model_fn: str | Callable[..., EstimatorSpec] | None = None,
) -> TrainResult:
    """Train a classifier and export it, or resume the run in `model_dir`.

    Args:
        data: The labelled images, as anything that `--data` takes, a DataFrame, a Hugging Face data
            set, a pair of images and labels, or a dict of these by split. None runs the demo.
        model_dir: The run folder. The default is `runs/<data name>`.
        config: The settings to start from. The default is the process-wide config classes.
        settings: Values by dotted key, such as `{"train.epochs": 3}`, laid over `config`.
        hooks: Hooks that run after the built-in ones.
        network: What `--network` takes, or a `keras.Model` from images to features.
        labels: If `data` is a list or an array of images, each one's class, or list of classes.
        model_fn: Your own, as a function or as `file.py:name`.

    Returns:
        The run's folder, summary and exports.

    Raises:
        InputError: The data or the settings cannot be used.
        RunError: Training failed, or an export did not give the trainer's answers.
        KeyboardInterrupt: A signal stopped the run. The same call resumes it.
    """
    from estimator_cls.analysis.report.quick_report import finish_run
    from estimator_cls.training.model_files import as_network_name
    from estimator_cls.training.pipeline import train_run

    if not isinstance(model_dir, str | os.PathLike | None):
        raise InputError("The second argument is the run folder. Give labels as labels=...")
    with contextlib.ExitStack() as stack:
        given = {
            "project.model_dir": model_dir,
            "model.network": None
            if network is None
            else stack.enter_context(as_network_name(network)),
            "plugins.model_fn": reference_to(model_fn) if callable(model_fn) else model_fn,
        }
        config = build_config(config, settings, data, given, labels)
        location = config.project.model_dir or Path("runs") / run_name(config)
        if isinstance(location, Url):
            folder, upload_hook = stack.enter_context(_run_in_bucket(location, config))
            hooks = [*hooks, upload_hook]
        else:
            folder = location
        config.project.model_dir = folder
        config = with_models_fetched(config, RunFolder(folder))
        return TrainResult(*train_run(config, hooks, finish_run))
