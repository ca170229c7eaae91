"""A tiny regression with dropout, on which the core's behaviour is tested."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import estimator_cls as ec

X = np.random.default_rng(0).normal(size=(22, 3)).astype("float32")
Y = X @ np.float32([1, -2, 3])


def model_fn(features, labels, mode, params):
    def build():
        layers = [
            keras.layers.Dense(4),
            keras.layers.Dropout(params.dropout),
            keras.layers.Dense(1),
        ]
        return keras.Sequential([keras.Input([3]), *layers])

    network = ec.get_or_create("network", build)
    y = network(features["x"], training=mode == ec.ModeKeys.TRAIN)[:, 0]
    if mode == ec.ModeKeys.PREDICT:
        return ec.EstimatorSpec(mode, {"y": y, "twice": 2 * y})
    loss = tf.reduce_mean(tf.square(y - labels))
    if mode == ec.ModeKeys.EVAL:
        metrics = {
            "mae": tf.abs(y - labels),
            "median": ec.GatheredMetric(np.median, [tf.abs(y - labels)]),
            # Lets a test dictate how good each step is.
            "score": tf.gather(tf.constant(params.scores, tf.float32), ec.get_global_step()),
        }
        return ec.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
    optimizer = ec.get_or_create(params.optimizer, lambda: keras.optimizers.Adam(params.rate))
    variables = network.trainable_variables[params.first_variable :]
    return ec.EstimatorSpec(mode, loss=loss, optimizer=optimizer, trainable_variables=variables)


class Toy:
    X, Y = X, Y

    def __init__(self, folder):
        self.folder = folder

    def estimator(self, name="run", config=None, **params):
        defaults = {
            "dropout": 0.2,
            "rate": 0.05,
            "scores": [0] * 100,
            "optimizer": "adam",
            "first_variable": 0,
        }
        return ec.Estimator(model_fn, self.folder / name, config, defaults | params)

    @staticmethod
    def train_input():
        return tf.data.Dataset.from_tensor_slices(({"x": X}, Y)).shuffle(22).batch(5)

    @staticmethod
    def eval_input(batch_size=5):
        return tf.data.Dataset.from_tensor_slices(({"x": X}, Y)).batch(batch_size)

    @staticmethod
    def receiver():
        return ec.ServingInputReceiver({"x": tf.TensorSpec([None, 3])}, check_inputs={"x": X[:3]})

    def run(self, estimator, max_steps, hooks=(), exporters=(), stages=(), **evaluation):
        return ec.train_and_evaluate(
            estimator,
            ec.TrainSpec(self.train_input, max_steps, hooks, stages=stages),
            ec.EvalSpec(self.eval_input, exporters=exporters, **(evaluation or {"every_steps": 1})),
        )

    def steps(self, name="run"):
        entries = (self.folder / name / "checkpoints").iterdir()
        return sorted(int(entry.name) for entry in entries if entry.name.isdigit())

    def weights(self, estimator, step=None):
        path = f"{estimator.model_dir}/checkpoints/{step}/model.ckpt"
        reader = tf.train.load_checkpoint(path if step else estimator.latest_checkpoint())
        keys = sorted(reader.get_variable_to_shape_map())
        return [reader.get_tensor(key) for key in keys if key.startswith("network/")]


@pytest.fixture
def toy(tmp_path):
    return Toy(tmp_path)
