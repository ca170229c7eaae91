"""`tf.train.Example` messages as plain dictionaries."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

__all__ = ["Features", "parse_example", "serialize_example"]

Features = Mapping[str, Sequence[bytes | float | int]]
_Field = descriptor_pb2.FieldDescriptorProto
_LISTS = {
    "bytes_list": _Field.TYPE_BYTES,
    "float_list": _Field.TYPE_FLOAT,
    "int64_list": _Field.TYPE_INT64,
}
_LIST_FOR = {bytes: "bytes_list", float: "float_list", int: "int64_list"}


@functools.cache
def _example_class() -> Any:
    """Declare the `tf.train.Example` message here, since TensorFlow takes seconds to import."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    def declare(name: str, *fields: tuple[str, int | str], repeated: bool = False) -> None:
        declared = file.message_type.add(name=name)
        label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
        for number, (field, kind) in enumerate(fields, 1):
            typed: dict[str, int | str] = {"type": kind}
            if isinstance(kind, str):
                typed = {"type": _Field.TYPE_MESSAGE, "type_name": f".{kind}"}
            declared.field.add(name=field, number=number, label=label, **typed)

    for name, kind in _LISTS.items():
        declare(name, ("value", kind), repeated=True)
    declare("Feature", *((name, name) for name in _LISTS))
    declare("Entry", ("key", _Field.TYPE_STRING), ("value", "Feature"))
    declare("Features", ("feature", "Entry"), repeated=True)
    declare("Example", ("features", "Features"))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def parse_example(payload: bytes) -> Features:
    """Parse a `tf.train.Example` into each feature's values, or raise ValueError."""
    try:
        example = _example_class().FromString(payload)
    except message.DecodeError as error:
        raise ValueError("not a tf.train.Example") from error
    return {
        entry.key: [value for _, values in entry.value.ListFields() for value in values.value]
        for entry in example.features.feature
    }


def serialize_example(features: Features) -> bytes:
    """Serialise features as a `tf.train.Example`, leaving out those without values."""
    example = _example_class()()
    for key, values in features.items():
        if values:
            feature = example.features.feature.add(key=key).value
            getattr(feature, _LIST_FOR[type(values[0])]).value.extend(values)
    return bytes(example.SerializeToString())
