import json
import logging
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from estimator_cls.backbones.catalogue import NETWORKS
from estimator_cls.config import load_config, save_config
from estimator_cls.config.warm_start import WarmStartConfig
from estimator_cls.errors import InputError
from estimator_cls.estimator.checkpoints.tensor_files import write_tensors
from estimator_cls.models.warm_start import warm_start
from tests.classifiers import TINY_NETWORK, build_classifier
from tests.killing import KillAt, Killed

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def table(caplog):
    caplog.set_level(logging.INFO, "estimator_cls")

    def rows():
        (message, *_) = [m for m in caplog.messages if m.startswith("Warm start")]
        return [" ".join(line.split()) for line in message.splitlines()[2:]]

    return rows


def as_run_folder(run):
    folder = Path(run.estimator.model_dir)
    save_config(run.config, folder / "config.yaml")
    (folder / "labels.txt").write_text(
        "".join(f"{name}\n" for name in run.params["model"].class_names)
    )
    return folder


def network_weights(variables, owner="classifier"):
    return {
        k.partition("/")[2]: v
        for k, v in variables.items()
        if k.startswith((f"{owner}/low", f"{owner}/high"))
    }


def test_five_classes_warm_start_three_and_exactly_the_head_is_skipped(bench, table):
    five = bench(classes=5)
    trained = five.train(2)[-1]
    start = bench(**{"warm_start.path": as_run_folder(five)}).train(1)[0]
    assert table() == ["restored 12 low_conv to high_bn", "skipped 4 head the classes differ"]
    np.testing.assert_equal(network_weights(start), network_weights(trained))
    assert start["classifier/head/kernel"].shape == (4, 3)


def test_a_runs_averages_become_the_weights_or_the_averages(bench):
    first = bench(moving_average_decay=0.9)
    trained, folder = first.train(2)[-1], as_run_folder(first)
    start = bench(**{"warm_start.path": folder}).train(1)[0]
    np.testing.assert_equal(network_weights(start), network_weights(trained, "averages"))
    keys = {"warm_start.path": folder / "checkpoints/2", "warm_start.restore_moving_averages": True}
    start = bench(moving_average_decay=0.9, **keys).train(1)[0]
    for owner in ("classifier", "averages"):
        np.testing.assert_equal(network_weights(start, owner), network_weights(trained, owner))
    np.testing.assert_equal(*(v["classifier/head/kernel"] for v in (start, trained)))


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5", "model.h5"])
def test_keras_files_restore_by_layer_name_from_inside_a_larger_model(bench, tmp_path, table, name):
    exec(TINY_NETWORK, namespace := {})
    network = namespace["build"]((8, 8, 3), {})
    for number, variable in enumerate(network.weights, 1):
        variable.assign(np.full(variable.shape, number))
    whole = keras.Sequential([keras.Input((8, 8, 3)), network, keras.layers.Dense(7)])
    (whole.save_weights if "weights" in name else whole.save)(tmp_path / name)
    keys = {"warm_start.path": tmp_path / name, "warm_start.exclude": "high_conv"}
    start = bench(**keys).train(1)[0]
    assert table() == [
        "restored 6 low_conv to low_bn",
        "skipped 2 high_conv excluded",
        "restored 4 high_bn",
        "skipped 4 head not there",
    ]
    for variable in network.weights:
        same = np.array_equal(start[f"classifier/{variable.path}"], variable.numpy())
        assert same == ("high_conv" not in variable.path)


@pytest.mark.parametrize("from_averages", [False, True])
def test_the_example_map_reads_a_checkpoint_with_slims_names(tmp_path, table, from_averages):
    config = load_config(
        EXAMPLES / "configs/mobilenet_v1_last_layer.yaml",
        ["model.image_size=32", f"train.warm_start.from_moving_averages={from_averages}"],
        {"train.warm_start.path": tmp_path / "model.ckpt.index"},
    )
    classifier = build_classifier(NETWORKS["mobilenet_v1_025"], config, 2)
    scopes = ["Conv2d_0"] + [
        f"Conv2d_{n}_{k}wise" for n in range(1, 14) for k in ("depth", "point")
    ]
    statistics = [f"BatchNorm/{n}" for n in ("gamma", "beta", "moving_mean", "moving_variance")]
    names = [
        f"MobilenetV1/{scope}/{leaf}"
        for scope in scopes
        for leaf in ("depthwise_weights" if "depth" in scope else "weights", *statistics)
    ]
    weights = [variable for block in classifier.blocks for variable in block.weights]
    tensors = {}
    for number, (name, variable) in enumerate(zip(names, weights, strict=True), 1):
        tensors[name] = tf.fill(variable.shape, float(number))
        tensors[f"{name}/ExponentialMovingAverage"] = -tensors[name]
    tensors[names[0]] = tf.zeros((3, 3, 1, 8))
    write_tensors(tmp_path / "model.ckpt", tensors)
    warm_start(classifier, config.train.warm_start, ["a", "b"])
    assert table() == [
        "skipped 1 conv1 shape [3, 3, 1, 8] there, [3, 3, 3, 8] here",
        "restored 134 conv1_bn to conv_pw_13_bn",
        "skipped 4 head excluded",
    ]
    sign = -1 if from_averages else 1
    assert [v.numpy().max() for v in weights[1:]] == [sign * n for n in range(2, 136)]


def test_what_cannot_be_restored_is_an_error(tmp_path):
    classifier = build_classifier(NETWORKS["small_cnn"], load_config(), 2)
    write_tensors(tmp_path / "other", {"dense/weights": tf.ones(2)})
    (tmp_path / "broken.keras").write_text("not a zip")
    for settings, message in (
        ({"path": tmp_path / "other"}, "restores nothing.*stage0_0_conv/kernel.*dense/weights"),
        ({"path": tmp_path / "other", "exclude": "logits"}, "exclude logits matches no layer"),
        ({"path": tmp_path / "other", "from_moving_averages": True}, "no moving averages"),
        ({"path": tmp_path / "absent"}, "there are no weights at"),
        ({"path": tmp_path / "broken.keras"}, "cannot read .*broken.keras"),
    ):
        with pytest.raises(InputError, match=message):
            warm_start(classifier, WarmStartConfig(**settings), ["a", "b"])


@pytest.mark.slow
def test_a_run_follows_its_warm_start_until_it_has_a_checkpoint(
    train, trained_run, tmp_path, weights
):
    source = shutil.copytree(trained_run, tmp_path / "source")
    settings = {"model.network": None, "train.warm_start.path": source}
    keys = {"trainable": "head", "head_steps": 6, "keep_checkpoint_max": 0}
    with pytest.raises(Killed):
        train(settings=settings, hooks=[KillAt(3)], **keys)
    shutil.rmtree(source)
    result = train(settings=settings, **keys)
    assert "wins over the warm start" in (result.model_dir / "output.log").read_text()
    assert load_config(result.model_dir / "config.yaml").model.image_size == (16, 16)
    best = weights(
        trained_run, json.loads((trained_run / "summary.json").read_text())["best"]["step"]
    )
    for name, value in weights(result.model_dir).items():
        assert np.array_equal(value, best[name]) != name.endswith(("head/kernel", "head/bias"))
