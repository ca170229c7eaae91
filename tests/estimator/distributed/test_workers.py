"""Real processes, joined by TF_CONFIG over loopback."""

import signal

import numpy as np
import pytest

from estimator_cls.estimator.versions import list_versions
from tests.estimator.distributed import tiny

TWENTY = ["--max_steps", "20", "--eval_every_steps", "20", "--set=train.learning_rate=0.01"]
# No later evaluation gains this much.
NO_GAIN = ["--max_steps", "90", "--eval_every_steps", "4", "--set=train.min_delta=5"]
TWO_DEVICES = "--set=session.logical_cpus=2"


@pytest.mark.slow
def test_one_device_two_devices_and_two_workers_take_the_same_steps(job):
    uneven = [*TWENTY, "--batch_size", "5"]
    job.run("one", *uneven)
    job.run("devices", *uneven, TWO_DEVICES)
    job.run("workers", *uneven, worker=2)
    for name in ("devices", "workers"):
        assert job.difference("one", name) < 1e-5
        for split in ("train", "val"):
            losses = ([row["loss"] for row in job.rows(run, split)] for run in ("one", name))
            np.testing.assert_allclose(*losses, atol=1e-5)


@pytest.mark.slow
def test_two_workers_recover_from_a_kill_and_stop_early_together(job):
    job.exports = True
    flags = [*NO_GAIN, "--patience", "2", "--set=export.best_every_steps=99"]
    outputs = job.run("run", *flags, worker=2, each={1: ["MISHAP=SIGKILL 6"]}, statuses=[1, -9])
    assert "Lost contact with worker 1" in outputs[0]
    assert job.summary("run")["status"] == "failed"
    outputs = job.run("run", *flags, worker=2)
    assert "from step 4" in outputs[0]
    assert "on every interface" in outputs[0]
    assert (job.summary("run")["steps"], job.summary("run")["stop_reason"]) == (12, "stopped_early")
    assert [row["step"] for row in job.rows("run", "val")] == [4, 8, 12]
    assert "validation" not in outputs[1]
    assert ["A report was due." in output for output in outputs] == [True, False]


@pytest.mark.slow
def test_sigterm_on_one_worker_saves_for_all_and_one_device_resumes(job):
    job.run("whole", *TWENTY)
    outputs = job.run("run", *TWENTY, worker=2, each={1: ["MISHAP=SIGTERM 7"]}, statuses=[130, 130])
    assert all("Stopped at step 7" in output for output in outputs)
    assert list_versions(job.folder / "run/checkpoints") == [7]
    job.run("run", *TWENTY)
    assert job.difference("whole", "run") < 1e-5


@pytest.mark.slow
def test_workers_with_two_devices_each_synchronise_batch_norm(job):
    """Batch 3 on four replicas leaves one with nothing."""
    flags = [
        *TWENTY,
        *("--batch_size", "3", "--set=plugins.options.batch_norm=true"),
        *("--set=train.moving_average_decay=0.7", "--set=train.optimizer.clip_norm=0.1"),
    ]
    job.run("one", *flags)
    job.run("four", *flags, TWO_DEVICES, "--set=session.sync_batch_norm=true", chief=1, worker=1)
    assert job.difference("one", "four") < 1e-4


