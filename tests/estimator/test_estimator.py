import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import estimator_cls as ec
from estimator_cls.config import SessionConfig
from estimator_cls.estimator import runtime
from estimator_cls.estimator.devices.startup import distribution_strategy
from estimator_cls.predictors.graph_model import GraphModel
from estimator_cls.runs.model_paths import find_export


def test_train_ends_with_its_input_and_counts_steps_across_calls(toy):
    estimator = toy.estimator()
    assert estimator.latest_checkpoint() is None
    for arguments, step in [({}, 5), ({}, 10), ({"steps": 2}, 12), ({"max_steps": 12}, 12)]:
        estimator.train(toy.train_input, **arguments)
        assert toy.steps()[-1] == step
    assert tf.train.latest_checkpoint(f"{estimator.model_dir}/checkpoints").endswith(
        "12/model.ckpt"
    )


@pytest.mark.parametrize("batch_size", [1, 5, 22])
def test_evaluation_counts_every_example_once(toy, batch_size):
    toy.estimator().train(toy.train_input)
    fresh = toy.estimator()
    errors = np.abs([row["y"] for row in fresh.predict(toy.eval_input)] - toy.Y)
    metrics = fresh.evaluate(lambda: toy.eval_input(batch_size))
    assert metrics["loss"] == pytest.approx(np.mean(errors**2), rel=1e-5)
    assert metrics["mae"] == pytest.approx(errors.mean(), rel=1e-5)
    assert metrics["median"] == pytest.approx(np.median(errors), rel=1e-5)
    assert metrics["global_step"] == 5
    assert fresh.evaluate(toy.eval_input, steps=1)["mae"] == pytest.approx(
        errors[:5].mean(), rel=1e-5
    )


def test_an_older_checkpoint_can_be_used_without_disturbing_training(toy):
    def ten_steps(name, look_back):
        estimator = toy.estimator(name, ec.RunConfig(save_checkpoints_steps=2))
        estimator.train(toy.train_input, steps=4)
        if look_back:
            older = f"{estimator.model_dir}/checkpoints/2"
            assert estimator.evaluate(toy.eval_input, checkpoint_path=older)["global_step"] == 2
        return toy.weights(estimator.train(toy.train_input, steps=1))

    np.testing.assert_equal(ten_steps("a", True), ten_steps("b", False))


def test_predict_selects_keys_and_batches(toy):
    estimator = toy.estimator().train(toy.train_input)
    batches = list(estimator.predict(toy.eval_input, ["twice"], yield_single_examples=False))
    assert [list(batch) for batch in batches] == [["twice"]] * 5
    assert batches[-1]["twice"].shape == (2,)
    with pytest.raises(ValueError, match="thrice"):
        next(estimator.predict(toy.eval_input, ["thrice"]))


def test_model_fn_is_traced_once_per_mode(toy):
    modes = []

    def model_fn(features, labels, mode):
        modes.append(mode)
        scale = ec.get_or_create("scale", lambda: keras.Variable(1.0))
        y = scale * features["x"][:, 0]
        if mode == ec.ModeKeys.PREDICT:
            return ec.EstimatorSpec(mode, y)
        optimizer = ec.get_or_create("optimizer", keras.optimizers.SGD)
        loss = tf.reduce_mean((y - labels) ** 2)
        return ec.EstimatorSpec(mode, y, loss, optimizer=optimizer, trainable_variables=[scale])

    estimator = ec.Estimator(model_fn, toy.folder)
    toy.run(estimator, 12)
    assert len(list(estimator.predict(toy.eval_input))) == 22
    estimator.export_saved_model(toy.folder / "out", toy.receiver)
    assert modes == ["train", "eval", "infer"]


def test_two_devices_take_the_same_steps_as_one(toy):
    mirrored = ec.RunConfig(train_distribute=distribution_strategy(SessionConfig(logical_cpus=2)))
    single = ec.RunConfig(train_distribute=tf.distribute.OneDeviceStrategy("CPU:0"))
    one, two = toy.estimator("one", single, dropout=0), toy.estimator("two", mirrored, dropout=0)
    (expected, _), (metrics, _) = toy.run(one, 8), toy.run(two, 8)
    for left, right in zip(toy.weights(one), toy.weights(two), strict=True):
        np.testing.assert_allclose(left, right, atol=1e-5)
    assert metrics == pytest.approx(expected, rel=1e-4)
    with GraphModel(two.export_saved_model(toy.folder / "out", toy.receiver)) as model:
        served = model.run("serving_default", {"x": toy.X})["y"]
    np.testing.assert_allclose(served, [row["y"] for row in one.predict(toy.eval_input)], atol=1e-4)


