"""What TFLite's converter has no public setting for: a float head, and the order of the outputs."""

import itertools

import tensorflow as tf
from tensorflow.lite.python.convert import mlir_quantize
from tensorflow.lite.python.schema_py_generated import Model

__all__ = ["convert_with_float_head", "with_first_output"]


def convert_with_float_head(converter: tf.lite.TFLiteConverter) -> bytes:
    """Quantise up to the pooling. In int8, close logits would tie, and small scores vanish."""
    converter._experimental_calibrate_only = True
    calibrated = converter.convert()
    graph = Model.GetRootAs(calibrated).Subgraphs(0)
    last_first = reversed(range(graph.OperatorsLength()))
    outputs = (graph.Tensors(graph.Operators(at).Outputs(0)) for at in last_first)
    head = [t.Name().decode() for t in itertools.takewhile(lambda t: t.ShapeLength() <= 2, outputs)]
    return bytes(mlir_quantize(calibrated, denylisted_nodes=head))


def with_first_output(model: bytes, name: str) -> bytes:
    """Move one of the signature's outputs to index 0, for callers that take outputs by position."""
    content = bytearray(model)
    root = Model.GetRootAs(content)
    signature, order = root.SignatureDefs(0), root.Subgraphs(0).OutputsAsNumpy()
    named = map(signature.Outputs, range(signature.OutputsLength()))
    (first,) = (output.TensorIndex() for output in named if output.Name() == name.encode())
    order[:] = sorted(order.tolist(), key=lambda tensor: tensor != first)  # A view of `content`.
    return bytes(content)
