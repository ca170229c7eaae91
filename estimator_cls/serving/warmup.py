"""The warm-up file: requests that the server runs before a version becomes AVAILABLE."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf
from google.protobuf import message
from tensorflow_serving.apis import input_pb2, prediction_log_pb2

from estimator_cls import atomic
from estimator_cls.predictors.graph_model import GraphModel
from estimator_cls.predictors.status import ServingError, StatusCode, invalid
from estimator_cls.serving import example_api
from estimator_cls.serving.answers import Tensors
from estimator_cls.serving.tensor_protos import from_protos, to_proto

__all__ = ["WARMUP_FILE", "read_warmup", "replay_warmup", "write_warmup"]

WARMUP_FILE = Path("assets.extra/tf_serving_warmup_requests")
_MAX_RECORDS = 1000


def write_warmup(export_dir: str | Path, requests: Mapping[str, Tensors]) -> None:
    """Write one Predict request for each signature name, with its inputs."""
    path = Path(export_dir) / WARMUP_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) as staged, tf.io.TFRecordWriter(str(staged)) as writer:
        for signature, inputs in requests.items():
            log = prediction_log_pb2.PredictionLog()
            request = log.predict_log.request
            request.model_spec.signature_name = signature
            for name, value in inputs.items():
                request.inputs[name].CopyFrom(to_proto(value))
            writer.write(log.SerializeToString(deterministic=True))


def read_warmup(export_dir: str | Path) -> list[prediction_log_pb2.PredictionLog]:
    """The export's warm-up records; none when it has no such file."""
    path = Path(export_dir) / WARMUP_FILE
    if not path.exists():
        return []
    try:
        records = tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
        logs = [
            prediction_log_pb2.PredictionLog.FromString(record)
            for record in itertools.islice(records, _MAX_RECORDS + 1)
        ]
    except (tf.errors.OpError, message.DecodeError) as error:
        raise ServingError(
            StatusCode.DATA_LOSS,
            f"{path} is not an uncompressed TFRecord file of PredictionLog messages",
        ) from error
    if len(logs) > _MAX_RECORDS:
        raise invalid(f"Number of warmup records exceeds the maximum ({_MAX_RECORDS}) at {path}")
    return logs


def replay_warmup(model: GraphModel, export_dir: str | Path) -> int:
    """Run every record and return their count. Raises `ServingError` where the load would fail."""
    logs = read_warmup(export_dir)
    for number, log in enumerate(logs, start=1):
        try:
            _replay(model, log)
        except ServingError as error:
            raise ServingError(error.code, f"warm-up record {number} fails: {error}") from error
    return len(logs)


def _replay(model: GraphModel, log: prediction_log_pb2.PredictionLog) -> None:
    kind = log.WhichOneof("log_type")
    if kind not in ("predict_log", "classify_log", "regress_log", "multi_inference_log"):
        raise ServingError(StatusCode.UNIMPLEMENTED, f"Unsupported log_type for warmup: {kind}")
    request = getattr(log, kind).request
    if kind == "predict_log":
        inputs = from_protos(request.inputs)
        model.run(request.model_spec.signature_name, inputs, request.output_filter)
    elif kind == "multi_inference_log":
        for task in request.tasks:
            classify = task.method_name == tf.saved_model.CLASSIFY_METHOD_NAME
            _replay_examples(model, task.model_spec.signature_name, request.input, classify)
    else:
        classify = kind == "classify_log"
        _replay_examples(model, request.model_spec.signature_name, request.input, classify)


def _replay_examples(
    model: GraphModel, signature: str, examples: input_pb2.Input, classify: bool
) -> None:
    inputs = example_api.example_inputs(examples)
    count = len(inputs["inputs"])
    if classify:
        example_api.check_classify_signature(model.signature(signature))
        example_api.classification_result(model.run(signature, inputs), count)
    else:
        example_api.check_regress_signature(model.signature(signature))
        example_api.regression_result(model.run(signature, inputs), count)
