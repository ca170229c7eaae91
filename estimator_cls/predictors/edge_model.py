"""A converted file behind a SavedModel's signatures, so that clients need not know."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from estimator_cls.compat.protos import meta_graph_pb2
from estimator_cls.data.images.preprocess import in_photo, preprocess_with_sizes
from estimator_cls.data.images.spec import CONVERSION_SIGNATURE
from estimator_cls.errors import InputError
from estimator_cls.estimator.receiver import DEFAULT_SIGNATURE
from estimator_cls.formats.record import INPUT
from estimator_cls.predictors.exported import EdgePredictor
from estimator_cls.predictors.graph_model import as_serving_error
from estimator_cls.predictors.served_model import ServedModel
from estimator_cls.predictors.status import ServingError, StatusCode, invalid
from estimator_cls.runs.provenance import INIT_SIGNATURE, card_of

__all__ = ["EdgeModel"]

_Specs = Mapping[str, tf.TensorSpec]
_STRINGS = tf.TensorSpec([None], tf.string)
_FEATURE = "image_bytes"


def _signature(inputs: _Specs, outputs: _Specs) -> meta_graph_pb2.SignatureDef:
    def described(specs: _Specs) -> dict[str, meta_graph_pb2.TensorInfo]:
        return {
            name: meta_graph_pb2.TensorInfo(
                name=f"{name}:0",
                dtype=spec.dtype.as_datatype_enum,
                tensor_shape=spec.shape.as_proto(),
            )
            for name, spec in specs.items()
        }

    method = tf.saved_model.PREDICT_METHOD_NAME
    return meta_graph_pb2.SignatureDef(
        inputs=described(inputs), outputs=described(outputs), method_name=method
    )


class EdgeModel(ServedModel):
    """Serves every signature of an export except `inspect`. A failed load is a `ServingError`."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = file = EdgePredictor.open(path)
            self._spec = spec = file.spec
        except InputError as error:
            raise ServingError(StatusCode.DATA_LOSS, str(error)) from error
        self._labels = np.array([name.encode() for name in file.class_names], object)
        self._renamed = file.info.get("output_names", {})
        self._blank = np.zeros((1, spec.height, spec.width, 3), np.float32)
        preprocess_with_sizes([], spec)  # Or the first request would trace it.
        answers = {
            name: tf.TensorSpec([None, *rows.shape[1:]], rows.dtype)
            for name, rows in self._answers(self._blank).items()
        }
        named = {self._renamed.get(name, name): output for name, output in answers.items()}
        scores = answers["probabilities"]
        ranked = {"classes": tf.TensorSpec(scores.shape, tf.string), "scores": scores}
        signatures = {
            DEFAULT_SIGNATURE: _signature({file.info.get("input_name", _FEATURE): _STRINGS}, named),
            "pixels": _signature({INPUT: tf.TensorSpec([None, *self._blank.shape[1:]])}, answers),
            "classify": _signature({"inputs": _STRINGS}, ranked),
        }
        if any(spec.conversion):
            unused = {"unused": tf.TensorSpec([None])}
            signatures[CONVERSION_SIGNATURE] = _signature(unused, {"settings": _STRINGS})
        meta_graph = meta_graph_pb2.MetaGraphDef(signature_def=signatures)
        meta_graph.signature_def[INIT_SIGNATURE].method_name = card_of(file.description)
        super().__init__(meta_graph, file.info, file.class_names)

    def _answers(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        # A runtime takes no empty batch, and a server must.
        answers = self._file.decide(pixels if len(pixels) else self._blank)
        answers["class_names"] = self._labels[answers["class_ids"]]
        return {name: rows[: len(pixels)] for name, rows in answers.items()}

    def _run(
        self, signature: str, inputs: Mapping[str, np.ndarray], outputs: Sequence[str]
    ) -> dict[str, np.ndarray]:
        ((name, given),) = inputs.items()
        wanted = self.signatures[signature].inputs[name]
        if given.dtype != tf.as_dtype(wanted.dtype).as_numpy_dtype:
            raise invalid(f"{name} is {given.dtype}, and must be {tf.as_dtype(wanted.dtype).name}")
        if not tf.TensorShape(wanted.tensor_shape).is_compatible_with(given.shape):
            raise invalid("A converted model takes no other shape")
        if signature == CONVERSION_SIGNATURE:
            settings = json.dumps(self._spec.conversion._asdict()).encode()
            return {"settings": np.full(len(given), settings, object)}
        with as_serving_error():
            if signature == "classify":
                schema = {_FEATURE: tf.io.FixedLenFeature([], tf.string)}
                given = tf.io.parse_example(given, schema)[_FEATURE]
            photos = {} if signature == "pixels" else preprocess_with_sizes(given, self._spec)
        answers = self._answers(np.asarray(photos.get("image", given)))
        if photos and "peak" in answers:
            answers["peak"] = np.asarray(in_photo(answers["peak"], photos["size"], self._spec))
        if signature == "classify":
            scores = answers["probabilities"]
            answers = {"classes": np.tile(self._labels, (len(scores), 1)), "scores": scores}
        elif signature == DEFAULT_SIGNATURE:
            answers = {self._renamed.get(key, key): rows for key, rows in answers.items()}
        return {output: answers[output] for output in outputs}
