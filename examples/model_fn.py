"""A model_fn of your own. The data, hooks, calibration, exporters and gate around it are ours.

estimator-cls train --data photos --model_fn examples/model_fn.py:model_fn --image_size 64
"""

from typing import Any

import keras
import tensorflow as tf

from estimator_cls import EstimatorSpec, ModeKeys, get_or_create, get_stage_steps


def build(image_size: tuple[int, int], classes: int) -> keras.Model:
    images = keras.Input((*image_size, 3))
    x = keras.layers.Rescaling(1 / 255)(images)
    for filters in (16, 32, 64):
        x = keras.layers.Conv2D(filters, 3, 2, "same", use_bias=False)(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.8)(x))
    embedding = keras.layers.GlobalMaxPooling2D()(x)
    logits = keras.layers.Dense(classes)(embedding)
    return keras.Model(images, {"logits": logits, "embedding": embedding})


def model_fn(features: Any, labels: Any, mode: ModeKeys, params: Any) -> EstimatorSpec:
    # Whatever has variables is made in get_or_create, which saves and restores it.
    network = get_or_create("network", lambda: build(params.image_size, len(params.class_names)))
    predictions = network(features["image"], training=mode == ModeKeys.TRAIN)
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions)

    losses = tf.nn.softmax_cross_entropy_with_logits(labels["targets"], predictions["logits"])
    loss = tf.reduce_mean(losses * labels["weights"])
    if mode == ModeKeys.EVAL:
        return EstimatorSpec(mode, predictions, loss)

    rate = keras.optimizers.schedules.CosineDecay(params.learning_rate, get_stage_steps())
    optimizer = get_or_create("optimizer", lambda: keras.optimizers.AdamW(rate))
    return EstimatorSpec(
        mode, loss=loss, optimizer=optimizer, trainable_variables=network.trainable_variables
    )
