"""What TFLite's converter has no public setting for: a float head, 8-bit kernels, and more."""

import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow.lite.python.convert import mlir_quantize
from tensorflow.lite.python.schema_py_generated import (
    BufferT,
    BuiltinOperator,
    MetadataT,
    Model,
    QuantizationParametersT,
    TensorType,
)
from tensorflow.lite.tools.flatbuffer_utils import (
    convert_bytearray_to_object,
    convert_object_to_bytearray,
)

__all__ = ["convert_with_float_head", "finished", "with_int8_kernels"]

# The first version of DEQUANTIZE that takes a scale for each channel.
_PER_CHANNEL_VERSION = 5
# Their second input is a kernel whose first axis is the output channels.
_HEAVY_OPERATORS = (BuiltinOperator.CONV_2D, BuiltinOperator.FULLY_CONNECTED)


def convert_with_float_head(converter: tf.lite.TFLiteConverter) -> bytes:
    """Quantise up to the pooling. In int8, close logits would tie, and small scores vanish."""
    converter._experimental_calibrate_only = True
    calibrated = converter.convert()
    graph = Model.GetRootAs(calibrated).Subgraphs(0)
    last_first = reversed(range(graph.OperatorsLength()))
    outputs = (graph.Tensors(graph.Operators(at).Outputs(0)) for at in last_first)
    head = [t.Name().decode() for t in itertools.takewhile(lambda t: t.ShapeLength() <= 2, outputs)]
    return bytes(mlir_quantize(calibrated, denylisted_nodes=head))


def with_int8_kernels(float16_model: bytes) -> bytes:
    """Store the large kernels of a float16 model in 8 bits. Its arithmetic stays float32.

    The converter's own 8-bit kernels always come with 8-bit activations.
    """
    model = convert_bytearray_to_object(bytearray(float16_model))
    (graph,) = model.subgraphs
    makers = {operator.outputs[0]: operator for operator in graph.operators}
    for operator in graph.operators:
        if model.operatorCodes[operator.opcodeIndex].builtinCode not in _HEAVY_OPERATORS:
            continue
        maker = makers.get(operator.inputs[1])
        if maker is None or (kernel := graph.tensors[maker.inputs[0]]).type != TensorType.FLOAT16:
            continue
        buffer = model.buffers[kernel.buffer]
        by_channel = buffer.data.view(np.float16).astype(np.float32).reshape(kernel.shape[0], -1)
        scales = np.abs(by_channel).max(axis=1).clip(np.finfo(np.float16).tiny) / 127
        stored = type(buffer)()  # Tensors with equal values may share the old one.
        stored.data = np.rint(by_channel / scales[:, None]).astype(np.int8).view(np.uint8).ravel()
        kernel.type, kernel.buffer = TensorType.INT8, len(model.buffers)
        kernel.quantization = QuantizationParametersT()
        kernel.quantization.scale = scales
        kernel.quantization.zeroPoint = np.zeros(len(scales), np.int64)
        model.buffers.append(stored)
        model.operatorCodes[maker.opcodeIndex].version = _PER_CHANNEL_VERSION
    used = {each.buffer for each in (*graph.tensors, *(model.metadata or ()))}
    for number in set(range(len(model.buffers))) - used:
        model.buffers[number].data = None
    return bytes(convert_object_to_bytearray(model))


def finished(content: bytes, outputs: Sequence[str], record_name: str, record: bytes) -> bytes:
    """Put a model's outputs in this order, for callers that go by position, and add a record."""
    model = convert_bytearray_to_object(bytearray(content))
    (graph,), (signature,) = model.subgraphs, model.signatureDefs
    signature.outputs.sort(key=lambda output: outputs.index(output.name.decode()))
    graph.outputs = [output.tensorIndex for output in signature.outputs]
    buffer, entry = BufferT(), MetadataT()
    buffer.data = np.frombuffer(record, np.uint8)
    entry.name, entry.buffer = record_name, len(model.buffers)
    model.buffers.append(buffer)
    model.metadata = [*(model.metadata or ()), entry]
    return bytes(convert_object_to_bytearray(model))
