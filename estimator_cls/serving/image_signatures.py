"""The classifier's signatures."""

import functools
import io
import json
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import tensorflow as tf
from PIL import Image

from estimator_cls.config import ExportConfig
from estimator_cls.data.images.pictures import pattern
from estimator_cls.data.images.preprocess import answer_each_file, preprocess_request
from estimator_cls.data.images.spec import CONVERSION_SIGNATURE, ImageSpec
from estimator_cls.estimator.contract import Nest
from estimator_cls.estimator.receiver import ServingInputReceiver
from estimator_cls.serving.example_api import image_example

__all__ = ["image_receivers"]

_Tensors = dict[str, tf.Tensor]
_STRINGS = tf.TensorSpec([None], tf.string)
_FEATURE = "image_bytes"
_INSPECTED = ("embedding", "logits", "class_maps", "heat_map")
# With a larger input, a whole request's activations might not fit in memory.
_MOST_BATCHED_PIXELS = 400 * 400


@dataclass(frozen=True, kw_only=True)
class _FileReceiver(ServingInputReceiver):
    """A signature that takes image files. Its `features_fn` gives those, and not yet pixels."""

    spec: ImageSpec
    one_by_one: bool

    def answer(self, inputs: _Tensors, predict: Callable[[Nest], Nest]) -> Nest:
        def outputs(images: tf.Tensor) -> _Tensors:
            return cast(_Tensors, self.outputs_fn(predict({"image": images})))

        files = self.features_fn(inputs)
        if self.one_by_one:
            return answer_each_file(files, self.spec, outputs)
        return outputs(preprocess_request(files, self.spec))


def _encoded(pixels: np.ndarray, kind: str) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind)
    return buffer.getvalue()


def image_receivers(
    spec: ImageSpec,
    class_names: Sequence[str],
    config: ExportConfig,
    real_files: Iterable[bytes],
    has_peak: bool = False,
) -> dict[str, ServingInputReceiver]:
    """Make the signatures. `real_files` are for checking the export. It stores none of them."""
    files = [_encoded(pattern(48, 64), "JPEG"), _encoded(pattern(56, 40), "PNG")]
    real = list(real_files)

    one_by_one = has_peak or spec.height * spec.width > _MOST_BATCHED_PIXELS
    file_receiver = functools.partial(_FileReceiver, spec=spec, one_by_one=one_by_one)

    def from_examples(inputs: _Tensors) -> tf.Tensor:
        schema = {_FEATURE: tf.io.FixedLenFeature([], tf.string)}
        return tf.io.parse_example(inputs["inputs"], schema)[_FEATURE]

    def answers(names: Mapping[str, str], *extras: str) -> Callable[[_Tensors], _Tensors]:
        keys = (*config.output_names, "predicted", "unknown", "novelty", "peak", *extras)
        return lambda results: {names.get(key, key): results[key] for key in keys if key in results}

    def classes_and_scores(results: _Tensors) -> _Tensors:
        scores = results["probabilities"]
        classes = tf.tile(tf.constant([list(class_names)]), [tf.shape(scores)[0], 1])
        return {"classes": classes, "scores": scores}

    def settings(results: _Tensors) -> _Tensors:
        rows = tf.shape(results["probabilities"])[:1]
        return {"settings": tf.fill(rows, json.dumps(spec.conversion._asdict()))}

    # A server gives its clients no file of an export, and takes no request without an input.
    conversion = ServingInputReceiver(
        {"unused": tf.TensorSpec([None])},
        lambda inputs: {"image": tf.zeros([tf.size(inputs["unused"]), spec.height, spec.width, 3])},
        settings,
    )
    return {
        **({CONVERSION_SIGNATURE: conversion} if any(spec.conversion) else {}),
        "serving_default": file_receiver(
            {config.input_name: _STRINGS},
            operator.itemgetter(config.input_name),
            answers(config.output_names),
            sample_inputs={config.input_name: files},
            check_inputs={config.input_name: real} if real else None,
        ),
        "pixels": ServingInputReceiver(
            {"image": tf.TensorSpec([None, spec.height, spec.width, 3])},
            outputs_fn=answers({}),
            sample_inputs={"image": [pattern(spec.height, spec.width)]},
        ),
        "classify": file_receiver(
            {"inputs": _STRINGS},
            from_examples,
            classes_and_scores,
            sample_inputs={"inputs": [image_example(files[0]).SerializeToString()]},
        ),
        "inspect": file_receiver(
            {_FEATURE: _STRINGS},
            operator.itemgetter(_FEATURE),
            answers({}, *_INSPECTED),
            sample_inputs={_FEATURE: files[:1]},
        ),
    }
