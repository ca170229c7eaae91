"""Calls a user's own `model_fn`, and checks that it gives what the exports are built from."""

import dataclasses
from collections.abc import Mapping

import tensorflow as tf
from easydict import EasyDict

from estimator_cls.errors import InputError
from estimator_cls.estimator.contract import EstimatorSpec, ModeKeys
from estimator_cls.models.spec import ModelSpec
from estimator_cls.plugins import call_plugin

__all__ = ["own_spec"]


def own_spec(
    images: tf.Tensor, labels: Mapping[str, tf.Tensor] | None, mode: ModeKeys, params: EasyDict
) -> EstimatorSpec:
    """Trace it in one mode. Outside training, the predictions are `logits` and `embedding`."""
    model: ModelSpec = params.model
    reference, stage = model.plugins.model_fn or "", params.get("stage")
    offered = {
        "class_names": list(model.class_names),
        "multi_label": model.task.multi_label,
        "image_size": model.image_size,
        "learning_rate": stage.learning_rate if stage else None,
    }
    spec = call_plugin(
        reference,
        model.plugins.options,
        features={"image": images},
        labels=labels,
        mode=mode,
        params=EasyDict(offered | model.plugins.options),
    )
    if not isinstance(spec, EstimatorSpec) or spec.mode != mode:
        raise InputError(
            f"{reference} must return an EstimatorSpec with the mode that it is given."
        )
    if mode == ModeKeys.TRAIN:
        return spec
    given = spec.predictions if isinstance(spec.predictions, Mapping) else {}
    classes, logits = len(model.class_names), given.get("logits")
    embedding = given.get("embedding", logits)
    if logits is None or tuple(logits.shape[1:]) != (classes,):
        raise InputError(
            f"In {mode.name} mode, {reference} must give predictions={{'logits': ...}}, of shape "
            f"[images, {classes}]. Size the last layer by len(params.class_names)."
        )
    shape = tf.convert_to_tensor(embedding).shape
    if len(shape) != 2 or not shape[1]:
        raise InputError(f"The `embedding` of {reference} is {shape}. Give [images, width].")
    outputs = {"logits": tf.cast(logits, tf.float32), "embedding": tf.cast(embedding, tf.float32)}
    return dataclasses.replace(spec, predictions=outputs)
