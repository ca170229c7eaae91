"""TensorFlow Serving's two gRPC services. Calls not defined here answer UNIMPLEMENTED."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from google.protobuf.message import Message
from grpc import ServicerContext
from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc
from tensorflow_serving.apis.classification_pb2 import ClassificationRequest, ClassificationResponse
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataResponse
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse
from tensorflow_serving.apis.regression_pb2 import RegressionRequest, RegressionResponse

from estimator_cls.compat.protos import meta_graph_pb2
from estimator_cls.estimator.receiver import DEFAULT_SIGNATURE
from estimator_cls.predictors.status import ServingError, StatusCode, invalid
from estimator_cls.serving.example_api import Method
from estimator_cls.serving.server.repository import Servable
from estimator_cls.serving.server.service import Service
from estimator_cls.serving.tensor_protos import checked_bytes, from_protos, to_proto
from estimator_cls.serving.transport import ModelAddress

__all__ = ["add_grpc_services"]

_MAX_ERROR_BYTES = 1024
_NO_DEADLINE = 1e9  # A call without one reports more seconds than a lock can wait.


def add_grpc_services(server: grpc.Server, service: Service) -> None:
    """Register the prediction service and the model service with a gRPC server."""
    servicer = _Servicer(service)
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(servicer, server)
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(servicer, server)


class _Servicer(
    prediction_service_pb2_grpc.PredictionServiceServicer,
    model_service_pb2_grpc.ModelServiceServicer,
):
    def __init__(self, service: Service) -> None:
        self._service = service

    def Predict(self, request: PredictRequest, context: ServicerContext) -> PredictResponse:
        admitted = self._service.admitted(request.model_spec.name, "Predict", "GRPC")
        with _reported(context), admitted as hold:
            hold(sum(checked_bytes(*named) for named in request.inputs.items()))
            servable = self._service.repository.servable(_address(request))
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
            return PredictResponse(
                model_spec=_resolved(servable, name),
                outputs={key: to_proto(array, typed_fields=True) for key, array in outputs.items()},
            )

    def Classify(self, request: ClassificationRequest, context: ServicerContext) -> Message:
        return self._classify_or_regress("Classify", request, context, ClassificationResponse)

    def Regress(self, request: RegressionRequest, context: ServicerContext) -> Message:
        return self._classify_or_regress("Regress", request, context, RegressionResponse)

    def GetModelMetadata(self, request: Message, context: ServicerContext) -> Message:
        with _reported(context):
            if not request.metadata_field:
                raise invalid("GetModelMetadataRequest must specify at least one metadata_field")
            for field in request.metadata_field:
                if field != "signature_def":
                    raise invalid(f"Metadata field {field} is not supported")
            servable = self._service.repository.servable(_address(request))
            response = GetModelMetadataResponse(model_spec=_resolved(servable, ""))
            response.metadata["signature_def"].Pack(servable.signature_map())
            return response

    def GetModelStatus(self, request: Message, context: ServicerContext) -> Message:
        with _reported(context):
            address = _address(request)
            return self._service.status(address.name, address.version)

    def _classify_or_regress(
        self, method: Method, request: Message, context: ServicerContext, response: type[Message]
    ) -> Message:
        admitted = self._service.admitted(request.model_spec.name, method, "GRPC")
        with _reported(context), admitted as hold:
            hold(request.ByteSize())
            servable = self._service.repository.servable(_address(request))
            name = request.model_spec.signature_name or DEFAULT_SIGNATURE
            result = self._service.classify_or_regress(
                method, servable, name, request.input, _timeout(context)
            )
            return response(model_spec=_resolved(servable, name), result=result)


@contextmanager
def _reported(context: ServicerContext) -> Iterator[None]:
    try:
        yield
    except ServingError as error:
        # The text travels in a header, and clients refuse large headers.
        text = str(error).encode(errors="backslashreplace")
        cut = "...TRUNCATED" if len(text) > _MAX_ERROR_BYTES else ""
        context.abort(error.code, text[:_MAX_ERROR_BYTES].decode(errors="ignore") + cut)


def _address(request: Message) -> ModelAddress:
    if not request.HasField("model_spec"):
        raise invalid("Missing ModelSpec")
    spec = request.model_spec
    if not spec.name:
        raise invalid("ModelSpec has no name specified.")
    version = spec.version.value if spec.HasField("version") else None
    label = spec.version_label if spec.HasField("version_label") else None
    return ModelAddress(spec.name, version, label)


def _resolved(servable: Servable, signature: str) -> ModelSpec:
    version = {"value": servable.version}
    return ModelSpec(name=servable.name, version=version, signature_name=signature)


def _timeout(context: ServicerContext) -> float | None:
    remaining = context.time_remaining()
    return None if remaining is None or remaining > _NO_DEADLINE else remaining


def _check_input_names(request: PredictRequest, signature: meta_graph_pb2.SignatureDef) -> None:
    sent, declared = set(request.inputs), set(signature.inputs)
    if not declared - set(signature.defaults) <= sent <= declared:
        problem = (
            "input tensor alias not found in signature"
            if len(sent) == len(declared)
            else "input size does not match signature"
        )
        raise invalid(f"{problem}. Sent: {sorted(sent)}. Expected: {sorted(declared)}.")
