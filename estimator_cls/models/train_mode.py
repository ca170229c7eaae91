"""The `model_fn`'s TRAIN mode, for each kind of stage."""

import contextlib
import math
from collections.abc import Mapping

import keras
import tensorflow as tf

from estimator_cls.errors import InputError
from estimator_cls.estimator.contract import EstimatorSpec, ModeKeys
from estimator_cls.estimator.store import get_global_step, get_or_create, get_stage_steps
from estimator_cls.models.averages import average_decay
from estimator_cls.models.classifier import Classifier
from estimator_cls.models.distillation import distillation_losses
from estimator_cls.models.heads import AuxiliaryHead
from estimator_cls.models.objectives import objective, smoothed
from estimator_cls.models.optimizers import build_optimizer, l2_coefficient
from estimator_cls.models.parts import get_averages, get_classifier, get_simulation
from estimator_cls.models.schedules import HeadSchedule, TuneSchedule
from estimator_cls.models.spec import HeadStage, ModelSpec, TuneStage

__all__ = ["auxiliary_layer", "fit_head", "tune"]

_Labels = Mapping[str, tf.Tensor]


def _loss(
    logits: tf.Tensor, labels: _Labels, model: ModelSpec, smoothing: float
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """Trace the batch's weighted mean loss, and the means of the objective's own metrics."""
    targets = smoothed(labels["targets"], smoothing, model.task)
    losses, metrics = objective(logits, targets, ModeKeys.TRAIN, model.plugins, model.task)
    means = {
        k: tf.reduce_mean(tf.cast(v, tf.float32)) for k, v in metrics.items() if tf.is_tensor(v)
    }
    return tf.reduce_mean(losses * labels["weights"]), means


def fit_head(
    inputs: tf.Tensor, start: int, labels: _Labels, model: ModelSpec, stage: HeadStage
) -> EstimatorSpec:
    """Trace a step of logistic regression. `inputs` are the activations at depth `start`."""
    classifier, averages = get_classifier(model), get_averages(model)
    head = classifier.head
    schedule = HeadSchedule(stage.learning_rate, get_stage_steps() or 1, stage.penalties)
    optimizer = get_or_create(
        "head_optimizer", lambda: keras.optimizers.Adam(schedule, beta_2=0.99)
    )
    step = optimizer.iterations
    logits = head(classifier.run(inputs, start, classifier.full_depth), training=True)
    loss, metrics = _loss(logits, labels, model, stage.label_smoothing)
    # Weighed against the summed loss, as in a logistic regression: more data outweighs it.
    terms = stage.train_count * model.task.decisions(len(model.class_names))
    penalty = schedule.penalty(step) / (terms * head.maps) * tf.nn.l2_loss(head.kernel)
    return EstimatorSpec(
        ModeKeys.TRAIN,
        loss=loss + penalty,
        optimizer=optimizer,
        trainable_variables=[head.kernel, head.bias],
        training_metrics={
            **metrics,
            "classification_loss": loss,
            "regularization_loss": penalty,
            "learning_rate": schedule(step),
            "penalty": schedule.penalty(step),
        },
        # An average over several penalties' solutions would be none of them.
        after_update=averages.reset if averages else None,
    )


def auxiliary_layer(classifier: Classifier, name: str | None) -> str | None:
    """Find the layer that gets the auxiliary head. It must lie in a block that is tuned."""
    depth = classifier.tuned_depth
    if name == "auto":
        usual = classifier.network.auxiliary_layer
        block = depth + 2 * (classifier.full_depth - 1 - depth) // 3
        trained = usual and classifier.depth_of_layer(usual) >= depth
        name = usual if trained else classifier.output_layer(max(block, 0))
    if name is not None and classifier.depth_of_layer(name) < depth:
        raise InputError(
            f"model.auxiliary_layer {name} is frozen, so its head would teach the network nothing. "
            "Choose a later layer, or --trainable all."
        )
    return name


def tune(
    inputs: tf.Tensor, start: int, labels: _Labels, model: ModelSpec, stage: TuneStage
) -> EstimatorSpec:
    """Trace a step of fine-tuning. `inputs` are the activations at depth `start`."""
    classifier, averages = get_classifier(model), get_averages(model)
    depth, top = classifier.tuned_depth, classifier.full_depth
    factors = [
        (v, 1.0 if at == top else stage.backbone_rate_factor * stage.layer_decay ** (top - 1 - at))
        for v, at in classifier.unfreeze(depth, model.tuned_prefixes, stage.trains_batch_norm)
    ]

    tapped = auxiliary_layer(classifier, model.settings.auxiliary_layer)
    int8 = get_simulation(model)
    with (
        int8.learning(get_global_step(), stage.quant_delay) if int8 else contextlib.nullcontext(),
        classifier.computing_in(stage.precision),
        classifier.recording([tapped] if tapped else []) as inner,
    ):
        features = classifier.run(inputs, start, top, learning_from=depth)
        logits = classifier.head(features, training=True)
    loss, metrics = _loss(logits, labels, model, stage.label_smoothing)
    terms = {"classification_loss": loss}
    if tapped:
        shape, classes = tuple(inner[tapped].shape), len(model.class_names)
        head = get_or_create("auxiliary_head", lambda: AuxiliaryHead(shape, classes))
        auxiliary, _ = _loss(head(inner[tapped]), labels, model, stage.label_smoothing)
        terms["auxiliary_loss"] = stage.auxiliary_weight * auxiliary
        factors += [(variable, 1.0) for variable in head.trainable_variables]
    if stage.teacher_weight:
        embeddings = classifier.head.embedding(features)
        losses, projection = distillation_losses(logits, embeddings, labels["teacher"], model.task)
        for name, values in losses.items():
            terms[name] = stage.teacher_weight * tf.reduce_mean(values * labels["weights"])
        factors += [(variable, 1.0) for variable in projection]
    variables = [variable for variable, _ in factors]
    penalties = [
        tf.cast(loss, tf.float32) for block in classifier.blocks[depth:] for loss in block.losses
    ]
    if l2 := l2_coefficient(stage, model.plugins):
        penalties.append(l2 * tf.add_n([tf.nn.l2_loss(v) for v in variables if v.ndim > 1]))
    if penalties:
        terms["regularization_loss"] = tf.add_n([tf.reduce_sum(penalty) for penalty in penalties])

    steps, per_epoch = get_stage_steps() or 1, math.ceil(stage.train_count / stage.batch_size)
    rate = TuneSchedule(stage.schedule, stage.learning_rate, steps, per_epoch, stage.softens_head)
    optimizer = get_or_create(
        "optimizer", lambda: build_optimizer(stage, model.plugins, rate, factors)
    )

    def update_averages() -> None:
        decay = stage.average_decay
        if averages and decay:
            averages.update(average_decay(decay, optimizer.iterations, stage.average_warmup))

    current_rate = tf.convert_to_tensor(optimizer.learning_rate)
    return EstimatorSpec(
        ModeKeys.TRAIN,
        loss=tf.add_n(list(terms.values())),
        optimizer=optimizer,
        trainable_variables=variables,
        training_metrics={**metrics, **terms, "learning_rate": current_rate},
        after_update=update_averages,
    )
