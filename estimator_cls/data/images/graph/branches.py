"""A choice between large branches that costs little until one of them is run."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import tensorflow as tf

from estimator_cls.compat.tf_internals import SKIPPED_BY_GRAPPLER

__all__ = ["branch", "run_branch"]

Branch: TypeAlias = tf.types.experimental.PolymorphicFunction


@functools.lru_cache(maxsize=64)
def branch(function: Callable[..., tf.Tensor], *settings: Hashable) -> Branch:
    """Make `function(*tensors, *settings)` a branch, which is traced once for these settings."""

    def with_settings(*tensors: tf.Tensor) -> tf.Tensor:
        return function(*tensors, *settings)

    with_settings.__name__ = function.__name__.lstrip("_")  # For the graph and its errors.
    return tf.function(with_settings, autograph=False, experimental_attributes=SKIPPED_BY_GRAPPLER)


def run_branch(index: tf.Tensor, branches: Sequence[Branch], *tensors: tf.Tensor) -> tf.Tensor:
    """Call `branches[index](*tensors)`, which returns uint8 [height, width, 3] pixels.

    `tf.switch_case` would have the runtime inline every branch and optimise its thousand small
    ops, for a second, in each signature and each dataset. They gain nothing from that. Here the
    branches stay functions, and run as they were traced, on the device of the choice.
    """
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
    (image,) = tf.raw_ops.Case(
        branch_index=index,
        input=list(tensors),
        Tout=[tf.uint8],
        branches=[function.get_concrete_function(*specs) for function in branches],
        output_shapes=[[None, None, 3]],
    )
    return image
