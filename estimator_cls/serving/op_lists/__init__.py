"""The ops and attributes of each supported TensorFlow Serving release.

`scripts/generate_op_list.py` writes the JSON files in this folder.
"""

import json
from pathlib import Path

from pydantic import BaseModel, ValidationError

from estimator_cls.errors import InputError
from estimator_cls.support.outputs import reading

__all__ = ["DEFAULT_SERVING_VERSION", "Attribute", "OpList", "read_op_list"]

DEFAULT_SERVING_VERSION = "2.20.0"  # The Dockerfile's; a test keeps the two equal.


class Attribute(BaseModel):
    """What a release accepts for one attribute of an op."""

    required: bool = False
    allowed: list[str] = []  # Type names or strings; empty allows anything.


class OpList(BaseModel):
    """The ops that one TensorFlow Serving release has, each with its attributes."""

    tensorflow: str
    graph_def_version: int
    ops: dict[str, dict[str, Attribute]]


def read_op_list(serving_version: str) -> OpList:
    """Read the shipped list for a version such as 2.20.0-gpu, or a generated .json file."""
    shipped = {path.stem: path for path in Path(__file__).parent.glob("*.json")}
    release = ".".join(serving_version.partition("-")[0].split(".")[:2])  # Patches add no ops.
    path = Path(serving_version) if serving_version.endswith(".json") else shipped.get(release)
    if path is None:
        raise InputError(
            f"--serving_version {serving_version}: there are op lists for "
            f"{', '.join(sorted(shipped))}. For another release, give the path of a file from "
            "scripts/generate_op_list.py."
        )
    reading("the op list", path)
    try:
        return OpList.model_validate(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        reason = "it has other keys" if isinstance(error, ValidationError) else error
        raise InputError(
            f"Cannot read the op list {path} ({reason}). Make it with scripts/generate_op_list.py."
        ) from error
