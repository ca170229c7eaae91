"""int8 TFLite with a float head. Short of its debugger, the converter cannot leave ops in float."""

import itertools

import tensorflow as tf
from tensorflow.lite.python.convert import mlir_quantize
from tensorflow.lite.python.schema_py_generated import Model

__all__ = ["convert_with_float_head"]


def convert_with_float_head(converter: tf.lite.TFLiteConverter) -> bytes:
    """Quantise up to the pooling. In int8, close logits would tie, and small scores vanish."""
    converter._experimental_calibrate_only = True
    calibrated = converter.convert()
    graph = Model.GetRootAs(calibrated).Subgraphs(0)
    last_first = reversed(range(graph.OperatorsLength()))
    outputs = (graph.Tensors(graph.Operators(at).Outputs(0)) for at in last_first)
    head = [t.Name().decode() for t in itertools.takewhile(lambda t: t.ShapeLength() <= 2, outputs)]
    return bytes(mlir_quantize(calibrated, denylisted_nodes=head))
