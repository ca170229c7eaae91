"""The request handling that the REST and gRPC APIs share."""

import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from tensorflow_serving.apis.classification_pb2 import ClassificationResult
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse
from tensorflow_serving.apis.input_pb2 import Input
from tensorflow_serving.apis.regression_pb2 import RegressionResult

from estimator_cls.data.images.spec import MOST_REQUEST_IMAGES, TOO_MANY_IMAGES
from estimator_cls.estimator.receiver import DEFAULT_SIGNATURE
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.predictors.served_model import ServedModel
from estimator_cls.predictors.status import ServingError, StatusCode, invalid
from estimator_cls.serving.answers import Tensors
from estimator_cls.serving.capture import BLANK_PROBE, Capture
from estimator_cls.serving.example_api import Method, call_with_examples, example_image
from estimator_cls.serving.server.batcher import Batcher
from estimator_cls.serving.server.budget import Budget
from estimator_cls.serving.server.metrics import Metrics
from estimator_cls.serving.server.options import ServerOptions
from estimator_cls.serving.server.repository import Repository, Servable

__all__ = ["Service"]

_IMAGES_AT_ONCE = 32
_PENDING_ROWS, _PENDING_MIB = 2000, 256


class Service:
    """Admits requests, runs them on the loaded models through the batcher, and counts them."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.metrics = Metrics()
        self.repository = Repository(options, self.metrics)
        self._batcher = Batcher(options.batching, self.metrics)
        self._places = threading.Semaphore(options.max_pending_requests)
        self._bytes = Budget(_PENDING_MIB * 2**20, 2**20, f"{_PENDING_MIB} MiB")
        self._rows = Budget(_PENDING_ROWS, _IMAGES_AT_ONCE, f"{_PENDING_ROWS:,} rows")
        self._capture = Capture(options.capture, options.capture_gb) if options.capture else None

    @contextmanager
    def admitted(
        self, model_name: str, api: str, entrypoint: str
    ) -> Iterator[Callable[[int], None]]:
        """Hold one of the bounded places for an inference request, and record how it ends.

        Tell the function that it yields how many bytes the request takes.
        """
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
            with self._bytes.share() as hold:
                yield hold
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
        model, parts = servable.model, []
        rows, step = self._pieces(model, signature, inputs)
        with self._rows.share() as hold:
            hold(rows if step else 0)
            # One at a time, so that other clients' requests get their turns in between.
            for at in range(0, rows, step) if step else [0]:
                piece = {
                    key: array[at : at + step] if step else array for key, array in inputs.items()
                }
                pending = self._batcher.submit(model, signature, piece, outputs)
                left = None if timeout is None else timeout - (time.perf_counter() - started)
                try:
                    parts.append(pending.result(left))
                except TimeoutError:
                    pending.cancel()
                    message = f"Timed out after {timeout:g} s waiting for the model"
                    raise ServingError(StatusCode.DEADLINE_EXCEEDED, message) from None
        answers = {k: np.concatenate([p[k] for p in parts]) for k in parts[0]} if step else parts[0]
        micros = (time.perf_counter() - started) * 1e6
        self.metrics.runtime_latency.labels(servable.name, api, "TF1").observe(micros)
        if model.is_classifier:
            self._note_answers(servable, signature or DEFAULT_SIGNATURE, inputs, answers)
        return answers

    def _note_answers(
        self, servable: Servable, signature: str, inputs: Tensors, answers: Tensors
    ) -> None:
        """Count and capture what a classifier has decided. `inspect` only looks again."""
        name, version, model = servable
        if signature == "classify" and "scores" in answers:
            rule, scores = DecisionRule.stored_in(model.info), answers["scores"]
            answers = {"probabilities": scores, "class_ids": rule.class_ids(scores)}
            answers |= {"predicted": rule.predicted(scores)} if rule.task.multi_label else {}
        elif signature not in (DEFAULT_SIGNATURE, "pixels"):
            return
        files = [file for array in inputs.values() if array.dtype == object for file in array.flat]
        files = list(map(example_image, files)) if signature == "classify" else files
        if files == [BLANK_PROBE]:
            return
        self.metrics.count_answers(name, version, model.class_names, answers)
        if self._capture and files:
            self._capture.offer(files, answers, name, lambda: version)

    def _pieces(self, model: ServedModel, signature: str, inputs: Tensors) -> tuple[int, int]:
        """Count a request's rows, and those of each piece. The second is 0 to run it whole."""
        rows, batching = (
            self._batcher.mergeable_rows(model, signature, inputs),
            self.options.batching,
        )
        steps = [batching.rows_at_once] if batching and batching.max_execution_batch_size else []
        if model.is_classifier and len(inputs) == 1:
            (images,) = inputs.values()
            rows = len(images) if images.ndim in (1, 4) else 0  # Files, or pixels.
            if (images.size if images.dtype == object else rows) > MOST_REQUEST_IMAGES:
                raise invalid(TOO_MANY_IMAGES)  # As the graph would, had it the whole request.
            steps.append(_IMAGES_AT_ONCE)
        step = min(steps, default=rows)
        return rows, step if rows > step else 0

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
        if self._capture:
            self._capture.close()
        self.repository.close()
