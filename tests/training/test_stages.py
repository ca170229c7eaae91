import json
import shutil

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from estimator_cls import validate
from estimator_cls.features.extractor import Extractor
from estimator_cls.predictors.graph_model import GraphModel, read_saved_model
from estimator_cls.runs.folder import RunFolder
from tests.killing import KillAt, Killed


@pytest.fixture
def extracted(monkeypatch):
    """How many images each extraction ran through the frozen blocks, and its depths."""
    calls, extract = [], Extractor._extract

    def counting(self, examples, wanted, title, depths):
        calls.append((len(examples), wanted.view, depths))
        extract(self, examples, wanted, title, depths)

    monkeypatch.setattr(Extractor, "_extract", counting)
    return calls


def changed_layers(before, after):
    names = [name for name in before if not np.array_equal(before[name], after[name])]
    return {name.split("/")[1] for name in names}


def served(export, signature, files, name="image_bytes"):
    with GraphModel(export) as model:
        return model.run(signature, {name: np.array([f.read_bytes() for f in files], object)})


@pytest.mark.slow
def test_the_head_converges_to_the_logistic_regression(train, image_folder):
    result = train(trainable="head", head_penalties=[10], head_steps=400, eval_every_steps=400)
    files = sorted(image_folder.glob("train/*/*"))
    answer = served(result.best_export, "inspect", files)
    centred = answer["embedding"] - answer["embedding"].mean(axis=0)
    reference = LogisticRegression(C=1 / 10, tol=1e-8)
    reference.fit(centred / centred.std(), [file.parent.name for file in files])
    ours = softmax(answer["logits"], axis=1)
    np.testing.assert_allclose(ours, reference.predict_proba(centred / centred.std()), atol=5e-3)

    # What was measured on cached features is what the export answers from the files.
    val = sorted(image_folder.glob("val/*/*"))
    uncalibrated = softmax(served(result.best_export, "inspect", val)["logits"], axis=1)
    right = uncalibrated[np.arange(9), np.arange(9) // 3]
    assert result.summary["best"]["metrics"]["loss"] == pytest.approx(
        -np.log(right).mean(), abs=1e-4
    )


@pytest.mark.slow
def test_features_follow_image_content_and_preprocessing(train, image_folder, tmp_path, extracted):
    def attempt(name, **options):
        extracted.clear()
        with pytest.raises(Killed):
            train(name, trainable="head", hooks=[KillAt(1)], **options)
        return [count for count, *_ in extracted]

    assert attempt("first") == [36, 9, 9]  # The last are test images, to look for near shots.
    relabelled = shutil.copytree(image_folder, tmp_path / "relabelled")
    (relabelled / "train/red/0.png").rename(relabelled / "train/blue/moved.png")
    assert attempt("relabelled-run", data=relabelled) == []
    shutil.copy(relabelled / "test/red/0.png", relabelled / "train/red/2.png")
    assert attempt("edited", data=relabelled) == []  # It was embedded as a test image.
    shutil.copy(relabelled / "val/red/0.png", relabelled / "train/red/4.png")
    with open(relabelled / "train/red/4.png", "ab") as file:
        file.write(b"other bytes")
    assert attempt("new", data=relabelled) == [1]
    assert attempt("padded", settings={"data.resize_mode": "pad"}) == [36, 9, 9]
    assert attempt("other-weights", settings={"model.pretrained": False}) == [36, 9]
    for shard in tmp_path.glob("cache/*/features/*/*.npy"):
        shard.write_bytes(shard.read_bytes()[:200])
    assert attempt("damaged") == [36, 9, 9]


@pytest.mark.slow
def test_auto_stops_after_a_good_enough_head(fit, extracted):
    assert RunFolder(fit(head_steps=30, good_enough=0.5)).checkpoints.steps()[-1] == 30
    assert [view for _, view, _ in extracted] == [0, 0, 0]


@pytest.mark.slow
def test_auto_then_tunes_the_top_from_the_cache_and_resumes_exactly(
    train, fit, image_folder, tmp_path, weights, extracted
):
    options = {"head_steps": 12, "epochs": 2, "batch_size": 9, "keep_checkpoint_max": 0}
    settings = {"model.dropout": 0.2, "export.exporters": "best,final"}
    whole = train("whole", settings=settings, **options)
    # The plain images went through the frozen blocks once, for both stages.
    plain, test_sample = [(36, 0, (2, 3)), (9, 0, (2, 3))], (9, 0, (3,))
    assert extracted == [*plain, test_sample, (36, 1, (2,)), (36, 2, (2,))]
    first, head, tuned = (weights(whole.model_dir, step) for step in (2, 12, 20))
    assert changed_layers(first, head) == {"head"}
    top = {name for name in changed_layers(head, tuned) if name != "head"}
    assert "stack1_block0_1_conv" in top
    assert all(name.startswith("stack1") for name in top)
    assert not any(name.endswith("_bn") for name in top)

    rows = map(json.loads, (whole.model_dir / "metrics.jsonl").read_text().splitlines())
    scores = [(row["accuracy"], -row["loss"], row["step"]) for row in rows if row["split"] == "val"]
    assert whole.summary["best"]["step"] == max(scores)[2]

    # From disk this time, and killed in each stage.
    for step in (5, 18):
        with pytest.raises(Killed):
            fit(settings=settings, hooks=[KillAt(step)], feature_memory_mb=0, **options)
    renamed = shutil.copytree(image_folder, tmp_path / "renamed")
    (renamed / "train/red/0.png").rename(renamed / "train/red/last.png")
    np.testing.assert_equal(weights(fit(data=renamed, settings=settings, **options)), tuned)


@pytest.mark.slow
def test_prefixes_train_just_their_layers(fit, weights):
    options = {"max_steps": 4, "save_checkpoints_steps": 1, "keep_checkpoint_max": 0}
    run = fit(trainable="stack0_block0_2,stack1_block0_0_conv", **options)
    before, after = weights(run, 1), weights(run, 4)
    layers = {"stack0_block0_2_conv", "stack0_block0_2_bn", "stack1_block0_0_conv", "head"}
    assert changed_layers(before, after) == layers
    statistics = next(name for name in before if name.endswith("stack0_block0_2_bn/moving_mean"))
    assert not np.array_equal(before[statistics], after[statistics])


@pytest.mark.parametrize("precision", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_mixed_precision_trains_and_exports_float32(train, weights, precision):
    options = {"max_steps": 8, "save_checkpoints_steps": 1, "keep_checkpoint_max": 0}
    result = train(trainable="all", precision=precision, **options)
    before, after = weights(result.model_dir, 1), weights(result.model_dir, 8)
    assert "conv1_conv" in changed_layers(before, after)
    assert {value.dtype.name for name, value in after.items() if "kernel" in name} == {"float32"}
    graph = str(read_saved_model(result.best_export).meta_graphs[0].graph_def)
    assert "DT_HALF" not in graph
    assert "DT_BFLOAT16" not in graph


@pytest.mark.slow
def test_two_devices_with_renamed_outputs_in_an_awkward_folder(train, image_folder):
    settings = {
        "session.logical_cpus": 2,
        "export.input_name": "photo",
        "export.probabilities_name": "scores",
        "export.exporters": "best,final,latest",
    }
    for steps in (6, 8):  # The second run reads a checkpoint from there.
        result = train(
            "a [1]* \u82b1", settings=settings, head_steps=4, max_steps=steps, batch_size=8
        )
    assert result.summary["final"]["step"] == 8
    answer = served(result.final_export, "", [image_folder / "val/red/0.png"], "photo")
    assert set(answer) == {"scores", "class_ids", "class_names", "novelty", "unknown"}


@pytest.mark.slow
def test_multi_label_data_trains_and_validates(train, image_folder, tmp_path):
    tags = {"red": "warm;pure", "green": "pure", "blue": "cold"}
    rows = [
        f"{f},{tags[f.parent.name]},{f.parents[1].name}" for f in sorted(image_folder.glob("*/*/*"))
    ]
    (manifest := tmp_path / "tags.csv").write_text("\n".join(["path,labels,split", *rows]))
    result = train(data=manifest, trainable="head", head_steps=120)
    assert result.summary["best"]["metrics"]["map"] == result.summary["test"]["map"] == 1
    answer = served(result.best_export, "", [image_folder / "test/red/0.png"])
    assert answer["predicted"].tolist() == [[False, True, True]]
    assert validate.main(["--model", str(result.model_dir)]) == 0
