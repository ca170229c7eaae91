"""A client for TensorFlow Serving and for the built-in server."""

import functools
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from estimator_cls.data import in_memory
from estimator_cls.data.convert import to_servable
from estimator_cls.data.images.scientific import is_tiff
from estimator_cls.data.images.spec import CONVERSION_SIGNATURE, MOST_REQUEST_IMAGES, Conversion
from estimator_cls.data.in_memory import Images, Picture, each_image
from estimator_cls.errors import InputError
from estimator_cls.predictors.status import ServingError, StatusCode, invalid, is_rejection
from estimator_cls.serving.answers import Tensors
from estimator_cls.serving.capture import Capture
from estimator_cls.serving.json_tensors import plain_rows
from estimator_cls.serving.rest_transport import RestTransport
from estimator_cls.serving.transport import Metadata, ModelAddress, Transport
from estimator_cls.support.batches import run_isolating_failures

__all__ = ["Client"]

# Each image as an error would name it, with its bytes.
_Batch = list[tuple[str, bytes]]
_Result = TypeVar("_Result")
# Inference changes nothing on the server, so sending a request twice is safe.
_RETRIED = {StatusCode.UNAVAILABLE, StatusCode.RESOURCE_EXHAUSTED, StatusCode.DEADLINE_EXCEEDED}
_MAX_BATCH_BYTES = 64 * 2**20  # Still under the server's 100 MiB once it is base64.
_MAX_PAUSE_SECONDS = 5.0


