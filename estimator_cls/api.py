"""`train`, `evaluate`, `predict` and `export`, for Python callers."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from estimator_cls.config import Config, load_config
from estimator_cls.errors import InputError
from estimator_cls.estimator.callbacks import SessionRunHook
from estimator_cls.inference.evaluation_result import Evaluation
from estimator_cls.inference.export_model import ExportResult, export_model
from estimator_cls.inference.label_images import Labelling, PredictionFile
from estimator_cls.inference.prediction_rows import Prediction
from estimator_cls.inference.score_model import EvaluationOptions, evaluate_model, watch_run
from estimator_cls.predictors.comparison import RefusedError
from estimator_cls.runs.edge_files import FORMATS
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.model_paths import find_export, find_model

if TYPE_CHECKING:
    import keras

__all__ = [
    "Evaluation",
    "ExportResult",
    "Prediction",
    "PredictionFile",
    "RefusedError",
    "TrainResult",
    "evaluate",
    "export",
    "predict",
    "train",
    "watch",
]

_Images = str | Path | bytes | Iterable[str | Path | bytes] | None


@dataclass(frozen=True)
class TrainResult:
    model_dir: Path
    # The content of the run's summary.json.
    summary: Mapping[str, Any]

    @property
    def best_export(self) -> Path:
        return find_export(self.model_dir)

    @property
    def final_export(self) -> Path | None:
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


def train(
    data: str | Path | None = None,
    model_dir: str | Path | None = None,
    *,
    config: Config | None = None,
    settings: Mapping[str, object] | None = None,
    hooks: Sequence[SessionRunHook] = (),
    network: "str | Path | keras.Model | None" = None,
) -> TrainResult:
    """Do what the `train` command does. Raises `InputError` or `RunError`.

    `settings`, such as `{"train.epochs": 3}`, are laid over `config`, which defaults to the
    process-wide config classes. `hooks` run after the built-in ones. `network` is what
    `--network` takes, or a `keras.Model` from images to features.
    """
    from estimator_cls.insight.quick_report import write_run_report
    from estimator_cls.training.model_files import as_network_name
    from estimator_cls.training.pipeline import train_run

    with contextlib.nullcontext() if network is None else as_network_name(network) as name:
        given = {"data.path": data, "project.model_dir": model_dir, "model.network": name}
        return TrainResult(*train_run(_layered(config, settings, given), hooks, write_run_report))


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
    """Do what the `evaluate` command does. Without `data`, score the model's own run's."""
    options = _evaluation_options(split, top_k, batch_size, max_batches)
    return evaluate_model(model, _layered(config, settings, {"data.path": data}), options)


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
    """Score each checkpoint, until training ends or none has come for `timeout` seconds."""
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
    """Do what the `predict` command does: stream to `output`, or without one, return the rows.

    `data` is what `--data` takes, or a list of images, each a path or a file's bytes.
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
        extras=[
            name for name, asked in {"logits": logits, "embeddings": embeddings}.items() if asked
        ],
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
    """Do what the `export` command does. A file that loses too much raises `RefusedError`."""
    config = _layered(config, settings, {"data.path": data, "export.quantize": quantize})
    target = Path(output).expanduser() if output else None
    return export_model(model_dir, format, target, config)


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
