"""The server's Classify and Regress calls, which feed a signature with `tf.Example` records."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from tensorflow_serving.apis.classification_pb2 import ClassificationResult
from tensorflow_serving.apis.input_pb2 import Input
from tensorflow_serving.apis.regression_pb2 import RegressionResult

from estimator_cls.compat.protos import example_pb2, meta_graph_pb2
from estimator_cls.predictors.status import invalid
from estimator_cls.serving.answers import Tensors

__all__ = [
    "Method",
    "call_with_examples",
    "check_classify_signature",
    "classification_result",
    "example_image",
    "image_example",
    "serialized_examples",
]

Method = Literal["Classify", "Regress"]


def image_example(image: bytes) -> example_pb2.Example:
    """Wrap an image file in the `tf.Example` that the `classify` signature takes."""
    example = example_pb2.Example()
    example.features.feature["image_bytes"].bytes_list.value.append(image)
    return example


def example_image(record: bytes) -> bytes:
    """Take the image file out of a serialised `image_example`."""
    feature = example_pb2.Example.FromString(record).features.feature["image_bytes"]
    return b"".join(feature.bytes_list.value)


def call_with_examples(
    method: Method,
    signature: meta_graph_pb2.SignatureDef,
    examples: Input,
    run: Callable[[Tensors], Tensors],
) -> ClassificationResult | RegressionResult:
    """Answer a Classify or Regress request, calling `run` to get the signature's outputs."""
    if method == "Classify":
        check_classify_signature(signature)
    else:
        _check_regress_signature(signature)
    records = serialized_examples(examples)
    to_result = classification_result if method == "Classify" else _regression_result
    return to_result(run({"inputs": records}), len(records))


def serialized_examples(examples: Input) -> np.ndarray:
    """Serialize each example of a request, after the context that they share."""
    if examples.HasField("example_list_with_context"):
        listed = examples.example_list_with_context
        context = listed.context.SerializeToString()
    else:
        listed, context = examples.example_list, b""
    if not listed.examples:
        raise invalid("Input is empty.")
    return np.array([context + example.SerializeToString() for example in listed.examples], object)


def check_classify_signature(signature: meta_graph_pb2.SignatureDef) -> None:
    """Raise `ServingError` unless the Classify call can use this signature."""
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


def _check_regress_signature(signature: meta_graph_pb2.SignatureDef) -> None:
    if len(signature.inputs) != 1:
        raise invalid("Expected one input Tensor.")
    if len(signature.outputs) != 1:
        raise invalid("Expected one output Tensor.")
    if "inputs" not in signature.inputs:
        raise invalid("No regression inputs found in SignatureDef: the key must be 'inputs'")
    if "outputs" not in signature.outputs:
        raise invalid("No regression outputs found in SignatureDef: the key must be 'outputs'")


def classification_result(outputs: Tensors, count: int) -> ClassificationResult:
    """Check a signature's outputs for `count` examples, and build the Classify result."""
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
    (width,) = widths
    result = ClassificationResult()
    for row in range(count):
        listed = result.classifications.add()
        for column in range(width):
            listed.classes.add(
                label="" if classes is None else classes[row, column].decode(errors="replace"),
                score=0.0 if scores is None else scores[row, column],
            )
    return result


def _regression_result(outputs: Tensors, count: int) -> RegressionResult:
    values = outputs["outputs"]
    if values.shape not in ((count,), (count, 1)):
        raise invalid(
            "Expected output Tensor shape to be either [batch_size] or [batch_size, 1] "
            f"but got {list(values.shape)}"
        )
    if values.dtype != np.float32:
        raise invalid(f"Expected output Tensor of DT_FLOAT. Got: {values.dtype}")
    return RegressionResult(regressions=[{"value": value} for value in values.ravel()])
