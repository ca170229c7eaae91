"""What the server does for a request, whichever protocol brought it."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    input_pb2,
    regression_pb2,
)

from estimator_cls.predictors.status import ServingError, StatusCode
from estimator_cls.serving import example_api
from estimator_cls.serving.answers import Tensors
from estimator_cls.serving.server.batcher import Batcher
from estimator_cls.serving.server.metrics import Metrics
from estimator_cls.serving.server.options import ServerOptions
from estimator_cls.serving.server.repository import Repository, Servable

__all__ = ["Service"]


class Service:
    """The models, the queue in front of them, and the count of what passes through."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.metrics = Metrics()
        self.repository = Repository(options, self.metrics)
        self._batcher = Batcher(options.batching, self.metrics)
        self._places = threading.Semaphore(options.max_pending_requests)

    @contextmanager
    def admitted(self, model_name: str, api: str, entrypoint: str) -> Iterator[None]:
        """Hold one of the bounded places for an inference request, and record how it ends."""
        started = time.perf_counter()
        # Names that clients make up would grow the metrics without limit.
        name = model_name if self.repository.knows(model_name) else ""
        code = StatusCode.UNKNOWN
        has_place = self._places.acquire(blocking=False)
        try:
            if not has_place:
                raise ServingError(
                    StatusCode.UNAVAILABLE,
                    f"The queue is full: {self.options.max_pending_requests} requests are "
                    "pending. Retry later.",
                )
            yield
            code = StatusCode.OK
            micros = (time.perf_counter() - started) * 1e6
            self.metrics.request_latency.labels(name, api, entrypoint).observe(micros)
        except ServingError as error:
            code = error.code
            raise
        finally:
            if has_place:
                self._places.release()
            self.metrics.request_count.labels(name, code.name).inc()

    def predict(
        self,
        servable: Servable,
        signature: str,
        inputs: Tensors,
        timeout: float | None,
        outputs: Sequence[str] = (),
        api: str = "Predict",
    ) -> Tensors:
        started = time.perf_counter()
        pending = self._batcher.submit(servable.model, signature, inputs, outputs)
        try:
            answers = pending.result(timeout)
        except TimeoutError:
            pending.cancel()
            raise ServingError(
                StatusCode.DEADLINE_EXCEEDED, f"Timed out after {timeout:g} s waiting for the model"
            ) from None
        micros = (time.perf_counter() - started) * 1e6
        self.metrics.runtime_latency.labels(servable.name, api, "TF1").observe(micros)
        return answers

    def classify(
        self, servable: Servable, signature: str, examples: input_pb2.Input, timeout: float | None
    ) -> classification_pb2.ClassificationResult:
        example_api.check_classify_signature(servable.model.signature(signature))
        inputs = example_api.example_inputs(examples)
        outputs = self.predict(servable, signature, inputs, timeout, api="Classify")
        return example_api.classification_result(outputs, len(inputs["inputs"]))

    def regress(
        self, servable: Servable, signature: str, examples: input_pb2.Input, timeout: float | None
    ) -> regression_pb2.RegressionResult:
        example_api.check_regress_signature(servable.model.signature(signature))
        inputs = example_api.example_inputs(examples)
        outputs = self.predict(servable, signature, inputs, timeout, api="Regress")
        return example_api.regression_result(outputs, len(inputs["inputs"]))

    def signatures(self, servable: Servable) -> get_model_metadata_pb2.SignatureDefMap:
        return get_model_metadata_pb2.SignatureDefMap(
            signature_def=dict(servable.model.meta_graph.signature_def)
        )

    def status(self, name: str, version: int | None) -> get_model_status_pb2.GetModelStatusResponse:
        versions = self.repository.versions(name)
        if version is not None:
            if version not in versions:
                raise ServingError(
                    StatusCode.NOT_FOUND, f"Could not find version {version} of model {name}"
                )
            versions = {version: versions[version]}
        if not versions:
            raise ServingError(StatusCode.NOT_FOUND, f"Could not find any versions of model {name}")
        response = get_model_status_pb2.GetModelStatusResponse()
        for number, entry in versions.items():
            message = entry.error.encode(errors="backslashreplace").decode()
            response.model_version_status.add(
                version=number,
                state=entry.state,
                status={"error_code": entry.code.name, "error_message": message},
            )
        return response

    def close(self) -> None:
        self._batcher.close()
        self.repository.close()
