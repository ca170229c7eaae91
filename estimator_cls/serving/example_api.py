"""Classify and Regress: the server's two calls that feed a signature with `tf.Example` records."""

from __future__ import annotations

import numpy as np
from tensorflow_serving.apis import classification_pb2, input_pb2, regression_pb2

from estimator_cls.compat.protos import example_pb2, meta_graph_pb2
from estimator_cls.predictors.status import invalid
from estimator_cls.serving.answers import Tensors

__all__ = [
    "check_classify_signature",
    "check_regress_signature",
    "classification_result",
    "example_inputs",
    "image_example",
    "regression_result",
]


def image_example(image: bytes) -> example_pb2.Example:
    """An image file as the `classify` signature takes it."""
    example = example_pb2.Example()
    example.features.feature["image_bytes"].bytes_list.value.append(image)
    return example


def example_inputs(examples: input_pb2.Input) -> dict[str, np.ndarray]:
    """The signature's one input: each example, serialized after the shared context."""
    if examples.HasField("example_list_with_context"):
        listed = examples.example_list_with_context
        context = listed.context.SerializeToString()
    else:
        listed, context = examples.example_list, b""
    if not listed.examples:
        raise invalid("Input is empty.")
    records = [context + example.SerializeToString() for example in listed.examples]
    return {"inputs": np.array(records, dtype=object)}


def check_classify_signature(signature: meta_graph_pb2.SignatureDef) -> None:
    if len(signature.inputs) != 1:
        raise invalid("Expected one input Tensor.")
    if len(signature.outputs) not in (1, 2):
        raise invalid(
            f"Expected one or two output Tensors, found {len(signature.outputs)}. "
            "Name a classification signature, such as classify."
        )
    if "inputs" not in signature.inputs:
        raise invalid("No classification inputs found in SignatureDef: the key must be 'inputs'")
    if "classes" not in signature.outputs and "scores" not in signature.outputs:
        raise invalid(
            "Expected classification signature outputs to contain at least one of "
            '"classes" or "scores".'
        )


def check_regress_signature(signature: meta_graph_pb2.SignatureDef) -> None:
    if len(signature.inputs) != 1:
        raise invalid("Expected one input Tensor.")
    if len(signature.outputs) != 1:
        raise invalid("Expected one output Tensor.")
    if "inputs" not in signature.inputs:
        raise invalid("No regression inputs found in SignatureDef: the key must be 'inputs'")
    if "outputs" not in signature.outputs:
        raise invalid("No regression outputs found in SignatureDef: the key must be 'outputs'")


def classification_result(outputs: Tensors, count: int) -> classification_pb2.ClassificationResult:
    classes, scores = outputs.get("classes"), outputs.get("scores")
    widths = set()
    for name, array, dtype, shown in (
        ("classes", classes, object, "string"),
        ("scores", scores, np.float32, "float"),
    ):
        if array is None:
            continue
        if array.ndim != 2 or len(array) != count:
            raise invalid(
                f"Expected Tensor shape: [{count} num_classes] for {name} "
                f"but got {list(array.shape)}"
            )
        if array.dtype != dtype:
            raise invalid(f"Expected {name} Tensor of {shown}. Got: {array.dtype}")
        widths.add(array.shape[1])
    if len(widths) != 1:
        raise invalid(f"Tensors class and score should match in dim_size(1). Got {sorted(widths)}")
    width = widths.pop()
    result = classification_pb2.ClassificationResult()
    for row in range(count):
        listed = result.classifications.add()
        for column in range(width):
            listed.classes.add(
                label="" if classes is None else classes[row, column].decode(errors="replace"),
                score=0.0 if scores is None else scores[row, column],
            )
    return result


def regression_result(outputs: Tensors, count: int) -> regression_pb2.RegressionResult:
    values = outputs["outputs"]
    if values.shape not in ((count,), (count, 1)):
        raise invalid(
            "Expected output Tensor shape to be either [batch_size] or [batch_size, 1] "
            f"but got {list(values.shape)}"
        )
    if values.dtype != np.float32:
        raise invalid(f"Expected output Tensor of DT_FLOAT. Got: {values.dtype}")
    return regression_pb2.RegressionResult(
        regressions=[regression_pb2.Regression(value=value) for value in values.ravel()]
    )
