"""Schedules, optimizers, losses and averages, against arithmetic written out in NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from estimator_cls.config import load_config
from estimator_cls.config.tuning import ScheduleConfig
from estimator_cls.errors import InputError
from estimator_cls.models.optimizers import build_optimizer
from estimator_cls.models.schedules import HeadSchedule, TuneSchedule
from estimator_cls.recipe.recipe import stages_for

STEPS = np.arange(20)
SGD = {"optimizer.name": "sgd", "schedule.name": "fixed", "learning_rate": 0.1}
NO_BATCH_NORM = {"plugins.options": {"batch_norm": False}}


def cosine(done):
    return (1 + np.cos(np.pi * np.clip(done, 0, 1))) / 2


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, np.minimum((STEPS + 0.5) / 2, 1) * 2 * cosine((STEPS - 1.5) / 18)),
        ({"name": "fixed"}, np.full(20, 2)),
        ({"name": "fixed", "warmup_epochs": 1}, 2 * np.minimum((STEPS + 0.5) / 4, 1)),
        ({"name": "exponential"}, 2 * 0.94 ** (STEPS // 8)),
        ({"name": "exponential", "decay_epochs": 0.5, "decay_rate": 0.5}, 2 * 0.5 ** (STEPS // 2)),
        (
            {"name": "exponential", "decay_steps": 3, "staircase": False, "end_rate": 1.5},
            np.maximum(2 * 0.94 ** (STEPS / 3), 1.5),
        ),
        (
            {"name": "exponential", "decay_steps": 3, "warmup_steps": 5},
            2 * np.where(STEPS < 5, (STEPS + 0.5) / 5, 0.94 ** ((STEPS - 5) // 3)),
        ),
        ({"name": "polynomial"}, 2 * (1 - STEPS / 20)),
        (
            {"name": "polynomial", "power": 2, "decay_steps": 10, "end_rate": 0.5},
            0.5 + 1.5 * np.maximum(1 - STEPS / 10, 0) ** 2,
        ),
        ({"warmup_steps": 0, "end_rate": 1}, 1 + cosine((STEPS + 0.5) / 20)),
    ],
)
def test_schedules(settings, expected):
    schedule = TuneSchedule(ScheduleConfig(**settings), peak=2.0, steps=20, steps_per_epoch=4)
    np.testing.assert_allclose([float(schedule(step)) for step in STEPS], expected, atol=1e-6)


def test_the_heads_rate_falls_once_for_each_penalty():
    head = HeadSchedule(1.0, 5, [9.0, 3.0])
    assert [float(head.penalty(step)) for step in range(5)] == [9, 9, 9, 3, 3]
    expected = cosine(np.array([1 / 6, 3 / 6, 5 / 6, 1 / 4, 3 / 4]))
    np.testing.assert_allclose([float(head(step)) for step in range(5)], expected, atol=1e-6)


def adam(g, beta_1, beta_2):
    mean = (beta_1 * g[0] + g[1]) / (1 + beta_1)
    square = (beta_2 * g[0] ** 2 + g[1] ** 2) / (1 + beta_2)
    return np.sign(g[0]) + mean / np.sqrt(square)


def adadelta(g, rho, epsilon):
    first = np.sqrt(epsilon / ((1 - rho) * g[0] ** 2 + epsilon)) * g[0]
    squares = (1 - rho) * (rho * g[0] ** 2 + g[1] ** 2)
    return first + np.sqrt(((1 - rho) * first**2 + epsilon) / (squares + epsilon)) * g[1]


def ftrl(g, start, l1, l2, rate=0.1):
    weight, linear, squares = 0.0, 0.0, start
    for gradient in g:
        linear += gradient - (np.sqrt(squares + gradient**2) - np.sqrt(squares)) / rate * weight
        squares += gradient**2
        weight = (np.clip(linear, -l1, l1) - linear) / (np.sqrt(squares) / rate + 2 * l2)
    return -weight / rate


G = np.array([2.0, -0.5])


@pytest.mark.parametrize(
    ("settings", "moved"),
    [
        ({"name": "sgd"}, G.sum()),
        ({"name": "sgd", "clip_value": 1}, 1 - 0.5),
        ({"name": "sgd", "clip_norm": 0.75}, 0.75 - 0.5),
        ({"name": "momentum", "momentum": 0.5}, 1.5 * G[0] + G[1]),
        ({"name": "momentum", "momentum": 0.5, "nesterov": True}, 1.75 * G[0] + 1.5 * G[1]),
        ({"name": "adam", "beta_1": 0.5, "beta_2": 0.8}, adam(G, 0.5, 0.8)),
        ({"name": "adamw"}, adam(G, 0.9, 0.999)),
        (
            {"name": "rmsprop", "rho": 0.5, "momentum": 0.25, "epsilon": 1},
            1.25 * G[0] / np.sqrt(2 + 1) + G[1] / np.sqrt(1.125 + 1),
        ),
        ({"name": "adagrad", "initial_accumulator_value": 5}, G[0] / 3 + G[1] / np.sqrt(9.25)),
        ({"name": "adadelta", "rho": 0.5, "epsilon": 0.1}, adadelta(G, 0.5, 0.1)),
        ({"name": "ftrl", "l1": 0.25, "l2": 3}, ftrl(G, 0.1, 0.25, 3)),
    ],
)
def test_each_optimizer_follows_its_rule_for_two_steps(settings, moved):
    variable = keras.Variable(np.zeros(1, "float32"))
    config = load_config(overrides={"train.optimizer": settings})
    optimizer = build_optimizer(stages_for(config, 1)[-1], config.plugins, 0.1, [(variable, 1.0)])
    for gradient in G:
        optimizer.apply([tf.constant([gradient], tf.float32)], [variable])
    assert variable.numpy().item() == pytest.approx(-0.1 * moved, rel=1e-4)


def test_adamw_moves_lower_blocks_less_and_decays_only_kernels():
    top, low, bias = (keras.Variable(np.ones(shape, "float32")) for shape in ([1, 1], [1, 1], [1]))
    config = load_config(overrides={"train.weight_decay": 0.5})
    optimizer = build_optimizer(
        stages_for(config, 1)[-1], config.plugins, 0.1, [(top, 1.0), (low, 0.1), (bias, 1.0)]
    )
    optimizer.apply([tf.ones_like(v) for v in (low, bias, top)], [low, bias, top])
    moved = [1 - v.numpy().item() for v in (top, low, bias)]
    assert moved == pytest.approx([0.1 + 0.05, 0.1 * (0.1 + 0.05), 0.1], rel=1e-3)


def features(variables, images, name):
    """A convolution and ReLU of the tiny network without BatchNorm."""
    kernel, bias = (variables[f"classifier/{name}_conv/{part}"] for part in ("kernel", "bias"))
    return np.maximum(tf.nn.conv2d(images, kernel, 2, "SAME").numpy() + bias, 0)


def dense(variables, name, x):
    return x @ variables[f"{name}/kernel"] + variables[f"{name}/bias"]


def cross_entropy(logits, targets, multi_label):
    if multi_label:
        yes = 1 / (1 + np.exp(-logits))
        return -np.mean(targets * np.log(yes) + (1 - targets) * np.log(1 - yes))
    shares = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    return -np.mean((targets * np.log(shares)).sum(axis=1))


@pytest.mark.parametrize("multi_label", [False, True])
def test_each_loss_term_is_logged_and_is_what_it_should_be(bench, multi_label):
    settings = NO_BATCH_NORM | {"model.auxiliary_layer": "low_relu"}
    run = bench(settings, multi_label=multi_label, label_smoothing=0.3, weight_decay=0.02, **SGD)
    _, before, after = run.train(2)
    low = features(before, run.images / 100, "low")
    logits = dense(before, "classifier/head", features(before, low, "high").mean((1, 2)))
    auxiliary = "auxiliary_head/auxiliary_head"
    hidden = np.maximum(dense(before, f"{auxiliary}/hidden", low), 0).mean((1, 2))
    targets = 0.7 * run.targets.numpy() + (0.15 if multi_label else 0.1)
    kernels = [v for name, v in before.items() if name.endswith("/kernel")]
    terms = {
        "classification_loss": cross_entropy(logits, targets, multi_label),
        "auxiliary_loss": 0.4
        * cross_entropy(dense(before, f"{auxiliary}/logits", hidden), targets, multi_label),
        "regularization_loss": 0.01 * sum((kernel**2).sum() for kernel in kernels),
    }
    expected = {**terms, "loss": sum(terms.values()), "learning_rate": 0.1}
    assert run.logged[1] == pytest.approx(expected, rel=1e-4)
    assert not np.array_equal(*(v[f"{auxiliary}/logits/bias"] for v in (before, after)))
    plain = cross_entropy(run.predict()["logits"], run.targets.numpy(), multi_label)
    assert run.metrics["loss"] == pytest.approx(plain, rel=1e-4)


def test_accumulation_and_replicas_change_nothing_even_with_clipping(bench):
    def trained(devices, parts):
        settings = NO_BATCH_NORM | {"session.logical_cpus": devices}
        keys = SGD | {"optimizer.clip_norm": 0.05, "accumulation_steps": parts}
        first, *_, last = bench(settings, moving_average_decay=0.5, **keys).train(3)
        return first, {name: v for name, v in last.items() if name.endswith(("kernel", "bias"))}

    start, plain = trained(1, 1)
    assert not np.allclose(*(v["classifier/low_conv/kernel"] for v in (start, plain)), atol=1e-6)
    for devices, parts in ((1, 3), (2, 2)):
        for name, value in trained(devices, parts)[1].items():
            np.testing.assert_allclose(value, plain[name], atol=1e-6, err_msg=name)


@pytest.mark.parametrize("warm_up", [True, False])
def test_moving_averages_follow_the_weights_and_give_the_answers(bench, warm_up):
    run = bench(NO_BATCH_NORM, moving_average_decay=0.3, moving_average_warmup=warm_up, **SGD)
    history = run.train(4)
    names = [name.removeprefix("averages/") for name in history[0] if name.startswith("averages/")]
    assert len(names) == 6
    expected = {f"classifier/{name}": history[0][f"classifier/{name}"] for name in names}
    for step, variables in enumerate(history[1:], 1):
        decay = min(0.3, (1 + step) / (10 + step)) if warm_up else 0.3
        expected = {k: decay * old + (1 - decay) * variables[k] for k, old in expected.items()}
    for name in names:
        kept = history[-1][f"averages/{name}"]
        np.testing.assert_allclose(kept, expected[f"classifier/{name}"], atol=1e-6)

    def logits(variables):
        embedding = features(variables, features(variables, run.images / 100, "low"), "high")
        return dense(variables, "classifier/head", embedding.mean((1, 2)))

    np.testing.assert_allclose(run.predict()["logits"], logits(expected), atol=1e-5)
    assert not np.allclose(logits(history[-1]), logits(expected), atol=1e-4)


def test_frozen_variables_keep_every_bit_and_trained_statistics_move(bench):
    settings = {"model.batch_norm_momentum": 0.75, "model.batch_norm_epsilon": 0.5}
    run = bench(settings, trainable="high", weight_decay=0.5, moving_average_decay=0.9)
    first, second, *_, last = run.train(3)
    for name in (name for name in first if name.startswith("classifier/")):
        frozen = "/low_" in name or name.endswith(("centre", "scale", "seed_generator_state"))
        if name != "classifier/high_conv/bias":  # BatchNorm cancels its gradient.
            assert (first[name].tobytes() == last[name].tobytes()) == frozen, name

    low = features(first, run.images / 100, "low") / np.sqrt(1 + 0.5)
    mean = (
        tf.nn.conv2d(low, first["classifier/high_conv/kernel"], 2, "SAME").numpy().mean((0, 1, 2))
    )
    np.testing.assert_allclose(second["classifier/high_bn/moving_mean"], 0.25 * mean, atol=1e-5)


@pytest.mark.slow
def test_a_run_with_every_control_resumes_exactly(bench, tmp_path):
    settings = {"model.dropout": 0.3, "model.auxiliary_layer": "auto", "model.head": "wildcat"}
    keys = {"optimizer.name": "rmsprop", "schedule": {"name": "exponential", "decay_steps": 1}}
    keys |= {"moving_average_decay": 0.9, "accumulation_steps": 2, "quant": True, "quant_delay": 1}
    (whole := bench(settings, **keys)).train(4)
    for steps in (2, 4):
        (resumed := bench(settings, folder=tmp_path / "resumed", **keys)).train(steps)
    np.testing.assert_equal(*(list(run.variables().values()) for run in (resumed, whole)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.trainable": "hihg"}, "matches no layer.*low_conv, high_conv, head"),
        ({"model.auxiliary_layer": "low_rel"}, "Did you mean low_relu"),
        ({"model.auxiliary_layer": "low_relu", "train.trainable": "high"}, "is frozen"),
        ({"train.schedule": {"decay_steps": 1, "decay_epochs": 1}}, "decay_steps or decay_epochs"),
        ({"train.warm_start.restore_moving_averages": True}, "nothing to work on"),
        ({"model.wildcat.k": 2.5}, "whole number"),
    ],
)
def test_settings_that_cannot_work_are_named(bench, settings, message):
    with pytest.raises(InputError, match=message):
        bench(settings).train(1)


def test_the_deterministic_setting_avoids_a_kernel_and_keeps_the_maths(bench):
    """The fused gradient under stored statistics has no deterministic form on a GPU."""
    histories = []
    for deterministic in (False, True):
        made = bench({"session.deterministic": deterministic}, trainable="low_conv,high_conv")
        histories.append(made.train(2)[-1])
        (step,) = (
            g.run for key, g in made.estimator._runtime.graphs._traced.items() if key[0] == "train"
        )
        kinds = {op.type for op in step.graph.get_operations()}
        assert ("FusedBatchNormGradV3" in kinds) != deterministic
    for name, value in histories[0].items():
        if name.startswith("classifier/") and "seed" not in name:
            np.testing.assert_allclose(histories[1][name], value, atol=1e-5)
