"""What a run knows against its model reaches the terminal, its files, the gate and the server."""

import html
import json
import logging
import shutil

import numpy as np
import pytest
from PIL import Image

from estimator_cls import api
from estimator_cls.__main__ import main
from estimator_cls.config import Config, load_config
from estimator_cls.conversion import checked_file
from estimator_cls.data.splits import object_numbers
from estimator_cls.formats.record import WEIGHTS_ONLY
from estimator_cls.recipe.builder import RecipeBuilder
from estimator_cls.recipe.stats import DeviceStats, dataset_stats
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_model
from estimator_cls.serving.server import ModelSource, Server, ServerOptions
from estimator_cls.training.data_source import load_index
from estimator_cls.training.job import Job
from estimator_cls.training.near_shots import with_fair_splits
from tests.analysis.scenes import scene
from tests.killing import KillAt, Killed

TINTS = {"defect": (175, 110, 110), "good": (110, 120, 170)}
TARGET = {"decision.target_recall": 0.95, "decision.positive": "defect"}


def photograph(folder, things, shots=1, tints=TINTS):
    """Write `shots` of each numbered thing of each class, each shifted by a few pixels."""
    for number, (name, tint) in enumerate(tints.items()):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for thing in things:
            whole = scene([thing, number], tint, (67, 67))
            for shot in range(shots):
                left, top = shot % 3, shot // 3 * 2
                cut = whole.crop((left, top, left + 64, top + 64))
                cut.save(folder / name / f"{thing}-{shot}.png")
    return folder


@pytest.fixture(scope="module")
def tiny(tiny_dinov2):
    quick = {"model.image_size": 28, "train.tune": False, "export.exporters": "best"}
    return {"model.network": tiny_dinov2, **quick}


@pytest.fixture
def command(capsys, monkeypatch):
    # TensorFlow is already running in this process, on the devices that other tests need.
    monkeypatch.setattr("estimator_cls.api.arguments.start_tensorflow", lambda config: None)

    def call(*arguments, settings=()):
        capsys.readouterr()
        flags = [f"--set={key}={value}" for key, value in dict(settings).items()]
        return main([*map(str, arguments), *flags]), "".join(capsys.readouterr())

    return call


def codes(model):
    return [finding.code for finding in find_model(model).manifest().findings]


@pytest.fixture(scope="module")
def misled(tiny, tmp_path_factory):
    """A run whose target holds on validation images, while half the test defects look good."""
    data = tmp_path_factory.mktemp("misled")
    photograph(data / "train", range(60))
    photograph(data / "test", range(100, 120))
    photograph(data / "test", range(200, 220), tints={"defect": TINTS["good"]})
    (data / "train/good/broken.png").write_bytes(b"no picture")
    for thing in range(3):  # The training images again: as they are, resized, and as JPEG.
        shutil.copy(data / f"train/good/{thing}-0.png", data / f"test/good/same {thing}.png")
        with Image.open(data / f"train/defect/{thing}-0.png") as image:
            image.resize((96, 96)).save(data / f"test/defect/larger {thing}.jpg", quality=90)
    settings = tiny | TARGET | {"export.exporters": "best,final,tflite"}
    folder = tmp_path_factory.mktemp("runs") / "misled"
    return api.train(data, folder, config=Config(), settings=settings), data


@pytest.mark.slow
def test_the_terminal_the_summary_the_report_and_the_manifests_have_one_list(misled, command):
    result, data = misled
    findings = read_manifest(result.best_export).findings
    assert [(finding.code, finding.blocks) for finding in findings] == [
        ("target_contradicted", True),
        ("validation_contradicted", False),
        ("copies_left_out", False),
        ("bad_files", False),
    ]
    assert result.summary["findings"] == [vars(finding) for finding in findings]
    for other in (result.final_export, result.edge_files["tflite"]):
        assert find_model(other).manifest().findings == findings
    status, said = command("train", f"--data={data}", f"--model_dir={result.model_dir}")
    page = html.unescape(RunFolder(result.model_dir).report_file.read_text())
    first_screen = page.partition('<section id="')[0]
    for finding in findings:
        assert str(finding) in said and finding.message in first_screen
    assert status == 0 and "estimator-cls serve" not in said + page
    assert "Do not serve" in first_screen and 'class="good"' not in first_screen


