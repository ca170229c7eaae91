"""A chief with an evaluator task, each a real process."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from estimator_cls.estimator.versions import latest_version
from tests.estimator.distributed import tiny

# No later evaluation gains this much.
NO_GAIN = ["--max_steps", "90", "--eval_every_steps", "4", "--set=train.min_delta=5"]
TWELVE = ["--max_steps", "12", "--eval_every_steps", "4", "--set=train.learning_rate=0.02"]


@pytest.fixture
def job(job):
    job.exports = True
    return job


def manifest(run, exporter):
    version = latest_version(run / "export" / exporter)
    return json.loads((version / "assets.extra/manifest.json").read_text())


@pytest.mark.slow
def test_the_evaluator_stops_the_chief_and_leaves_both_exports(job):
    two_devices = {0: ["--set=session.logical_cpus=2"]}
    flags = [*NO_GAIN, "--patience", "2"]
    chief, evaluator = job.run("run", *flags, chief=1, evaluator=1, each=two_devices)
    assert "Exported" in evaluator
    assert "Exported" not in chief
    summary = job.summary("run")
    # The third evaluation uses up the patience, and is heard of at the fourth.
    assert (summary["stop_reason"], summary["final"]["step"]) == ("stopped_early", 16)
    rows = job.rows("run", "val")
    assert [row["step"] for row in rows] == [4, 8, 12, 16]
    best = max(rows, key=lambda row: (row["accuracy"], -row["loss"]))
    assert summary["best"]["step"] == best["step"]
    assert (Path(summary["best"]["export"]) / "saved_model.pb").exists()


@pytest.mark.slow
def test_what_the_evaluator_fits_reaches_the_exports(job):
    listing = job.folder / "labels.csv"
    with listing.open("w") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "labels", "split"])
        for at, path in enumerate(sorted(job.data.glob("*/*/*.png"))):
            writer.writerow([path, path.parent.name + ";odd" * (at % 2), path.parts[-3]])
    job.data = listing
    flags = [*TWELVE, "--set=export.best_every_steps=99"]
    job.run("alone", *flags)
    job.run("workers", *flags, worker=2)
    job.run("both", *flags, worker=2, evaluator=1)
    for exporter in ("best", "final"):
        expected = manifest(job.folder / "alone", exporter)
        assert set(expected["model"]["thresholds"]) != {0.5}
        for name in ("workers", "both"):
            given = manifest(job.folder / name, exporter)
            assert given["step"] == expected["step"]
            assert given["metrics"] == pytest.approx(expected["metrics"], abs=1e-4)
            np.testing.assert_allclose(
                given["model"]["thresholds"], expected["model"]["thresholds"], atol=1e-3
            )


@pytest.mark.slow
def test_a_job_with_an_evaluator_survives_the_loss_of_either_task(job):
    tasks = {"chief": 1, "evaluator": 1}
    flags = [*TWELVE, "--max_steps", "24", "--set=session.peer_timeout_secs=15"]
    job.run("whole", *flags)
    outputs = job.run("run", *flags, **tasks, each={0: ["MISHAP=SIGKILL 10"]}, statuses=[-9, 1])
    assert "Lost contact with the chief" in outputs[1]

    chief, evaluator = job.start("run", *flags, **tasks)
    assert evaluator.until(lambda: "Evaluated step" in evaluator.output)
    evaluator.send(9)
    assert chief.wait() == 1
    assert "Lost contact with the evaluator" in chief.output

    job.run("run", *flags, **tasks)
    assert job.difference("whole", "run") == 0
    assert job.summary("run")["best"]["step"] == job.summary("whole")["best"]["step"]
    assert [row["step"] for row in job.rows("run", "val")] == [4, 8, 12, 16, 20, 24]
    events = EventAccumulator(str(job.folder / "run/tensorboard"), {"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("val/loss")] == [4, 8, 12, 16, 20, 24]

    assert all("already finished" in output for output in job.run("run", *flags, **tasks))
    job.run("run", *flags, "--max_steps", "28", **tasks)
    assert job.summary("run")["final"]["step"] == 28


@pytest.mark.slow
def test_the_second_stage_starts_from_the_best_that_the_evaluator_found(job):
    flags = [
        *("--trainable", "auto", "--max_steps", "20", "--eval_every_steps", "4"),
        *("--set=model.pretrained=true", "--set=train.head_steps=12"),
        *("--set=train.cached_views=0", "--set=train.monitor=loss", "--set=train.monitor_mode=max"),
    ]
    job.run("alone", *flags)
    job.run("run", *flags, worker=2, evaluator=1)
    assert [row["stage"] for row in job.rows("run", "val")] == ["head"] * 3 + ["tune"] * 2
    assert job.summary("run")["best"]["step"] == job.summary("alone")["best"]["step"] < 12
    assert tiny.largest_difference(*(tiny.weights(job.folder / n) for n in ("alone", "run"))) < 1e-4


@pytest.mark.slow
def test_an_evaluator_that_never_comes_is_named(job):
    job.exports = False
    flags = [*TWELVE, "--set=session.join_timeout_secs=1"]
    (output,) = job.run("run", *flags, chief=1, evaluator=1, only=[0], statuses=[1])
    assert "no sign of the evaluator" in output
    job.run("run", *flags)  # The run can do without.
    assert job.summary("run")["steps"] == 12
