"""`predict`: label images."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import overload

from estimator_cls.analysis.predict.label_images import Labelling, PredictionFile
from estimator_cls.analysis.predict.loaded_model import Model, predictor_of
from estimator_cls.analysis.predict.rows import Predictions
from estimator_cls.api.arguments import Settings, build_config
from estimator_cls.api.load import is_server_address, server_predictor
from estimator_cls.config import Config
from estimator_cls.data.in_memory import Images
from estimator_cls.errors import InputError, require_positive
from estimator_cls.predictors.interface import Predictor
from estimator_cls.predictors.opening import open_predictor
from estimator_cls.runs.model_paths import find_model
from estimator_cls.runs.remote import fetch_model
from estimator_cls.storage.staging import delivering
from estimator_cls.support.urls import public_path

__all__ = ["predict"]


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
        model: A run folder (its best export), an export, a checkpoint, or a TFLite or ONNX file.
            Give it or `server`. In Python, it may also be a model that `load` has returned.
        data: What `--data` takes, or one or many images, as `Model.predict` takes them.
        output: A .csv, .jsonl or .npz file to stream the rows to. Without one, the command prints
            CSV.
        server: A server's address: http://host:8501 for REST, or host:8500 for gRPC.
        model_name: The model's name on that server.
        split: The split to label. The default is all.
        top_k: How many of the likeliest classes a row has.
        batch_size: Images at a time.
        max_batches: Stop after this many batches.
        logits: Add the uncalibrated logits to a .npz file. In Python, they are also in each row's
            `arrays`, as the next two are.
        embeddings: Add the pooled features to a .npz file.
        layers: Add the outputs of these inner layers to a .npz file, from a checkpoint.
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
    config = build_config(config, settings, data if isinstance(data, str | Path) else None)
    extras = ["logits"] * bool(logits) + ["embeddings"] * bool(embeddings)
    layers = [layers] if isinstance(layers, str) else layers
    if bool(model) == bool(server):
        raise InputError("Give either --model, or --server with an address.")
    if isinstance(model, str) and is_server_address(model):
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
        source = functools.partial(server_predictor, str(server), model_name)
    images = None if listed else data
    labelling = Labelling(source, images, config, top_k, batch_size, split, max_batches)
    if output is None:
        return labelling.rows()
    if (extras or layers) and Path(output).suffix.lower() != ".npz":
        raise InputError("Logits, embeddings and layers need an --output that ends in .npz.")
    with delivering(output, config.project.cache_dir) as file:
        written = labelling.write(file)
    return dataclasses.replace(written, path=public_path(written.path))
