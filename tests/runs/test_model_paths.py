"""What a run is, and which model each way of naming it stands for."""

import os
import shutil
import signal

import pytest

import estimator_cls as ec
from estimator_cls.errors import InputError
from estimator_cls.exporters import BestExporter
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.model_paths import find_checkpoint, find_export, find_model
from estimator_cls.training.resume import check_ours


def test_each_way_of_naming_a_model(trained_run):
    best, run = RunFolder(trained_run).newest_export(), trained_run
    for given, kind, path in [
        (run, "saved_model", best),
        (run / "export/best", "saved_model", best),
        (best, "saved_model", best),
        (run / "checkpoints", "checkpoint", run / "checkpoints/60/model.ckpt"),
        (run / "checkpoints/30", "checkpoint", run / "checkpoints/30/model.ckpt"),
    ]:
        found = find_model(given)
        assert (found.kind, found.path, found.run.path) == (kind, path, run)
    assert find_checkpoint(run / "export/final")[1].endswith("checkpoints/60/model.ckpt")
    with pytest.raises(InputError, match="is no SavedModel"):
        find_export(run / "checkpoints")


def test_a_run_is_told_from_a_folder_that_looks_like_one(trained_run, tmp_path):
    assert RunFolder.containing(trained_run / "tensorboard") is None
    (tmp_path / "summary.json").write_text('{"title": "My own"}')
    assert not RunFolder(tmp_path).is_run
    with pytest.raises(InputError, match=r"holds summary.json but is not a run folder"):
        check_ours(RunFolder(tmp_path))
    for lost in ("summary.json", "checkpoints"):
        run = shutil.copytree(trained_run, tmp_path / lost[:4], ignore=shutil.ignore_patterns(lost))
        assert find_model(run).run.path == run


def test_after_a_stop_just_past_a_new_best_every_command_means_the_same_step(toy, caplog):
    class Stop(ec.SessionRunHook):
        def after_checkpoint(self, run_context):
            if run_context.step == 12:
                os.kill(os.getpid(), signal.SIGTERM)

    config = ec.RunConfig(keep_checkpoint_max=1)
    estimator, run = toy.estimator("run", config, scores=list(range(99))), toy.folder / "run"
    with pytest.raises(KeyboardInterrupt):
        best = BestExporter("best", toy.receiver, metric="score", every_steps=10)
        toy.run(estimator, 20, [Stop()], [best], every_steps=2)
    (run / "config.yaml").write_text("format_version: 1\n")
    assert toy.steps() == [10, 12]
    assert find_model(run).manifest().step == 10
    assert find_checkpoint(run)[1].endswith("checkpoints/10/model.ckpt")

    shutil.rmtree(run / "checkpoints/10")  # The release did not keep it.
    assert RunFolder(run).best_step() == 12
    assert "checkpoint, 10, is gone" in caplog.text
