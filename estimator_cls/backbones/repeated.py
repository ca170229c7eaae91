"""Lets a network's repeated blocks share one traced function.

Tracing, saving and compiling a graph take time for each op, and a server compiles each signature
anew. With one function for twelve blocks, that work is done for one block.
"""

import functools
from collections.abc import Sequence

import keras
import tensorflow as tf

from estimator_cls.backbones.fusing import is_fusing
from estimator_cls.compat.keras_internals import replace_call
from estimator_cls.compat.tf_internals import COMPILED_APART

__all__ = ["sharing_one_trace"]


def sharing_one_trace(blocks: Sequence[keras.Layer]) -> list[keras.Layer]:
    """Have layers that differ only in the values of their weights call one function, and list them.

    A layer that is learning keeps its own ops, so that a step computes only the gradients it uses,
    unless XLA would then have to compile each layer anew.
    """
    first = blocks[0]
    arithmetic = type(first).call

    # The last two are arguments so that each of their values gets its own trace.
    @tf.function(autograph=False, experimental_attributes=COMPILED_APART)
    def block(
        inputs: tf.Tensor, weights: list[tf.Tensor], precision: str, fused: bool
    ) -> tf.Tensor:
        with keras.StatelessScope(zip(first.weights, weights, strict=True)):
            return arithmetic(first, inputs)

    def call(layer: keras.Layer, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if tf.executing_eagerly() or (training and not is_fusing()):
            return arithmetic(layer, inputs, training)
        weights = [tf.convert_to_tensor(variable.value) for variable in layer.weights]
        return block(inputs, weights, layer.compute_dtype, is_fusing())

    for layer in blocks:
        replace_call(layer, functools.partial(call, layer))
    return list(blocks)
