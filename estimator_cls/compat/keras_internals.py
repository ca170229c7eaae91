"""Walks and patches of Keras's layers and optimizers, for which it has no public way."""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.ops.node import Node

__all__ = [
    "FusedAdam",
    "intercepted",
    "last_call",
    "layer_calls",
    "numbering_layers_afresh",
    "own_variables",
    "replace_call",
    "scale_rates",
    "skip_gradient_sum",
    "sublayers",
]

# Enough for each block's rate on each of a host's devices.
_SHARED_TENSORS = 256


def sublayers(*layers: keras.Layer) -> list[keras.Layer]:
    """List the layers and all that they hold. Only a `Model` has public `layers`, one deep."""
    return [inner for layer in layers for inner in layer._flatten_layers()]


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """List a layer's variables without its sublayers', in the order that a Keras file has."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def last_call(operation: keras.Operation) -> Node:
    """Return an operation's latest call, which has its `input_tensors` and `outputs`."""
    return operation._inbound_nodes[-1]


def layer_calls(model: keras.Layer) -> list[Node] | None:
    """List a functional model's calls from input to output. None for any other layer."""
    if not hasattr(model, "_nodes_by_depth"):
        return None
    return [n for _, level in sorted(model._nodes_by_depth.items(), reverse=True) for n in level]


@contextlib.contextmanager
def numbering_layers_afresh() -> Iterator[None]:
    """Number unnamed layers from the start, so that their names do not depend on the process.

    Prefixes and warm starts go by name. `clear_session` would also reset the user's own state.
    """
    before = global_state.get_global_attribute("object_name_uids")
    global_state.set_global_attribute("object_name_uids", defaultdict(int))
    try:
        yield
    finally:
        global_state.set_global_attribute("object_name_uids", before)


def replace_call(layer: keras.Layer, call: Callable[..., tf.Tensor]) -> None:
    """Give a layer other arithmetic. A new layer would lose its place and its variables' names."""
    vars(layer)["call"] = call


@contextlib.contextmanager
def intercepted(layer: keras.Layer, wrapper: Callable[..., tf.Tensor]) -> Iterator[None]:
    """While this lasts, the layer runs `wrapper(its call, *arguments)`, in this thread alone."""
    if "_interception" not in vars(layer):
        # Each replica traces in its own thread, and they take turns in the middle of a call.
        plain, local = layer.call, threading.local()
        replace_call(layer, lambda *args, **kwargs: getattr(local, "call", plain)(*args, **kwargs))
        vars(layer)["_interception"] = local, plain
    local, plain = vars(layer)["_interception"]
    before = getattr(local, "call", plain)
    local.call = functools.partial(wrapper, before)
    try:
        yield
    finally:
        local.call = before


def scale_rates(
    optimizer: keras.Optimizer, factors: Sequence[tuple[keras.Variable, float]], decay: float
) -> None:
    """Multiply each variable's rate by its factor, and decay kernels at that rate.

    Keras has one rate for all variables, and its own weight decay would ignore the factors.
    """
    factor_by_id = {id(variable): factor for variable, factor in factors}
    update = optimizer.update_step

    @functools.lru_cache(maxsize=_SHARED_TENSORS)
    def rate_and_share_kept(learning_rate: Any, factor: float) -> tuple[tf.Tensor, tf.Tensor]:
        rate = learning_rate.deref() * factor
        return rate, 1 - rate * decay

    def update_step(gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        original = optimizer._trainable_variables[optimizer._get_variable_index(variable)]
        reference = tf.convert_to_tensor(learning_rate).ref()
        rate, share_kept = rate_and_share_kept(reference, factor_by_id[id(original)])
        if decay and len(variable.shape) > 1:
            optimizer.assign(variable, variable * share_kept)
        update(gradient, variable, rate)

    vars(optimizer)["update_step"] = update_step


class FusedAdam(keras.optimizers.Adam):
    """Keras's Adam, with one op for each variable's update in place of about thirty.

    Keras leaves the fusing to XLA. Without that, a GPU launches a kernel for each op, and a CPU
    passes over the variable for each.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments, name="adam")
        self._scalars = functools.lru_cache(maxsize=_SHARED_TENSORS)(self._scalars_at)

    def _scalars_at(self, learning_rate: Any, dtype: tf.DType) -> dict[str, tf.Tensor]:
        step = tf.cast(self.iterations + 1, dtype)
        beta_1, beta_2 = tf.constant(self.beta_1, dtype), tf.constant(self.beta_2, dtype)
        return {
            "lr": tf.cast(learning_rate.deref(), dtype),
            "beta1": beta_1,
            "beta2": beta_2,
            "beta1_power": beta_1**step,
            "beta2_power": beta_2**step,
            "epsilon": tf.constant(self.epsilon, dtype),
        }

    def update_step(
        self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor
    ) -> None:
        """Update a variable and its two moments. Variables of one rate share the scalars."""
        position = self._get_variable_index(variable)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[position].value.handle,
            v=self._velocities[position].value.handle,
            grad=tf.cast(tf.convert_to_tensor(gradient), variable.dtype),
            **self._scalars(tf.convert_to_tensor(learning_rate).ref(), variable.dtype),
        )


def skip_gradient_sum(optimizer: keras.Optimizer) -> None:
    """Stop an optimizer from summing gradients over replicas, which it does after clipping them."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    vars(inner)["_all_reduce_sum_gradients"] = lambda pairs: pairs
