"""Rounds convolutions' kernels to int8's grid so that the errors cancel, before a converter does.

Neighbouring pixels are alike, and activations are mostly positive, so what moves an output is the
sum of the rounding errors. Rounding a few weights the other way brings that sum near zero in each
window and each output channel. The idea is SQuant's (Guo et al., 2022).
"""

import copy
import dataclasses
from collections import Counter

import numpy as np
import tensorflow as tf

from estimator_cls.formats.frozen_graph import FrozenGraph

__all__ = ["balanced_rounding", "with_rounded_kernels"]

_LARGEST = 127


def with_rounded_kernels(graph: FrozenGraph, largest: int = _LARGEST) -> FrozenGraph:
    """Move each convolution's float32 kernel onto a grid of whole steps from 0 to `largest`.

    Quantising per channel then loses nothing, with BatchNorm folded in or not. A kernel that is no
    plain constant, such as one behind a FakeQuant op, is left alone.
    """
    graph_def = copy.deepcopy(graph.graph_def)
    readers = Counter(name for node in graph_def.node for name in node.input)
    constants = {n.name: n for n in graph_def.node if n.op == "Const" and readers[n.name] == 1}
    for node in graph_def.node:
        if node.op in ("Conv2D", "DepthwiseConv2dNative") and node.input[1] in constants:
            value = constants[node.input[1]].attr["value"].tensor
            kernel = tf.make_ndarray(value)
            inputs = kernel.shape[2] if node.op == "Conv2D" else 1
            windows = kernel.reshape(np.prod(kernel.shape[:2]), inputs, -1)
            rounded = balanced_rounding(windows, largest)
            value.CopyFrom(tf.make_tensor_proto(rounded.reshape(kernel.shape)))
    return dataclasses.replace(graph, graph_def=graph_def)


def balanced_rounding(kernel: np.ndarray, largest: int = _LARGEST) -> np.ndarray:
    """Round a kernel of [window, inputs, outputs]. Each output's largest weight is kept."""
    step = np.abs(kernel).max(axis=(0, 1)).clip(np.finfo(np.float32).tiny) / np.float64(largest)
    exact = kernel / step
    whole = np.rint(exact)
    whole += _corrections(exact - whole)
    # Whole windows take the next corrections, each at the weight that is furthest off.
    errors = exact - whole
    by_window = _corrections(errors.sum(axis=0))
    furthest = (errors * by_window).argmax(axis=0)
    whole += by_window * (np.arange(len(kernel))[:, None, None] == furthest)
    return (whole * step).astype(kernel.dtype)


def _corrections(errors: np.ndarray) -> np.ndarray:
    """1, -1 or 0 for each: the fewest and cheapest that bring each column's sum within a half."""
    excess = np.rint(errors.sum(axis=0))
    rank = (-errors * np.sign(excess)).argsort(axis=0).argsort(axis=0)
    return np.sign(excess) * (rank < np.abs(excess))
