"""Puts the resize in front of an ONNX model, so that it takes photos of any size."""

from collections.abc import Callable

import onnx
import tensorflow as tf
import tf2onnx

from estimator_cls.formats.frozen_graph import Framing
from estimator_cls.formats.record import INPUT

__all__ = ["RESIZED", "add_framing"]

# The manual gives this name, for cutting the resize off again.
RESIZED = "resized"
_PEAK, _RESIZED_PEAK = "peak", "resized_peak"


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for branch in (item.g for item in node.attribute if item.HasField("g")):
            _rename(branch, names)
    for value in graph.value_info:
        value.name = names.get(value.name, value.name)


def _converted(
    function: Callable[..., tf.Tensor], inputs: list[tf.TensorSpec], output: str, opset: int
) -> onnx.GraphProto:
    """Convert a function to nodes that read `inputs` and make `output`, and share no other name."""
    traced = tf.function(function, autograph=False)
    model, _ = tf2onnx.convert.from_function(traced, inputs, opset)
    graph = onnx.compose.add_prefix(model, f"{output}/").graph
    ends = zip(
        (*graph.input, *graph.output), (*(spec.name for spec in inputs), output), strict=True
    )
    _rename(graph, {value.name: name for value, name in ends})
    return graph


def add_framing(model: onnx.ModelProto, framing: Framing, opset: int) -> None:
    """Have a model resize its input, and give any `peak` in that input's pixels."""
    graph, photos = model.graph, tf.TensorSpec([None, None, None, 3], name=INPUT)
    _rename(graph, {INPUT: RESIZED, _PEAK: _RESIZED_PEAK})
    graph.value_info.add(name=RESIZED, type=graph.input[0].type)
    _, height, width, _ = graph.input[0].type.tensor_type.shape.dim
    height.dim_param, width.dim_param = "height", "width"

    before = _converted(framing.resized, [photos], RESIZED, opset)
    graph.initializer.extend(before.initializer)
    for position, node in enumerate(before.node):
        graph.node.insert(position, node)
    if any(output.name == _PEAK for output in graph.output):
        points = tf.TensorSpec([None, 2], name=_RESIZED_PEAK)
        after = _converted(framing.points_in, [photos, points], _PEAK, opset)
        graph.initializer.extend(after.initializer)
        graph.node.extend(after.node)
