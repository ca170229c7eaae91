"""What TensorFlow's tracing, sessions, SavedModels and summaries offer only privately."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

__all__ = [
    "COMPILED_APART",
    "OBJECT_GRAPH_KEY",
    "PYTHON_OPS",
    "SKIPPED_BY_GRAPPLER",
    "frozen_graph_def",
    "listed_variable_keys",
    "must_compile",
    "session_callable",
    "unnoticed_by_tf_function",
    "write_event",
]

# The entry of a SavedModel's variables file that describes its Python objects.
OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
# The ops through which a graph calls back into Python.
PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
# Attributes for a `tf.function`. Grappler, TensorFlow's graph optimiser, leaves the functions of
# `tf.data` as they are, and all that they call. The mark has no other effect on a function.
SKIPPED_BY_GRAPPLER = {"_tf_data_function": True}
# These also keep a function from being inlined. The runtime optimises it as it is first run.
COMPILED_APART = {"_noinline": True, **SKIPPED_BY_GRAPPLER}
# Of the variable creator that tf.function installs; strategies and users get 100.
_TF_FUNCTION_PRIORITY = 50


def listed_variable_keys(attribute: str, variables: list[tf.Variable]) -> dict[str, tf.Variable]:
    """Key a module's list of variables as `tf.saved_model.save` does, which takes far longer."""
    return {f"{attribute}/{at}/.ATTRIBUTES/VARIABLE_VALUE": v for at, v in enumerate(variables)}


@contextlib.contextmanager
def unnoticed_by_tf_function() -> Iterator[None]:
    """Hide new variables from `tf.function`, which traces again if it sees even eager ones made."""
    graph = tf.compat.v1.get_default_graph()
    creators = graph._variable_creator_stack
    graph._variable_creator_stack = [c for c in creators if c[0] != _TF_FUNCTION_PRIORITY]
    try:
        yield
    finally:
        graph._variable_creator_stack = creators


def frozen_graph_def(function: tf.types.experimental.ConcreteFunction) -> tf.compat.v1.GraphDef:
    """Return a function's graph with constants for its variables, which converters need."""
    frozen = convert_variables_to_constants_v2(function, aggressive_inlining=True)
    return frozen.graph.as_graph_def()


def must_compile(attributes: Mapping[str, tf.compat.v1.AttrValue]) -> bool:
    """Whether a node's or a function's attributes demand XLA, as `jit_compile=True` does."""
    return "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b


def session_callable(
    session: tf.compat.v1.Session, feed: Sequence[str], fetch: Sequence[str]
) -> Callable[..., list[np.ndarray]]:
    """Make a function that hands its feeds straight to the runtime, as TensorFlow Serving does.

    `Session.run` would first cast them and check their shapes in Python.
    """
    return session._make_callable_from_options(config_pb2.CallableOptions(feed=feed, fetch=fetch))


def write_event(writer: tf.summary.SummaryWriter, event: tf.compat.v1.Event) -> None:
    """Write an event that is no summary, such as the one that tells TensorBoard of a restart."""
    tf.raw_ops.ImportEvent(writer=writer._resource, event=event.SerializeToString())
