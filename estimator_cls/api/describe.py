"""`describe`: say how a data set is read, or where a model came from."""

from pathlib import Path
from typing import overload

from estimator_cls.analysis.model_description import ModelDescription
from estimator_cls.api.arguments import Data, Settings, build_config
from estimator_cls.api.load import is_server_address, quieten_grpc
from estimator_cls.config import Config
from estimator_cls.data.description import DataDescription, describe_data
from estimator_cls.errors import InputError
from estimator_cls.runs.manifest import Manifest, parse_manifest
from estimator_cls.runs.model_paths import find_model
from estimator_cls.runs.remote import fetch_model
from estimator_cls.serving.client import Client
from estimator_cls.support.urls import public_path, without_secrets

__all__ = ["describe"]


class _Card(Manifest):
    quantize: str | None = None


def _served(server: str, model_name: str) -> ModelDescription:
    quieten_grpc(server)
    with Client(server, model_name) as client:
        metadata = client.metadata()
    source = f"{without_secrets(server)}, version {metadata.version}"
    if not metadata.card:
        raise InputError(
            f"{source}, does not say where it came from: another tool or an earlier release "
            "exported it. Give the export's folder as --model."
        )
    return ModelDescription(source, parse_manifest(metadata.card, source, _Card))


def _stored(given: str | Path, config: Config) -> ModelDescription:
    model = find_model(fetch_model(given, config.project.cache_dir))
    if model.kind == "checkpoint":
        raise InputError(f"{given} is a checkpoint. Give its run folder, or `export` it.")
    return ModelDescription(str(public_path(model.path)), model.manifest())


@overload
def describe(
    data: Data | None = ..., *, model: None = ..., **options: object
) -> DataDescription: ...


@overload
def describe(*, model: str | Path, **options: object) -> ModelDescription: ...


def describe(  # type: ignore[misc]
    data: Data | None = None,
    *,
    model: str | Path | None = None,
    model_name: str = "model",
    check_all: bool = False,
    config: Config | None = None,
    settings: Settings | None = None,
) -> DataDescription | ModelDescription:
    """Say how a data set is read, or where a model came from. Neither loads a network.

    Args:
        data: The labelled images, as for `train`.
        model: In place of the data, a run folder (its best export), an export, a TFLite or ONNX
            file, or a server's address: http://host:8501 for REST, or host:8500 for gRPC.
        model_name: The model's name on that server.
        check_all: Decode every image, and not just a sample.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The data's layout, splits and classes, what is left out, and any warnings. Or the model's
        id, its run, data and recipe, its figures and its findings.

    Raises:
        InputError: The data or the model is missing, or it is not clear how to read it.
        RunError: The server cannot be reached.
    """
    if data is not None and model is not None:
        raise InputError("Give either `data` or `model`.")
    config = build_config(config, settings, data)
    if model is None:
        return describe_data(config.data, config.project.cache_dir, check_all)
    return _served(str(model), model_name) if is_server_address(model) else _stored(model, config)
