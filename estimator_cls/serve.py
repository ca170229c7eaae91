"""Serve exports over TensorFlow Serving's REST and gRPC protocols.

Give --model, or TensorFlow Serving's own --model_base_path or --model_config_file.
New versions go live without dropping a request. SIGTERM or Ctrl-C drains the server.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from estimator_cls import api
from estimator_cls.cli import Command, stop_signal
from estimator_cls.config import Config, load_config
from estimator_cls.errors import InputError
from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.runs.model_paths import find_servable
from estimator_cls.runs.remote import fetch_model
from estimator_cls.support.urls import absolute, as_location

if TYPE_CHECKING:
    from estimator_cls.serving.server import ModelSource, Server, ServerOptions

__all__ = ["main"]

_log = logging.getLogger("estimator_cls.serve")
_command = Command("serve", __doc__)
_FLAGS, _flag = _command.flags, _command.flag
_number = functools.partial(_flag, lower_bound=0)

_flag(
    "model",
    str,
    None,
    "A run folder (its best export), a folder of versions, one version, a .tflite or a .onnx.",
)
_flag("model_name", str, "model", "The name that clients ask for.")
_flag("model_base_path", str, None, "A folder of numbered versions; the highest is served.")
_flag(
    "model_config_file", str, None, "A ModelServerConfig text proto; overrides the two flags above."
)
_flag("host", str, "127.0.0.1", "The address to listen on. There is no authentication.")
_number("port", int, 8500, "The gRPC port; 0 turns gRPC off.", upper_bound=65535)
_number("rest_api_port", int, 8501, "The REST port; 0 turns REST off.", upper_bound=65535)
_flag(
    "enable_batching",
    bool,
    None,
    "Batch by TensorFlow Serving's rules. Left out, requests are merged where they can be; "
    "--enable_batching=false merges none.",
)
_flag("batching_parameters_file", str, None, "A BatchingParameters text proto.")
_flag("monitoring_config_file", str, None, "A MonitoringConfig text proto, for Prometheus metrics.")
_number(
    "max_pending_requests", int, 256, "Requests beyond this many at once get a 503.", lower_bound=1
)
_number("rest_api_timeout_in_ms", int, 30000, "How long a REST request may wait.", lower_bound=1)
_flag("rest_api_enable_cors_support", bool, False, "Let pages on any origin call the REST API.")
_number("file_system_poll_wait_seconds", int, 1, "How often to look for versions; 0 looks once.")
_number("model_config_file_poll_wait_seconds", int, 0, "How often to read the model config again.")
_number("max_num_load_retries", int, 5, "How many more times to try a version that failed to load.")
_number("load_retry_interval_micros", int, 60_000_000, "The pause between those tries.")
_flag("page", bool, True, "Show a page at / to try the model on; --nopage turns it off.")
_flag(
    "capture",
    str,
    None,
    "A folder in which to keep the doubtful and unknown images and a random share, for `monitor` "
    "and `review`.",
)
_flag("capture_gb", float, 1.0, "The most gigabytes that those may take. The oldest make room.")
_flag("enable_model_warmup", bool, True, "Replay a version's warm-up file before serving it.")
_flag(
    "allow_version_labels_for_unavailable_models",
    bool,
    False,
    "Let a label in the model config point at a version that is not loaded yet.",
)
_number("tensorflow_intra_op_parallelism", int, 0, "Threads within one op; 0 is automatic.")
_number("tensorflow_inter_op_parallelism", int, 0, "Ops that run at once; 0 is automatic.")
_command.config_flag("gpu", "session.gpu", "The GPU to serve on, such as 0, or none.")


@_command.entry_point
def main() -> None:
    """Serve until a signal comes."""
    _check_flags()
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its failures reach us as exceptions.
    with stop_signal() as stop:
        config = _config()
        start_tensorflow(config.session)  # The options' module would import it unconfigured.
        server = api.serve(_models(), _options(), cancel=stop, config=config)
        try:
            if not stop.is_set():
                _announce(server)
                _wait(server, stop)
                _log.info("Finishing the requests in progress")
        finally:
            server.stop()


def _check_flags() -> None:
    if bool(_FLAGS.model) == bool(_FLAGS.model_base_path or _FLAGS.model_config_file):
        raise InputError(
            "Say what to serve in one way: --model, or else --model_base_path or "
            "--model_config_file."
        )
    if _FLAGS.model:
        find_servable(fetch_model(_FLAGS.model, None))
    if not _FLAGS.model_name:
        raise InputError("--model_name is empty. Give the name that clients will ask for.")
    if not _FLAGS.host:
        raise InputError("--host is empty. Give 127.0.0.1, or 0.0.0.0 for every interface.")
    if _FLAGS.batching_parameters_file and not _FLAGS.enable_batching:
        raise InputError("--batching_parameters_file needs --enable_batching.")
    if not _FLAGS.port and not _FLAGS.rest_api_port:
        raise InputError("--port and --rest_api_port are both 0. Give at least one port.")


def _config() -> Config:
    threads = {
        f"session.{kind}_op_threads": _FLAGS[f"tensorflow_{kind}_op_parallelism"].value
        for kind in ("intra", "inter")
    }
    return load_config(overrides=threads, base=_command.load_config())


def _models() -> list[ModelSource]:
    from estimator_cls.serving.server import ModelSource, config_files

    if _FLAGS.model_config_file:
        return config_files.read_model_config(_FLAGS.model_config_file)
    if _FLAGS.model:
        return [ModelSource.from_model(_FLAGS.model_name, _FLAGS.model)]
    base = as_location(_FLAGS.model_base_path)
    if isinstance(base, Path) and not base.is_absolute():
        _log.warning("TensorFlow Serving needs an absolute --model_base_path: %s", base.absolute())
    return [ModelSource(_FLAGS.model_name, absolute(base))]


def _options() -> ServerOptions:
    from estimator_cls.serving.server import Batching, ServerOptions, config_files

    batching = {None: Batching.automatic(), True: Batching(), False: None}[_FLAGS.enable_batching]
    if _FLAGS.batching_parameters_file:
        batching = config_files.read_batching_config(_FLAGS.batching_parameters_file)
    monitoring = _FLAGS.monitoring_config_file
    return ServerOptions(
        host=_FLAGS.host,
        grpc_port=_FLAGS.port or None,
        rest_port=_FLAGS.rest_api_port or None,
        batching=batching,
        metrics_path=config_files.read_metrics_path(monitoring) if monitoring else None,
        cors=_FLAGS.rest_api_enable_cors_support,
        timeout_seconds=_FLAGS.rest_api_timeout_in_ms / 1e3,
        max_pending_requests=_FLAGS.max_pending_requests,
        poll_seconds=_FLAGS.file_system_poll_wait_seconds,
        load_retries=_FLAGS.max_num_load_retries,
        load_retry_seconds=_FLAGS.load_retry_interval_micros / 1e6,
        page=_FLAGS.page,
        capture=_FLAGS.capture,
        capture_gb=_FLAGS.capture_gb,
        warmup=_FLAGS.enable_model_warmup,
        allow_labels_for_unavailable_versions=_FLAGS.allow_version_labels_for_unavailable_models,
    )


def _announce(server: Server) -> None:
    for protocol, address in (("REST", server.rest_url), ("gRPC", server.grpc_address)):
        if address:
            print(f"{protocol}: {address}", flush=True)
    if server.rest_url and server.options.page:
        _log.info("Open %s/ to try the model on your photos.", server.rest_url)


def _wait(server: Server, stop: threading.Event) -> None:
    reload_seconds = _FLAGS.model_config_file and _FLAGS.model_config_file_poll_wait_seconds
    last_problem = ""
    while not stop.wait(reload_seconds or 1):
        if not reload_seconds:
            continue
        try:
            server.poll(_models())
            last_problem = ""
        except InputError as error:
            if str(error) != last_problem:
                _log.warning("The previous model config stays in force. %s", error)
            last_problem = str(error)


if __name__ == "__main__":
    sys.exit(main())