@pytest.mark.slow
def test_the_gate_refuses_every_form_of_it_unless_the_code_is_waived(misled, command, tmp_path):
    result, served = misled[0], tmp_path / "served"
    again = api.export(result.model_dir, tmp_path / "again", config=Config()).path
    for model in (result.model_dir, result.edge_files["tflite"], again):
        status, said = command("validate", f"--model={model}", f"--push_to={served}")
        assert status == 1 and "--waive target_contradicted" in said and not served.exists()
    gate = ("validate", f"--model={again}", f"--push_to={served}")
    assert command(*gate, "--waive=target_not_shown")[0] == 1
    assert command(*gate, "--skip=findings")[0] == command(*gate, "--waive=all")[0] == 2
    status, said = command(*gate, "--waive=target_contradicted")
    assert status == 0 and "[target_contradicted, waived]" in said and served.exists()


@pytest.mark.slow
def test_the_gate_judges_the_test_figures_without_the_copies(misled, command):
    result, data = misled
    assert result.summary["best"]["metrics"]["accuracy"] > 0.95
    assert result.summary["examples"]["test"] == 60
    assert RunFolder(result.model_dir).skipped_file.read_text().count("left out of test") == 6
    gate = ("validate", "--waive=target_contradicted", "--min_metric=accuracy=0.9")
    for model in (result.model_dir, result.edge_files["tflite"]):
        status, said = command(*gate, f"--model={model}")
        assert status == 1 and "accuracy 0.6667 (floor 0.9), on 60 test images" in said
    status, said = command(*gate, f"--model={result.model_dir}", f"--data={data}")
    assert status == 1 and "on 60 images" in said and "6 training images left out" in said
    assert api.evaluate(result.model_dir, data, config=Config()).examples == 60


@pytest.mark.slow
def test_seen_images_that_were_saved_again_are_not_unseen(misled, command, tmp_path):
    result, data = misled
    for file in data.glob("train/*/?-0.png"):
        (tmp_path / file.parent.name).mkdir(exist_ok=True)
        with Image.open(file) as image:
            image.save(tmp_path / file.parent.name / f"{file.stem}.jpg", quality=95)
    status, said = command(
        "validate", f"--model={result.edge_files['tflite']}", f"--data={tmp_path}"
    )
    assert status == 1 and "no image remains: 20 training images left out" in said


@pytest.mark.slow
def test_a_finished_run_scores_test_images_that_have_changed(misled, tmp_path):
    run = shutil.copytree(misled[0].model_dir, tmp_path / "run")
    data = shutil.copytree(misled[1], tmp_path / "data")
    for file in data.glob("test/defect/2??-0.png"):  # They had the wrong label.
        file.rename(data / "test/good" / file.name)
    result = api.train(data, run, config=Config())
    assert result.summary["test"]["accuracy"] == 1
    for model in (result.best_export, result.final_export, result.edge_files["tflite"]):
        assert codes(model) == ["copies_left_out", "bad_files"]
        assert find_model(model).manifest().figures.metrics["accuracy"] == 1


@pytest.mark.slow
def test_another_target_is_assessed_afresh(misled, tmp_path):
    settings = {"decision.target_precision": 0.9}
    moved = api.export(misled[0].model_dir, tmp_path, config=Config(), settings=settings)
    assert not any(finding.blocks for finding in moved.findings)
    assert read_manifest(moved.path).figures.metrics["positive_precision"] > 0.9


