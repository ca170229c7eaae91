"""Read TensorFlow Serving's three text-proto config files: models, batching and monitoring."""

import functools
from pathlib import Path

from google.protobuf import descriptor_pb2, message_factory, text_format, wrappers_pb2
from google.protobuf.message import Message
from tensorflow_serving.config import model_server_config_pb2

from estimator_cls.errors import InputError
from estimator_cls.serving.server.options import Batching, ModelSource
from estimator_cls.support.urls import as_location, as_url

__all__ = ["read_batching_config", "read_metrics_path", "read_model_config"]

_INT64, _BOOL, _STRING = (f".google.protobuf.{kind}Value" for kind in ("Int64", "Bool", "String"))
# tensorflow-serving-api ships no classes for these messages. The text format needs only their
# fields' names and types.
_MESSAGES = {
    "BatchingParameters": {
        "max_batch_size": _INT64,
        "batch_timeout_micros": _INT64,
        "max_enqueued_batches": _INT64,
        "num_batch_threads": _INT64,
        "thread_pool_name": _STRING,
        "enable_large_batch_splitting": _BOOL,
        "max_execution_batch_size": _INT64,
        "allowed_batch_sizes": "repeated int64",
        "pad_variable_length_inputs": "bool",
    },
    "PrometheusConfig": {"enable": "bool", "path": "string"},
    "MonitoringConfig": {"prometheus_config": ".PrometheusConfig"},
}


def read_model_config(path: str | Path) -> list[ModelSource]:
    """Read the models to serve from a ModelServerConfig file."""
    config = _parse(path, model_server_config_pb2.ModelServerConfig)
    if not config.HasField("model_config_list"):
        raise InputError(f"{path} lists no models. Add model_config_list {{ config {{ ... }} }}.")
    sources: dict[str, ModelSource] = {}
    for model in config.model_config_list.config:
        where = f"{path}: model {model.name!r}"
        if not model.name or model.name in sources:
            raise InputError(f"{where}: give each config a name of its own.")
        if model.model_platform != "tensorflow":
            raise InputError(f'{where}: set model_platform: "tensorflow".')
        if not (as_url(model.base_path) or Path(model.base_path).is_absolute()):
            raise InputError(f"{where}: base_path {model.base_path!r} must be an absolute path.")
        policy = model.model_version_policy
        sources[model.name] = ModelSource(
            model.name,
            as_location(model.base_path),
            latest=None if policy.HasField("all") else max(policy.latest.num_versions, 1),
            specific=frozenset(policy.specific.versions) if policy.HasField("specific") else None,
            labels=dict(model.version_labels),
        )
    return list(sources.values())


def read_batching_config(path: str | Path) -> Batching:
    """Read the batching settings from a BatchingParameters file."""
    config = _parse(path, _message_classes()["BatchingParameters"])
    given = {}
    for key, lowest in (
        ("max_batch_size", 1),
        ("batch_timeout_micros", 0),
        ("max_enqueued_batches", 1),
        ("num_batch_threads", 1),
    ):
        if config.HasField(key):
            given[key] = getattr(config, key).value
            if given[key] < lowest:
                raise InputError(f"{path}: {key} must be at least {lowest}.")
    if config.enable_large_batch_splitting.value and config.max_execution_batch_size.value > 0:
        given["max_execution_batch_size"] = config.max_execution_batch_size.value
    batching, sizes = Batching(**given), list(config.allowed_batch_sizes)
    last = batching.max_execution_batch_size or batching.max_batch_size
    if sizes and (sizes != sorted(set(sizes)) or sizes[-1] != last):
        raise InputError(f"{path}: allowed_batch_sizes must ascend and end at {last}.")
    return batching


def read_metrics_path(path: str | Path) -> str | None:
    """Read the metrics' URL path from a MonitoringConfig file; None if they are off."""
    prometheus = _parse(path, _message_classes()["MonitoringConfig"]).prometheus_config
    return (prometheus.path or "/monitoring/prometheus/metrics") if prometheus.enable else None


def _parse(path: str | Path, message_class: type[Message]) -> Message:
    try:
        return text_format.Parse(Path(path).read_text(encoding="utf-8"), message_class())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (text_format.ParseError, UnicodeDecodeError) as error:
        kind = message_class.DESCRIPTOR.name
        raise InputError(f"{path} is not a {kind} in protobuf text format: {error}") from error


@functools.cache
def _message_classes() -> dict[str, type[Message]]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name="config_files.proto", syntax="proto3", dependency=[wrappers_pb2.DESCRIPTOR.name]
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (key, kind) in enumerate(fields.items(), start=1):
            label = kinds.LABEL_REPEATED if kind.startswith("repeated") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=key, number=number, label=label)
            if kind.startswith("."):
                field.type, field.type_name = kinds.TYPE_MESSAGE, kind
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.split()[-1].upper()}")
    wrappers = descriptor_pb2.FileDescriptorProto.FromString(wrappers_pb2.DESCRIPTOR.serialized_pb)
    return message_factory.GetMessages([wrappers, file])
