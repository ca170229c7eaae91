"""Converts a frozen graph to an ONNX model, and quantises that."""

import contextlib
import copy
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import tf2onnx
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from estimator_cls.formats.frozen_graph import FrozenGraph
from estimator_cls.formats.onnx_framing import add_framing
from estimator_cls.formats.onnx_fusions import PLAIN_GEMM, fuse
from estimator_cls.formats.record import FAST_INT8, INPUT, WEIGHTS_ONLY, Calibration

__all__ = ["to_onnx"]

_OPSET = 17
_PRODUCTS = ("MatMul", "Gemm")
_WEIGHTED = (*_PRODUCTS, "Conv")
# Signed weights are faster in ONNX Runtime. But on x86 CPUs that lack VNNI its sums overflow
# unless they keep to 7 bits.
_UNSIGNED = quantization.QuantType.QUInt8


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self._feeds = ({INPUT: batch} for batch in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def to_onnx(graph: FrozenGraph, quantize: str | None, calibration: Calibration) -> bytes:
    """Convert a graph, whose input and output stay float32. `calibration` gives pixels."""
    # Or it copies all the weights before each of its passes, in case that one fails.
    os.environ.setdefault("TF2ONNX_CATCH_ERRORS", "FALSE")
    names = {f"{name}:0": name for name in (INPUT, *graph.outputs)}
    with _constants_left_alone():
        model, _ = tf2onnx.convert.from_graph_def(
            _without_erfc(graph.graph_def),
            input_names=[f"{INPUT}:0"],
            output_names=[f"{name}:0" for name in graph.outputs],
            opset=_OPSET,
            tensors_to_rename=names,
        )
    # tf2onnx passes on the ops that it does not know.
    if unknown := {n.op_type for n in model.graph.node if not onnx.defs.has(n.op_type, n.domain)}:
        raise ValueError(f"it has no {', '.join(sorted(unknown))}")
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_param = "batch"
    with tempfile.TemporaryDirectory(prefix="estimator-cls-") as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "quantised.onnx")
        _fold(model, source)
        # A transformer's LayerNorm would overflow float16, so only its weights are halved.
        if quantize == WEIGHTS_ONLY or (quantize == "float16" and graph.has_attention):
            onnx.save(_with_small_weights(onnx.load(source), quantize == WEIGHTS_ONLY), target)
        elif quantize == "float16":
            onnx.save(_in_float16(onnx.load(source)), target)
        elif quantize in ("dynamic", FAST_INT8):
            if quantize == "dynamic":
                _scale_rows(source)
            # Its kernel for a convolution whose ranges are found as it runs takes no signed ones.
            signed = all(node.op_type != "Conv" for node in onnx.load(source).graph.node)
            weights = quantization.QuantType.QInt8 if signed else _UNSIGNED
            quantization.quantize_dynamic(
                source, target, per_channel=True, weight_type=weights, reduce_range=signed
            )
        elif quantize == "int8":
            batches = _Batches(calibration())
            quantization.quantize_static(
                source,
                target,
                batches,
                per_channel=True,
                reduce_range=True,
                activation_type=_UNSIGNED,
                nodes_to_exclude=_head_nodes(source),
            )
        model = onnx.load(target if quantize else source)
    _keep_argmax_axes(model.graph)
    if graph.framing:  # Last, so that it is neither quantised nor in the way of a fusion.
        add_framing(model, graph.framing, _OPSET)
    return bytes(model.SerializeToString())


@contextlib.contextmanager
def _constants_left_alone() -> Iterator[None]:
    """Keep tf2onnx from writing every weight into its node's proto again after each of its passes.

    A proto frees nothing while it lives, so those passes would take 30 times the model's size.
    The model is written from the nodes' own attributes, and not from a constant's proto.
    """
    update_proto = tf2onnx.graph.Node.update_proto

    def unless_constant(node: tf2onnx.graph.Node, *arguments: Any) -> None:
        if not node.is_const():
            update_proto(node, *arguments)

    tf2onnx.graph.Node.update_proto = unless_constant
    try:
        yield
    finally:
        tf2onnx.graph.Node.update_proto = update_proto


def _without_erfc(graph_def: tf.compat.v1.GraphDef) -> tf.compat.v1.GraphDef:
    """Write each `Erfc` as `1 - Erf`. TensorFlow's GELU uses it, and ONNX lacks it."""
    graph_def = copy.deepcopy(graph_def)
    for node in [node for node in graph_def.node if node.op == "Erfc"]:
        erf = graph_def.node.add(name=f"{node.name}/erf", op="Erf", input=node.input)
        one = graph_def.node.add(name=f"{node.name}/one", op="Const")
        erf.attr["T"].type = one.attr["dtype"].type = kind = node.attr["T"].type
        one.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(1, kind))
        node.op, node.input[:] = "Sub", [one.name, erf.name]
    return graph_def


