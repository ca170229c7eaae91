import contextlib
import json
import shutil

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorflow import make_ndarray

from estimator_cls import api, evaluate
from estimator_cls.analysis.evaluate import scoring as score_model
from estimator_cls.config import SessionConfig, load_config
from estimator_cls.errors import InputError, RunError
from estimator_cls.predictors import from_checkpoint
from estimator_cls.predictors.opening import open_predictor
from estimator_cls.runs.model_paths import find_model

CLASSES = ["blue", "green", "red"]


@pytest.fixture(scope="module")
def best_export(trained_run):
    with open_predictor(find_model(trained_run), SessionConfig.get_default()) as predictor:
        yield predictor


@pytest.fixture
def loaded_once(trained_run, best_export, monkeypatch):
    """Let the tests of the figures share `trained_run`'s export, which takes seconds to load."""

    def open_shared(model, session):
        assert model.path == find_model(trained_run).path
        return contextlib.nullcontext(best_export)

    monkeypatch.setattr(score_model, "open_predictor", open_shared)


def test_metrics_are_scikit_learns_at_every_batch_size(trained_run, ten_images, loaded_once):
    rows = api.predict(trained_run, ten_images)
    scores = np.array([row.arrays["probabilities"] for row in rows], np.float64)
    truth = [CLASSES.index(row.id.partition("/")[0]) for row in rows]
    said = scores.argmax(axis=1)
    per_class = metrics.precision_recall_fscore_support(truth, said, zero_division=0)
    for batch_size in (3, 4, 10):
        result = api.evaluate(trained_run, ten_images, batch_size=batch_size, top_k=[1, 2])
        assert result.examples == 10
        assert result.accuracy == metrics.accuracy_score(truth, said) == 0.7
        assert result.loss == pytest.approx(
            -np.log(scores[range(10), truth].clip(1e-12)).mean(), 1e-5
        )
        assert result.accuracy_at_k == {1: 0.7, 2: metrics.top_k_accuracy_score(truth, scores, k=2)}
        assert result.confusion_matrix.tolist() == metrics.confusion_matrix(truth, said).tolist()
        ours = [(c.precision, c.recall, c.f1, c.examples) for c in result.per_class.values()]
        np.testing.assert_allclose(ours, np.transpose(per_class))
        assert result.f1 == pytest.approx(metrics.f1_score(truth, said, average="macro"))
        # Some images are copies, so the ten are worth fewer trials.
        low, high = binomtest(7, 10).proportion_ci(method="wilson")
        assert result.interval[0] < low < high < result.interval[1]
    whole = api.evaluate(trained_run)
    wilson = binomtest(round(9 * whole.accuracy), 9).proportion_ci(method="wilson")
    assert whole.interval == pytest.approx(tuple(wilson))


def test_top_k_from_python_is_a_number_or_a_list(trained_run, loaded_once):
    assert set(api.evaluate(trained_run, top_k=2).accuracy_at_k) == {2}
    with pytest.raises(InputError, match="top_k is '1,2'"):
        api.evaluate(trained_run, top_k="1,2")


def test_multi_label_metrics_use_the_exports_thresholds(multi_label_run):
    run = multi_label_run.model_dir
    data = load_config(run / "config.yaml").data.path
    labels = dict(line.split(",")[:2] for line in data.read_text().splitlines())
    result, rows = api.evaluate(run), api.predict(run, data, split="val")
    truth = np.array([[n in labels[row.id].split(";") for n in result.per_class] for row in rows])
    said = np.array([[name in row.predicted for name in result.per_class] for row in rows])
    scores = np.array([row.arrays["probabilities"] for row in rows])

    assert (result.headline, result.split, result.examples) == ("map", "val", 20)
    assert result.map == pytest.approx(metrics.average_precision_score(truth, scores))
    assert result.loss == pytest.approx(metrics.log_loss(truth.ravel(), scores.ravel()), 1e-4)
    assert result.f1 == pytest.approx(metrics.f1_score(truth, said, average="macro"))
    assert result.accuracy == metrics.accuracy_score(truth, said)
    np.testing.assert_equal(
        result.confusion_matrix, metrics.multilabel_confusion_matrix(truth, said)
    )
    assert result.interval[0] < result.map <= result.interval[1]

    # The export holds the moving averages, so the checkpoint must use them too.
    rebuilt = api.evaluate(run / "checkpoints" / str(result.step))
    assert rebuilt.loss == pytest.approx(result.loss, 1e-5)
    assert rebuilt.f1 == result.f1
    assert api.evaluate(multi_label_run.edge_files["tflite"]).f1 == result.f1


def test_a_multi_label_model_is_scored_on_images_of_no_class(multi_label_run, ten_images, tmp_path):
    manifest = tmp_path / "few.csv"
    manifest.write_text(f"path,label\n{ten_images}/blue/0.png,b\n{ten_images}/blue/1.png,\n")
    assert api.evaluate(multi_label_run.edge_files["tflite"], manifest).examples == 2


