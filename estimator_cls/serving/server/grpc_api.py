"""TensorFlow Serving's two gRPC services. Calls not defined here answer UNIMPLEMENTED."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    model_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

from estimator_cls.estimator.receiver import DEFAULT_SIGNATURE
from estimator_cls.predictors.status import ServingError, StatusCode, invalid
from estimator_cls.serving.server.repository import Servable
from estimator_cls.serving.server.service import Service
from estimator_cls.serving.tensor_protos import from_protos, to_proto

__all__ = ["add_grpc_services"]

_MAX_ERROR_BYTES = 1024
_NO_DEADLINE = 1e9  # A call without one reports more seconds than a lock can wait.


def add_grpc_services(server: grpc.Server, service: Service) -> None:
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(
        _PredictionService(service), server
    )
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(_ModelService(service), server)


class _PredictionService(prediction_service_pb2_grpc.PredictionServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    def Predict(self, request: Any, context: grpc.ServicerContext) -> Any:
        with _reported(context), self._service.admitted(request.model_spec.name, "Predict", "GRPC"):
            servable = self._servable(request)
            name = request.model_spec.signature_name or DEFAULT_SIGNATURE
            if name not in servable.model.signatures:
                raise ServingError(
                    StatusCode.FAILED_PRECONDITION, f'Serving signature key "{name}" not found.'
                )
            _check_input_names(request, servable.model.signatures[name])
            inputs = from_protos(request.inputs)
            if len(set(request.output_filter)) < len(request.output_filter):
                raise invalid("duplicate output tensor alias in output_filter")
            outputs = self._service.predict(
                servable, name, inputs, _timeout(context), request.output_filter
            )
            return predict_pb2.PredictResponse(
                model_spec=_resolved(servable, name),
                outputs={key: to_proto(array, typed_fields=True) for key, array in outputs.items()},
            )

    def Classify(self, request: Any, context: grpc.ServicerContext) -> Any:
        spec = request.model_spec
        with _reported(context), self._service.admitted(spec.name, "Classify", "GRPC"):
            servable, name = self._servable(request), spec.signature_name or DEFAULT_SIGNATURE
            return classification_pb2.ClassificationResponse(
                model_spec=_resolved(servable, name),
                result=self._service.classify(servable, name, request.input, _timeout(context)),
            )

    def Regress(self, request: Any, context: grpc.ServicerContext) -> Any:
        spec = request.model_spec
        with _reported(context), self._service.admitted(spec.name, "Regress", "GRPC"):
            servable, name = self._servable(request), spec.signature_name or DEFAULT_SIGNATURE
            return regression_pb2.RegressionResponse(
                model_spec=_resolved(servable, name),
                result=self._service.regress(servable, name, request.input, _timeout(context)),
            )

    def GetModelMetadata(self, request: Any, context: grpc.ServicerContext) -> Any:
        with _reported(context):
            if not request.metadata_field:
                raise invalid("GetModelMetadataRequest must specify at least one metadata_field")
            for field in request.metadata_field:
                if field != "signature_def":
                    raise invalid(f"Metadata field {field} is not supported")
            servable = self._servable(request)
            response = get_model_metadata_pb2.GetModelMetadataResponse(
                model_spec=_resolved(servable, "")
            )
            response.metadata["signature_def"].Pack(self._service.signatures(servable))
            return response

    def _servable(self, request: Any) -> Servable:
        spec = _model_spec(request)
        label = spec.version_label if spec.HasField("version_label") else None
        return self._service.repository.servable(spec.name, _version(spec), label)


class _ModelService(model_service_pb2_grpc.ModelServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    def GetModelStatus(self, request: Any, context: grpc.ServicerContext) -> Any:
        with _reported(context):
            spec = _model_spec(request)
            return self._service.status(spec.name, _version(spec))


@contextmanager
def _reported(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except ServingError as error:
        # The text travels in a header, and clients refuse large headers.
        text = str(error).encode(errors="backslashreplace")
        cut = "...TRUNCATED" if len(text) > _MAX_ERROR_BYTES else ""
        context.abort(error.code, text[:_MAX_ERROR_BYTES].decode(errors="ignore") + cut)


def _model_spec(request: Any) -> model_pb2.ModelSpec:
    if not request.HasField("model_spec"):
        raise invalid("Missing ModelSpec")
    if not request.model_spec.name:
        raise invalid("ModelSpec has no name specified.")
    return request.model_spec


def _version(spec: model_pb2.ModelSpec) -> int | None:
    return spec.version.value if spec.HasField("version") else None


def _resolved(servable: Servable, signature: str) -> model_pb2.ModelSpec:
    return model_pb2.ModelSpec(
        name=servable.name, version={"value": servable.version}, signature_name=signature
    )


def _timeout(context: grpc.ServicerContext) -> float | None:
    remaining = context.time_remaining()
    return None if remaining is None or remaining > _NO_DEADLINE else remaining


def _check_input_names(request: Any, signature: Any) -> None:
    sent, declared = set(request.inputs), set(signature.inputs)
    if not declared - set(signature.defaults) <= sent <= declared:
        problem = (
            "input tensor alias not found in signature"
            if len(sent) == len(declared)
            else "input size does not match signature"
        )
        raise invalid(f"{problem}. Sent: {sorted(sent)}. Expected: {sorted(declared)}.")
