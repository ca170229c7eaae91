"""A loss of 4 * w through float16. Its gradient overflows under any scale above 2**13."""

import logging

import keras
import pytest
import tensorflow as tf

import estimator_cls as ec
from estimator_cls.config import SessionConfig


def model_fn(features, mode, params):
    w = ec.get_or_create("w", lambda: keras.Variable(0.0, name="w"))
    unused = ec.get_or_create("unused", lambda: keras.Variable(0.0, name="unused"))
    loss = tf.reduce_mean(tf.cast(tf.cast(w, "float16") * params.slope * features, "float32"))
    optimizer = ec.get_or_create(
        "optimizer",
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.001), **params.scaling),
    )
    return ec.EstimatorSpec(mode, loss=loss, optimizer=optimizer, trainable_variables=[unused, w])


class Recorder(ec.SessionRunHook):
    def __init__(self):
        self.rows = []

    def after_run(self, run_context, run_values):
        self.rows.append(run_values.results)

    def column(self, name):
        return [row[name] for row in self.rows]


def train(folder, steps, replicas=1, parts=1, slope=4.0, **scaling):
    """The value of w, and what the hooks were told."""
    strategy = ec.distribution_strategy(SessionConfig(logical_cpus=replicas))
    config, params = ec.RunConfig(train_distribute=strategy), {"slope": slope, "scaling": scaling}
    estimator, recorder = ec.Estimator(model_fn, folder, config, params), Recorder()

    def batches():
        return tf.data.Dataset.from_tensors(tf.ones(4, "float16"))

    spec = ec.TrainSpec(batches, steps, [recorder], accumulation_steps=parts)
    ec.train_and_evaluate(estimator, spec, ec.EvalSpec(batches))
    return tf.train.load_variable(estimator.latest_checkpoint(), "w/00000/w"), recorder


def test_training_goes_on_after_an_overflow_and_says_so(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    w, recorder = train(tmp_path, 40)
    assert recorder.column("skipped_steps") == [1, 1] + [0] * 38
    assert w == pytest.approx(-0.004 * 38)
    assert (
        "Skipped steps 1 to 2: the gradients overflowed. The loss scale is now 8192." in caplog.text
    )


@pytest.mark.parametrize(("replicas", "parts"), [(1, 1), (2, 1), (1, 2), (2, 2)])
def test_each_applied_step_is_whole_as_the_scale_grows_and_falls(tmp_path, replicas, parts):
    w, recorder = train(
        tmp_path, 40, replicas, parts, initial_scale=2.0**10, dynamic_growth_steps=3
    )
    skipped = sum(recorder.column("skipped_steps"))
    assert 0 < skipped < 10 and max(recorder.column("loss_scale")) >= 2**14
    assert w == pytest.approx(-0.004 * (40 - skipped))


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_resume_keeps_the_scale(tmp_path, replicas):
    whole, expected = train(tmp_path / "whole", 20, replicas, dynamic_growth_steps=5)
    train(tmp_path / "parts", 9, replicas, dynamic_growth_steps=5)
    w, recorder = train(tmp_path / "parts", 20, replicas, dynamic_growth_steps=5)
    assert (w, recorder.rows) == (whole, expected.rows[9:])


def test_a_run_that_applies_no_step_fails(tmp_path):
    with pytest.raises(ec.RunError, match=r"No step was applied up to step 2.*float32"):
        train(tmp_path, 2)
    assert not list(tmp_path.glob("checkpoints/[0-9]*"))
    assert train(tmp_path, 3)[0] == pytest.approx(-0.004)


def test_gradients_that_no_scale_cures_end_the_run(tmp_path):
    with pytest.raises(ec.RunError, match="not finite in 50 steps in a row"):
        train(tmp_path, 1000, slope=float("inf"))
