"""Has XLA compile the blocks' arithmetic while a run extracts features or tunes, but not exports.

Between its matrix products, a block passes over its activations some twenty times. XLA joins those
passes, which saves a quarter of a float32 block's time on a CPU. It needs no other dependency, and
is as quick there as OpenVINO.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from estimator_cls.estimator.devices.hardware import cpu_features

__all__ = ["fusible", "fusing_if_faster", "is_fusing"]

_FUSING = contextvars.ContextVar("fusing", default=False)
_Arithmetic = Callable[..., tf.Tensor]


@contextlib.contextmanager
def fusing_if_faster(precision: str) -> Iterator[None]:
    """Fuse what is traced in here, on the devices where that has been measured to gain."""
    on_x86 = "avx2" in cpu_features() and not tf.config.list_logical_devices("GPU")
    before = _FUSING.set(on_x86 and precision == "float32")
    try:
        yield
    finally:
        _FUSING.reset(before)


def is_fusing() -> bool:
    """Whether `fusible` methods are compiled by XLA at this point of a trace."""
    return _FUSING.get() and not tf.executing_eagerly()


def fusible(method: _Arithmetic) -> _Arithmetic:
    """Mark a layer's method, from tensors to a tensor, as one that XLA runs well."""

    @functools.wraps(method)
    def call(layer: keras.Layer, *tensors: tf.Tensor) -> tf.Tensor:
        arithmetic = functools.partial(method, layer)
        if not is_fusing():
            return arithmetic(*tensors)
        return tf.function(arithmetic, autograph=False, jit_compile=True)(*tensors)

    return call
