"""The classifier's `model_fn`, which every recipe runs."""

from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
import tensorflow as tf
from easydict import EasyDict

from estimator_cls.estimator.contract import EstimatorSpec, GatheredMetric, ModeKeys
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.metrics.registry import (
    METRICS,
    class_metrics,
    decision_metrics,
    measure,
    tracked_metrics,
)
from estimator_cls.metrics.scores import Scores
from estimator_cls.models import parts
from estimator_cls.models.decisions import NO_OBJECT
from estimator_cls.models.objectives import objective
from estimator_cls.models.own_model_fn import own_spec
from estimator_cls.models.spec import HeadStage, ModelSpec, RidgeStage, TuneStage
from estimator_cls.models.train_mode import fit_head, score_solved_head, tune

__all__ = ["model_fn", "validation_metrics"]

# Beyond this, a curve for each figure of each class would slow every evaluation.
_MOST_TRACKED_CLASSES = 100
_TRAINING: dict[type, Callable[..., EstimatorSpec]] = {
    HeadStage: fit_head,
    RidgeStage: score_solved_head,
    TuneStage: tune,
}


def validation_metrics(
    model: ModelSpec, rule: DecisionRule, logits: np.ndarray, targets: np.ndarray
) -> dict[str, float]:
    """Compute the metrics that an evaluation logs, and that an export records."""
    scores = Scores(rule.probabilities(logits), targets, rule, model.ap_method)
    names = {*tracked_metrics(model.multi_label), model.monitor} & METRICS.keys()
    by_class = class_metrics(scores, model.class_names)
    if len(model.class_names) > _MOST_TRACKED_CLASSES:
        by_class = {name: value for name, value in by_class.items() if name == model.monitor}
    found = measure(scores, sorted(names)) | decision_metrics(scores) | by_class
    # Without an image to go by, as when nothing was flagged, the figure is the worst.
    return {model.monitor: 0.0} | found if model.monitor == "positive_precision" else found


def _padded(rows: tf.Tensor) -> tf.Tensor:
    padding = [[0, tf.maximum(1 - tf.shape(rows)[0], 0)]] + [[0, 0]] * (rows.shape.rank - 1)
    return tf.ensure_shape(tf.pad(rows, padding), [None, *rows.shape[1:]])


def model_fn(
    features: Mapping[str, tf.Tensor],
    labels: Mapping[str, tf.Tensor],
    mode: ModeKeys,
    params: EasyDict,
) -> EstimatorSpec:
    """Trace the classifier in one mode.

    `features` has `image`, the pixels, or `activations`, the cached output of the stage's frozen
    blocks. `labels` has 0/1 `targets` and each example's `weights`. In EVAL it may have the
    numbers of their `objects` and, if the head has learnt from them, the `held_out_logits` to
    score. A student's has the `teacher`'s targets. `params.model` is a `ModelSpec`.
    While training, `params.stage` is a `HeadStage` or a `TuneStage`, and
    `params.fresh` says that there is no checkpoint yet. Any `params.layers` are predicted too, as
    `layer/<name>`. A quantisation-aware run's EVAL simulates int8. A user's `plugins.model_fn`
    takes the classifier's place.
    """
    model: ModelSpec = params.model
    stage, own = params.get("stage"), None
    inputs = features["activations" if (cached := "activations" in features) else "image"]
    if not model.plugins.model_fn:
        classifier = parts.get_classifier(model, fresh := params.get("fresh", False))
        averages = parts.get_averages(model, fresh)
        start = classifier.frozen_depth(stage) if cached else 0
        parts.get_novelty(model)
    decisions = parts.get_decisions(model)
    if mode == ModeKeys.TRAIN:
        if model.plugins.model_fn:
            return own_spec(inputs, labels, mode, params)
        return _TRAINING[type(stage)](inputs, start, labels, model, stage)

    # oneDNN's convolutions refuse an empty batch, which a client or a replica may bring.
    count = tf.shape(inputs)[0]
    if model.plugins.model_fn:
        own = own_spec(
            _padded(inputs), labels and tf.nest.map_structure(_padded, labels), mode, params
        )
        outputs = cast(dict[str, tf.Tensor], own.predictions)
    else:
        int8 = parts.get_simulation(model) if mode == ModeKeys.EVAL else None
        layers = params.get("layers", ())
        with parts.as_exported(averages, int8), classifier.recording(layers) as inner:
            top = classifier.run(_padded(inputs), start, classifier.full_depth)
            outputs = classifier.head.outputs(top)
        outputs |= {f"layer/{name}": tensor for name, tensor in inner.items()}
    novelty = parts.get_novelty(model, outputs["embedding"].shape[1])
    predictions = {name: tensor[:count] for name, tensor in outputs.items()}
    if mode == ModeKeys.EVAL and "held_out_logits" in labels:
        predictions["logits"] = labels["held_out_logits"]
    predictions |= decisions.answers(predictions["logits"])
    predictions["class_names"] = tf.gather(list(model.class_names), predictions["class_ids"])
    if mode == ModeKeys.PREDICT:
        predictions |= novelty.answers(predictions["embedding"]) if novelty else {}
        return EstimatorSpec(mode, predictions)

    def fit(
        logits: np.ndarray, targets: np.ndarray, objects: np.ndarray, *embeddings: np.ndarray
    ) -> None:
        if isinstance(stage, TuneStage):  # What was fitted on the frozen features is out of date.
            decisions.keep_training_answers(logits[:0], targets[:0], objects[:0])
            if novelty:
                novelty.fit(embeddings[0], targets)
        decisions.fit(logits, targets, objects)

    def tracked(logits: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        return validation_metrics(model, decisions.rule(), logits, targets)  # As just fitted.

    pair = [predictions["logits"], labels["targets"]]
    objects = labels["objects"] if "objects" in labels else tf.fill([count], float(NO_OBJECT))
    embedded = [predictions["embedding"]] if novelty and isinstance(stage, TuneStage) else []
    if own:
        losses, metrics = own.loss, dict(own.eval_metric_ops)
    else:
        losses, metrics = objective(pair[0], pair[1], mode, model.plugins, model.multi_label)
    return EstimatorSpec(
        mode,
        predictions,
        tf.reduce_mean(losses),
        eval_metric_ops={**metrics, "accuracy": GatheredMetric(tracked, pair)},
        evaluation_fit=GatheredMetric(fit, [*pair, objects, *embedded]),
    )
