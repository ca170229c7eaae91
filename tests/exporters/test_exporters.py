import os
import shutil
import stat

import numpy as np
import pytest
import tensorflow as tf

import estimator_cls as ec
from estimator_cls.estimator import versions
from estimator_cls.estimator.signatures import Signatures
from estimator_cls.exporters import BestExporter, FinalExporter, LatestExporter
from estimator_cls.hooks import EarlyStoppingHook
from estimator_cls.predictors.graph_model import GraphModel
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_export
from estimator_cls.serving.answers import read_answers
from estimator_cls.serving.warmup import replay_warmup
from tests.killing import KillAt, Killed


def exported(toy, name):
    base = toy.folder / "run/export" / name
    return [read_manifest(base / str(number)).step for number in versions.list_versions(base)]


def best_and_final(toy, **options):
    return [
        BestExporter("best", toy.receiver, metric="score", **options),
        FinalExporter("final", toy.receiver),
    ]


def test_an_early_stop_leaves_a_final_export(toy):
    hook = EarlyStoppingHook("score", patience=2)
    toy.run(toy.estimator(scores=[0, 1, 5, 2, 2, 9]), 50, [hook], best_and_final(toy))
    assert (exported(toy, "best"), exported(toy, "final")) == ([1, 2], [4])


def test_the_first_and_only_evaluation_is_exported(toy):
    _, paths = toy.run(toy.estimator(), 3, exporters=best_and_final(toy), every_steps=100)
    assert (exported(toy, "best"), exported(toy, "final")) == ([3], [3])
    assert [path.parent.name for path in paths] == ["best", "final"]


def test_a_restart_does_not_export_a_worse_best(toy):
    scores = [0, 1, 9, 2, 3, 4, 5]
    with pytest.raises(Killed):
        toy.run(toy.estimator(scores=scores), 6, [KillAt(4)], best_and_final(toy))
    toy.run(toy.estimator(scores=scores), 6, exporters=best_and_final(toy))
    assert exported(toy, "best") == [1, 2]


def test_losing_checkpoints_does_not_export_a_worse_best(toy):
    scores = [0, 1, 2, 9]
    toy.run(toy.estimator(scores=scores), 3, exporters=best_and_final(toy))
    for step in (2, 3):
        shutil.rmtree(toy.folder / f"run/checkpoints/{step}")
    toy.run(toy.estimator(scores=scores), 3, exporters=best_and_final(toy))
    assert exported(toy, "best") == [1, 2, 3]


@pytest.mark.parametrize("failing_call", [2, 3])
def test_an_export_that_was_cut_short_is_tried_again(toy, monkeypatch, failing_call):
    calls, save = [], Signatures.save

    def dying_save(self, folder):
        save(self, folder)
        calls.append(folder)
        if len(calls) == failing_call:
            raise Killed

    monkeypatch.setattr(Signatures, "save", dying_save)
    with pytest.raises(Killed):
        toy.run(toy.estimator(scores=[0, 1, 9, 2]), 3, exporters=best_and_final(toy))
    assert not any(folder.name.isdigit() or folder.exists() for folder in calls)
    toy.run(toy.estimator(scores=[0, 1, 9, 2]), 3, exporters=best_and_final(toy))
    assert (exported(toy, "best"), exported(toy, "final")) == ([1, 2], [3])


def test_a_waiting_best_is_exported_with_its_own_weights(toy):
    config = ec.RunConfig(keep_checkpoint_max=1)
    estimator = toy.estimator(config=config, scores=[0, 1, 2, 3, 0, 4, 5, 0])
    toy.run(estimator, 7, exporters=best_and_final(toy, every_steps=4))
    assert exported(toy, "best") == [3, 6]
    toy.run(undisturbed := toy.estimator("plain"), 7)
    np.testing.assert_equal(toy.weights(estimator), toy.weights(undisturbed))

    for name, step in (("best", 6), ("final", 7)):
        rows = estimator.predict(
            toy.eval_input, checkpoint_path=toy.folder / f"run/checkpoints/{step}"
        )
        expected = [row["y"] for row in rows]
        export = find_export(toy.folder / "run/export" / name)
        with GraphModel(export) as model:
            np.testing.assert_allclose(model.run("", {"x": toy.X})["y"], expected, atol=1e-5)
        in_python = tf.saved_model.load(str(export)).signatures["serving_default"](x=toy.X)
        np.testing.assert_allclose(in_python["y"], expected, atol=1e-5)


