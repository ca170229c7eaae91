"""Joins receivers to the prediction function, and writes them as a SavedModel."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from estimator_cls.compat.tf_internals import OBJECT_GRAPH_KEY, listed_variable_keys
from estimator_cls.estimator.checkpoints import tensor_files
from estimator_cls.estimator.contract import Nest
from estimator_cls.estimator.receiver import ServingInputReceiver
from estimator_cls.estimator.runtime import Runtime

__all__ = ["Signatures"]

_GRAPH = "saved_model.pb"
_VARIABLES = "variables/variables"


def _named(outputs: Nest) -> dict[str, tf.Tensor]:
    return dict(outputs) if isinstance(outputs, Mapping) else {"output": outputs}


class Signatures:
    """An export's signatures. All call one trace of the `model_fn`, so each costs little."""

    def __init__(self, runtime: Runtime, receivers: Mapping[str, ServingInputReceiver]) -> None:
        self.receivers = receivers
        self._runtime = runtime
        self._objects_used: set[str] = set()
        self._functions = {name: self._trace(receiver) for name, receiver in receivers.items()}
        read = {id(v): v for function in self._functions.values() for v in function.variables}
        self._variables = list(read.values())
        self._graph_file: bytes | None = None

    def _call(
        self, receiver: ServingInputReceiver, inputs: dict[str, tf.Tensor]
    ) -> dict[str, tf.Tensor]:
        def predict(features: Nest) -> Nest:
            with tf.init_scope():
                graph = self._runtime.predictor(features)
            self._objects_used |= graph.objects_used
            return graph.run(features)

        return _named(receiver.answer(inputs, predict))

    def _trace(self, receiver: ServingInputReceiver) -> tf.types.experimental.ConcreteFunction:
        def signature(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            return self._call(receiver, inputs)

        specs = {
            name: tf.TensorSpec(spec.shape, spec.dtype, name)
            for name, spec in receiver.inputs.items()
        }
        return tf.function(signature, autograph=False).get_concrete_function(**specs)

    def answer(self, name: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """What the trainer answers, from its live variables and without the exported graph."""
        tensors = {key: tf.constant(value) for key, value in inputs.items()}
        outputs = self._call(self.receivers[name], tensors)
        return {key: tensor.numpy() for key, tensor in outputs.items()}

    def save(self, folder: Path) -> None:
        """Write a SavedModel. The graph is serialised once: only the variables ever change.

        Weights are not folded into constants or into each other. That made DINOv2 under a tenth
        faster, and each export would have to serialise and compile them again.
        """
        if self._graph_file is None:
            self._save_whole(folder)
            return
        (folder / _GRAPH).write_bytes(self._graph_file)
        (folder / "variables").mkdir()
        tensors = self._object_graph | listed_variable_keys("weights", self._variables)
        tensor_files.write_tensors(folder / _VARIABLES, tensors)

    def _save_whole(self, folder: Path) -> None:
        # Saving the Keras objects themselves would trace every layer, and would still leave
        # graph mode without their variables. The export gets just what the graph reads.
        root = tf.Module()
        root.weights = list(self._variables)
        objects = [self._runtime.store.objects[name] for name in sorted(self._objects_used)]
        resource = tf.saved_model.experimental.TrackableResource
        root.resources = [item for item in objects if isinstance(item, resource)]
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        with tensor_files.without_wildcards(folder) as plain:
            tf.saved_model.save(root, str(plain), self._functions, options)
        if not root.resources:  # Tables bring files and values of their own.
            self._object_graph = tensor_files.read_tensors(folder / _VARIABLES, OBJECT_GRAPH_KEY)
            self._graph_file = (folder / _GRAPH).read_bytes()
