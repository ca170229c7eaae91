"""The error that models, the server and the clients raise, and its HTTP and gRPC codes."""

import re

from grpc import StatusCode

from estimator_cls.errors import RunError

__all__ = [
    "ServingError",
    "StatusCode",
    "code_from_http",
    "http_status",
    "invalid",
    "is_rejection",
    "without_nodes",
]

_HTTP_STATUS = {
    StatusCode.OK: 200,
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.CANCELLED: 499,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


class ServingError(RunError):
    """A load or a request failed. `code` is the status that TensorFlow Serving gives it."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def invalid(message: str) -> ServingError:
    """Make a `ServingError` with the code INVALID_ARGUMENT, which is HTTP 400."""
    return ServingError(StatusCode.INVALID_ARGUMENT, message)


def without_nodes(message: str) -> str:
    """Cut the graph's nodes and Python's stack out of the message of a TensorFlow error."""
    cause = re.split(r"Node: '.*'\n|Detected at node (?s:.*?)\n\n(?=\S)", message)[-1]
    cause = cause.partition("\nOriginal stack trace")[0]
    return re.sub(r"\{\{function_node \S+\}\} |\n\s*\[\[.*", "", cause).strip()


def is_rejection(error: Exception) -> bool:
    """Whether a model has refused what it was sent, as it does for one bad image in a batch."""
    return isinstance(error, ServingError) and error.code == StatusCode.INVALID_ARGUMENT


def code_from_http(status: int) -> StatusCode:
    """Return the likeliest gRPC code for an HTTP status, which may also come from a proxy."""
    if status in (413, 502):
        return StatusCode.INVALID_ARGUMENT if status == 413 else StatusCode.UNAVAILABLE
    codes = (code for code, number in _HTTP_STATUS.items() if number == status != 200)
    return next(codes, StatusCode.UNKNOWN)


def http_status(code: StatusCode) -> int:
    """Return the HTTP status that TensorFlow Serving gives for a gRPC code."""
    return _HTTP_STATUS.get(code, 500)
