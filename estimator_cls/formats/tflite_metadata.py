"""The `TFLITE_METADATA` record, from which MediaPipe learns what a file takes and gives.

It is a flatbuffer after TensorFlow Lite's `metadata_schema.fbs`. The packages that have code for
that schema are large, so a table is written here as a dict from each field's number to its value.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np

from estimator_cls.formats.record import BY_CLASS, INPUT, LABELS_TEXT

__all__ = ["METADATA_NAME", "classifier_metadata"]

METADATA_NAME = "TFLITE_METADATA"
# The schema's numbers for some members of its unions and enums.
_IMAGE_PROPERTIES, _RGB, _NORMALIZATION, _AXIS_LABELS = 2, 1, 1, 2
_Table = Mapping[int, Any]


def _tensor(
    name: str, content: _Table | None = None, steps: Sequence[_Table] = (), labels: bool = False
) -> _Table:
    files = [{0: LABELS_TEXT, 2: _AXIS_LABELS}] if labels else []
    return {
        field: value for field, value in {0: name, 3: content, 4: steps, 6: files}.items() if value
    }


def classifier_metadata(outputs: Sequence[str]) -> bytes:
    """Describe an input of RGB pixels from 0 to 255, and these outputs in their order."""
    mean, deviation = np.zeros(1, np.float32), np.ones(1, np.float32)
    unscaled = {0: _NORMALIZATION, 1: {0: mean, 1: deviation}}
    image = _tensor(INPUT, {0: _IMAGE_PROPERTIES, 1: {0: _RGB}}, [unscaled])
    subgraph = {2: [image], 3: [_tensor(name, labels=name in BY_CLASS) for name in outputs]}
    name, subgraphs, oldest_parser = 0, 3, 7
    model = {name: "estimator-cls", subgraphs: [subgraph], oldest_parser: "1.0.0"}
    builder = flatbuffers.Builder()
    builder.Finish(_written(builder, model), file_identifier=b"M001")
    return bytes(builder.Output())


def _written(builder: flatbuffers.Builder, value: str | np.ndarray | list[_Table] | _Table) -> int:
    """Write a value after all that it refers to, and return its offset."""
    if isinstance(value, str):
        return int(builder.CreateString(value))
    if isinstance(value, np.ndarray):
        return int(builder.CreateNumpyVector(value))
    if isinstance(value, list):
        tables = [_written(builder, table) for table in value]
        builder.StartVector(4, len(tables), 4)
        for offset in reversed(tables):
            builder.PrependUOffsetTRelative(offset)
        return int(builder.EndVector())
    offsets = {
        at: _written(builder, item) for at, item in value.items() if not isinstance(item, int)
    }
    builder.StartObject(max(value) + 1)
    for field, item in value.items():
        if field in offsets:
            builder.PrependUOffsetTRelativeSlot(field, offsets[field], 0)
        else:
            builder.PrependUint8Slot(field, item, 0)
    return int(builder.EndObject())
