"""The commands, for Python callers."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from estimator_cls.config import Config, load_config
from estimator_cls.data.description import DataDescription, describe_data
from estimator_cls.errors import InputError
from estimator_cls.estimator.callbacks import SessionRunHook
from estimator_cls.inference.evaluation_result import Evaluation
from estimator_cls.inference.export_model import ExportResult, export_model
from estimator_cls.inference.label_images import Labelling, PredictionFile
from estimator_cls.inference.labelled_data import labelled_data
from estimator_cls.inference.prediction_rows import Prediction
from estimator_cls.inference.score_model import EvaluationOptions, evaluate_model, watch_run
from estimator_cls.inference.shrinking.shrink_model import (
    NothingFitsError,
    ShrinkResult,
    shrink_model,
)
from estimator_cls.insight.comparison_result import ModelComparison
from estimator_cls.outputs import writing
from estimator_cls.predictors.comparison import RefusedError
from estimator_cls.runs.edge_files import FORMATS
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.frontier import Budget
from estimator_cls.runs.model_paths import find_checkpoint, find_export, find_model

if TYPE_CHECKING:
    import keras

__all__ = [
    "DataDescription",
    "Evaluation",
    "ExportResult",
    "ModelComparison",
    "NothingFitsError",
    "Prediction",
    "PredictionFile",
    "RefusedError",
    "ShrinkResult",
    "TrainResult",
    "compare",
    "describe",
    "evaluate",
    "export",
    "predict",
    "shrink",
    "train",
    "watch",
]

_Images = str | Path | bytes | Iterable[str | Path | bytes] | None


@dataclass(frozen=True)
class TrainResult:
    """A finished run: its folder and its summary."""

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
        versions = {name: run.newest_export(name) for name in FORMATS if name not in self.refusals}
        return {name: find_model(version).path for name, version in versions.items() if version}

    @property
    def refusals(self) -> dict[str, str]:
        """By format, why a listed file was not written."""
        notes = {name: RunFolder(self.model_dir).refusal_file(name) for name in FORMATS}
        return {name: note.read_text("utf-8") for name, note in notes.items() if note.exists()}


def describe(
    data: str | Path | None = None,
    *,
    check_all: bool = False,
    config: Config | None = None,
    settings: Mapping[str, object] | None = None,
) -> DataDescription:
    """Say how a data set is read, without TensorFlow.

    Args:
        data: The labelled images, in any layout that `--data` takes.
        check_all: Decode every image, and not just a sample.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        Its layout, splits and classes, what is left out, and any warnings.

    Raises:
        InputError: The data is missing, or it is not clear how to read it.
    """
    config = _layered(config, settings, {"data.path": data})
    return describe_data(config.data, config.project.cache_dir, check_all)


def train(
    data: str | Path | None = None,
    model_dir: str | Path | None = None,
    *,
    config: Config | None = None,
    settings: Mapping[str, object] | None = None,
    hooks: Sequence[SessionRunHook] = (),
    network: "str | Path | keras.Model | None" = None,
) -> TrainResult:
    """Train a classifier and export it, or resume the run in `model_dir`.

    Args:
        data: The labelled images, in any layout that `--data` takes. None runs the demo.
        model_dir: The run folder. The default is `runs/<data name>`.
        config: The settings to start from. The default is the process-wide config classes.
        settings: Values by dotted key, such as `{"train.epochs": 3}`, laid over `config`.
        hooks: Hooks that run after the built-in ones.
        network: What `--network` takes, or a `keras.Model` from images to features.

    Returns:
        The run's folder, summary and exports.

    Raises:
        InputError: The data or the settings cannot be used.
        RunError: Training failed, or an export did not give the trainer's answers.
        KeyboardInterrupt: A signal stopped the run. The same call resumes it.
    """
    from estimator_cls.insight.quick_report import finish_run
    from estimator_cls.training.model_files import as_network_name
    from estimator_cls.training.pipeline import train_run

    with contextlib.nullcontext() if network is None else as_network_name(network) as name:
        given = {"data.path": data, "project.model_dir": model_dir, "model.network": name}
        return TrainResult(*train_run(_layered(config, settings, given), hooks, finish_run))


def evaluate(
    model: str | Path,
    data: str | Path | None = None,
    *,
    split: str | None = None,
    top_k: int | Sequence[int] | None = None,
    batch_size: int = 32,
    max_batches: int | None = None,
    config: Config | None = None,
    settings: Mapping[str, object] | None = None,
) -> Evaluation:
    """Score a model on labelled images.

    Args:
        model: A run folder (its best export), an export, a checkpoint, or a TFLite or ONNX file.
        data: The images. The default is those of the model's own run.
        split: The split to score, or "all". The default is test, else val.
        top_k: Also report the accuracy at each of these k. The default is 5.
        batch_size: Images at a time.
        max_batches: Score only this many batches, spread over the split.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The metrics, their interval, each class's figures and the confusion matrix.

    Raises:
        InputError: The model or the data cannot be read, or their classes differ.
        RunError: The model rejects an image, or answers NaN.
    """
    options = _evaluation_options(split, top_k, batch_size, max_batches)
    return evaluate_model(model, _layered(config, settings, {"data.path": data}), options)


def compare(
    old: str | Path,
    new: str | Path,
    data: str | Path | None = None,
    *,
    split: str | None = None,
    metric: str | None = None,
    config: Config | None = None,
    settings: Mapping[str, object] | None = None,
) -> ModelComparison:
    """Compare two models on the images that neither was trained on, in the classes of both.

    Args:
        old: The model to compare with, in any form that `evaluate` takes.
        new: The model that the verdict is about.
        data: The images. The default is those of the new model's run, or else of the old one's.
        split: The split to score, or "all". The default is test, else val, else all.
        metric: What the verdict goes by, such as "recall:CLASS". The default is accuracy or mAP.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The verdict with its interval, each class's change, and both models' latency and size.

    Raises:
        InputError: A model or the data cannot be read, or no unseen image remains.
        RunError: A model rejects an image, or answers NaN.
    """
    from estimator_cls.insight.model_comparison import compare_models

    config = _layered(config, settings, {"data.path": data})
    models = find_model(old), find_model(new)
    index = labelled_data(models[1] if models[1].run or not models[0].run else models[0], config)
    return compare_models(*models, index, split, metric, config.session)


def watch(
    model_dir: str | Path,
    data: str | Path | None = None,
    *,
    timeout: float = 3600,
    split: str | None = None,
    top_k: int | Sequence[int] | None = None,
    batch_size: int = 32,
    max_batches: int | None = None,
    config: Config | None = None,
    settings: Mapping[str, object] | None = None,
) -> Iterator[Evaluation]:
    """Score each checkpoint of a run as it appears, until its training ends.

    Args:
        model_dir: The run folder, which need not exist yet.
        timeout: The longest wait for a new checkpoint, in seconds.

    The other arguments are those of `evaluate`.

    Returns:
        An iterator with an `Evaluation` for each checkpoint.

    Raises:
        InputError: As for `evaluate`.
        RunError: No checkpoint came in time.
    """
    _require_positive(timeout=timeout)
    config = _layered(config, settings, {"data.path": data})
    config.session.gpu = config.session.gpu or "none"  # The trainer has it.
    options = _evaluation_options(split, top_k, batch_size, max_batches)
    return watch_run(model_dir, config, options, timeout)


@overload
def predict(
    model: str | Path | None = ..., data: _Images = ..., output: None = ..., **options: object
) -> list[Prediction]: ...
@overload
def predict(
    model: str | Path | None, data: _Images, output: str | Path, **options: object
) -> PredictionFile: ...
@overload
def predict(
    model: str | Path | None = ..., data: _Images = ..., *, output: str | Path, **options: object
) -> PredictionFile: ...
def predict(  # type: ignore[misc]
    model: str | Path | None = None,
    data: _Images = None,
    output: str | Path | None = None,
    *,
    server: str | None = None,
    model_name: str = "model",
    split: str | None = None,
    top_k: int = 3,
    batch_size: int = 32,
    max_batches: int | None = None,
    logits: bool = False,
    embeddings: bool = False,
    layers: Sequence[str] = (),
    config: Config | None = None,
    settings: Mapping[str, object] | None = None,
) -> list[Prediction] | PredictionFile:
    """Label images. One that cannot be read gets a row with its error.

    Args:
        model: As for `evaluate`. Give it or `server`.
        data: What `--data` takes, or a list of images, each a path or a file's bytes.
        output: A .csv, .jsonl or .npz file to stream the rows to.
        server: A server's address: http://host:8501 for REST, or host:8500 for gRPC.
        model_name: The model's name on that server.
        split: The split to label. The default is all.
        top_k: How many of the likeliest classes a row has.
        batch_size: Images at a time.
        max_batches: Stop after this many batches.
        logits: Add the uncalibrated logits to each row's `arrays`.
        embeddings: Add the pooled features.
        layers: Add the outputs of these inner layers.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        A `Prediction` for each image in order, or with `output`, the file and its counts.

    Raises:
        InputError: The model or the data cannot be read.
        RunError: The server failed, or no image could be labelled for `output`.
    """
    _require_positive(batch_size=batch_size, max_batches=max_batches, top_k=top_k)
    if data is None or isinstance(data, str | Path):
        path, images = data, None
    else:
        path, images = None, [data] if isinstance(data, bytes) else list(data)
    labelling = Labelling(
        model=model,
        server=server,
        model_name=model_name,
        images=images,
        config=_layered(config, settings, {"data.path": path}),
        split=split,
        top_k=top_k,
        batch_size=batch_size,
        max_batches=max_batches,
        extras=["logits"] * bool(logits) + ["embeddings"] * bool(embeddings),
        layers=[layers] if isinstance(layers, str) else layers,
    )
    return labelling.rows() if output is None else labelling.write(Path(output).expanduser())


def export(
    model_dir: str | Path,
    output: str | Path | None = None,
    *,
    format: str | None = None,
    quantize: str | None = None,
    data: str | Path | None = None,
    config: Config | None = None,
    settings: Mapping[str, object] | None = None,
) -> ExportResult:
    """Write a model as a SavedModel, TFLite or ONNX.

    Args:
        model_dir: A run folder (its best model), one of its checkpoints, or an export.
        output: The file, or a SavedModel's folder of versions. The default is in the run.
        format: "saved_model", "tflite" or "onnx". The default follows `output`'s ending.
        quantize: "float16", "dynamic" or "int8".
        data: Images to check a converted file on, in place of the run's own.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        What was written, and how a converted file compares with the SavedModel.

    Raises:
        InputError: The model, the format or the output cannot be used.
        RefusedError: The converted file loses too much, and was not written.
        RunError: The network cannot be converted.
    """
    config = _layered(config, settings, {"data.path": data, "export.quantize": quantize})
    target = Path(output).expanduser() if output else None
    with writing(target):
        return export_model(model_dir, format, target, config)


def shrink(
    model: str | Path,
    output: str | Path | None = None,
    *,
    max_size_mb: float | None = None,
    max_latency_ms: float | None = None,
    max_accuracy_drop: float | None = None,
    unlabelled: str | Path | None = None,
    time_budget: float | None = None,
    format: str | None = None,
    data: str | Path | None = None,
    config: Config | None = None,
    settings: Mapping[str, object] | None = None,
) -> ShrinkResult:
    """Find the most accurate model that fits a budget of size or latency, and write it.

    Args:
        model: A run folder (its best model), or one of its exports.
        output: A .tflite, a .onnx, or a SavedModel's folder of versions. The default is
            `<run>/export/small.tflite`.
        max_size_mb: The largest file, in millions of bytes.
        max_latency_ms: The longest time for one image that is already resized, on this CPU.
        max_accuracy_drop: The most points of validation accuracy or mAP that it may lose.
        unlabelled: More images for a student to learn from.
        time_budget: Seconds that the search may take.
        format: "saved_model", "tflite" or "onnx". The default follows `output`'s ending.
        data: The run's images, if they have moved.
        config: As for `train`.
        settings: As for `train`. Those of `train` and `data.augment` are the student's.

    Returns:
        What was written, every candidate's figures, and the chosen one's test score.

    Raises:
        InputError: There is no budget, or the model or the output cannot be used.
        NothingFitsError: No candidate keeps the limits, and nothing was written.
        KeyboardInterrupt: A signal stopped the search. The same call resumes it.
    """
    from estimator_cls.insight.frontier_section import add_frontier

    _require_positive(max_size_mb=max_size_mb, max_latency_ms=max_latency_ms)
    if not (max_size_mb or max_latency_ms):
        raise InputError("State a budget: --max_size_mb, --max_latency_ms, or both.")
    if max_accuracy_drop is not None and not max_accuracy_drop >= 0:
        raise InputError(f"max_accuracy_drop is {max_accuracy_drop!r}. Give 0 or more points.")
    budget = Budget(
        max_size_mb=max_size_mb, max_latency_ms=max_latency_ms, max_accuracy_drop=max_accuracy_drop
    )
    given = {"data.path": data, "train.unlabelled": unlabelled, "train.time_budget": time_budget}
    config, target = (
        _layered(config, settings, given),
        Path(output).expanduser() if output else None,
    )
    with writing(target):
        result = shrink_model(model, target, format, budget, config)
    add_frontier(find_checkpoint(model)[0], result.frontier)
    return result


def _layered(
    config: Config | None, settings: Mapping[str, object] | None, arguments: Mapping[str, object]
) -> Config:
    given = {key: value for key, value in arguments.items() if value is not None}
    return load_config(overrides={**(settings or {}), **given}, base=config or Config.get_default())


def _evaluation_options(
    split: str | None, top_k: int | Sequence[int] | None, batch_size: int, max_batches: int | None
) -> EvaluationOptions:
    ks = [top_k] if isinstance(top_k, int | str) else top_k
    for k in ks or ():
        _require_positive(top_k=k)
    _require_positive(batch_size=batch_size, max_batches=max_batches)
    return EvaluationOptions(split, ks, batch_size, max_batches)


def _require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and float(value) > 0):
            raise InputError(f"{name} is {value!r}. Give a number above 0.")
