"""Parse the JSON bodies of REST requests, and write those of the replies."""

import json
from collections.abc import Mapping
from typing import TypeGuard

import numpy as np
from tensorflow_serving.apis import classification_pb2, input_pb2, regression_pb2

from estimator_cls.compat.protos import example_pb2, meta_graph_pb2, types_pb2
from estimator_cls.predictors.status import ServingError, invalid
from estimator_cls.serving import json_tensors
from estimator_cls.serving.answers import Tensors

__all__ = [
    "classify_reply",
    "examples",
    "parse",
    "predict_inputs",
    "predict_reply",
    "regress_reply",
]


def _not_json(text: str) -> str:
    """Say what a body is if it does not even begin as JSON, and what to send."""
    if text.startswith(("{", "[")):
        return ""
    kind = "a form upload" if text.startswith("--") else "a file itself, or other text than JSON"
    return f'. The body is {kind}. Send {{"instances": [{{"b64": "<the file in base64>"}}]}}.'


def parse(body: bytes) -> tuple[dict[str, object], str]:
    """Parse a body into its JSON object and signature name, ignoring any text after it."""
    text = body.decode(errors="surrogateescape").lstrip(" \t\r\n")
    if not text:
        raise invalid("JSON Parse error: The document is empty")
    try:
        document, _ = json.JSONDecoder().raw_decode(text)
    except RecursionError:
        raise invalid("JSON Parse error: The document is nested too deeply") from None
    except ValueError as error:
        raise invalid(f"JSON Parse error: {error}{_not_json(text)}") from None
    if not isinstance(document, dict):
        raise invalid(f"{json_tensors.brief(document)} Is not object")
    signature = document.get("signature_name", "")
    if not isinstance(signature, str):
        raise invalid(
            f"{json_tensors.brief(signature)} not formatted correctly. "
            "'signature_name' key must be a string value."
        )
    return document, signature


def predict_inputs(
    document: Mapping[str, object], signature: meta_graph_pb2.SignatureDef
) -> Tensors:
    """Convert a predict request's `instances` or `inputs` to the signature's input tensors."""
    types = {name: types_pb2.DataType.Name(info.dtype) for name, info in signature.inputs.items()}
    if not types:
        raise invalid("Failed to get input map for signature")
    if "instances" in document and "inputs" in document:
        raise invalid(
            "Not formatted correctly expecting only one of 'inputs' or 'instances' keys to exist"
        )
    if "instances" in document:
        return _row_inputs(document["instances"], types)
    if "inputs" in document:
        return _columnar_inputs(document["inputs"], types)
    raise invalid("Missing 'inputs' or 'instances' key")


def predict_reply(outputs: Tensors, *, row_format: bool) -> str:
    """Write a predict reply: `predictions` in row format, or else `outputs` by column."""
    if not row_format:
        texts = {
            n: json_tensors.to_json(array, binary=n.endswith("_bytes"))
            for n, array in outputs.items()
        }
        return f'{{"outputs": {_named(texts)}}}'
    for name, array in outputs.items():
        if array.ndim == 0:
            raise invalid(f"Tensor name: {name} has no shape information")
    if len({len(array) for array in outputs.values()}) > 1:
        sizes = ", ".join(f"{name}: {len(array)}" for name, array in outputs.items())
        raise invalid(f"The outputs have inconsistent batch size: {sizes}")
    columns = [
        json_tensors.json_rows(array, binary=name.endswith("_bytes"))
        for name, array in outputs.items()
    ]
    rows = [_named(dict(zip(outputs, row, strict=True))) for row in zip(*columns, strict=True)]
    return f'{{"predictions": [{", ".join(rows)}]}}'


def examples(document: Mapping[str, object]) -> input_pb2.Input:
    """Convert a classify or regress request to its `tf.Example` records."""
    result = input_pb2.Input()
    listed = result.example_list
    if "context" in document:
        listed = result.example_list_with_context
        listed.context.CopyFrom(_example(document["context"]))
    if "examples" not in document:
        raise invalid("When method is classify, key 'examples' is expected and was not found")
    if not isinstance(document["examples"], list):
        raise invalid("Expecting 'examples' value to be an list/array")
    if not document["examples"]:
        raise invalid("'examples' value is an empty array")
    listed.examples.extend(_example(features) for features in document["examples"])
    return result