def test_a_lookup_table_and_extra_assets_are_exported(toy):
    def model_fn(features, labels, mode):
        scale = ec.get_or_create("scale", lambda: keras.Variable(1.0))
        if mode == ec.ModeKeys.PREDICT:
            pairs = (["a", "b"], [2.0, 3.0])
            table = ec.get_or_create(
                "table",
                lambda: tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(*pairs), 0.0),
            )
            return ec.EstimatorSpec(mode, table.lookup(features["word"]) + 0 * scale)
        optimizer = ec.get_or_create("optimizer", keras.optimizers.SGD)
        return ec.EstimatorSpec(
            mode, loss=scale**2, optimizer=optimizer, trainable_variables=[scale]
        )

    def receiver():
        return ec.ServingInputReceiver({"word": tf.TensorSpec([None], tf.string)})

    estimator = ec.Estimator(model_fn, toy.folder).train(toy.train_input)
    for _ in range(2):
        export = estimator.export_saved_model(toy.folder / "out", receiver, {"a/b.py": __file__})
        with GraphModel(export) as model:
            assert model.run("", {"word": np.array([b"b", b"?"])})["output"].tolist() == [3, 0]
        assert Path(export, "assets.extra/a/b.py").read_text() == Path(__file__).read_text()


def test_weights_that_were_never_trained_are_not_used(toy):
    toy.estimator().train(toy.train_input)

    def renamed(features, mode):
        return ec.EstimatorSpec(
            mode, ec.get_or_create("net", lambda: keras.Variable(1.0)) + features["x"]
        )

    def reshaped(features, mode):
        ec.get_or_create("network", lambda: keras.Variable(1.0))

    for model_fn, message in [(renamed, "nothing called 'net'"), (reshaped, "1 variables here")]:
        with pytest.raises(ec.InputError, match=message):
            next(ec.Estimator(model_fn, toy.folder / "run").predict(toy.eval_input))
    with pytest.raises(ec.InputError, match="no checkpoint"):
        toy.estimator("empty").evaluate(toy.eval_input)


def test_a_network_outside_the_store_is_refused(toy):
    scale = keras.Variable(1.0, name="stray")

    def model_fn(features, mode):
        optimizer = ec.get_or_create("optimizer", keras.optimizers.SGD)
        return ec.EstimatorSpec(
            mode, loss=scale**2, optimizer=optimizer, trainable_variables=[scale]
        )

    with pytest.raises(ValueError, match="stray would not be checkpointed"):
        ec.Estimator(model_fn, toy.folder).train(toy.train_input)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ec.EstimatorSpec("train", loss=1.0), "optimizer and trainable_variables"),
        (lambda: ec.EstimatorSpec("eval", loss=np.ones(3)), "reduce_mean"),
        (lambda: ec.TrainSpec(tf.data.Dataset.range(3)), "lambda: dataset"),
        (lambda: ec.TrainSpec(list, 0), "max_steps is 0"),
        (lambda: ec.TrainSpec(list, hooks=[print]), "SessionRunHook"),
        (lambda: ec.EvalSpec(list, every_steps=1, every_epochs=1), "not both"),
        (lambda: ec.RunConfig(save_checkpoints_steps=1, save_checkpoints_secs=1), "not both"),
        (lambda: ec.get_or_create("network", list), "only inside a model_fn"),
    ],
)
def test_argument_errors_say_what_to_change(make, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        make()


def test_empty_and_endless_inputs_are_errors(toy):
    with pytest.raises(ec.InputError, match="no batches"):
        toy.estimator().train(lambda: toy.train_input().take(0))
    estimator = toy.estimator().train(toy.train_input)
    with pytest.raises(ec.InputError, match="no batches"):
        estimator.evaluate(lambda: toy.eval_input().take(0))
    with pytest.raises(ValueError, match="never ends"):
        estimator.evaluate(lambda: toy.eval_input().repeat())


def test_the_linear_regression_example(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "linear_regression.py"
    runpy.run_path(str(example))["main"](str(tmp_path))
    with GraphModel(find_export(tmp_path)) as model:
        answer = model.run("", {"a": np.float32([0, 1, 0]), "b": np.float32([0, 0, 1])})
    np.testing.assert_allclose(answer["y"], [1, 3, -2], atol=0.05)


@pytest.mark.parametrize("asked", [False, True])
def test_an_input_is_autotuned_only_if_it_asks(toy, monkeypatch, asked):
    def input_fn():
        (options := tf.data.Options()).autotune.enabled = True
        return toy.eval_input().with_options(options) if asked else toy.eval_input()

    tuned = []
    monkeypatch.setattr(
        runtime, "own_share", lambda own, _: tuned.append(own.options().autotune.enabled) or own
    )
    toy.estimator().train(input_fn, max_steps=1)
    assert set(tuned) == {asked}
