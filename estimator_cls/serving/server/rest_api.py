"""TensorFlow Serving's REST routes, statuses and error bodies, on aiohttp's low-level server."""

import asyncio
import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Callable
from concurrent.futures import Executor
from urllib.parse import unquote

from aiohttp import web
from google.protobuf import json_format
from google.protobuf.message import Message

from estimator_cls.predictors.status import ServingError, StatusCode, http_status, invalid
from estimator_cls.serving.example_api import Method
from estimator_cls.serving.server import rest_bodies
from estimator_cls.serving.server.options import MAX_REQUEST_BYTES
from estimator_cls.serving.server.page import page_facts, try_it_page
from estimator_cls.serving.server.service import Service
from estimator_cls.serving.transport import ModelAddress

__all__ = ["RestApi"]

_log = logging.getLogger(__name__)
_NAME = "/(?P<name>[^/:]+)"
_SELECTOR = "(?:/versions/(?P<version>[0-9]+)|/labels/(?P<label>[^/:]+))?"
# Matched against the whole request target, query included, as the real server does.
_ROUTES = {
    "POST": re.compile(
        f"(?i)/v1/models{_NAME}{_SELECTOR}:(?P<verb>(?-i:predict|classify|regress))"
    ),
    "GET": re.compile(f"(?i)/v1/models(?:{_NAME})?{_SELECTOR}(?:/(?P<verb>metadata))?"),
}
_CORS_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "POST, GET",
    "Access-Control-Allow-Headers": "Content-Type",
}
_LIMIT = f"{MAX_REQUEST_BYTES // 2**20} MiB"


class _BodyTooLarge(ServingError):
    def __init__(self) -> None:
        super().__init__(
            StatusCode.INVALID_ARGUMENT,
            f"The request body is larger than {_LIMIT}. Send fewer images at a time.",
        )


