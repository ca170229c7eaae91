"""`serve`: start the built-in server."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from estimator_cls.api.arguments import Settings, build_config
from estimator_cls.config import Config
from estimator_cls.estimator.devices.startup import start_tensorflow

if TYPE_CHECKING:
    from estimator_cls.serving.server import ModelSource, Server, ServerOptions

__all__ = ["serve"]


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
    start_tensorflow(build_config(config, settings).session)
    from estimator_cls.serving.server import ModelSource, Server

    if isinstance(model, str | Path):
        model = [ModelSource.from_model(model_name, model)]
    server = Server(model, options)
    server.start(cancel)
    return server
