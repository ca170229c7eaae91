"""Keeps a GPU's float32 answers equal to those of a server's CPU."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

__all__ = ["without_tf32"]


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Compute float32 in full while this lasts.

    By default, recent NVIDIA GPUs round a matrix product's operands to TF32's 10 bits, which
    moves a network's answers by more than an export's tolerance.
    """
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)