class RestApi:
    """The server's HTTP handler. Parsing and inference run on `pool`, off the event loop."""

    def __init__(self, service: Service, pool: Executor) -> None:
        self._service = service
        self._options = service.options
        self._pool = pool
        self._active = 0
        self._draining = False

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Answer one HTTP request."""
        self._active += 1
        try:
            response = await self._respond(request)
        finally:
            self._active -= 1
        if self._draining:
            response.force_close()
        return response

    async def drain(self) -> None:
        """Wait for the requests in progress; aiohttp's own shutdown would cut off their uploads."""
        self._draining = True
        while self._active:
            await asyncio.sleep(0.01)

    async def _respond(self, request: web.BaseRequest) -> web.Response:
        if request.method == "GET" and request.path == self._options.metrics_path:
            return web.Response(body=self._service.metrics.render(), content_type="text/plain")
        if request.method in ("GET", "HEAD") and request.path == "/" and self._options.page:
            text, headers = try_it_page(self._service.repository)
            return web.Response(text=text, content_type="text/html", headers=headers)
        is_for_page = request.path == "/page" and self._options.page
        if not (is_for_page or request.raw_path.lower().startswith("/v1/")):
            return web.Response(status=404, text="404 Not Found")
        try:
            response = self._page_facts(request) if is_for_page else await self._route(request)
        except ServingError as error:
            status = 413 if isinstance(error, _BodyTooLarge) else http_status(error.code)
            response = _json_response(json.dumps({"error": str(error)}), status)
        except Exception as error:
            _log.exception("Failed to answer %s %s", request.method, request.raw_path)
            response = _json_response(json.dumps({"error": repr(error)}), 500)
        if self._options.cors:
            response.headers.update(_CORS_HEADERS)
        return response

    def _page_facts(self, request: web.BaseRequest) -> web.Response:
        name, captures = request.query.get("model", ""), bool(self._options.capture)
        return _json_response(json.dumps(page_facts(self._service.repository, name, captures)))

    async def _route(self, request: web.BaseRequest) -> web.Response:
        if request.method == "OPTIONS":
            from_browser = re.search("https?://", request.headers.get("Origin", ""))
            return _json_response("", 200 if from_browser else 400)
        pattern = _ROUTES.get(request.method)
        match = pattern.fullmatch(request.raw_path) if pattern else None
        if match is None:
            raise invalid(f"Malformed request: {request.method} {request.raw_path}")
        digits = match["version"] and (match["version"].lstrip("0") or "0")
        if digits and (len(digits) > 19 or int(digits) >= 2**63):
            return _json_response("", 400)
        label, verb = match["label"] and unquote(match["label"]), match["verb"]
        address = ModelAddress(unquote(match["name"] or ""), int(digits) if digits else None, label)
        if request.method == "GET":
            return _json_response(json.dumps(self._describe(address, verb), indent=1))
        with self._service.admitted(address.name, verb, "REST") as hold:
            body = await self._read(request, hold)
            if "gzip" in request.headers.get("Content-Encoding", ""):
                body = await asyncio.wrap_future(self._pool.submit(_inflate, body, hold))
            reply = self._pool.submit(self._infer, address, verb, body)
            return _json_response(await asyncio.wrap_future(reply))

    async def _read(self, request: web.BaseRequest, hold: Callable[[int], None]) -> bytes:
        if (request.content_length or 0) > MAX_REQUEST_BYTES:
            raise _BodyTooLarge
        chunks, size = [], 0
        try:
            async with asyncio.timeout(self._options.timeout_seconds):
                if request.headers.get("Expect", "").lower() == "100-continue":  # Sent by curl.
                    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                    request.writer.output_size = 0  # The reply proper has not begun.
                async for chunk in request.content.iter_any():
                    size += len(chunk)
                    if size > MAX_REQUEST_BYTES:
                        raise _BodyTooLarge
                    hold(size)
                    chunks.append(chunk)
        except TimeoutError:
            raise ServingError(
                StatusCode.DEADLINE_EXCEEDED, "Timed out waiting for the request body"
            ) from None
        except (ConnectionError, web.RequestPayloadError) as error:
            raise ServingError(StatusCode.CANCELLED, f"The upload broke off: {error}") from None
        return b"".join(chunks)

    def _describe(self, address: ModelAddress, verb: str | None) -> dict[str, object]:
        if not address.name:
            raise invalid("Missing model name in request.")
        if verb != "metadata":
            return _as_json(self._service.status(address.name, address.version))
        servable = self._service.repository.servable(address)
        spec = {"name": address.name, "signature_name": "", "version": str(servable.version)}
        signatures = _as_json(servable.signature_map())
        return {"model_spec": spec, "metadata": {"signature_def": signatures}}

    def _infer(self, address: ModelAddress, verb: str, body: bytes) -> str:
        service, timeout = self._service, self._options.timeout_seconds
        document, signature = rest_bodies.parse(body)
        if verb == "predict":
            servable = service.repository.servable(address)
            inputs = rest_bodies.predict_inputs(document, servable.model.signature(signature))
            outputs = service.predict(servable, signature, inputs, timeout)
            return rest_bodies.predict_reply(outputs, row_format="instances" in document)
        examples = rest_bodies.examples(document)
        servable = service.repository.servable(address)
        method: Method = "Classify" if verb == "classify" else "Regress"
        result = service.classify_or_regress(method, servable, signature, examples, timeout)
        to_reply = rest_bodies.classify_reply if verb == "classify" else rest_bodies.regress_reply
        return to_reply(result)


def _inflate(body: bytes, hold: Callable[[int], None]) -> bytes:
    file, inflated = gzip.GzipFile(fileobj=io.BytesIO(body)), bytearray()
    try:
        while len(inflated) <= MAX_REQUEST_BYTES:
            block = file.read(2**20)
            if not block:
                break
            inflated += block
            hold(len(inflated))
    except (OSError, EOFError, zlib.error):
        problem = "is not valid gzip"
    else:
        if len(inflated) <= MAX_REQUEST_BYTES:
            return bytes(inflated)
        problem = f"inflates to more than {_LIMIT}"
    raise invalid(f"JSON Parse error: The document is empty, because the body {problem}")


def _as_json(message: Message) -> dict[str, object]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _json_response(text: str, status: int = 200) -> web.Response:
    # String outputs go out as the model wrote them, UTF-8 or not.
    body = text.encode(errors="surrogateescape")
    return web.Response(status=status, body=body, content_type="application/json")
