"""What users stored with a release still opens, and what they wrote against it still runs."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from estimator_cls import api, validate
from estimator_cls.__main__ import main
from estimator_cls.config import Config, DataConfig, load_config
from estimator_cls.config.loading import flatten
from estimator_cls.data import load_data
from estimator_cls.errors import InputError
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.runs.model_paths import find_model
from estimator_cls.serving import Client
from estimator_cls.serving.server import ServerOptions
from tests.release.surface import public_surface
from tests.release.write_fixtures import ROOT

HERE = Path(__file__).parent


def unpacked(commit, folder):
    with tarfile.open(HERE / f"{commit}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for config in folder.rglob("config.yaml"):
        config.write_text(config.read_text().replace(str(ROOT), str(folder)))
    return folder


@pytest.fixture
def stored(tmp_path):
    """What the first release wrote: runs in two stages, and a multi-label plug-in's."""
    return unpacked("e38d135", tmp_path)


@pytest.fixture
def measured(tmp_path):
    """What the second release wrote under its measured recipe."""
    return unpacked("c7b49e5", tmp_path)


def expected(stored, kind):
    return json.loads((stored / "expected.json").read_text())[kind]


def answers(stored, model):
    rows = api.predict(stored / model, stored / "images/test", config=Config())
    return [row.arrays["probabilities"] for row in rows]


def uncalibrated(model, probabilities):
    return DecisionRule.stored_in(find_model(model).manifest().info).uncalibrated(
        np.array(probabilities)
    )


def test_nothing_that_the_manual_showed_has_gone_or_changed():
    now = public_surface()
    for name, released in json.loads((HERE / "surface.json").read_text()).items():
        assert name in now
        kept = [parameter for parameter in now[name] if parameter in released]
        assert kept == released, name
        # A new parameter has a default, and takes no earlier one's position.
        positional = [parameter for parameter in released if parameter.startswith("POSITIONAL")]
        assert now[name][: len(positional)] == positional, name
        assert all("=" in parameter for parameter in now[name] if parameter not in released), name


def test_exports_checkpoints_and_tflite_files_give_the_same_answers(stored):
    for model, probabilities in expected(stored, "answers").items():
        np.testing.assert_allclose(answers(stored, model), probabilities, atol=1e-4, err_msg=model)
    for model in ("finished", "finished/export/tflite", "multi_label"):
        assert validate.main([f"--model={stored / model}"]) == 0
        assert main(["describe", f"--model={stored / model}"]) == 0


def test_the_gate_judges_an_earlier_export_by_its_runs_test_figures(stored):
    report = api.validate(
        stored / "finished", min_metrics={"accuracy": 0}, min_images=6, config=Config()
    )
    tested = json.loads((stored / "finished/summary.json").read_text())["test"]["accuracy"]
    assert report.passed and not report.findings
    assert f"accuracy {tested:.4f} (floor 0), on 6 test images" in report.checks[-1].detail


@pytest.mark.parametrize("run", ["finished", "multi_label"])
def test_evaluate_gives_the_same_figures(stored, run):
    now = json.loads(api.evaluate(stored / run, split="val", config=Config()).to_json())
    for key, value in expected(stored, "scores")[run].items():
        if key == "per_class":
            assert now[key] == {name: pytest.approx(row, abs=1e-4) for name, row in value.items()}
        elif key != "model":
            close = isinstance(value, float) or key == "interval"
            assert now[key] == (pytest.approx(value, abs=1e-4) if close else value), key


@pytest.mark.parametrize("run", ["in_head", "in_tune"])
def test_an_interrupted_run_ends_as_the_release_would_have(stored, run):
    result = api.train(stored / "images", stored / run, config=Config())
    released = json.loads((stored / "finished/summary.json").read_text())
    assert (result.summary["steps"], result.summary["best"]["step"]) == (
        20,
        released["best"]["step"],
    )
    for export, model in {"best": "finished", "final": "finished/export/final"}.items():
        # The same network. The release applied a temperature even where that did not help.
        resumed = f"{run}/export/{export}"
        np.testing.assert_allclose(
            uncalibrated(stored / resumed, answers(stored, resumed)),
            uncalibrated(stored / model, expected(stored, "answers")[model]),
            atol=2e-4,
        )

    # The same keys, those of the hooks' and exporters' states included.
    ours, theirs = (
        json.loads((stored / name / "checkpoints/20/state.json").read_text())
        for name in (run, "finished")
    )
    assert ours.keys() == theirs.keys() >= {"memories", "unsettled", "awaited"}
    assert ours["memories"].keys() >= theirs["memories"].keys() - {"exporter tflite:1"}
    stopping = "EarlyStoppingHook:1"
    assert ours["memories"][stopping]["waited"] == theirs["memories"][stopping]["waited"]


