"""A program on the core alone. Its second worker's inputs end a batch before the first's."""

import sys

import keras
import numpy as np
import tensorflow as tf

import estimator_cls as ec
from estimator_cls.estimator.devices.startup import distribution_strategy, start_tensorflow

X = np.random.default_rng(0).normal(size=(9, 3)).astype("float32")
seen = []


def model_fn(features, labels, mode):
    network = ec.get_or_create(
        "network", lambda: keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    )
    loss = tf.reduce_mean(tf.square(network(features["x"])[:, 0] - labels))
    optimizer = ec.get_or_create("optimizer", lambda: keras.optimizers.SGD(0.1))
    rows = ec.GatheredMetric(lambda names: seen.append(sorted(names)) or 0, [features["name"]])
    return ec.EstimatorSpec(
        mode,
        loss=loss,
        optimizer=optimizer,
        trainable_variables=network.trainable_variables,
        eval_metric_ops={"rows": rows},
    )


def examples():
    features = {"x": X, "name": [str(row) for row in range(9)]}
    return tf.data.Dataset.from_tensor_slices((features, X.sum(axis=1)))


def sharded(input_context):
    workers, rank = input_context.num_input_pipelines, input_context.input_pipeline_id
    return examples().shard(workers, rank).batch(input_context.get_per_replica_batch_size(4))


if __name__ == "__main__":
    start_tensorflow(cluster=True)
    config = ec.RunConfig(train_distribute=distribution_strategy())
    estimator = ec.Estimator(model_fn, sys.argv[1], config)
    metrics, _ = ec.train_and_evaluate(estimator, ec.TrainSpec(sharded), ec.EvalSpec(sharded))
    again = estimator.evaluate(lambda: examples().batch(4))
    assert abs(again["loss"] - metrics["loss"]) < 1e-6
    assert seen[0] == seen[1]
    print(f"steps {metrics['global_step']}, rows {b' '.join(seen[0]).decode()}")
