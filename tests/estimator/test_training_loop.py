import itertools
import json
import shutil
from unittest.mock import Mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import estimator_cls as ec
from estimator_cls.estimator import triggers
from estimator_cls.estimator.checkpoints import directory
from estimator_cls.estimator.controller import Controller
from estimator_cls.estimator.disk import locked
from estimator_cls.exporters import BestExporter
from estimator_cls.hooks import EarlyStoppingHook
from estimator_cls.runs.manifest import read_manifest
from tests.killing import KillAt, Killed


class Recorder(ec.SessionRunHook):
    def __init__(self):
        self.evaluated, self.stages = [], []

    def after_run(self, run_context, run_values):
        self.stages.append(run_context.stage)

    def after_evaluation(self, run_context, metrics):
        self.evaluated.append(run_context.step)


class Clock:
    """Time that passes only in training steps."""

    def __init__(self, seconds_per_step):
        self.now = 1e9
        clock = self

        class Tick(ec.SessionRunHook):
            def after_run(self, run_context, run_values):
                clock.now += seconds_per_step

        self.hook = Tick()
        self.time = self.monotonic = lambda: self.now


@pytest.fixture
def clock(monkeypatch):
    fake = Clock(seconds_per_step=1200)
    for module in (triggers, directory):
        monkeypatch.setattr(module, "time", fake)
    return fake


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("killed_at", [3, 8, 12])
def test_a_killed_run_ends_with_the_same_weights(toy, killed_at):
    config = ec.RunConfig(save_checkpoints_steps=2)
    toy.run(whole := toy.estimator("whole", config), 14, every_steps=7)
    with pytest.raises(Killed):
        toy.run(toy.estimator("run", config), 14, [KillAt(killed_at)], every_steps=7)
    toy.run(resumed := toy.estimator("run", config), 14, [seen := Recorder()], every_steps=7)
    assert len(seen.stages) == 14 - {3: 2, 8: 7, 12: 10}[killed_at]
    np.testing.assert_equal(toy.weights(resumed), toy.weights(whole))


def test_a_finished_run_changes_nothing_until_it_gets_more_steps(toy):
    first, _ = toy.run(toy.estimator(), 3)
    before = snapshot(toy.folder)
    assert toy.run(toy.estimator(), 3)[0] == toy.run(toy.estimator(), 2)[0] == first
    assert snapshot(toy.folder) == before
    assert toy.run(toy.estimator(), 5)[0]["global_step"] == 5


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        ({"every_steps": 4}, [4, 8, 11]),
        ({"every_epochs": 1}, [5, 10, 11]),
        ({"every_steps": 50}, [11]),
        ({"steps": 1}, [3, 6, 9, 11]),
        ({"every_steps": 1, "start_delay_secs": 9 * 1200}, [9, 10, 11]),
        ({"every_steps": 2, "throttle_secs": 3 * 1200}, [2, 6, 10, 11]),
    ],
)
def test_when_evaluations_happen(toy, clock, schedule, steps):
    estimator = toy.estimator(config=ec.RunConfig(save_checkpoints_steps=3))
    toy.run(estimator, 11, [clock.hook, seen := Recorder()], **schedule)
    assert seen.evaluated == steps


def test_without_max_steps_the_run_ends_with_its_input(toy):
    toy.run(toy.estimator(), None, [seen := Recorder()], every_epochs=1)
    assert seen.evaluated == [5]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"save_checkpoints_steps": 2, "keep_checkpoint_max": 0}, [2, 4, 6, 8, 9]),
        ({"save_checkpoints_steps": 2, "keep_checkpoint_max": 2}, [8, 9]),
        ({"save_checkpoints_secs": 3600}, [3, 6, 9]),
        ({"keep_checkpoint_max": 1, "keep_checkpoint_every_n_hours": 1}, [1, 4, 7, 9]),
    ],
)
def test_which_checkpoints_are_kept(toy, clock, options, kept):
    toy.run(toy.estimator(config=ec.RunConfig(**options)), 9, [clock.hook], every_steps=99)
    assert toy.steps() == kept


def test_the_best_checkpoint_is_never_collected(toy):
    estimator = toy.estimator(config=ec.RunConfig(keep_checkpoint_max=1), scores=[0, 1, 9, 2, 3, 4])
    toy.run(estimator, 5, [EarlyStoppingHook("score", patience=0)])
    assert toy.steps() == [2, 5]


def test_stages_have_their_own_variables_and_start_from_the_best(toy):
    stages = [
        ec.Stage("top", 4, params={"first_variable": 2, "optimizer": "top"}),
        ec.Stage("all", 3, params={"rate": 1e-9}, start_from_best=True),
    ]

    def run(name, *hooks):
        config = ec.RunConfig(keep_checkpoint_max=0)
        estimator = toy.estimator(name, config, scores=[0, 1, 9, *[2] * 9])
        toy.run(estimator, None, [EarlyStoppingHook("score", patience=0), *hooks], stages=stages)
        return estimator

    whole = run("whole", seen := Recorder())
    assert [(name, len(list(s))) for name, s in itertools.groupby(seen.stages)] == [
        ("top", 4),
        ("all", 3),
    ]
    first, best, top, last = (toy.weights(whole, step) for step in (1, 2, 4, 7))
    np.testing.assert_equal(first[:2], top[:2])
    assert np.abs(best[-2] - top[-2]).max() > 0.01
    np.testing.assert_allclose(last[-2], best[-2], atol=1e-6)

    for step in (5, 7):
        with pytest.raises(Killed):
            run("run", KillAt(step))
    np.testing.assert_equal(toy.weights(run("run")), last)