def _keep_argmax_axes(graph: onnx.GraphProto) -> None:
    """Have a `Squeeze` drop each `ArgMax`'s axis. Otherwise OpenCV 4 answers with rubbish."""
    for position, node in reversed(list(enumerate(graph.node))):
        options = {item.name: item for item in node.attribute}
        if node.op_type == "ArgMax" and "keepdims" in options and not options["keepdims"].i:
            (name,), options["keepdims"].i = node.output, 1
            node.output[0], axis = f"{name}/kept", f"{name}/axis"
            graph.initializer.append(
                onnx.numpy_helper.from_array(np.array([options["axis"].i]), axis)
            )
            squeeze = onnx.helper.make_node("Squeeze", [node.output[0], axis], [name])
            graph.node.insert(position + 1, squeeze)


def _in_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    halved = OnnxModel(convert_float_to_float16(model, keep_io_types=True))
    halved.topological_sort()  # It appends its casts, and the standard wants them in order.
    return halved.model


def _with_small_weights(model: onnx.ModelProto, int8: bool) -> onnx.ModelProto:
    """Store the weights in 8 or 16 bits. The runtime makes them float32 again as it loads."""
    graph, make = model.graph, onnx.helper.make_node
    # A kernel's output channels come first, and a matrix's last.
    axes = {
        node.input[1]: -(node.op_type != "Conv") for node in graph.node if node.op_type in _WEIGHTED
    }
    for tensor in [tensor for tensor in graph.initializer if tensor.name in axes]:
        name, values = tensor.name, onnx.numpy_helper.to_array(tensor)
        others = tuple(np.delete(np.arange(values.ndim), axes[name]))
        step = (
            np.abs(values).max(others, keepdims=True).clip(1e-12) / 127 if int8 else np.float32(1)
        )
        small = np.rint(values / step).astype(np.int8) if int8 else values.astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(small, f"{name}/small"))
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(step), f"{name}/step"))
        graph.node.insert(0, make("Mul", [f"{name}/whole", f"{name}/step"], [name]))
        graph.node.insert(
            0, make("Cast", [tensor.name], [f"{name}/whole"], to=onnx.TensorProto.FLOAT)
        )
    return model


def _scale_rows(path: Path) -> None:
    """Bring each row that meets a weight matrix to one size, and undo that after the product.

    ONNX's dynamic quantisation has one range for a whole tensor, which a few of a transformer's
    tokens would fill. This gives each token its own, as LiteRT does, and halves the error.
    """
    model = onnx.load(path)
    graph, nodes = model.graph, list[onnx.NodeProto]()
    weights = {tensor.name for tensor in graph.initializer}
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(1e-12, np.float32), "tiny"))

    def add(op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        name = f"by_row_{len(nodes)}"
        nodes.append(onnx.helper.make_node(op, inputs, [output or name], name, **attributes))
        return output or name

    for node in graph.node:
        options = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        plain = options.items() <= PLAIN_GEMM.items()
        if node.op_type not in _PRODUCTS or node.input[1] not in weights or not plain:
            nodes.append(copy.deepcopy(node))
            continue
        rows, matrix, *bias = node.input
        size = add("Max", add("ReduceMax", add("Abs", rows), axes=[-1]), "tiny")
        product = add("Mul", add("MatMul", add("Div", rows, size), matrix), size)
        add("Add" if bias else "Identity", product, *bias, output=node.output[0])
    del graph.node[:]
    graph.node.extend(nodes)
    onnx.save(model, path)


def _fold(model: onnx.ModelProto, path: Path) -> None:
    """Merge BatchNorm into the convolutions, and fuse chains of ops, into standard ones only."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    options.log_severity_level = 4
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    folded = onnx.load(path)
    if not any(item.HasField("g") for node in folded.graph.node for item in node.attribute):
        # It does not see what a branch or a loop reads.
        fuse(folded)
    # It declares every domain that it knows, which other runtimes would refuse.
    used = {"", *(node.domain for node in folded.graph.node)}
    for unused in [entry for entry in folded.opset_import if entry.domain not in used]:
        folded.opset_import.remove(unused)
    onnx.save(folded, path)


def _head_nodes(path: Path) -> list[str]:
    """Name the nodes after the last feature map. They stay in float, as in a TFLite file."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    tail = itertools.takewhile(lambda node: ranks.get(node.output[0], 2) <= 2, graph.node[::-1])
    return [node.name for node in tail]
