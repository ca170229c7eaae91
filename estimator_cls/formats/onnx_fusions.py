"""Rewrites a transformer's ONNX graph into the forms for which runtimes have one fast kernel.

TensorFlow has no op for LayerNorm or GELU, so each arrives as a chain of small ones. And on a small
input, starting an op takes about as long as its work, so fewer and larger products are faster.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import onnx

__all__ = ["PLAIN_GEMM", "fuse"]

PLAIN_GEMM = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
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
        self.makers = {name: node for node in model.graph.node for name in node.output}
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
        node = self.makers.get(tensor)
        if not node or node.op_type != op or (op == "ReduceMean" and not self._is_by_row(node)):
            return
        for inputs in [node.input, node.input[::-1]] if op in ("Add", "Mul") else [node.input]:
            for found in self.matches(first, inputs[0], known):
                yield from self.matches(others[0], inputs[1], found) if others else [found]

    def _is_by_row(self, node: onnx.NodeProto) -> bool:
        options = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        last = self._ranks.get(node.input[0], 0) - 1
        return options.get("keepdims", 1) == 1 and options.get("axes") in ([-1], [last])

    def is_dense(self, node: onnx.NodeProto) -> bool:
        """Whether a node is a plain product with a constant matrix, plus a constant bias."""
        options = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        known = [name for name in node.input[1:] if name in self.constants]
        return node.op_type == "Gemm" and options.items() <= PLAIN_GEMM.items() and len(known) == 2

    def constant(self, value: np.ndarray) -> str:
        """Add a constant, and return its name."""
        name = f"fused_{len(self.constants)}"
        self.constants[name] = onnx.numpy_helper.from_array(value, name)
        return name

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
                ("Div", [x, graph.constant(np.array(math.sqrt(2), np.float32))]),
                ("Erf", [steps[0]]),
                ("Add", [steps[1], found["one"]]),
                ("Mul", [x, steps[2]]),
                ("Mul", [steps[3], found["half"]]),
            ]
            named = zip(chain, [*steps, output], strict=True)
            return [onnx.helper.make_node(op, inputs, [to], to) for (op, inputs), to in named]
    return []


def _scaled_product(graph: _Graph, output: str) -> list[onnx.NodeProto]:
    """Move a factor on each of a product's outputs into its weights."""
    for found in graph.matches(("Mul", "product", "factors"), output, {}):
        product, factors = graph.makers.get(found["product"]), graph.value(found["factors"])
        if product and graph.is_dense(product) and factors.ndim == 1:
            scaled = (graph.constant(graph.value(name) * factors) for name in product.input[1:])
            return [onnx.helper.make_node("Gemm", [product.input[0], *scaled], [output], output)]
    return []


def _with_products_joined(graph: _Graph, nodes: list[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Make one product of those that share their input, as queries, keys and values do."""
    sharing = defaultdict(list)
    for node in filter(graph.is_dense, nodes):
        sharing[node.input[0], graph.value(node.input[2]).shape].append(node)
    groups = {
        node.output[0]: group for group in sharing.values() if len(group) > 1 for node in group
    }
    for node in nodes:
        group = groups.get(node.output[0])
        if not group:
            yield node
        elif node is group[0]:
            parts = ([graph.value(member.input[at]) for member in group] for at in (1, 2))
            weights = [graph.constant(np.concatenate(part, axis=-1)) for part in parts]
            joined, outputs = f"{node.output[0]}/joined", [member.output[0] for member in group]
            yield onnx.helper.make_node("Gemm", [node.input[0], *weights], [joined], joined)
            yield onnx.helper.make_node("Split", [joined], outputs, f"{joined}/split", axis=1)


def fuse(model: onnx.ModelProto) -> None:
    """Rewrite a model in place, with standard ops only."""
    graph, nodes = _Graph(model), list[onnx.NodeProto]()
    outputs = [value.name for value in model.graph.output]
    needed = {*outputs}
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            output = node.output[0]
            rewritten = (rule(graph, output) for rule in (_layer_norm, _gelu, _scaled_product))
            chain = next(filter(None, rewritten), [node])
            nodes += reversed(chain)
            needed.update(name for step in chain for name in step.input)
    kept = onnx.GraphProto(node=_with_products_joined(graph, nodes[::-1]))
    used = {name for node in kept.node for name in node.input} | {*outputs}
    kept.initializer.extend(tensor for name, tensor in graph.constants.items() if name in used)
    for field in ("node", "initializer"):
        model.graph.ClearField(field)
    model.graph.MergeFrom(kept)