@pytest.mark.parametrize(
    "damaged", ["state.json", "model.ckpt.index", "model.ckpt.data-00000-of-00001"]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(toy, damaged, caplog):
    toy.run(whole := toy.estimator("whole"), 4)
    shutil.copytree(toy.folder / "whole", toy.folder / "run")
    path = toy.folder / "run/checkpoints/4" / damaged
    path.write_bytes(path.read_bytes()[:20])
    toy.run(resumed := toy.estimator(), 4)
    assert "step 4 is damaged" in caplog.text
    assert "Resuming from step 3 instead" in caplog.text
    np.testing.assert_equal(toy.weights(resumed), toy.weights(whole))


def test_a_checkpoint_from_a_later_release_is_left_alone(toy):
    toy.run(toy.estimator(), 1)
    state = toy.folder / "run/checkpoints/1/state.json"
    state.write_text(json.dumps({"format_version": 3}))
    with pytest.raises(ec.InputError, match="Upgrade"):
        toy.run(toy.estimator(), 2)
    assert state.exists()


def test_a_second_trainer_is_refused(toy):
    with (
        locked(toy.folder / "run/checkpoints"),
        pytest.raises(ec.InputError, match="Another process"),
    ):
        toy.run(toy.estimator(), 1)


class Solver:
    """A stage's `fit`, which sets the toy network to the exact answer."""

    def __init__(self, toy, held_out=None):
        self.toy, self.held_out, self.calls = toy, held_out, 0

    def __call__(self, params):
        self.calls += 1
        network = ec.get_or_create(
            "network",
            lambda: keras.Sequential(
                [
                    keras.Input([3]),
                    keras.layers.Dense(4),
                    keras.layers.Dropout(params.dropout),
                    keras.layers.Dense(1),
                ]
            ),
        )
        first = np.zeros((3, 4), "float32")
        first[:, 0] = [1, -2, 3]
        network.set_weights([first, np.zeros(4), np.eye(4)[:, :1], np.zeros(1)])
        return ec.FitResult(0.25, len(self.toy.X), metrics={"rank": 3}, held_out=self.held_out)


class Events(ec.SessionRunHook):
    def __init__(self):
        self.steps, self.evaluations = [], []

    def after_run(self, run_context, run_values):
        self.steps.append((run_context.step, run_context.is_fit, dict(run_values.results)))

    def after_evaluation(self, run_context, metrics):
        self.evaluations.append(metrics["mae"])


def test_a_fit_is_one_step_with_hooks_a_checkpoint_and_an_export(toy):
    solver, events, estimator = Solver(toy), Events(), toy.estimator()
    stages = [ec.Stage("solve", fit=solver), ec.Stage("tune", 2)]
    best = BestExporter("best", toy.receiver)
    _, (version,) = toy.run(estimator, None, [events], [best], stages)
    assert solver.calls == 1 and toy.steps() == [1, 2, 3]
    assert events.steps[0] == (1, True, {"loss": 0.25, "rank": 3})
    assert [step[:2] for step in events.steps[1:]] == [(2, False), (3, False)]
    assert events.evaluations[0] == pytest.approx(0, abs=1e-5) and read_manifest(version).step == 1
    with pytest.raises(ValueError, match="Leave its steps out"):
        ec.Stage("solve", 5, fit=solver)


@pytest.mark.parametrize("holds_out", [True, False])
def test_a_fit_is_judged_by_its_held_out_answers_even_after_a_restart(toy, holds_out):
    solver = Solver(toy, ({"x": toy.X[:4]}, toy.Y[:4] + 2) if holds_out else None)
    stages = [ec.Stage("solve", fit=solver), ec.Stage("tune", 1)]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Controller, "must_halt", lambda self: True)
        patch.setattr(Controller, "_halt", Mock(side_effect=KeyboardInterrupt))
        toy.run(toy.estimator(dropout=0), None, stages=stages)
    toy.run(toy.estimator(dropout=0), None, [events := Events()], stages=stages)
    # A checkpoint without such answers may be one from before they were kept.
    assert solver.calls == (1 if holds_out else 2)
    assert events.evaluations[0] == pytest.approx(2 * holds_out, abs=1e-5)
    assert events.evaluations[1] < 1  # The next stage is evaluated on the validation input.
    kept = [tf.train.list_variables(f"{toy.folder}/run/checkpoints/{n}/model.ckpt") for n in (1, 2)]
    assert [any("held out" in key for key, _ in keys) for keys in kept] == [holds_out, False]


def test_a_stage_is_initialized_once_before_its_first_step(toy):
    solver = Solver(toy)
    stages = [ec.Stage("first", 2), ec.Stage("second", 3, initialize=solver)]
    with pytest.raises(Killed):
        toy.run(toy.estimator(dropout=0), None, [events := Events(), KillAt(4)], stages=stages)
    losses = [results["loss"] for *_, results in events.steps]
    assert losses[1] > 1 and losses[2] == pytest.approx(0, abs=1e-6)
    toy.run(toy.estimator(dropout=0), None, stages=stages)
    assert solver.calls == 1
