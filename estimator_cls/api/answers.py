"""The functions that get answers from a model: to label images, to score it, or to serve it."""

import functools
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, overload

from estimator_cls.analysis.compare.result import ModelComparison
from estimator_cls.analysis.evaluate.result import Evaluation
from estimator_cls.analysis.evaluate.scoring import EvaluationOptions, evaluate_model, watch_run
from estimator_cls.analysis.predict.label_images import Labelling, PredictionFile
from estimator_cls.analysis.predict.loaded_model import Model, predictor_of
from estimator_cls.analysis.predict.rows import Predictions
from estimator_cls.api.arguments import Data, Settings, check_ending, layered, without_gpu
from estimator_cls.config import Config, SessionConfig
from estimator_cls.data.in_memory import Images
from estimator_cls.errors import InputError, require_positive
from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.predictors.interface import Predictor
from estimator_cls.predictors.opening import open_predictor
from estimator_cls.runs.edge_files import FORMATS, format_of
from estimator_cls.runs.model_paths import find_model
from estimator_cls.runs.remote import fetch_model
from estimator_cls.serving.remote_model import ServerPredictor
from estimator_cls.storage.staging import deliver_text, delivering
from estimator_cls.support.outputs import writing
from estimator_cls.support.urls import as_url
from estimator_cls.training.labelled_data import labelled_data, with_copies_traced

if TYPE_CHECKING:
    from estimator_cls.serving.server import ModelSource, Server, ServerOptions

__all__ = ["compare", "evaluate", "load", "predict", "serve", "watch"]


def _is_server(model: str | Path) -> bool:
    if not isinstance(model, str) or format_of(Path(model)) in FORMATS or os.path.exists(model):
        return False
    return model.startswith(("http://", "https://")) or bool(re.fullmatch(r"[^/]+:[0-9]+", model))


def _on_server(server: str, model_name: str) -> Predictor:
    if "://" not in server:
        start_tensorflow(without_gpu(SessionConfig()))  # Or gRPC's stubs import it, noisily.
    return ServerPredictor(server, model_name)


def load(
    model: str | Path,
    *,
    model_name: str = "model",
    config: Config | None = None,
    settings: Settings | None = None,
) -> Model:
    """Load a model once, to label images with it many times.

    Args:
        model: A run folder (its best export), an export, a checkpoint, a TFLite or ONNX file, or a
            server's address: http://host:8501 for REST, or host:8500 for gRPC.
        model_name: The model's name on that server.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The model. On a server, it keeps to the version that is served now.

    Raises:
        InputError: There is no model there, or it is damaged.
        RunError: The server cannot be reached.
    """
    config = layered(config, settings)
    if _is_server(model):
        return Model(_on_server(str(model), model_name), config)
    found = find_model(fetch_model(model, config.project.cache_dir))
    return Model(open_predictor(found, config.session), config)


