"""TensorFlow's protocol buffers. They are the server's wire format, but few have a public name."""

from tensorflow.core.example import example_pb2
from tensorflow.core.framework import function_pb2, node_def_pb2, tensor_pb2, types_pb2
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

__all__ = [
    "example_pb2",
    "function_pb2",
    "meta_graph_pb2",
    "node_def_pb2",
    "saved_model_pb2",
    "tensor_pb2",
    "types_pb2",
]