@pytest.mark.slow
def test_validation_uses_the_statistics_that_are_saved(job):
    flags = [*TWENTY, "--set=plugins.options.batch_norm=true", "--set=train.accumulation_steps=2"]
    # The evaluator knows only the checkpoint. At batch 1 each worker has one part and an empty one.
    job.run("two", *flags, "--batch_size", "1", worker=2)
    job.run("saved", *flags, "--batch_size", "1", worker=2, evaluator=1)
    (pooled,), (alone,) = job.rows("two", "val"), job.rows("saved", "val")
    assert pooled["loss"] == pytest.approx(alone["loss"], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
def test_each_worker_computes_its_share_of_the_features(job, shared):
    flags = ["--trainable", "head", "--max_steps", "12", "--eval_every_steps", "12"]
    caches = {} if shared else {1: ["--cache_dir", job.folder / "other"]}
    outputs = job.run("two", *flags, worker=2, each=caches)
    for output, count in zip(outputs, (5, 4), strict=True):
        assert f"Training features: {count} computed" in output
        assert f"Validation features: {count} computed" in output
    assert "computed" not in job.run("one", *flags)[0]
    assert job.difference("one", "two") < 1e-4


@pytest.mark.slow
def test_a_hook_on_one_worker_stops_all(job):
    job.run("run", *TWENTY, worker=3, each={2: ["MISHAP=stop 3"]})
    assert job.summary("run")["steps"] == 3


@pytest.mark.slow
def test_all_workers_fail_on_a_nan(job):
    flags = ["--max_steps", "20", "--eval_every_steps", "20", "--set=train.learning_rate=1e38"]
    assert all("diverged" in out for out in job.run("run", *flags, worker=2, statuses=[1, 1]))
    assert not list_versions(job.folder / "run/checkpoints")


@pytest.mark.slow
def test_a_dead_chief_ends_the_workers(job):
    outputs = job.run(
        "run", *TWENTY, chief=1, worker=2, each={0: ["MISHAP=SIGKILL 3"]}, statuses=[-9, 1, 1]
    )
    assert all("Lost contact with the chief" in output for output in outputs[1:])


@pytest.mark.slow
def test_a_frozen_worker_is_given_up_on(job):
    flags = [*TWENTY, "--set=session.peer_timeout_secs=5"]
    chief, frozen = job.start("run", *flags, worker=2, each={1: ["MISHAP=SIGSTOP 3"]})
    try:
        assert chief.wait(timeout=200) == 1
        assert "Lost contact with worker 1" in chief.output
    finally:
        frozen.send(signal.SIGKILL)


@pytest.mark.slow
def test_a_worker_that_never_comes_is_named(job):
    (output,) = job.run(
        "run", *TWENTY, "--set=session.join_timeout_secs=1", worker=2, only=[0], statuses=[1]
    )
    assert "no answer from worker 1 (127.0.0.1:" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch_size", "6"], "train.batch_size is 4 on the chief and 6 on worker 1"),
        (["--data", "other"], "images or labels of worker 1"),
        (["--model_dir", "elsewhere"], "The run folder is not shared"),
        ([TWO_DEVICES], "same number of devices"),
    ],
)
def test_workers_that_differ_are_refused(job, flags, message):
    tiny.write_images(job.folder / "other", noise=20)
    flags = [job.folder / flag if flag in ("other", "elsewhere") else flag for flag in flags]
    outputs = job.run("run", *TWENTY, worker=2, each={1: flags}, statuses=[2, 2])
    assert all(message in output for output in outputs)
    assert not (job.folder / "elsewhere").exists()  # Only the chief writes.


@pytest.mark.slow
def test_the_core_with_inputs_of_uneven_length(launcher, tmp_path):
    module = "tests.estimator.distributed.regression"
    processes = launcher.start_cluster({"worker": 2}, module, tmp_path / "two")
    processes.append(launcher.start(module, tmp_path / "one"))
    assert [process.wait() for process in processes] == [0, 0, 0], processes[0].output
    assert tiny.largest_difference(*(tiny.weights(tmp_path / n) for n in ("one", "two"))) < 1e-5
    for process in processes:
        assert process.output.splitlines()[-1] == "steps 3, rows 0 1 2 3 4 5 6 7 8"


@pytest.mark.parametrize("cluster", [{"worker": 2}, {"worker": 1, "evaluator": 1}])
@pytest.mark.slow
def test_a_cluster_measures_its_way_to_the_same_head(
    launcher, job, tiny_dinov2, built_once, cluster
):
    def run(folder, name, **counts):
        flags = ["--data", job.data, "--model_dir", folder / name, "--network", tiny_dinov2]
        flags += ["--image_size", "28", "--gpu", "none", "--cache_dir", folder / "cache"]
        script, exports = "tests.estimator.distributed.unreported", "yes" if counts else "no"
        processes = [
            launcher.start(script, *flags, TF_CONFIG=config, EXPORTS=exports)
            for config in launcher.tf_configs(**counts) or [""]
        ]
        ended = [process.wait() for process in processes]
        assert not any(ended), "\n".join(process.output for process in processes)
        assert "head (in closed form)" in processes[0].output

    alone = built_once("head_measured_alone", lambda folder: run(folder, "one"))
    (job.folder / "one").symlink_to(alone / "one")
    run(job.folder, "many", **cluster)
    assert job.difference("one", "many", step=1) < 1e-2
    assert len(list_versions(job.folder / "many/export/best")) == 1
