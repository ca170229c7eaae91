"""Signals, disks and leftovers, on the core."""

import errno
import json
import os
import shutil
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

import estimator_cls as ec
from estimator_cls.config import SessionConfig
from estimator_cls.estimator.checkpoints import tensor_files
from estimator_cls.estimator.checkpoints.tensor_files import read_tensors
from estimator_cls.estimator.devices.startup import distribution_strategy
from estimator_cls.estimator.disk import disk_problem
from estimator_cls.estimator.versions import list_versions
from estimator_cls.exporters import BestExporter, FinalExporter
from estimator_cls.hooks import MetricsFileHook
from estimator_cls.runs.model_paths import find_checkpoint
from estimator_cls.support import cache
from estimator_cls.support.atomic import temporary_path


class SignalAt(ec.SessionRunHook):
    def __init__(self, step, *numbers):
        self.step, self.numbers = step, numbers

    def after_run(self, run_context, run_values):
        for number in self.numbers if run_context.step == self.step else ():
            signal.raise_signal(number)


@pytest.fixture(autouse=True)
def _ctrl_c_works():
    """A shell starts a background job with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("number", "step"), [(signal.SIGINT, 3), (signal.SIGTERM, 4), (signal.SIGTERM, 8)]
)
def test_a_signal_saves_its_step_and_the_resume_misses_nothing(toy, number, step):
    def run(name, *hooks):
        exporter = FinalExporter("final", toy.receiver)
        estimator = toy.estimator(name)
        toy.run(estimator, 8, [MetricsFileHook(1), *hooks], [exporter], every_steps=4)
        return estimator

    handlers = [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(KeyboardInterrupt, match=f"Stopped at step {step}.*same command resumes"):
        run("run", SignalAt(step, number))
    assert [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert toy.steps()[-1] == step
    np.testing.assert_equal(toy.weights(run("run")), toy.weights(run("whole")))
    assert len(list_versions(toy.folder / "run/export/final")) == 1
    curves = [
        [
            (row["step"], row["split"], row["loss"])
            for row in map(json.loads, (toy.folder / name / "metrics.jsonl").open())
        ]
        for name in ("run", "whole")
    ]
    assert curves[0] == curves[1]


def test_a_second_signal_does_not_wait(toy):
    with pytest.raises(KeyboardInterrupt):
        toy.run(toy.estimator(), 8, [SignalAt(3, signal.SIGINT, signal.SIGINT)], every_steps=2)
    assert toy.steps() == [2]


def test_plain_training_saves_on_a_signal_too(toy):
    with pytest.raises(KeyboardInterrupt, match="Stopped at step 2"):
        toy.estimator().train(toy.train_input, [SignalAt(2, signal.SIGTERM)])
    assert toy.steps() == [2]


def test_a_fit_after_a_signal_still_reaches_the_checkpoint(toy):
    def model_fn(features, labels, mode):
        scale = ec.get_or_create("scale", lambda: keras.Variable(1.0))
        median = ec.get_or_create("median", lambda: tf.Variable(0.0, trainable=False, name="m"))
        return ec.EstimatorSpec(
            mode,
            loss=tf.reduce_mean((scale * features["x"][:, 0] - labels) ** 2),
            optimizer=ec.get_or_create("optimizer", keras.optimizers.SGD),
            trainable_variables=[scale],
            evaluation_fit=ec.GatheredMetric(lambda y: median.assign(np.median(y)), [labels]),
        )

    with pytest.raises(KeyboardInterrupt):
        toy.run(ec.Estimator(model_fn, toy.folder), 2, [SignalAt(2, signal.SIGTERM)], every_steps=2)
    toy.run(estimator := ec.Estimator(model_fn, toy.folder), 2, every_steps=2)
    saved = read_tensors(estimator.latest_checkpoint())
    assert [v for key, v in saved.items() if key.startswith("median/")] == [np.median(toy.Y)]


def test_a_full_disk_in_a_checkpoint_spoils_nothing(toy, monkeypatch):
    toy.run(toy.estimator(), 2)
    write = tensor_files.write_tensors

    def fill(prefix, tensors):
        write(prefix, tensors)
        raise tf.errors.ResourceExhaustedError(None, None, f"{prefix}; No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "write_tensors", fill)
        with pytest.raises(ec.RunError, match=r"No space left on device.*Free some space"):
            toy.run(toy.estimator(), 4)
    assert toy.steps() == [1, 2]
    assert not list(toy.folder.rglob(".partial-*"))
    assert toy.run(toy.estimator(), 4)[0]["global_step"] == 4


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (OSError(errno.EROFS, os.strerror(errno.EROFS), "/a/b"), "/a/b: Read-only"),
        (OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)), "Free some space"),
        (shutil.Error([("a", "b", "[Errno 28] No space left on device")]), "Free some space"),
        (OSError("4096 requested and 0 written"), "Free some space"),
        (OSError(errno.ENOENT, "No such file", "No space left on device"), None),
        (tf.errors.ResourceExhaustedError(None, None, "OOM when allocating"), None),
    ],
)
def test_which_errors_are_the_disks(tmp_path, error, words):
    problem = disk_problem(error, tmp_path)
    assert words in str(problem) if words else problem is None


def test_leftovers_of_a_kill_are_removed(toy):
    toy.run(toy.estimator(), 1)
    leftovers = [temporary_path(toy.folder / "run" / at) for at in ("checkpoints", "export/best")]
    for leftover in leftovers:
        (leftover / "variables").mkdir(parents=True)
    toy.run(toy.estimator(), 2)
    assert not any(leftover.exists() for leftover in leftovers)


def test_old_leftovers_leave_the_cache(tmp_path):
    (entry := cache.entry(tmp_path, "features", "key")).mkdir()
    old = [entry / ".partial-0.npy", entry.parent / ".partial-1"]
    kept = [entry / ".partial-2.npy", entry / "shard.npy"]
    for path in (*old, *kept):
        path.touch()
    for path in (*old, kept[1]):
        os.utime(path, (0, 0))
    cache.trim(tmp_path, 2**30)
    assert [path.exists() for path in (*old, *kept)] == [False, False, True, True]


def test_a_run_folder_stands_for_its_best_checkpoint(toy):
    toy.run(
        toy.estimator(scores=[0, 1, 9, 2]),
        3,
        (),
        [BestExporter("best", toy.receiver, metric="score")],
    )
    (toy.folder / "run/config.yaml").write_text("format_version: 1\n")
    assert find_checkpoint(toy.folder / "run")[1].endswith("checkpoints/2/model.ckpt")


@pytest.mark.parametrize(("devices", "parts"), [(1, 3), (2, 1), (2, 3)])
def test_empty_shares_and_parts_change_nothing(toy, devices, parts):
    def run(name, devices, parts):
        strategy = distribution_strategy(SessionConfig(logical_cpus=devices))
        estimator = toy.estimator(name, ec.RunConfig(train_distribute=strategy), dropout=0)
        # Batches of 7, 7, 7 and 1.
        spec = ec.TrainSpec(lambda: toy.eval_input(7), 5, accumulation_steps=parts)
        ec.train_and_evaluate(estimator, spec, ec.EvalSpec(toy.eval_input))
        return toy.weights(estimator)

    for left, right in zip(run("plain", 1, 1), run("split", devices, parts), strict=True):
        np.testing.assert_allclose(left, right, atol=1e-5)
