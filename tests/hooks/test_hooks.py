import json
import math
import sys

import keras
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import estimator_cls as ec
from estimator_cls import hooks
from estimator_cls.estimator.callbacks import SessionRunContext
from estimator_cls.estimator.versions import list_versions
from estimator_cls.exporters import BestExporter
from tests.killing import KillAt, Killed


def stops_at(hook, scores, metric="score"):
    context = ec.SessionRunContext(None)
    for context.step, score in enumerate(scores, start=1):
        hook.after_evaluation(context, {metric: score, "global_step": context.step})
        if context.stage_end_requested:
            return context.step
    return None


@pytest.mark.parametrize(
    ("options", "scores", "step"),
    [
        ({"patience": 2}, [1, 2, 2, 1, 9], 4),
        ({"patience": 2}, [1, 0, 2, 0, 3, 0], None),
        ({"patience": 2, "mode": "min"}, [3, 2, 1, 2, 3], 5),
        ({"patience": 2, "min_delta": 0.5}, [1, 1.2, 1.4, 9], 3),
        ({"patience": 3, "min_delta": 0.5}, [1, 1.2, 1.4, 1.6, 1.8], None),
        ({"patience": 1}, [1, math.nan], 2),
        ({"patience": 0}, [9, 1, 1, 1, 1, 1, 1], None),
    ],
)
def test_early_stopping(options, scores, step):
    assert stops_at(hooks.EarlyStoppingHook("score", **options), scores) == step


def test_a_loss_is_minimised_and_an_unknown_metric_is_named():
    assert stops_at(hooks.EarlyStoppingHook(patience=1), [3, 2, 4], "loss") == 3
    with pytest.raises(ec.InputError, match="Did you mean score"):
        stops_at(hooks.EarlyStoppingHook("scor"), [1])


def test_patience_survives_a_restart_and_is_renewed_by_more_steps(toy):
    def run(max_steps, *extra):
        estimator = toy.estimator(scores=[0, 9, *[1] * 30])
        return toy.run(estimator, max_steps, [hooks.EarlyStoppingHook("score", patience=3), *extra])

    with pytest.raises(Killed):
        run(20, KillAt(4))
    assert run(20)[0]["global_step"] == 4
    assert run(20)[0]["global_step"] == 4
    assert run(25)[0]["global_step"] == 7


@pytest.mark.parametrize(("threshold", "last_step"), [(0.9, 3), (0.95, 5)])
def test_a_good_enough_stage_is_the_last(toy, threshold, last_step):
    estimator = toy.estimator(scores=[0, 0.5, 0.925, 0.8, 0.8, 0.8])
    hook = hooks.GoodEnoughHook("first", "score", threshold)
    metrics, _ = toy.run(
        estimator, None, [hook], stages=[ec.Stage("first", 3), ec.Stage("second", 2)]
    )
    assert metrics["global_step"] == last_step


@pytest.mark.parametrize(
    ("losses", "continued", "ends_at"),
    [([1.2, 1.1, 0.1], False, 5), ([1.2, 0.9, 1.5, 1.5], False, None), ([2] * 4, True, None)],
)
def test_a_stage_that_has_not_won_after_its_probe_ends(tmp_path, losses, continued, ends_at):
    hook, ended = hooks.ProbeHook("tune", 0.35), []
    hook.after_evaluation(SessionRunContext(tmp_path, 1, "head", 0, 1), {"loss": 1.0})
    for epoch, loss in enumerate(losses, 1):
        state, hook = hook.get_state(), hooks.ProbeHook("tune", 0.35)
        hook.set_state(state)
        context = SessionRunContext(tmp_path, 1 + 2 * epoch, "tune", 1, 11, continued)
        hook.after_restore(context)
        hook.after_evaluation(context, {"loss": loss})
        ended += [context.step] * context.stage_end_requested
    assert ended == [ends_at] * bool(ends_at)


