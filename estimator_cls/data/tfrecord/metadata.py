"""The files beside shards: the `records` command's metadata, and TensorFlow Datasets' names."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from estimator_cls.config.data import RecordsConfig
from estimator_cls.errors import InputError
from estimator_cls.support import atomic

__all__ = ["Metadata", "read_metadata", "read_tfds_names", "write_metadata"]

_NAME = "metadata.json"
_FORMAT = "estimator-cls records"


class Metadata(BaseModel):
    """The class names and the record counts of a folder of shards."""

    format: str = _FORMAT
    format_version: Literal[1] = 1
    class_names: list[str]
    multi_label: bool
    examples: Mapping[str, int]
    """The number of examples, by split."""
    shards: Mapping[str, int]
    """The number of records, by file name."""


def write_metadata(folder: Path, metadata: Metadata) -> None:
    """Write `metadata.json` into `folder`."""
    atomic.write_json(folder / _NAME, metadata.model_dump())


def read_metadata(folder: Path) -> Metadata | None:
    """Read `metadata.json` from `folder`, or return None if it is missing or another tool's."""
    path = folder / _NAME
    raw = path.read_bytes() if path.is_file() else b""
    if _FORMAT.encode() not in raw:
        return None
    try:
        return Metadata.model_validate(json.loads(raw))
    except ValueError as error:
        raise InputError(
            f"{path} is damaged, or comes from a newer version. "
            "Upgrade estimator-cls, or write the records again."
        ) from error


def read_tfds_names(folder: Path, config: RecordsConfig) -> list[str] | None:
    """Read the class names that TensorFlow Datasets keeps beside its shards, if it has any."""
    path = folder / f"{(config.label_key or 'label').replace('/', '-')}.labels.txt"
    if not path.is_file():
        return None
    return [name.strip() for name in path.read_text("utf-8", "replace").split("\n") if name.strip()]
