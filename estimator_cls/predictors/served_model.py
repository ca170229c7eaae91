"""What the server needs of a model: signatures by name, and a way to run them."""

import abc
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from estimator_cls.compat.protos import meta_graph_pb2
from estimator_cls.estimator.receiver import DEFAULT_SIGNATURE
from estimator_cls.predictors.status import ServingError, invalid
from estimator_cls.runs.manifest import ModelInfo
from estimator_cls.runs.provenance import INIT_SIGNATURE

__all__ = ["ServedModel", "callable_signatures"]

_TRAIN_SIGNATURE = "__saved_model_train_op"


def callable_signatures(
    meta_graph: meta_graph_pb2.MetaGraphDef,
) -> dict[str, meta_graph_pb2.SignatureDef]:
    """Return the signatures that clients call, without the loader's own entries."""
    return {
        name: meta_graph.signature_def[name]
        for name in sorted(meta_graph.signature_def)
        if name not in (INIT_SIGNATURE, _TRAIN_SIGNATURE)
    }


class ServedModel(abc.ABC):
    """One loaded version. `run` is safe to call from many threads, and fails with `ServingError`.

    `info` is from its manifest. If `train` made it, each row is an image that is answered alone.
    """

    def __init__(
        self, meta_graph: meta_graph_pb2.MetaGraphDef, info: ModelInfo, class_names: Sequence[str]
    ) -> None:
        self.class_names = class_names
        self.meta_graph, self.info, self.is_classifier = meta_graph, info, "preprocessing" in info
        self.signatures = callable_signatures(meta_graph)

    def signature(self, name: str) -> meta_graph_pb2.SignatureDef:
        """Look a signature up; an empty name means the default one."""
        name = name or DEFAULT_SIGNATURE
        if name not in self.signatures:
            raise invalid(
                f'Serving signature name: "{name}" not found in signature def. '
                f"The export has: {', '.join(self.signatures)}"
            )
        return self.signatures[name]

    def run(
        self, signature: str, inputs: Mapping[str, np.ndarray], outputs: Sequence[str] = ()
    ) -> dict[str, np.ndarray]:
        """Run a signature, for all its outputs or the named ones. Strings come back as bytes."""
        definition, signature = self.signature(signature), signature or DEFAULT_SIGNATURE
        defaults = {name: tf.make_ndarray(value) for name, value in definition.defaults.items()}
        feeds = {**defaults, **inputs}
        if set(feeds) != set(definition.inputs):
            raise invalid(
                f"signature {signature} takes the inputs "
                f"{sorted(definition.inputs)}, but was given {sorted(inputs)}"
            )
        if unknown := sorted(set(outputs) - set(definition.outputs)):
            raise invalid(f"output tensor alias not found in signature: {', '.join(unknown)}")
        arrays = {name: _feedable(feeds[name]) for name in sorted(feeds)}
        try:
            return self._run(signature, arrays, sorted(outputs or definition.outputs))
        except ServingError as error:
            # Only now, since TensorFlow Serving lets any shape through that the graph takes.
            for name, array in arrays.items():
                wanted = tf.TensorShape(definition.inputs[name].tensor_shape)
                if not wanted.is_compatible_with(array.shape):
                    shape = [-1 if size is None else size for size in wanted]
                    raise invalid(
                        f"{name} has the shape {list(array.shape)}, and the signature takes "
                        f"{shape}, where -1 is any size. ({error})"
                    ) from error
            raise

    @abc.abstractmethod
    def _run(
        self, signature: str, inputs: Mapping[str, np.ndarray], outputs: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Run a request whose names have been checked."""


def _feedable(value: np.ndarray) -> np.ndarray:
    array = np.asarray(value, order="C")
    return array.astype(object) if array.dtype.kind in "SU" else array
