"""Convert NumPy arrays to and from the TensorProtos of gRPC requests and warm-up files."""

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from estimator_cls.compat.protos import tensor_pb2, types_pb2
from estimator_cls.predictors.status import invalid

__all__ = ["checked_bytes", "from_protos", "to_proto"]

# A proto may give one value for a whole shape, so a tiny message can ask for any amount of memory.
_MAX_BYTES = 2**29
_TYPED_FIELDS = {
    types_pb2.DT_FLOAT: "float_val",
    types_pb2.DT_DOUBLE: "double_val",
    types_pb2.DT_INT8: "int_val",
    types_pb2.DT_INT16: "int_val",
    types_pb2.DT_INT32: "int_val",
    types_pb2.DT_INT64: "int64_val",
    types_pb2.DT_UINT8: "int_val",
    types_pb2.DT_UINT16: "int_val",
    types_pb2.DT_UINT32: "uint32_val",
    types_pb2.DT_UINT64: "uint64_val",
    types_pb2.DT_BOOL: "bool_val",
}


def to_proto(array: np.ndarray, *, typed_fields: bool = False) -> tensor_pb2.TensorProto:
    """Convert an array to a TensorProto.

    `typed_fields` fills `float_val` and the like, which clients of TensorFlow Serving read.
    """
    array = np.asarray(array)
    proto = tf.make_tensor_proto(array, dtype=tf.string if array.dtype == object else None)
    if typed_fields and proto.tensor_content and proto.dtype in _TYPED_FIELDS:
        proto.ClearField("tensor_content")
        getattr(proto, _TYPED_FIELDS[proto.dtype]).extend(array.ravel().tolist())
    return proto


def checked_bytes(name: str, proto: tensor_pb2.TensorProto) -> int:
    """Estimate a tensor's memory once its last value fills its shape, and refuse too much."""
    shape, strings = [dim.size for dim in proto.tensor_shape.dim], proto.string_val
    count = int(math.prod(shape))
    size = 4 * count
    if strings:
        size += sum(map(len, strings)) + max(count - len(strings), 0) * len(strings[-1])
    if min(shape, default=0) < 0 or size > _MAX_BYTES:
        raise invalid(f"tensor parsing error: {name} has the shape {shape}")
    return size


def from_protos(protos: Mapping[str, tensor_pb2.TensorProto]) -> dict[str, np.ndarray]:
    """Convert named TensorProtos to arrays, refusing any that is malformed or too large."""
    arrays = {}
    for name, proto in protos.items():
        checked_bytes(name, proto)
        try:
            arrays[name] = tf.make_ndarray(proto)
        except (TypeError, ValueError, KeyError, OverflowError) as error:
            raise invalid(f"tensor parsing error: {name}: {error}") from error
    return arrays
