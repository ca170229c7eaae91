"""Unknown images, recall targets and next week's model, from training to the gate."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from estimator_cls import api
from estimator_cls.__main__ import main
from estimator_cls.config import Config
from estimator_cls.data.image_records import read_sides
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.serving import Client
from estimator_cls.serving.server import ModelSource, Server, ServerOptions
from estimator_cls.training.data_source import load_index
from tests.analysis.scenes import scene

# The first two overlap, so no threshold is both complete and right.
TINTS = {"defective": (140, 120, 120), "sound": (128, 120, 120), "wet": (90, 110, 190)}


def write_cells(folder, names, seeds):
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for seed in seeds:
            key = [seed, list(TINTS).index(name)]
            tint = TINTS[name] + np.random.default_rng(key).normal(0, 4, 3)
            scene(key, tint, (32, 32)).save(folder / name / f"{seed}.png")


@pytest.fixture(scope="module")
def cells(built_once):
    def write_splits(root):
        for split, seeds in {"train": range(80), "test": range(1000, 1060)}.items():
            write_cells(root / split, ["defective", "sound"], seeds)

    return built_once("decisions_cells", write_splits)


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    pixels = np.full((32, 32, 3), (0, 255, 0), "uint8")
    pixels[::4] = (255, 0, 255)
    Image.fromarray(pixels).save(file := tmp_path_factory.mktemp("other") / "stripes.png")
    return file


@pytest.fixture(scope="module")
def tiny(tiny_dinov2):
    quick = {"model.image_size": 28, "train.tune": False, "export.exporters": "best"}
    return {"model.network": tiny_dinov2, **quick}


@pytest.fixture(scope="module")
def run(cells, tiny, built_once):
    target = {"decision.target_recall": 0.95, "decision.positive": "defective", "train.folds": 5}

    def train(folder):
        api.train(cells, folder / "week1", config=Config(), settings=tiny | target)

    folder = RunFolder(built_once("decisions_run", train) / "week1")
    return api.TrainResult(folder.path, folder.read_summary())


@pytest.fixture
def command(capsys, monkeypatch):
    # TensorFlow is already running in this process, on the devices that other tests need.
    monkeypatch.setattr("estimator_cls.api.arguments.start_tensorflow", lambda config: None)

    def call(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), "".join(capsys.readouterr())

    return call


def answers(model, images):
    return api.predict(model, images, config=Config())


def test_the_target_decides_the_class_and_is_reported(run, cells):
    summary, info = run.summary, read_manifest(run.best_export).info
    assert info["rate_targets"][0]["promised"] and info["positive_threshold"] < 0.5
    assert summary["test"]["positive_recall"] >= 0.93 and summary["test"]["false_alarm_rate"] < 0.7
    assert summary["per_class"]["test"]["defective"]["recall"] == summary["test"]["positive_recall"]
    rows = answers(run.model_dir, cells / "test")
    flagged = [row.arrays["probabilities"][0] >= info["positive_threshold"] for row in rows]
    assert [row.class_name == "defective" for row in rows] == flagged
    assert any(row.probability < 0.5 for row in rows)

    folds = summary["cross_validation"]
    low, high = folds["intervals"]["recall:defective"]
    assert folds["images"] == 160 and low <= folds["metrics"]["recall:defective"] <= high
    page = RunFolder(run.model_dir).report_file.read_text()
    assert all(f'id="{part}"' in page for part in ("targets", "unknown", "folds"))


@pytest.mark.slow
def test_export_moves_the_point_and_keeps_the_probabilities(run, cells, command, tmp_path):
    flags = ["--target_precision=0.9", "--unknown_rate=0.4", f"--output={tmp_path}/moved"]
    status, said = command("export", f"--model_dir={run.model_dir}", *flags)
    assert status == 0 and "precision 0.9 of 'defective'" in said
    both = [answers(model, cells / "test") for model in (run.model_dir, tmp_path / "moved")]
    np.testing.assert_allclose(*([r.arrays["probabilities"] for r in rows] for rows in both))
    alarms, unknown = (
        [np.mean(list(map(mark, rows))) for rows in both]
        for mark in (lambda row: row.class_name == "defective", lambda row: row.unknown)
    )
    assert alarms[1] < alarms[0] and unknown[0] < 0.12 and 0.25 < unknown[1] < 0.55


@pytest.mark.slow
def test_every_form_of_the_model_knows_an_unknown_image(run, cells, stripes, command, tmp_path):
    images = [stripes, *sorted(cells.glob("test/*/100?.png"))]
    expected = answers(run.model_dir, images)
    assert expected[0].unknown and sum(row.unknown for row in expected) < 5
    assert all(row.unknown == (row.novelty > 1) for row in expected)
    files = [tmp_path / name for name in ("m.tflite", "m.onnx")]
    for file in files:
        api.export(run.model_dir, file, config=Config())
        assert command("validate", f"--model={file}")[0] == 0
    for model in (*files, run.model_dir / "checkpoints/1"):
        rows = answers(model, images)
        assert [r.class_name for r in rows] == [r.class_name for r in expected]
        np.testing.assert_allclose([r.novelty for r in rows], [r.novelty for r in expected], 0.01)

    source, options = ModelSource("model", run.best_export.parent), {"grpc_port": 0, "rest_port": 0}
    with Server([source], ServerOptions(**options)) as server, Client(server.rest_url) as client:
        assert [row["unknown"] for row in client.predict(images)] == [r.unknown for r in expected]
    api.predict(run.model_dir, stripes, tmp_path / "rows.csv", config=Config())
    with (tmp_path / "rows.csv").open() as file:
        assert next(csv.DictReader(file))["unknown"].lower() == "true"


@pytest.mark.slow
def test_the_gate_takes_a_classs_metric_and_scores_no_training_image(run, cells, command, tmp_path):
    shutil.copytree(run.best_export, alone := tmp_path / "serving" / "1")
    gate = ("validate", f"--model={alone}")
    status, said = command(*gate, "--min_metric=precision:defective=0.999")
    assert status == 1 and "on 120 test images" in said
    status, said = command(*gate, f"--data={cells}", "--min_metric=recall:defectve=0.9")
    assert status == 2 and "Did you mean defective?" in said and "Scoring" not in said

    mixed = shutil.copytree(cells / "test", tmp_path / "mixed")
    for number in range(7):  # Under other names, and under another label.
        shutil.copy(cells / f"train/sound/{number}.png", mixed / f"defective/new {number}.png")
    status, said = command(*gate, f"--data={mixed}", "--min_metric=recall:defective=0.9")
    assert (
        status == 0 and "on 120 images" in said and re.search(r"\d training images? left out", said)
    )
    status, said = command(*gate, f"--data={cells}/train")
    assert status == 1 and "no image remains" in said


def test_the_reports_command_for_moving_the_point_works(run, command, tmp_path):
    page = RunFolder(run.model_dir).report_file.read_text()
    line = re.search(r"<code>estimator-cls (export [^<]*)</code>", page)[1]
    assert command(*line.split(), "--target_recall=0.8", f"--output={tmp_path}")[0] == 0


@pytest.mark.slow
def test_the_weekly_loop(run, cells, tiny, command, tmp_path):
    first, second, serving = run.model_dir, tmp_path / "week2", tmp_path / "serving"
    assert command("validate", f"--model={first}", f"--push_to={serving}")[0] == 0

    data = shutil.copytree(cells, tmp_path / "cells")
    write_cells(data / "train", TINTS, range(100, 130))
    write_cells(data / "test", ["wet"], range(1000, 1020))
    (data / "train/defective/0.png").rename(data / "train/sound/corrected.png")
    settings = [f"--set={key}={value}" for key, value in tiny.items()]
    flags = [f"--data={data}", f"--model_dir={second}", f"--previous={first}", "--seed=7"]
    status, said = command("train", *flags, *settings)
    assert status == 0 and "Compared:" in said and "recall 0.95 of 'defective'" in said
    before, after = (read_sides(RunFolder(folder), ()) for folder in (first, second))
    assert before.items() < after.items()

    page, result = tmp_path / "compare.html", tmp_path / "compare.json"
    assert command("compare", first, second, f"--output={page}", f"--json={result}")[0] == 0
    found = json.loads(result.read_text())
    assert (found["examples"], found["added_classes"]) == (120, ["wet"])
    assert found["interval"] == RunFolder(second).read_summary()["comparison"]["interval"]
    recall, false_alarms = (60 * (row["new"] - row["old"]) for row in found["criteria"])
    assert recall - false_alarms == pytest.approx(len(found["fixed"]) - len(found["broken"]))
    assert all(image in page.read_text() for image in found["fixed"] + found["broken"])

    gate = ["validate", f"--model={second}", f"--data={data}", f"--baseline={serving}"]
    # With so few positives, the recall target's threshold moves the false alarms by several points.
    gate += ["--paired", "--max_regression=0.2", f"--push_to={serving}"]
    status, said = command(*gate)
    assert status == 1 and "--allow_new_classes" in said and len(list(serving.iterdir())) == 1
    status, said = command(*gate, "--allow_new_classes")
    assert status == 0 and "2 shared classes" in said
    assert answers(serving, data / "test/wet/1000.png")[0].class_name == "wet"


@pytest.mark.slow
def test_a_useless_model_and_a_class_without_test_images_are_warned_of(tiny, command, tmp_path):
    for split, seeds in {"train": range(60), "test": range(100, 160)}.items():
        write_cells(tmp_path / "data" / split, ["sound"], seeds)
    (rare := tmp_path / "data/train/rare").mkdir()
    for file in sorted(tmp_path.glob("data/train/sound/?.png")):
        file.rename(rare / file.name)
    (rare := tmp_path / "data/test/rare").mkdir()
    (tmp_path / "data/test/sound/100.png").rename(rare / "100.png")
    write_cells(tmp_path / "data/train", ["wet"], range(5))
    flags = [f"--set={key}={value}" for key, value in tiny.items()]
    flags += ["--set=train.monitor=recall:rare", "--unknown_rate=0"]
    status, said = command("train", f"--data={tmp_path}/data", f"--model_dir={tmp_path}/r", *flags)
    assert status == 0 and "[no_better_than_guessing, blocks]" in said
    assert "No test image is of 'wet'" in said and "estimator-cls serve" not in said
    assert "No validation image" not in said  # A small, tight class is not one object.
    assert "recall:rare" in RunFolder(tmp_path / "r").read_history()[-1]
    assert answers(tmp_path / "r", rare)[0].unknown is None


@pytest.mark.slow
def test_shots_of_one_object_stay_on_one_side_or_are_warned_of(tiny, command, tmp_path):
    def shoot(folder, name, thing, shot):
        pixels = np.asarray(scene([thing, len(name)], TINTS[name], (32, 32)), float)
        pixels += np.random.default_rng([thing, shot]).normal(0, 0.5, pixels.shape)
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(
            folder / name / f"{thing}-{shot}.png"
        )

    data = tmp_path / "data"
    for name in ("sound", "wet"):
        for thing in range(15):
            for shot in range(3):
                shoot(data / "train", name, thing, shot)
        shoot(data / "test", name, 0, 3)
    flags = [f"--set={key}={value}" for key, value in tiny.items()]
    status, said = command("train", f"--data={data}", f"--model_dir={tmp_path}/r", *flags)
    assert status == 0 and "2 of 2 test images are copies of" in said
    val = load_index((folder := RunFolder(tmp_path / "r")).read_config(), folder).splits["val"]
    things = [example.id.rpartition("-")[0] for example in val]
    assert things and all(things.count(thing) == 3 for thing in things)
    command("audit", f"--model={tmp_path}/r", f"--data={data}", f"--output={tmp_path}/a.json")
    found = json.loads((tmp_path / "a.json").read_text())["leaks"]
    assert [len(group) for group in found] == [4, 4]


@pytest.mark.slow
def test_a_network_that_learns_is_trained_again_for_each_fold(train, stripes):
    network = {"model.network": "small_cnn", "model.image_size": 16}
    result = train(settings=network, max_steps=30, eval_every_steps=30, batch_size=8, folds=2)
    folds = result.summary["cross_validation"]
    assert (folds["folds"], folds["images"]) == (2, 45) and folds["metrics"]["accuracy"] > 0.6
    assert answers(result.model_dir, stripes)[0].unknown