def test_a_finished_run_is_left_alone_and_can_go_on(stored):
    run, data = stored / "multi_label", stored / "tags.csv"
    released = json.loads((run / "summary.json").read_text())
    assert api.train(data, run, config=Config()).summary == released
    longer = api.train(data, run, config=Config(), settings={"train.max_steps": 32})
    assert longer.summary["steps"] == 32


@pytest.mark.slow
def test_a_run_keeps_its_folder_labels_beside_a_table_that_stops_a_new_run(stored):
    images = stored / "images"
    files = sorted(path.relative_to(images) for path in images.rglob("*.png"))
    rows = (f"{file},{('odd', 'even')[int(file.stem) % 2 == 0]}\n" for file in files)
    (images / "labels.csv").write_text("path,label\n" + "".join(rows))
    with pytest.raises(InputError, match="not clear how to read"):
        load_data(DataConfig(path=images))

    now = api.evaluate(stored / "finished", split="val", config=Config())
    assert now.accuracy == pytest.approx(expected(stored, "scores")["finished"]["accuracy"])
    assert api.train(images, stored / "in_tune", config=Config()).summary["steps"] == 20


def test_an_export_converts_to_a_format_that_it_then_could_not(stored):
    result = api.export(stored / "finished", format="onnx", config=Config())
    released = expected(stored, "answers")["finished"]
    np.testing.assert_allclose(answers(stored, result.path), released, atol=1e-4)


def test_records_and_a_config_read_the_same(stored):
    def examples(name):
        splits = load_data(DataConfig(path=stored / name)).splits
        return {split: {(e.digest, e.label_names) for e in part} for split, part in splits.items()}

    assert examples("records") == examples("images")
    settings = {
        "model.weights": stored / "weights",
        "model.image_size": 28,
        "train.head_steps": 12,
        "train.max_steps": 20,
        "train.eval_every_steps": 4,
        "train.batch_size": 6,
        "train.precision": "float32",
        # A saved config spells out the defaults of its time.
        "model.pretrained": True,
        "data.resize_mode": "crop",
        "data.augment": {"crop_probability": 1, "flip_horizontal": 0.5, "shift_probability": 0},
    }
    assert flatten(load_config(stored / "config.yaml")) == flatten(load_config(overrides=settings))


@pytest.mark.slow
def test_measured_runs_answer_and_score_the_same_and_pass_the_gate(measured):
    for model, probabilities in expected(measured, "answers").items():
        if model != "tuned":
            now = answers(measured, model)
            np.testing.assert_allclose(now, probabilities, atol=1e-4, err_msg=model)
    for run, scores in expected(measured, "scores").items():
        metrics = api.evaluate(measured / run, config=Config()).metrics
        metrics = {name: metrics[name] for name in scores["metrics"]}
        assert metrics == pytest.approx(scores["metrics"], abs=1e-4), run
    for model in ("target", "student", "finished/export/tflite"):
        assert validate.main([f"--model={measured / model}"]) == 0


@pytest.mark.slow
def test_a_run_interrupted_in_fine_tuning_ends_as_the_release_would_have(measured):
    result = api.train(measured / "images", measured / "interrupted", config=Config())
    released = expected(measured, "answers")["tuned"]
    np.testing.assert_allclose(answers(measured, result.best_export), released, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("commit", "name"), [("e38d135", "finished"), ("c7b49e5", "target")])
def test_a_stored_run_opens_in_every_command(commit, name, tmp_path, monkeypatch):
    monkeypatch.chdir(unpacked(commit, tmp_path))
    summary = (tmp_path / name / "summary.json").read_bytes()
    short = "--network=weights --image_size=28 --max_steps=2 --set=export.exporters=best"
    for command in (
        f"train --data=images --model_dir={name}",
        f"report --model={name}",
        f"audit --model={name} --output=audit.json",
        f"explain --model={name} --count=1",
        f"monitor --model={name} --data=images/test",
        f"compare {name} finished/export/tflite",
        f"export --model_dir={name} --output=again",
        f"validate --model=again --baseline={name} --data=images --min_images=6 "
        "--waive=no_better_than_guessing",
        f"shrink --model={name} --max_size_mb=10",
        f"train --teacher={name} --previous={name} --model_dir=next {short}",
        f"train --data=images --warm_start={name} --model_dir=warm {short}",
    ):
        assert main(command.split()) == 0, command
    with api.review(model=name, port=0, config=Config()):
        assert "images/test/" in (tmp_path / "labels.csv").read_text("utf-8")
    assert (tmp_path / name / "summary.json").read_bytes() == summary
    options = ServerOptions(grpc_port=0, rest_port=0)
    with api.serve(name, options) as server, Client(server.rest_url) as client:
        served = client.predict(sorted(tmp_path.glob("images/test/*/*.png")))
    released = expected(tmp_path, "answers")[name]
    np.testing.assert_allclose([row["probabilities"] for row in served], released, atol=1e-4)
