"""Convert tensors to and from JSON by TensorFlow Serving's rules, for server and client."""

import base64
import itertools
import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from estimator_cls.predictors.status import ServingError, StatusCode, invalid

__all__ = [
    "REST_TYPES",
    "brief",
    "decode_string",
    "is_base64",
    "json_rows",
    "plain_rows",
    "to_array",
    "to_json",
]

# The only types that REST carries, by their names in a signature.
REST_TYPES: dict[str, np.dtype] = {
    "DT_FLOAT": np.dtype("float32"),
    "DT_DOUBLE": np.dtype("float64"),
    "DT_INT8": np.dtype("int8"),
    "DT_INT16": np.dtype("int16"),
    "DT_INT32": np.dtype("int32"),
    "DT_INT64": np.dtype("int64"),
    "DT_UINT8": np.dtype("uint8"),
    "DT_UINT32": np.dtype("uint32"),
    "DT_UINT64": np.dtype("uint64"),
    "DT_BOOL": np.dtype("bool"),
    "DT_STRING": np.dtype("object"),
}
_JSON_TYPES: dict[str, set[type]] = {"f": {int, float}, "i": {int}, "u": {int}, "b": {bool}}
_NON_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_MAX_RANK = 32
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel = 2


def brief(value: object) -> str:
    """Quote a JSON value for an error message, shortened however large the request was."""
    return f"JSON Value: {_BRIEF.repr(value)}"


def is_base64(value: object) -> TypeGuard[dict[str, str]]:
    """Tell whether a JSON value is a `{"b64": ...}` object."""
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get("b64"), str)


def decode_string(value: object) -> bytes:
    """Return the bytes of a JSON string, or of a `{"b64": ...}` object."""
    if isinstance(value, str):
        try:
            return value.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            raise invalid("JSON Parse error: The surrogate pair in string is invalid.") from None
    if not isinstance(value, dict):
        raise invalid(f"{brief(value)} is not of expected type: string")
    if not is_base64(value):
        raise invalid(f"{brief(value)} not formatted correctly for base64 data")
    # The `base64` tool wraps its lines, and some encoders leave the padding off.
    text = "".join(value["b64"].split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise invalid(f"Unable to base64 decode: {_base64_fault(text)}") from None


def _base64_fault(text: str) -> str:
    if text.startswith("data:"):
        return 'it is a data URL. Send only what follows "base64,".'
    stray = re.search("[^A-Za-z0-9+/=]", text)
    if stray and stray[0] in "-_":
        return "it is in the URL-safe alphabet. Use the standard one, with + and / for - and _."
    if stray:
        return f"it holds {stray[0]!a}. Send the file's bytes in base64, and nothing else."
    return "it is cut short, or has = before its end. Encode each file whole, and by itself."


def to_array(value: object, type_name: str) -> np.ndarray:
    """Convert a JSON value, nested or not, to the signature type `type_name`, such as DT_FLOAT."""
    shape, leaves = _flatten(value)
    shown = type_name.removeprefix("DT_").lower()
    if type_name not in REST_TYPES:
        raise ServingError(
            StatusCode.UNIMPLEMENTED, f"Conversion of {brief(value)} to type: {shown}"
        )
    dtype = REST_TYPES[type_name]
    if dtype.kind == "O":
        return np.array([decode_string(leaf) for leaf in leaves], dtype=object).reshape(shape)
    allowed = _JSON_TYPES[dtype.kind]
    if not set(map(type, leaves)) <= allowed:
        stray = next(leaf for leaf in leaves if type(leaf) not in allowed)
        raise invalid(f"{brief(stray)} is not of expected type: {shown}")
    # The server reads the narrow integers as int32 and then wraps them.
    wide = np.dtype("int32") if dtype.kind in "iu" and dtype.itemsize < 4 else dtype
    try:
        with np.errstate(over="ignore"):
            return np.array(leaves, dtype=wide).astype(dtype, copy=False).reshape(shape)
    except OverflowError:
        raise invalid(f"{brief(max(leaves, key=abs))} is not of expected type: {shown}") from None


def to_json(array: np.ndarray, *, binary: bool = False) -> str:
    """Write a tensor as nested JSON lists; with `binary`, strings are `{"b64": ...}` objects."""
    return _nest(_texts(array, binary), array.shape)[0]


def json_rows(array: np.ndarray, *, binary: bool = False) -> list[str]:
    """Write each entry along a tensor's first dimension as its own JSON text."""
    return _nest(_texts(array, binary), array.shape, keep=1)


def _flatten(value: object) -> tuple[list[int], list[Any]]:
    """Find the shape and leaves of nested lists. Going level by level keeps the work inside C."""
    shape: list[int] = []
    level: list[Any] = [value]
    types = set(map(type, level))
    while list in types:
        if len(types) > 1:
            raise invalid(f"Encountered list at unexpected level: {len(shape)}, beside a value")
        size = len(level[0])
        if others := set(map(len, level)) - {size}:
            raise invalid(
                f"Encountered list at unexpected size: {min(others)} at level: {len(shape)} "
                f"expected size: {size}"
            )
        if len(shape) == _MAX_RANK:
            raise invalid(f"A tensor is nested more than {_MAX_RANK} levels deep")
        shape.append(size)
        level = list(itertools.chain.from_iterable(level))
        types = set(map(type, level))
    return shape, level


def _texts(array: np.ndarray, binary: bool) -> list[str]:
    if array.dtype not in REST_TYPES.values():
        raise invalid(f"Failed to write JSON value for tensor type: {array.dtype}")
    flat = array.ravel()
    if array.dtype.kind == "f":
        return _decimals(flat)
    if array.dtype.kind != "O":
        return [str(number).lower() for number in flat.tolist()]
    if binary:
        return [f'{{"b64": "{base64.b64encode(item).decode()}"}}' for item in flat]
    return [json.dumps(item.decode(errors="surrogateescape"), ensure_ascii=False) for item in flat]


def _decimals(flat: np.ndarray) -> list[str]:
    """Write floats with six digits where those read back exactly, else with full precision."""
    numbers = flat.tolist()
    texts = [f"{number:g}" for number in numbers]
    digits = 9 if flat.dtype == np.float32 else 17
    for index in np.flatnonzero(np.array(list(map(float, texts)), dtype=flat.dtype) != flat):
        texts[index] = f"{numbers[index]:.{digits}g}"
    return [
        text if "." in text or "e" in text else _NON_FINITE.get(text, f"{text}.0") for text in texts
    ]


def _nest(texts: list[str], shape: Sequence[int], keep: int = 0) -> list[str]:
    for axis in reversed(range(keep, len(shape))):
        size, groups = shape[axis], int(np.prod(shape[:axis]))
        texts = [f"[{', '.join(texts[i * size : (i + 1) * size])}]" for i in range(groups)]
    return texts


def plain_rows(outputs: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    """Turn a request's outputs into a row for each image, with Python's own types."""
    rows = zip(*outputs.values(), strict=True)
    return [dict(zip(outputs, map(_plain, outputs, row), strict=True)) for row in rows]


def _plain(name: str, value: np.ndarray | bytes) -> object:
    """Convert an output to Python's own types. Only outputs named `*_bytes` stay binary."""
    if isinstance(value, bytes):
        return value if name.endswith("_bytes") else value.decode(errors="replace")
    return [_plain(name, item) for item in value] if value.dtype == object else value.tolist()