def test_the_command_gives_a_table_json_and_tensorboard(run_copy, tmp_path, capsys):
    assert evaluate.main([f"--model={run_copy}", "--json", str(tmp_path / "scores.json")]) == 0
    result = json.loads((tmp_path / "scores.json").read_text())
    summary = json.loads((run_copy / "summary.json").read_text())
    assert (result["split"], result["examples"]) == ("test", 9)
    assert result["accuracy"] == summary["test"]["accuracy"]
    assert result["loss"] == pytest.approx(summary["test"]["loss"], abs=1e-5)
    assert f"Accuracy {result['accuracy']:.2%} (95% interval" in capsys.readouterr().out
    events = EventAccumulator(str(run_copy / "tensorboard" / "evaluate-colours-test")).Reload()
    (event,) = events.Tensors("evaluate/accuracy")
    assert event.step == result["step"]
    assert make_ndarray(event.tensor_proto) == pytest.approx(result["accuracy"])


def test_max_batches_samples_every_class(trained_run, loaded_once, capsys):
    flags = ["--split=train", "--max_batches=2", "--batch_size=3", "--json", "--tensorboard=none"]
    assert evaluate.main([f"--model={trained_run}", *flags]) == 0
    per_class = json.loads(capsys.readouterr().out)["per_class"]
    assert [scores["examples"] for scores in per_class.values()] == [2, 2, 2]


def test_classes_are_matched_by_name(trained_run, loaded_once, image_folder, tmp_path):
    shutil.copytree(image_folder / "test" / "red", tmp_path / "red")
    result = api.evaluate(trained_run, tmp_path)
    assert result.confusion_matrix.tolist() == [[0, 0, 0], [0, 0, 0], [0, 0, 3]]
    assert json.loads(result.to_json())["per_class"]["blue"]["average_precision"] is None


def test_bad_input_is_named(run_copy, image_folder, tmp_path, capsys):
    shutil.copytree(image_folder / "test" / "red", tmp_path / "data" / "redd")
    last = max((run_copy / "checkpoints").glob("[0-9]*"))
    next(last.glob("*.data-*")).write_bytes(b"cut")
    for flags, message in [
        ([f"--data={tmp_path / 'data'}"], "Did you mean red?"),
        (["--split=spare"], "no split 'spare'"),
        (["--top_k=0"], "top_k is 0"),
        (["--top_k=five"], "whole numbers"),
        (["--batch_size=0"], "batch_size is 0"),
        ([f"--model={last}"], "is damaged"),
        ([f"--model={run_copy}/checkpoints/7"], "no checkpoint at"),
        ([f"--model={run_copy}/export/best", "--watch"], "takes a run folder"),
    ]:
        assert evaluate.main([f"--model={run_copy}", *flags]) == 2
        assert message in capsys.readouterr().err


def test_only_a_checkpoint_runs_the_runs_plug_ins(run_copy, image_folder, tmp_path, capsys):
    plugin, mark = run_copy / "model_files" / "mine.py", tmp_path / "ran"
    plugin.write_text(
        f"open({str(mark)!r}, 'w').close()\ndef data():\n    return {str(image_folder)!r}\n"
    )
    config = run_copy / "config.yaml"
    config.write_text(config.read_text().replace("  input: null", f"  input: {plugin}:data"))

    assert evaluate.main([f"--model={run_copy}"]) == 2
    assert "runs no plug-in code" in capsys.readouterr().err
    assert api.evaluate(run_copy, image_folder).examples == 9
    assert len(api.predict(run_copy, image_folder, split="val", logits=True)) == 9
    assert not mark.exists()
    assert api.evaluate(run_copy / "checkpoints").examples == 9
    assert mark.exists()


def _set_status(run, status):
    summary = run / "summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"status": status}))


def test_watch_follows_training_and_survives_collection(run_copy, monkeypatch):
    folder = run_copy / "checkpoints"
    shutil.move(folder / "60", run_copy / "held")
    _set_status(run_copy, "running")
    load = from_checkpoint.CheckpointPredictor.load

    def load_while_collecting(self, prefix):
        if "/45/" in prefix:
            shutil.rmtree(folder / "45")  # Between being listed and being read.
        load(self, prefix)
        if "/30/" in prefix:
            shutil.rmtree(folder / "30")  # While it is being scored.

    def train_on(_):
        shutil.copytree(run_copy / "held", folder / "45")
        shutil.move(run_copy / "held", folder / "60")
        _set_status(run_copy, "finished")

    monkeypatch.setattr(from_checkpoint.CheckpointPredictor, "load", load_while_collecting)
    monkeypatch.setattr(score_model, "sleep", train_on)
    results = list(api.watch(run_copy, split="val"))
    assert [result.step for result in results] == [30, 60]
    assert results[0].loss != results[1].loss


def test_watch_gives_up_after_its_timeout(run_copy, tmp_path, capsys):
    _set_status(run_copy, "running")  # As a killed trainer leaves it.
    assert evaluate.main([f"--model={run_copy}", "--watch", "--timeout=0.01", "--json"]) == 0
    assert [json.loads(line)["step"] for line in capsys.readouterr().out.splitlines()] == [30, 60]
    with pytest.raises(RunError, match="No checkpoint"):
        list(api.watch(tmp_path / "never", timeout=0.01))
