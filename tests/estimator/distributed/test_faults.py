"""The `train` command on a real small disk, out of memory, and killed."""

import json
import signal
import subprocess
import sys

import pytest
import tensorflow as tf

from estimator_cls import api
from estimator_cls.config import Config
from estimator_cls.errors import RunError
from estimator_cls.estimator.versions import list_versions
from estimator_cls.training import fitting
from tests.estimator.distributed.launcher import ROOT

EIGHT = ["--max_steps", "8", "--eval_every_steps", "4"]


def contents(folder):
    """The checkpoints' weights and the exports."""
    files = [*folder.glob("checkpoints/*/model.*"), *folder.glob("export/*/[0-9]*/**/*")]
    return {path: path.read_bytes() for path in files if path.is_file()}


def test_out_of_memory_names_the_batch_and_accumulation(nine_images, tmp_path, monkeypatch):
    def exhaust(*_):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    monkeypatch.setattr(fitting, "train_and_evaluate", exhaust)
    settings = {"model.network": "small_cnn", "train.batch_size": 6}
    with pytest.raises(RunError, match=r"--batch_size 6 and train\.accumulation_steps=1"):
        api.train(nine_images, tmp_path, config=Config(), settings=settings)
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"


@pytest.mark.slow
def test_a_second_trainer_is_refused_and_a_dead_ones_lock_is_not(job):
    (first,) = job.start("run", *EIGHT, each={0: ["MISHAP=SIGSTOP 6"]})
    try:
        assert first.until((job.folder / "run/checkpoints/4").exists)
        assert "Another process is training" in job.run("run", *EIGHT, statuses=[2])[0]
        assert job.summary("run")["status"] == "running"
    finally:
        first.send(signal.SIGKILL)
    first.wait()
    (output,) = job.run("run", *EIGHT, each={0: ["MISHAP=SIGINT 7"]}, statuses=[130])
    assert "The same command resumes" in output
    assert (job.summary("run")["status"], job.summary("run")["steps"]) == ("interrupted", 7)


@pytest.mark.slow
def test_a_full_or_read_only_disk_is_named_and_spoils_nothing(job, launcher):
    job.exports = True
    (disk := job.folder / "disk").mkdir()
    launcher.mount("-t", "tmpfs", "-o", "size=32m", "tmpfs", disk)
    outside = launcher.seen_from_outside(disk)
    flags = [*EIGHT, "--set=train.keep_checkpoint_max=0", "--set=export.exports_to_keep=0"]
    job.run("disk/run", *flags, "--max_steps", "4")
    before = contents(outside / "run")

    launcher.mount("-o", "remount,ro", disk)
    (output,) = job.run("disk/run", *flags, statuses=[1])
    assert "Read-only file system" in output
    assert "Make it writable" in output
    launcher.mount("-o", "remount,rw", disk)

    # With more and more room, the disk fills in the summary, a checkpoint and an export.
    checkpoint = sum(file.stat().st_size for file in outside.glob("run/checkpoints/4/*"))
    for free_pages in (0, 5, checkpoint // 4096 + 40):
        with (outside / "filler").open("wb", buffering=0) as filler:
            filler.truncate(filler.write(bytes(32 * 2**20)) - free_pages * 4096)
        (output,) = job.run("disk/run", *flags, statuses=[1])
        assert "No space left on device" in output.splitlines()[-1], output
        assert "Free some space" in output
        assert before.items() <= contents(outside / "run").items()
        assert not list(outside.rglob(".partial-*"))
    assert list_versions(outside / "run/checkpoints") == [4, 8]

    (outside / "filler").unlink()
    job.run("disk/run", *flags)
    assert json.loads((outside / "run/summary.json").read_text())["final"]["step"] == 8


@pytest.mark.slow
@pytest.mark.parametrize("script", ["scripts.crash_test --kills 4", "scripts.soak_test"])
def test_the_scripts(script):
    done = subprocess.run([sys.executable, "-m", *script.split()], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
