"""The client's REST protocol. It does not import TensorFlow."""

import base64
import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import numpy as np
import urllib3

from estimator_cls.errors import InputError
from estimator_cls.predictors.status import ServingError, StatusCode, code_from_http
from estimator_cls.serving.answers import Tensors, normalized
from estimator_cls.serving.json_tensors import to_array, to_json
from estimator_cls.serving.transport import Metadata, ModelAddress

__all__ = ["RestTransport"]


class RestTransport:
    """A `Transport` that calls the server over REST."""

    def __init__(self, server: str, model: ModelAddress, timeout: float) -> None:
        try:
            url = urllib3.util.parse_url(server)
        except ValueError:
            url = urllib3.util.Url()
        if url.scheme not in ("http", "https") or not url.host or "/v1/" in (url.path or ""):
            raise InputError(f"{server} is not a REST address. Write it as http://host:8501.")
        self._server = server
        self._url = f"{server.rstrip('/')}/v1/models/{quote(model.name, safe='')}"
        if model.version is not None:
            self._url += f"/versions/{model.version}"
        elif model.label is not None:
            self._url += f"/labels/{quote(model.label, safe='')}"
        self._timeout = timeout
        self._pool = urllib3.PoolManager(
            maxsize=16, retries=False, timeout=urllib3.Timeout(total=timeout)
        )
        self._metadata: Metadata | None = None

    def predict(self, signature: str, inputs: Tensors) -> dict[str, np.ndarray]:
        """Send a Predict request, and return the outputs by name."""
        columns = ", ".join(
            f"{json.dumps(name)}: {to_json(normalized(array), binary=True)}"
            for name, array in inputs.items()
        )
        body = f'{{"signature_name": {json.dumps(signature)}, "inputs": {{{columns}}}}}'
        outputs = self._call(":predict", "outputs", body)["outputs"]
        named = isinstance(outputs, dict) and set(outputs) != {"b64"}
        # JSON carries no types, nor the name of a lone output. A new version may change both.
        known = self._metadata.signatures.get(signature) if self._metadata else None
        if known is None or (
            set(outputs) != set(known.outputs) if named else len(known.outputs) > 1
        ):
            known = self.metadata().signature(signature or "serving_default")
        return {
            name: to_array(outputs[name] if named else outputs, type_name)
            for name, type_name in known.outputs.items()
        }

    def classify(self, signature: str, images: Sequence[bytes]) -> list[list[tuple[str, float]]]:
        """Send a Classify request, and return each image's (class, score) pairs."""
        examples = [{"image_bytes": {"b64": base64.b64encode(image).decode()}} for image in images]
        body = json.dumps({"signature_name": signature, "examples": examples})
        results = self._call(":classify", "results", body)["results"]
        return [[(label, score) for label, score in pairs] for pairs in results]

    def metadata(self) -> Metadata:
        """Ask which version answers, and what its signatures are."""
        reply = self._call("/metadata", "metadata")
        version = int(reply["model_spec"]["version"])
        self._metadata = Metadata.from_json(version, reply["metadata"]["signature_def"])
        return self._metadata

    def status(self) -> dict[int, str]:
        """Ask for the state of each version."""
        entries = self._call("", "model_version_status")["model_version_status"]
        return {int(entry["version"]): entry["state"] for entry in entries}

    def close(self) -> None:
        """Close the connections."""
        self._pool.clear()

    def _call(self, suffix: str, expected_key: str, body: str | None = None) -> dict[str, Any]:
        try:
            response = self._pool.request(
                "POST" if body else "GET",
                self._url + suffix,
                body=body.encode() if body else None,
                headers={"Content-Type": "application/json"},
            )
        except urllib3.exceptions.ReadTimeoutError as error:
            raise ServingError(
                StatusCode.DEADLINE_EXCEEDED,
                f"{self._server} did not answer within {self._timeout:g} s",
            ) from error
        except urllib3.exceptions.HTTPError as error:
            not_http = "BadStatusLine" in str(error)
            hint = ". If that is the gRPC port, leave out http://." if not_http else ""
            raise ServingError(
                StatusCode.UNAVAILABLE,
                f"Cannot reach {self._server} over REST: {error.__cause__ or error}{hint}",
            ) from error
        try:
            reply = json.loads(response.data.decode(errors="surrogateescape"))
        except ValueError:
            reply = None
        reply = reply if isinstance(reply, dict) else {}
        if response.status == 200 and expected_key in reply:
            return reply
        foreign = f"{self._server} answered HTTP {response.status}, but not as a model server does"
        raise ServingError(code_from_http(response.status), str(reply.get("error", foreign)))
