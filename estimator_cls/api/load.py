"""`load`: a model to label images with, from a path or on a server."""

import os
import re
from pathlib import Path

from estimator_cls.analysis.predict.loaded_model import Model
from estimator_cls.api.arguments import Settings, build_config, start_without_gpu
from estimator_cls.config import Config, SessionConfig
from estimator_cls.formats.registry import file_format_of
from estimator_cls.predictors.interface import Predictor
from estimator_cls.predictors.opening import open_predictor
from estimator_cls.runs.model_paths import find_model
from estimator_cls.runs.remote import fetch_model
from estimator_cls.serving.remote_model import ServerPredictor

__all__ = ["is_server_address", "load", "quieten_grpc", "server_predictor"]


def is_server_address(model: str | Path) -> bool:
    """Whether `model` names a server, such as http://host:8501 or host:8500, and not a path."""
    if not isinstance(model, str) or file_format_of(Path(model)) or os.path.exists(model):
        return False
    return model.startswith(("http://", "https://")) or bool(re.fullmatch(r"[^/]+:[0-9]+", model))


def quieten_grpc(server: str) -> None:
    """For a gRPC address, start TensorFlow before the stubs import it noisily."""
    if "://" not in server:
        start_without_gpu(SessionConfig())


def server_predictor(server: str, model_name: str) -> Predictor:
    """Connect to a model on a server, over REST or gRPC."""
    quieten_grpc(server)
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
    config = build_config(config, settings)
    if is_server_address(model):
        return Model(server_predictor(str(model), model_name), config)
    found = find_model(fetch_model(model, config.project.cache_dir))
    return Model(open_predictor(found, config.session), config)
