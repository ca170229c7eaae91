"""The client's gRPC protocol, on tensorflow-serving-api's stubs."""

import re
from collections.abc import Sequence

import grpc
import numpy as np
from google.protobuf import json_format
from google.protobuf.message import Message
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from estimator_cls.errors import InputError
from estimator_cls.predictors.status import ServingError, StatusCode
from estimator_cls.serving.answers import Tensors
from estimator_cls.serving.example_api import image_example
from estimator_cls.serving.tensor_protos import from_protos, to_proto
from estimator_cls.serving.transport import Metadata, ModelAddress

__all__ = ["GrpcTransport"]

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # Connect directly, as the REST client does.
    # Otherwise the channel would still be backing off while the client spends its retries.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class GrpcTransport:
    """A `Transport` that calls the server over gRPC."""

    def __init__(self, server: str, model: ModelAddress, timeout: float) -> None:
        if not re.fullmatch(r"[^/\s]+:[0-9]+", server):
            raise InputError(
                f"{server} is not a server's address. Write host:8500 for gRPC, "
                "or http://host:8501 for REST."
            )
        self._server = server
        self._model = model
        self._timeout = timeout
        self._channel = grpc.insecure_channel(server, options=_CHANNEL_OPTIONS)
        self._predictions = prediction_service_pb2_grpc.PredictionServiceStub(self._channel)
        self._models = model_service_pb2_grpc.ModelServiceStub(self._channel)

    def predict(self, signature: str, inputs: Tensors) -> dict[str, np.ndarray]:
        """Send a Predict request, and return the outputs by name."""
        request = predict_pb2.PredictRequest(
            model_spec=self._spec(signature),
            inputs={name: to_proto(array) for name, array in inputs.items()},
        )
        return from_protos(self._call(self._predictions.Predict, request).outputs)

    def classify(self, signature: str, images: Sequence[bytes]) -> list[list[tuple[str, float]]]:
        """Send a Classify request, and return each image's (class, score) pairs."""
        request = classification_pb2.ClassificationRequest(model_spec=self._spec(signature))
        request.input.example_list.examples.extend(map(image_example, images))
        result = self._call(self._predictions.Classify, request).result
        return [[(c.label, c.score) for c in row.classes] for row in result.classifications]

    def metadata(self) -> Metadata:
        """Ask which version answers, and what its signatures are."""
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec=self._spec(), metadata_field=["signature_def"]
        )
        response = self._call(self._predictions.GetModelMetadata, request)
        signatures = get_model_metadata_pb2.SignatureDefMap()
        response.metadata["signature_def"].Unpack(signatures)
        described = json_format.MessageToDict(signatures, preserving_proto_field_name=True)
        return Metadata.from_json(response.model_spec.version.value, described)

    def status(self) -> dict[int, str]:
        """Ask for the state of each version."""
        request = get_model_status_pb2.GetModelStatusRequest(model_spec=self._spec())
        entries = self._call(self._models.GetModelStatus, request).model_version_status
        return {entry.version: entry.State.Name(entry.state) for entry in entries}

    def close(self) -> None:
        """Close the connections."""
        self._channel.close()

    def _spec(self, signature: str = "") -> model_pb2.ModelSpec:
        spec = model_pb2.ModelSpec(name=self._model.name, signature_name=signature)
        if self._model.version is not None:
            spec.version.value = self._model.version
        elif self._model.label is not None:
            spec.version_label = self._model.label
        return spec

    def _call(self, method: grpc.UnaryUnaryMultiCallable, request: Message) -> Message:
        try:
            return method(request, timeout=self._timeout)
        except grpc.RpcError as error:
            code, message = error.code(), error.details() or error.code().name
            if code in (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED):
                message = f"{self._server} over gRPC: {message}"
            if "Failed parsing HTTP/2" in message or "HTTP/1.x" in message:
                message += f". If that is the REST port, write http://{self._server}."
            raise ServingError(code, message) from None
