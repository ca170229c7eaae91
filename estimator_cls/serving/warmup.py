"""The warm-up file: requests that the server runs before a version becomes AVAILABLE."""

import functools
import itertools
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf
from google.protobuf import message
from tensorflow_serving.apis import prediction_log_pb2

from estimator_cls.predictors.served_model import ServedModel
from estimator_cls.predictors.status import ServingError, StatusCode, invalid
from estimator_cls.serving.answers import Tensors
from estimator_cls.serving.example_api import Method, call_with_examples, serialized_examples
from estimator_cls.serving.tensor_protos import from_protos, to_proto
from estimator_cls.support import atomic

__all__ = ["WARMUP_FILE", "read_warmup", "replay_warmup", "write_warmup"]

WARMUP_FILE = Path("assets.extra/tf_serving_warmup_requests")
_MAX_RECORDS = 1000


def write_warmup(export_dir: str | Path, requests: Mapping[str, Tensors]) -> None:
    """Write one Predict request for each signature name, with its inputs."""
    path = Path(export_dir) / WARMUP_FILE
    with atomic.replacing(path) as staged, tf.io.TFRecordWriter(str(staged)) as writer:
        for signature, inputs in requests.items():
            protos = {name: to_proto(value) for name, value in inputs.items()}
            request = {"model_spec": {"signature_name": signature}, "inputs": protos}
            log = prediction_log_pb2.PredictionLog(predict_log={"request": request})
            writer.write(log.SerializeToString(deterministic=True))


def read_warmup(export_dir: str | Path) -> list[prediction_log_pb2.PredictionLog]:
    """Read an export's warm-up records. The list is empty if it has no such file."""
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


def replay_warmup(model: ServedModel, export_dir: str | Path) -> int:
    """Run every record and return their count. Raises `ServingError` where the load would fail."""
    logs = read_warmup(export_dir)
    for number, log in enumerate(logs, start=1):
        try:
            _replay(model, log)
        except ServingError as error:
            raise ServingError(error.code, f"warm-up record {number} fails: {error}") from error
    return len(logs)


def _replay(model: ServedModel, log: prediction_log_pb2.PredictionLog) -> None:
    kind = log.WhichOneof("log_type")
    if kind not in ("predict_log", "classify_log", "regress_log", "multi_inference_log"):
        raise ServingError(StatusCode.UNIMPLEMENTED, f"Unsupported log_type for warmup: {kind}")
    request = getattr(log, kind).request
    if kind == "predict_log":
        inputs = from_protos(request.inputs)
        model.run(request.model_spec.signature_name, inputs, request.output_filter)
        return
    # A Classify or Regress request names its signature as each task of a MultiInference does.
    for task in request.tasks if kind == "multi_inference_log" else [request]:
        if kind == "multi_inference_log":
            classifies = task.method_name == tf.saved_model.CLASSIFY_METHOD_NAME
        else:
            classifies = kind == "classify_log"
        method: Method = "Classify" if classifies else "Regress"
        serialized_examples(request.input)  # Empty input is reported before a wrong signature.
        name = task.model_spec.signature_name
        run = functools.partial(model.run, name)
        call_with_examples(method, model.signature(name), request.input, run)
