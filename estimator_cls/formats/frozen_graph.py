"""A classifier as one graph from pixels to its answers, with its weights as constants."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import tensorflow as tf

from estimator_cls.compat.tf_internals import frozen_graph_def
from estimator_cls.formats.record import INPUT, OUTPUT

__all__ = ["Framing", "FrozenGraph", "freeze"]

# Every file has the first three, and then those of the others that its model has.
_OUTPUT_ORDER = (OUTPUT, "class_ids", "predicted", "unknown", "novelty", "peak")


class Framing(NamedTuple):
    """Functions to trace around a graph, in a format whose input may have any size."""

    # From photos to the graph's pixels.
    resized: Callable[[tf.Tensor], tf.Tensor]
    # From photos, and a point in each one's resized pixels, to those points in the photos.
    points_in: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


@dataclass(frozen=True)
class FrozenGraph:
    """A graph from the placeholder `image` to a node for each output, with no variables."""

    graph_def: tf.compat.v1.GraphDef
    pixels: tf.TensorSpec
    outputs: tuple[str, ...] = (OUTPUT,)
    framing: Framing | None = None

    @property
    def has_ranges(self) -> bool:
        """Whether it simulates int8, and so says itself how each tensor is to be quantised."""
        return any(node.op.startswith("FakeQuant") for node in self.graph_def.node)

    @property
    def has_attention(self) -> bool:
        """Whether it is a transformer: it has a softmax besides the one that gives the answer."""
        (answer,) = (node.input[0] for node in self.graph_def.node if node.name == OUTPUT)
        return any(node.op == "Softmax" and node.name != answer for node in self.graph_def.node)

    def function(self) -> tf.types.experimental.ConcreteFunction:
        """Wrap the graph as a function from the pixels to its outputs by name, all in float32."""

        def imported(image: tf.Tensor) -> dict[str, tf.Tensor]:
            results = tf.graph_util.import_graph_def(
                self.graph_def, {INPUT: image}, [f"{name}:0" for name in self.outputs], "network"
            )
            floats = (tf.cast(result, tf.float32) for result in results)
            return dict(zip(self.outputs, floats, strict=True))

        return tf.function(imported, autograph=False).get_concrete_function(self.pixels)

    def with_novelty_scaled(self, factor: float) -> "FrozenGraph":
        """Multiply `novelty`, and so move the edge of `unknown`."""
        graph_def = copy.deepcopy(self.graph_def)
        (node,) = (node for node in graph_def.node if node.name == "novelty")
        scale = graph_def.node.add(name="novelty_scale", op="Const")
        scale.attr["dtype"].type = node.attr["T"].type
        scale.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(factor, tf.float32))
        node.op, node.input[:] = "Mul", [node.input[0], scale.name]
        return replace(self, graph_def=graph_def)


def freeze(
    answers_of: Callable[[tf.Tensor], Mapping[str, tf.Tensor]],
    height: int,
    width: int,
    framing: Framing | None = None,
) -> FrozenGraph:
    """Trace a function from pixels to the outputs of `pixels`, and make its variables constants."""
    pixels, outputs = tf.TensorSpec([None, height, width, 3], name=INPUT), dict[str, tf.Tensor]()

    def named(image: tf.Tensor) -> list[tf.Tensor]:
        answers = dict(answers_of(image))
        if "class_ids" in answers and "predicted" not in answers:
            classes = tf.range(answers[OUTPUT].shape[1], dtype=tf.float32)
            given = tf.reshape(tf.cast(answers["class_ids"], tf.float32), [-1, 1])
            answers["predicted"] = tf.equal(given, classes)
        for name in _OUTPUT_ORDER:
            if name in answers and name != "unknown":
                outputs[name] = tf.identity(answers[name], name)
        if "novelty" in outputs:  # From that node, so that it follows any change of its scale.
            outputs["unknown"] = tf.identity(outputs["novelty"] > 1, "unknown")
        return list(outputs.values())

    traced = tf.function(named, autograph=False).get_concrete_function(pixels)
    graph = frozen_graph_def(traced)
    for node in graph.node:
        # With constants for variables, nothing is left whose order matters.
        node.input[:] = [name for name in node.input if not name.startswith("^")]
        node.device = ""
        # Swish names a custom gradient, for which a converter would drop the signature.
        node.attr.pop("_gradient_op_type", None)
    _bypass(graph, lambda node: node.op in ("Identity", "EnsureShape") and node.name not in outputs)
    _drop_empty_batch_guard(graph)
    used = tf.compat.v1.graph_util.extract_sub_graph(graph, list(outputs))
    return FrozenGraph(used, pixels, tuple(sorted(outputs, key=_OUTPUT_ORDER.index)), framing)


def _bypass(graph: tf.compat.v1.GraphDef, chosen: Callable[[tf.compat.v1.NodeDef], bool]) -> None:
    """Have the readers of each chosen node read its first input."""
    sources = {node.name: node.input[0] for node in graph.node if chosen(node)}

    def source(name: str) -> str:
        while name in sources:
            name = sources[name]
        return name

    for node in graph.node:
        node.input[:] = [source(name) for name in node.input]


def _drop_empty_batch_guard(graph: tf.compat.v1.GraphDef) -> None:
    """Remove the nodes that pad an empty batch to one image, and cut its answers back to none.

    Only a server meets an empty batch. Shapes that are computed as the model runs would keep it off
    a runtime's fast kernels and off accelerators.
    """
    nodes = {node.name: node for node in graph.node}

    def made_by(op: str, name: str) -> list[str]:
        return list(nodes[name].input) if name in nodes and nodes[name].op == op else []

    def is_count(name: str) -> bool:
        sliced = made_by("StridedSlice", name)
        return bool(sliced) and made_by("Shape", sliced[0]) == [INPUT]

    def is_guard(node: tf.compat.v1.NodeDef) -> bool:
        if node.op == "Pad":
            return node.input[0] == INPUT and bool(made_by("Pack", node.input[1]))
        ends = made_by("Pack", node.input[2]) if node.op == "StridedSlice" else []
        return len(ends) == 1 and is_count(ends[0])

    _bypass(graph, is_guard)
