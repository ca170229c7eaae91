"""A frozen graph as a TFLite flatbuffer."""

from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

from estimator_cls.compat.tflite import convert_with_float_head, with_first_output
from estimator_cls.formats.frozen_graph import FrozenGraph
from estimator_cls.runs.edge_files import OUTPUT

__all__ = ["to_tflite"]


def to_tflite(
    graph: FrozenGraph, quantize: str | None, calibration: Callable[[], Iterable[np.ndarray]]
) -> bytes:
    """Convert a graph, whose input and output stay float32. `calibration` gives pixels."""
    # With an owner for the function, the file gets a signature that names its input and output.
    converter = tf.lite.TFLiteConverter.from_concrete_functions([graph.function()], tf.Module())
    if quantize:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if quantize == "float16":
        converter.target_spec.supported_types = [tf.float16]
    elif quantize == "int8" and not graph.has_ranges:
        converter.representative_dataset = lambda: ([batch] for batch in calibration())
        return with_first_output(convert_with_float_head(converter), OUTPUT)
    return with_first_output(converter.convert(), OUTPUT)