def test_a_time_limit_stops_with_an_evaluation(toy):
    assert (
        toy.run(toy.estimator(), 50, [hooks.TimeLimitHook(0)], every_steps=9)[0]["global_step"] == 1
    )


def test_a_time_limit_lets_a_whole_stage_finish(toy):
    stages = [ec.Stage("first", 3), ec.Stage("second", 2)]
    metrics, _ = toy.run(toy.estimator(), None, [hooks.TimeLimitHook(0, ["first"])], stages=stages)
    assert metrics["global_step"] == 3


@pytest.mark.parametrize("broken", ["loss", "gradient"])
def test_the_nan_guard_leaves_the_last_good_checkpoint_and_export(toy, broken):
    def model_fn(features, mode):
        weight = ec.get_or_create("weight", lambda: keras.Variable(1.0))
        if mode == ec.ModeKeys.PREDICT:
            return ec.EstimatorSpec(mode, features["x"] * weight)
        if mode == ec.ModeKeys.EVAL:
            return ec.EstimatorSpec(mode, loss=tf.constant(0.0))
        # At the third step this is the root of 0, which has no gradient, or of -1.
        healthy = tf.cast(ec.get_global_step() != 2, tf.float32)
        loss = tf.sqrt(healthy * weight - (1 - healthy) * (broken == "loss"))
        optimizer = ec.get_or_create("optimizer", keras.optimizers.SGD)
        return ec.EstimatorSpec(mode, loss=loss, optimizer=optimizer, trainable_variables=[weight])

    estimator = ec.Estimator(model_fn, toy.folder / "run")
    with pytest.raises(hooks.NanLossDuringTrainingError, match="not finite at step 3"):
        toy.run(estimator, 9, [hooks.NanGuardHook()], [BestExporter("best", toy.receiver)])
    assert toy.steps() == [1, 2]
    assert len(list_versions(toy.folder / "run/export/best")) == 1


def test_curves_hold_no_step_twice_after_a_resume(toy):
    def run(*extra):
        writers = [hooks.MetricsFileHook(1), hooks.TensorBoardHook(1)]
        toy.run(toy.estimator(), 6, [*writers, *extra], every_steps=3)

    with pytest.raises(Killed):
        run(KillAt(5))
    # TensorBoard reads files by name. Within one second, that puts a process's 10th before its 9th.
    (first,) = (toy.folder / "run/tensorboard").iterdir()
    first.rename(first.with_name("events.out.tfevents.1"))
    path = toy.folder / "run/metrics.jsonl"
    path.write_text(path.read_text() + '{"step": 2, "spl')
    run()

    rows = [json.loads(line) for line in path.read_text().splitlines()]
    losses = {row["step"]: row["loss"] for row in rows if row["split"] == "train"}
    assert [row["step"] for row in rows] == [1, 2, 3, 3, 4, 5, 6, 6]
    events = EventAccumulator(str(toy.folder / "run/tensorboard"), {"tensors": 0}).Reload()
    drawn = [(e.step, float(tf.make_ndarray(e.tensor_proto))) for e in events.Tensors("train/loss")]
    assert drawn == [(step, pytest.approx(loss)) for step, loss in losses.items()]
    assert [event.step for event in events.Tensors("val/mae")] == [3, 6]


def test_progress_is_plain_lines_off_a_terminal(toy, capsys):
    toy.run(toy.estimator(), 3, [hooks.ProgressHook("rows", every_secs=0)])
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[2] for line in lines] == ["1/3", "2/3", "3/3"]
    assert all(word in lines[0] for word in ("loss", "rows/s", "left"))
    assert "\x1b" not in "".join(lines)


def test_progress_is_a_bar_on_a_terminal(toy, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    toy.run(toy.estimator(), 3, [hooks.ProgressHook()])
    shown = capsys.readouterr().err
    assert "\u2501" in shown
    assert "examples/s" in shown
    assert "\x1b[?25h" in shown  # The cursor is given back.