@overload
def predict(
    model: str | Path | Model | None = ...,
    data: Images | None = ...,
    output: None = ...,
    **options: object,
) -> Predictions: ...
@overload
def predict(
    model: str | Path | Model | None, data: Images | None, output: str | Path, **options: object
) -> PredictionFile: ...
@overload
def predict(
    model: str | Path | Model | None = ...,
    data: Images | None = ...,
    *,
    output: str | Path,
    **options: object,
) -> PredictionFile: ...
def predict(  # type: ignore[misc]
    model: str | Path | Model | None = None,
    data: Images | None = None,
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
    settings: Settings | None = None,
) -> Predictions | PredictionFile:
    """Label images. One that cannot be read gets a row with its error.

    Args:
        model: What `load` takes, or what it has returned. Give it or `server`.
        data: What `--data` takes, or one or many images, as `Model.predict` takes them.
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
    require_positive(batch_size=batch_size, max_batches=max_batches, top_k=top_k)
    listed = isinstance(data, str | Path | None)
    config = layered(config, settings, data if isinstance(data, str | Path) else None)
    extras = ["logits"] * bool(logits) + ["embeddings"] * bool(embeddings)
    layers = [layers] if isinstance(layers, str) else layers
    if bool(model) == bool(server):
        raise InputError("Give either --model, or --server with an address.")
    if isinstance(model, str) and _is_server(model):
        model, server = None, model
    if (extras or layers) and not isinstance(model, str | Path):
        raise InputError("For logits, embeddings or layers, give --model as a path.")
    source: Predictor | Callable[[], Predictor]
    if isinstance(model, Model):
        source = predictor_of(model)
    elif model:
        path = fetch_model(model, config.project.cache_dir, checkpoints=bool(layers))
        find_model(path)  # Listing the data takes a while, so a wrong path fails first.

        def source() -> Predictor:
            return open_predictor(find_model(path), config.session, extras, layers)
    else:
        source = functools.partial(_on_server, str(server), model_name)
    images = None if listed else data
    labelling = Labelling(source, images, config, top_k, batch_size, split, max_batches)
    if output is None:
        return labelling.rows()
    if (extras or layers) and Path(output).suffix.lower() != ".npz":
        raise InputError("Logits, embeddings and layers need an --output that ends in .npz.")
    with delivering(output, config.project.cache_dir) as file:
        return labelling.write(file)


def evaluate(
    model: str | Path,
    data: Data | None = None,
    *,
    split: str | None = None,
    top_k: int | Sequence[int] | None = None,
    batch_size: int = 32,
    max_batches: int | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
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
    config = layered(config, settings, data)
    return evaluate_model(fetch_model(model, config.project.cache_dir), config, options)


def compare(
    old: str | Path,
    new: str | Path,
    data: Data | None = None,
    *,
    split: str | None = None,
    metric: str | None = None,
    output: str | Path | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
) -> ModelComparison:
    """Compare two models on the images that neither has seen, in the classes of both.

    Args:
        old: The model to compare with, in any form that `evaluate` takes.
        new: The model that the verdict is about.
        data: The images. The default is those of the new model's run, or else of the old one's.
        split: The split to score, or "all". The default is test, else val, else all.
        metric: What the verdict goes by, such as "recall:CLASS". The default is a target's recall
            and false alarms, or else accuracy or mAP.
        output: A .html file for the page of the images that were fixed and broken.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The verdict with its interval, each class's change, and both models' latency and size.

    Raises:
        InputError: A model or the data cannot be read, or no unseen image remains.
        RunError: A model rejects an image, or answers NaN.
    """
    from estimator_cls.analysis.compare.comparison import compare_models

    config = layered(config, settings, data)
    if output is not None:
        check_ending(output, (".html",))
    with writing(output):
        before, after = (
            find_model(fetch_model(own, config.project.cache_dir)) for own in (old, new)
        )
        index = labelled_data(after if after.run or not before.run else before, config)
        index = with_copies_traced(index, split, [before, after], config)
        comparison = compare_models(before, after, index, split, metric, config)
    if output is not None:
        deliver_text(output, comparison.html(), config.project.cache_dir)
    return comparison


def watch(
    model_dir: str | Path,
    data: Data | None = None,
    *,
    timeout: float = 3600,
    split: str | None = None,
    top_k: int | Sequence[int] | None = None,
    batch_size: int = 32,
    max_batches: int | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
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
    require_positive(timeout=timeout)
    if url := as_url(model_dir):
        raise InputError(f"--watch follows a local run folder. For {url}, leave it out.")
    config = layered(config, settings, data)
    config.session.gpu = config.session.gpu or "none"  # The trainer has it.
    options = _evaluation_options(split, top_k, batch_size, max_batches)
    return watch_run(model_dir, config, options, timeout)


def serve(
    model: "str | Path | Sequence[ModelSource]",
    options: "ServerOptions | None" = None,
    *,
    model_name: str = "model",
    cancel: threading.Event | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
) -> "Server":
    """Start the built-in server on background threads.

    Args:
        model: A run folder, a folder of versions, one version, a TFLite or ONNX file, or a list of
            `ModelSource`.
        options: The ports, batching and limits. The default listens on 8500 and 8501.
        model_name: The name that clients ask for.
        cancel: An event that ends the wait for a first version.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The server, with its `rest_url`. Call its `stop`, or use it in a `with`.

    Raises:
        InputError: There is no model there, or a port is taken.
        RunError: No version of the model loads.
    """
    start_tensorflow(layered(config, settings).session)
    from estimator_cls.serving.server import ModelSource, Server

    if isinstance(model, str | Path):
        model = [ModelSource.from_model(model_name, model)]
    (server := Server(model, options)).start(cancel)
    return server


def _evaluation_options(
    split: str | None, top_k: int | Sequence[int] | None, batch_size: int, max_batches: int | None
) -> EvaluationOptions:
    ks = [top_k] if isinstance(top_k, int | str) else top_k
    for k in ks or ():
        require_positive(top_k=k)
    require_positive(batch_size=batch_size, max_batches=max_batches)
    return EvaluationOptions(split, ks, batch_size, max_batches)
