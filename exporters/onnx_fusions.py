"""Rewrites a transformer's ONNX graph into the forms for which runtimes have one fast kernel.

TensorFlow has no op for LayerNorm or GELU, so each arrives as a chain of small ones.
"""

import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import onnx

__all__ = ["fuse"]

# An op with the patterns of its inputs, or a name that stands for the same tensor throughout.
_Pattern: TypeAlias = "str | tuple[str, _Pattern] | tuple[str, _Pattern, _Pattern]"
_CENTRED = ("Sub", "x", ("ReduceMean", "x"))
_DEVIATION = ("Sqrt", ("Add", ("ReduceMean", ("Mul", _CENTRED, _CENTRED)), "epsilon"))
_LAYER_NORM = ("Add", ("Mul", _CENTRED, ("Mul", ("Reciprocal", _DEVIATION), "gamma")), "beta")
_TAIL = ("Sub", "one", ("Erf", ("Mul", ("Neg", "x"), "root")))
_GELU = ("Mul", ("Mul", "half", "x"), _TAIL)


class _Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._makers = {name: node for node in model.graph.node for name in node.output}
        shapes = onnx.shape_inference.infer_shapes(model).graph.value_info
        self._ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in shapes}

    def matches(
        self, pattern: _Pattern, tensor: str, known: dict[str, str]
    ) -> Iterator[dict[str, str]]:
        """Yield each way to give the pattern's names to tensors, beyond those that are `known`."""
        if isinstance(pattern, str):
            if known.get(pattern, tensor) == tensor:
                yield known | {pattern: tensor}
            return
        op, first, others = pattern[0], pattern[1], pattern[2:]
        node = self._makers.get(tensor)
        if not node or node.op_type != op or (op == "ReduceMean" and not self._is_by_row(node)):
            return
        for inputs in [node.input, node.input[::-1]] if op in ("Add", "Mul") else [node.input]:
            for found in self.matches(first, inputs[0], known):
                yield from self.matches(others[0], inputs[1], found) if others else [found]

    def _is_by_row(self, node: onnx.NodeProto) -> bool:
        options = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        last = self._ranks.get(node.input[0], 0) - 1
        return options.get("keepdims", 1) == 1 and options.get("axes") in ([-1], [last])

    def value(self, tensor: str) -> np.ndarray:
        """Read a constant. Any other tensor gives an empty matrix, which no check accepts."""
        known = self.constants.get(tensor)
        return onnx.numpy_helper.to_array(known) if known else np.empty((0, 0))


def _layer_norm(graph: _Graph, output: str) -> list[onnx.NodeProto]:
    for found in graph.matches(_LAYER_NORM, output, {}):
        epsilon, gamma, beta = (graph.value(found[name]) for name in ("epsilon", "gamma", "beta"))
        if (epsilon.ndim, gamma.ndim, beta.ndim) == (0, 1, 1):
            inputs, op = [found["x"], found["gamma"], found["beta"]], "LayerNormalization"
            return [onnx.helper.make_node(op, inputs, [output], output, epsilon=float(epsilon))]
    return []


def _gelu(graph: _Graph, output: str) -> list[onnx.NodeProto]:
    for found in graph.matches(_GELU, output, {}):
        values = [graph.value(found[name]) for name in ("one", "half", "root")]
        if not any(value.ndim for value in values) and np.allclose(values, [1, 0.5, 0.5**0.5]):
            x, steps = found["x"], [f"{output}/{step}" for step in range(4)]
            chain = [
                ("Div", [x, "root_of_two"]),
                ("Erf", [steps[0]]),
                ("Add", [steps[1], found["one"]]),
                ("Mul", [x, steps[2]]),
                ("Mul", [steps[3], found["half"]]),
            ]
            named = zip(chain, [*steps, output], strict=True)
            return [onnx.helper.make_node(op, inputs, [to], to) for (op, inputs), to in named]
    return []


def fuse(model: onnx.ModelProto) -> None:
    """Rewrite each LayerNorm and GELU in place, with standard ops only."""
    graph, nodes = _Graph(model), list[onnx.NodeProto]()
    needed = {value.name for value in model.graph.output}
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            output = node.output[0]
            chain = _layer_norm(graph, output) or _gelu(graph, output) or [node]
            nodes += reversed(chain)
            needed.update(name for step in chain for name in step.input)
    if "root_of_two" in needed:
        root = np.array(math.sqrt(2), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(root, "root_of_two"))
    kept = onnx.GraphProto(node=reversed(nodes))
    del model.graph.node[:]
    model.graph.node.extend(kept.node)