def classify_reply(result: classification_pb2.ClassificationResult) -> str:
    """Write a classify reply, with [class, score] pairs for each example."""
    rows = []
    for classification in result.classifications:
        scores = json_tensors.json_rows(
            np.array([entry.score for entry in classification.classes], np.float32)
        )
        pairs = (
            f"[{json.dumps(entry.label, ensure_ascii=False)}, {score}]"
            for entry, score in zip(classification.classes, scores, strict=True)
        )
        rows.append(f"[{', '.join(pairs)}]")
    return f'{{"results": [{", ".join(rows)}]}}'


def regress_reply(result: regression_pb2.RegressionResult) -> str:
    """Write a regress reply, with one value for each example."""
    values = np.array([regression.value for regression in result.regressions], np.float32)
    return f'{{"results": {json_tensors.to_json(values)}}}'


def _named(texts: Mapping[str, str]) -> str:
    if len(texts) == 1:
        return next(iter(texts.values()))
    return "{" + ", ".join(f"{json.dumps(name)}: {text}" for name, text in texts.items()) + "}"


def _is_named(value: object) -> TypeGuard[dict[str, object]]:
    return isinstance(value, dict) and not json_tensors.is_base64(value)


def _row_inputs(instances: object, types: Mapping[str, str]) -> Tensors:
    if not isinstance(instances, list):
        raise invalid("Expecting 'instances' to be an list/array")
    if not instances:
        raise invalid("No values in 'instances' array")
    named = _is_named(instances[0])
    if not named and len(types) > 1:
        raise invalid(
            "instances is a plain list, but expecting list of objects as multiple input tensors "
            "are required"
        )
    for position, instance in enumerate(instances):
        if _is_named(instance) != named:
            wanted = "object but got list" if named else "value/list but got object"
            raise invalid(f"Expecting {wanted} at item {position} of input list")
        if named and instance.keys() != types.keys():
            unknown = next((key[:100] for key in instance if key not in types), None)
            raise invalid(
                f"Failed to process element: {position} of 'instances' list. JSON object: "
                + (f"does not have named input: {unknown}; " if unknown is not None else "")
                + f"keys must be equal to: {','.join(sorted(types))}"
            )
    try:
        return {
            name: json_tensors.to_array(
                [row[name] for row in instances] if named else instances, type_name
            )
            for name, type_name in types.items()
        }
    except ServingError as error:  # In this format even an unsupported type is a 400.
        raise invalid(f"Failed to process element of 'instances' list. Error: {error}") from None


def _columnar_inputs(inputs: object, types: Mapping[str, str]) -> Tensors:
    if _is_named(inputs):
        columns = inputs
    elif len(types) > 1:
        raise invalid(
            "inputs is a plain value/list, but expecting an object as multiple input tensors "
            "are required"
        )
    else:
        columns = dict.fromkeys(types, inputs)
    for name in types:
        if name not in columns:
            raise invalid(f"Missing named input: {name} in 'inputs' object.")
    return {
        name: json_tensors.to_array(columns[name], type_name) for name, type_name in types.items()
    }


def _example(features: object) -> example_pb2.Example:
    if not isinstance(features, dict):
        raise invalid(f"Example must be JSON object but got {json_tensors.brief(features)}")
    example = example_pb2.Example()
    for name, content in features.items():
        values = content if isinstance(content, list) else [content]
        kinds = {_feature_kind(name, value) for value in values}
        if len(kinds) > 1:
            raise invalid(f"Unexpected element type in feature: {name} mixes {sorted(kinds)}")
        try:
            feature = example.features.feature[name]
            if kinds == {"bytes"}:
                feature.bytes_list.value.extend(map(json_tensors.decode_string, values))
            elif kinds == {"int64"}:
                feature.int64_list.value.extend(map(int, values))
            elif kinds == {"float"}:
                feature.float_list.value.extend(values)
        except ValueError as error:
            raise invalid(f"Feature: {name}: only int64 and UTF-8 are supported: {error}") from None
    return example


def _feature_kind(name: str, value: object) -> str:
    if isinstance(value, str) or json_tensors.is_base64(value):
        return "bytes"
    if isinstance(value, int | float):
        return "float" if isinstance(value, float) else "int64"
    raise invalid(
        f"Feature: {name} has element with unexpected JSON type: {json_tensors.brief(value)}"
    )