def test_a_lower_loss_breaks_a_tie(toy):
    exporter = BestExporter("best", toy.receiver, metric="accuracy")
    for step, loss in enumerate([0.5, 0.3, 0.4]):
        exporter.after_evaluation({"accuracy": 1.0, "loss": loss, "global_step": step})
    assert exporter.best_step == 1


def test_within_the_margin_the_loss_decides(toy):
    exporter, steps = BestExporter("best", toy.receiver, metric="accuracy", margin=0.01), []
    for step, (accuracy, loss) in enumerate([(0.9, 0.3), (0.907, 0.4), (0.899, 0.2), (0.92, 0.5)]):
        exporter.after_evaluation({"accuracy": accuracy, "loss": loss, "global_step": step})
        steps.append(exporter.best_step)
    assert steps == [0, 0, 2, 3]


def test_ties_do_not_drift_down_and_a_resumed_run_knows_the_top(toy):
    exporter = BestExporter("best", toy.receiver, metric="accuracy", margin=0.015)
    for step in range(10):  # Each evaluation loses one image in a hundred, and has a lower loss.
        metrics = {"accuracy": 0.9 - 0.01 * step, "loss": 1 - 0.01 * step, "global_step": step}
        exporter.after_evaluation(metrics)
        exporter.set_state(exporter.get_state())
    assert exporter.best_step == 1


def test_latest_keeps_the_newest_and_stores_no_real_inputs(toy):
    toy.run(
        toy.estimator(), 4, exporters=[LatestExporter("latest", toy.receiver, exports_to_keep=2)]
    )
    assert exported(toy, "latest") == [3, 4]
    export = find_export(toy.folder / "run/export/latest")
    with GraphModel(export) as model:
        assert replay_warmup(model, export) == 1
    assert not read_answers(export)["serving_default"][0]["x"].any()
    assert not any(toy.X[0].tobytes() in p.read_bytes() for p in export.rglob("*") if p.is_file())


def test_final_reuses_the_best_when_the_weights_are_the_same(toy, monkeypatch):
    calls, save = [], Signatures.save
    monkeypatch.setattr(Signatures, "save", lambda *given: calls.append(save(*given)))
    toy.run(toy.estimator(), 1, exporters=best_and_final(toy))
    assert (len(calls), exported(toy, "final")) == (1, [1])


def test_an_export_that_answers_otherwise_is_not_published(toy):
    def noisy():
        inputs = {"x": tf.TensorSpec([None, 3])}
        return ec.ServingInputReceiver(
            inputs, outputs_fn=lambda p: p["y"] + tf.cast(tf.timestamp() % 1, tf.float32)
        )

    with pytest.raises(ec.RunError, match="does not give the trainer's answers"):
        toy.run(toy.estimator(), 1, exporters=[FinalExporter("final", noisy)])
    assert not list((toy.folder / "run/export/final").iterdir())


def test_a_later_version_with_the_wrong_weights_is_not_published(toy, monkeypatch):
    save = Signatures.save

    def stale_save(self, folder):
        save(self, folder)
        if earlier := versions.latest_version(folder.parent):
            shutil.copytree(earlier / "variables", folder / "variables", dirs_exist_ok=True)

    monkeypatch.setattr(Signatures, "save", stale_save)
    with pytest.raises(ec.RunError, match="does not give the trainer's answers"):
        toy.run(toy.estimator(), 2, exporters=[LatestExporter("latest", toy.receiver)])
    assert exported(toy, "latest") == [1]


def test_version_numbers_only_grow(tmp_path):
    (tmp_path / "99999999999").mkdir()
    published = [versions.publish_version(tmp_path, lambda _: None).name for _ in range(2)]
    assert published == ["100000000000", "100000000001"]


@pytest.mark.parametrize("umask", [0o022, 0o027])
def test_published_files_follow_the_umask(toy, umask):
    previous = os.umask(umask)
    try:
        _, exports = toy.run(toy.estimator(), 1, exporters=best_and_final(toy))
    finally:
        os.umask(previous)
    for path in (path for export in exports for path in [export, *export.rglob("*")]):
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask
