"""The request handling that the REST and gRPC APIs share."""

import functools
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorflow_serving.apis.classification_pb2 import ClassificationResult
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse
from tensorflow_serving.apis.input_pb2 import Input
from tensorflow_serving.apis.regression_pb2 import RegressionResult

from estimator_cls.predictors.status import ServingError, StatusCode
from estimator_cls.serving.answers import Tensors
from estimator_cls.serving.example_api import Method, call_with_examples
from estimator_cls.serving.server.batcher import Batcher
from estimator_cls.serving.server.metrics import Metrics
from estimator_cls.serving.server.options import ServerOptions
from estimator_cls.serving.server.repository import Repository, Servable

__all__ = ["Service"]


class Service:
    """Admits requests, runs them on the loaded models through the batcher, and counts them."""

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
        """Queue a request to a signature, and wait up to `timeout` seconds for its outputs."""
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

    def classify_or_regress(
        self, method: Method, servable: Servable, name: str, examples: Input, timeout: float | None
    ) -> ClassificationResult | RegressionResult:
        """Answer a Classify or Regress request to the signature `name`."""
        run = functools.partial(self.predict, servable, name, timeout=timeout, api=method)
        return call_with_examples(method, servable.model.signature(name), examples, run)

    def status(self, name: str, version: int | None) -> GetModelStatusResponse:
        """Report the state of one version of a model, or of all its versions."""
        versions = self.repository.versions(name)
        if version is not None:
            if version not in versions:
                raise ServingError(
                    StatusCode.NOT_FOUND, f"Could not find version {version} of model {name}"
                )
            versions = {version: versions[version]}
        if not versions:
            raise ServingError(StatusCode.NOT_FOUND, f"Could not find any versions of model {name}")
        response = GetModelStatusResponse()
        for number, entry in versions.items():
            message = entry.error.encode(errors="backslashreplace").decode()
            response.model_version_status.add(
                version=number,
                state=entry.state,
                status={"error_code": entry.code.name, "error_message": message},
            )
        return response

    def close(self) -> None:
        """Finish the queued requests, then unload the models."""
        self._batcher.close()
        self.repository.close()
