"""A choice between large branches that costs little until one of them is run."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from estimator_cls.compat.tf_internals import SKIPPED_BY_GRAPPLER

__all__ = ["run_branch"]


def run_branch(
    index: tf.Tensor, branches: Sequence[Callable[..., tf.Tensor]], *inputs: tf.Tensor
) -> tf.Tensor:
    """Call `branches[index](*inputs)`, which returns uint8 [height, width, 3] pixels.

    `tf.switch_case` would have the runtime inline every branch and optimise its thousand small
    ops, for a second, in each signature and each dataset. They gain nothing from that. Here the
    branches stay functions, and run as they were traced, on the device of the choice.
    """
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
    functions = [
        tf.function(
            branch, autograph=False, experimental_attributes=SKIPPED_BY_GRAPPLER
        ).get_concrete_function(*specs)
        for branch in branches
    ]
    (image,) = tf.raw_ops.Case(
        branch_index=index,
        input=list(inputs),
        Tout=[tf.uint8],
        branches=functions,
        output_shapes=[[None, None, 3]],
    )
    return image