@pytest.mark.slow
def test_the_server_says_that_the_gate_refuses_it(misled, caplog):
    source = ModelSource.from_model("model", misled[0].model_dir)
    with Server([source], ServerOptions(grpc_port=0, rest_port=0)):
        (warning,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert "The gate refuses model version" in warning.message
    assert "target_contradicted" in warning.message


@pytest.mark.slow
def test_onnx_chooses_its_int8_fallback_on_held_out_validation_answers(
    misled, tmp_path, monkeypatch
):
    judged = []

    def loses_too_much(comparison, config):
        judged.append((comparison.examples, comparison.converted.name))
        return len(judged) == 1

    monkeypatch.setattr(checked_file, "_loses_too_much", loses_too_much)
    api.export(misled[0].model_dir, tmp_path / "m.onnx", quantize="int8", config=Config())
    (chosen_on, _), (measured_on, name) = judged
    assert (chosen_on, measured_on) == (misled[0].summary["examples"]["val"], 60)
    assert WEIGHTS_ONLY in name


@pytest.mark.slow
def test_a_coin_flip_with_a_target_is_refused(tiny, command, tmp_path):
    alike = dict.fromkeys(TINTS, TINTS["good"])
    data, run = photograph(tmp_path / "data", range(80), tints=alike), tmp_path / "run"
    status, said = command("train", f"--data={data}", f"--model_dir={run}", settings=tiny | TARGET)
    assert status == 0 and "estimator-cls serve" not in said
    assert read_manifest(find_model(run).path).info["rate_targets"][0]["promised"]
    status, said = command("validate", f"--model={run}", "--min_metric=recall:defect=0.9")
    assert status == 1 and "--waive no_better_than_guessing" in said
    status, said = command("validate", f"--model={run}", f"--data={data}")
    assert status == 1 and "no image remains" in said and "validation images left out" in said


@pytest.mark.parametrize("recipe", [{}, {"train.max_steps": 4, "train.trainable": "all"}])
@pytest.mark.slow
def test_a_promise_counts_objects(tiny, tmp_path, recipe):
    data, run = photograph(tmp_path / "data", range(12), shots=5), tmp_path / "run"
    options = {"config": Config(), "settings": tiny | TARGET | recipe}
    if recipe:  # What was found must outlast a kill.
        with pytest.raises(Killed):
            settings = options["settings"] | {"train.save_checkpoints_steps": 1}
            api.train(data, run, config=Config(), settings=settings, hooks=[KillAt(3)])
    manifest = read_manifest(api.train(data, run, **options).best_export)
    (target,) = manifest.info["rate_targets"]
    objects = 2 if recipe else 12
    assert (target["positives"], target["objects"]) == (5 * objects, objects)
    assert not target["promised"] and {"target_not_shown", "objects_not_named"} <= {*codes(run)}
    assert (manifest.figures.sample.images, manifest.figures.sample.objects) == (20, 4)


def fair_splits(data, tmp_path, settings):
    config = load_config(overrides={"data.path": data, "model.image_size": 28, **settings})
    index = load_index(config)
    recipe = RecipeBuilder(config, dataset_stats(index), DeviceStats(0, 2)).build()
    return with_fair_splits(Job(RunFolder(tmp_path / "run"), recipe, index)).index


def found(index):
    return [finding.code for finding in index.findings]


SCRATCH = {"model.network": "small_cnn"}


@pytest.mark.parametrize("network", ["small_cnn", "tiny_resnet", "tiny_dinov2"])
def test_shots_stay_together_under_any_recipe(network, request, tmp_path):
    name = network if network == "small_cnn" else request.getfixturevalue(network)
    data = photograph(tmp_path / "data", range(12), shots=5)
    index = fair_splits(data, tmp_path, {"model.network": name, "train.max_steps": 5})
    train, val = ({e.id.rpartition("-")[0] for e in index.splits[s]} for s in ("train", "val"))
    assert val and not train & val
    assert len(set(object_numbers(index.select("all")))) >= 20


def test_a_run_that_finds_no_shots_does_not_claim_to_have_handled_them(tmp_path, caplog):
    caplog.set_level(logging.INFO, "estimator_cls")
    index = fair_splits(photograph(tmp_path / "data", range(30)), tmp_path, SCRATCH)
    assert found(index) == [] and "name it in a group column" in caplog.text
    assert found(fair_splits(tmp_path / "data", tmp_path, SCRATCH | TARGET)) == [
        "objects_not_named"
    ]


@pytest.mark.parametrize(
    ("copied", "own", "code", "left"),
    [
        (1, 4, "copies_left_out", 8),
        (30, 15, "copies_left_out", 30),
        (30, 14, "score_rests_on_copies", 88),
        (5, 0, "score_rests_on_copies", 10),
    ],
)
def test_copies_block_only_where_too_little_is_left(tmp_path, copied, own, code, left):
    photograph(tmp_path / "data/train", range(30))
    photograph(tmp_path / "data/val", [*range(copied), *range(100, 100 + own)])
    index = fair_splits(tmp_path / "data", tmp_path, SCRATCH)
    assert (found(index), len(index.splits["val"])) == ([code], left)


def test_a_test_split_that_is_the_validation_split_gives_no_test_figures(tmp_path):
    for split, things in {"train": range(20), "val": range(50, 60), "test": range(50, 60)}.items():
        photograph(tmp_path / "data" / split, things)
    index = fair_splits(tmp_path / "data", tmp_path, SCRATCH)
    assert list(index.splits) == ["train", "val"] and found(index) == ["copies_left_out"]


def test_a_test_split_of_other_shots_of_the_training_objects_blocks(tmp_path):
    data = tmp_path / "data"
    photograph(data / "train", range(20), shots=3)
    for file in sorted(data.glob("train/*/*-2.png")):
        (data / "test" / file.parent.name).mkdir(parents=True, exist_ok=True)
        file.rename(data / "test" / file.parent.name / file.name)
    assert found(fair_splits(data, tmp_path, SCRATCH)) == ["score_rests_on_copies"]
    photograph(data / "test", range(100, 130))
    assert found(fair_splits(data, tmp_path, SCRATCH)) == ["near_shots_in_training"]


def test_a_group_that_the_data_names_is_left_out_and_look_alikes_do_not_chain_groups(tmp_path):
    data, rows = photograph(tmp_path / "data", range(40), shots=2), ["path,label,split,group"]
    for file in sorted(data.glob("*/*.png")):
        thing, shot = map(int, file.stem.split("-"))
        # One object of each batch has its second shot in the next batch.
        batch = min(thing // 10 + (shot and thing % 10 == 0), 3)
        split = "test" if thing >= 29 else "train"
        rows.append(f"{file.relative_to(data)},{file.parent.name},{split},batch {batch}")
    rows = [row for row in rows if ",train,batch 3" not in row]
    (data / "labels.csv").write_text("\n".join(rows))
    index = fair_splits(data / "labels.csv", tmp_path, SCRATCH)
    assert sorted(example.id[-8:] for example in index.left_out["test"]) == [
        *["29-0.png"] * 2,
        *["29-1.png"] * 2,
    ]
    assert len(set(object_numbers(index.select("all")))) == 4


@pytest.mark.slow
def test_each_classs_figures_cover_every_validation_image(tiny, tmp_path, monkeypatch):
    # A checkpoint then keeps 8 answers, as it keeps 262 where there are 2,000 classes.
    monkeypatch.setattr("estimator_cls.models.decisions._KEPT_CELLS", 16)
    data = photograph(tmp_path / "data", range(50))
    for learnt in (False, True):
        settings = tiny | {"train.learn_from_val": learnt}
        run = api.train(data, tmp_path / str(learnt), config=Config(), settings=settings).model_dir
        summary = json.loads((run / "summary.json").read_text())
        counts = [figures["examples"] for figures in summary["per_class"]["val"].values()]
        assert np.sum(counts) == summary["examples"]["val"] > 8