class Client(AbstractContextManager["Client"]):
    """A client for one model on TensorFlow Serving or the built-in server.

    Threads may share a client. A busy, slow or unreachable server is tried again; any other
    failure raises `ServingError` at once.

    Args:
        server: `http://host:8501` for REST, or `host:8500` for gRPC.
        model_name: The name that the server knows the model by.
        version: The version to call. By default, the highest one that is loaded.
        label: A version label to call, in place of `version`.
        batch_size: The most images that `predict` and `classify` send in one request.
        timeout: The seconds to wait for each attempt.
        retries: How many more attempts to make after the first.
        backoff: About how many seconds to pause before the first retry. Each pause doubles it.
        capture: A folder in which `predict` keeps the doubtful and unknown images and a random
            share, for `monitor` and `review`. Close the client to have the last ones written.
        capture_gb: The most gigabytes that those may take. The oldest make room.

    Raises:
        InputError: The address is malformed, a number is out of range, or both `version` and
            `label` are given.
    """

    def __init__(
        self,
        server: str,
        model_name: str = "model",
        *,
        version: int | None = None,
        label: str | None = None,
        batch_size: int = 32,
        timeout: float = 30.0,
        retries: int = 3,
        backoff: float = 0.25,
        capture: str | Path | None = None,
        capture_gb: float = 1.0,
    ) -> None:
        if version is not None and label is not None:
            raise InputError("Give a version or a label, not both.")
        if batch_size < 1 or timeout <= 0 or retries < 0 or backoff < 0:
            raise InputError(
                "batch_size and timeout must be positive, and retries and backoff at least 0."
            )
        self._batch_size = min(batch_size, MOST_REQUEST_IMAGES)
        self._retries = retries
        self._backoff = backoff
        self._input_name = ""
        self._transport = _connect(server, ModelAddress(model_name, version, label), timeout)
        self._model_name, self._asked_version = model_name, version
        self._capture = Capture(capture, capture_gb) if capture else None

    def predict(self, images: Images) -> list[dict[str, Any]]:
        """Run the default signature on images.

        Args:
            images: One or many paths, files' bytes, PIL images or arrays, or a DataFrame of them.

        Returns:
            For each image, its outputs by name, as plain Python values.

        Raises:
            InputError: An image cannot be read, or the model does not take image files.
            ServingError: The server refuses a request or cannot be reached.
        """
        rows = []
        for batch in self._batches(images):
            self._input_name = self._input_name or self._only_input()
            outputs = self._predict_batch(batch)
            rows += plain_rows(outputs)
            if self._capture:
                self._capture.offer(_files(batch), outputs, self._model_name, self._version)
        return rows

    def classify(
        self, images: Images, signature: str = "classify"
    ) -> list[list[tuple[str, float]]]:
        """Score images through the server's Classify call.

        Args:
            images: One or many paths, files' bytes, PIL images or arrays, or a DataFrame of them.
            signature: The classification signature to call.

        Returns:
            For each image, its (class, score) pairs.

        Raises:
            InputError: An image cannot be read.
            ServingError: The server refuses a request or cannot be reached.
        """
        return [
            pairs
            for batch in self._batches(images)
            for pairs in self._retried(self._transport.classify, signature, _files(batch))
        ]

    def run(self, signature: str, inputs: Tensors) -> dict[str, np.ndarray]:
        """Send one Predict request to any signature.

        Args:
            signature: The signature's name.
            inputs: An array for each of its inputs, by name.

        Returns:
            An array for each of its outputs, by name. Strings come back as bytes.

        Raises:
            ServingError: The server refuses the request or cannot be reached.
        """
        return self._retried(self._transport.predict, signature, inputs)

    def metadata(self) -> Metadata:
        """Ask which version answers this client, and what its signatures are.

        Returns:
            The `version`, and `signatures` with the type of each input and output.

        Raises:
            ServingError: The model is not served, or the server cannot be reached.
        """
        return self._retried(self._transport.metadata)

    def conversion(self) -> Conversion:
        """Ask how the model wants scientific images converted. `predict` does so by itself.

        Returns:
            Its `intensity_range` and `bands`, each None if it has none.

        Raises:
            ServingError: The model is not served, or the server cannot be reached.
        """
        if CONVERSION_SIGNATURE not in self.metadata().signatures:
            return Conversion()
        answer = self.run(CONVERSION_SIGNATURE, {"unused": np.zeros(1, np.float32)})
        return Conversion.stored_in(json.loads(answer["settings"][0]))

    def status(self) -> dict[int, str]:
        """Ask for the state of each version that the server has seen.

        Returns:
            A state, such as AVAILABLE or END, by version number.

        Raises:
            ServingError: The model is unknown, or the server cannot be reached.
        """
        return self._retried(self._transport.status)

    def close(self) -> None:
        """Write any images that wait to be captured, and close the connections to the server."""
        if self._capture:
            self._capture.close()
        self._transport.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _version(self) -> int | None:
        """Ask which version answers, as a REST reply does not say. Capture's thread calls this."""
        with suppress(ServingError):
            return self._asked_version or self._transport.metadata().version
        return None

    def _predict_batch(self, batch: _Batch) -> dict[str, np.ndarray]:
        def run(images: Sequence[tuple[str, bytes]]) -> dict[str, np.ndarray]:
            files = np.array([content for _, content in images], object)
            return self.run("serving_default", {self._input_name: files})

        # The server does not say which image it rejects.
        answers = []
        for part, outcome in run_isolating_failures(run, batch, is_rejection):
            if isinstance(outcome, Exception):
                raise invalid(f"{part[0][0]}: {outcome}")
            answers.append(outcome)
        return {name: np.concatenate([part[name] for part in answers]) for name in answers[0]}

    def _only_input(self) -> str:
        inputs = self.metadata().signature("serving_default").inputs
        if list(inputs.values()) != ["DT_STRING"]:
            raise InputError(f"The model takes {inputs}, not image files. Use Client.run.")
        return next(iter(inputs))

    def _batches(self, images: Images) -> Iterator[_Batch]:
        batch: _Batch = []
        conversion = functools.cache(self.conversion)  # For this call: the version may change.
        for number, image in enumerate(each_image(images)):
            name = str(image) if isinstance(image, str | Path) else f"Image {number}"
            encoded = _read(image, name, conversion)
            if batch and sum(map(len, _files(batch))) + len(encoded) > _MAX_BATCH_BYTES:
                yield batch
                batch = []
            batch.append((name, encoded))
            if len(batch) == self._batch_size:
                yield batch
                batch = []
        if batch:
            yield batch

    def _retried(self, call: Callable[..., _Result], *arguments: object) -> _Result:
        for attempt in range(self._retries):
            try:
                return call(*arguments)
            except ServingError as error:
                if error.code not in _RETRIED:
                    raise
            # The jitter keeps clients that were refused together from returning together.
            time.sleep(min(self._backoff * 2**attempt, _MAX_PAUSE_SECONDS) * random.uniform(0.5, 1))
        return call(*arguments)


def _connect(server: str, model: ModelAddress, timeout: float) -> Transport:
    if "://" in server:
        return RestTransport(server, model, timeout)
    # Imported only here, because the gRPC stubs import TensorFlow.
    from estimator_cls.serving.grpc_transport import GrpcTransport

    return GrpcTransport(server, model, timeout)


def _files(batch: _Batch) -> list[bytes]:
    return [encoded for _, encoded in batch]


def _read(image: Picture, name: str, conversion: Callable[[], Conversion]) -> bytes:
    def servable(raw: bytes) -> bytes:
        return to_servable(raw, **(conversion() if is_tiff(raw) else Conversion())._asdict())

    if isinstance(image, bytes):
        return servable(image)
    if not isinstance(image, str | Path):
        deep = getattr(image, "dtype", "uint8") != "uint8" or getattr(image, "mode", "P")[0] in "IF"
        measured = deep and bool(conversion().intensity_range)
        return servable(in_memory.encoded(image, name, compact=True, measured=measured))
    try:
        return servable(Path(image).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {image}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"{image}: {error}") from error
