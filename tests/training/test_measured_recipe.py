"""The recipe that a run without flags follows, on the default architecture with tiny weights."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.special import log_softmax

from estimator_cls import api
from estimator_cls.__main__ import main
from estimator_cls.analysis.audit.data_audit import audit_data, audit_with_run
from estimator_cls.backbones.lookup import find_network
from estimator_cls.config import Config, DataConfig, load_config
from estimator_cls.data import load_data
from estimator_cls.errors import InputError
from estimator_cls.features.extractor import Extractor
from estimator_cls.models.saved_run import open_run
from estimator_cls.recipe import measuring
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import read_manifest
from tests.classifiers import build_classifier
from tests.killing import KillAt, Killed
from tests.training.test_stages import changed_layers, served

WIDE = {"model.pooled_blocks": "1,2,3", "model.pooling": "grid"}


@pytest.fixture
def measured(train, fit, tiny_dinov2):
    """Trains the tiny DINOv2. Without `exports` it gives the folder at its checkpoint."""

    def run(name="run", settings=(), exports=True, **options):
        network = {"model.network": tiny_dinov2, "model.image_size": 56}
        return (train if exports else fit)(name, settings=network | dict(settings), **options)

    return run


@pytest.fixture
def tuning_pays(monkeypatch):
    """Random weights give no such evidence. The choices that follow from it are the real ones."""
    compare, calls = measuring.compare_readouts, []

    def biased(pooled, widths, readouts, *arguments, **options):
        calls.append(found := compare(pooled, widths, readouts, *arguments, **options))
        return dataclasses.replace(found, readout=readouts[-1], tuning_pays=True)

    monkeypatch.setattr(measuring, "compare_readouts", biased)
    return calls


def marked_ends(folder, size):
    """Long strips whose class shows only at one end, which any central crop would miss."""
    random = np.random.default_rng(0)
    for split, count in {"train": 10, "val": 3, "test": 5}.items():
        for name in ("flawed", "sound"):
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.normal(128, 10, (*sorted(size), 3)).astype("uint8")
                pixels[:, -max(size) // 16 :] = (255, 0, 0) if name == "flawed" else 128
                pixels = pixels.swapaxes(0, 1) if size[0] > size[1] else pixels
                Image.fromarray(pixels).save(folder / split / name / f"{number}.png")
    return folder


@pytest.mark.parametrize("size", [(40, 1200), (1200, 40)])
@pytest.mark.slow
def test_the_edge_of_a_long_image_is_learnt_served_and_shown(measured, tmp_path, size):
    data = marked_ends(tmp_path / "strips", size)
    result = measured(data=data, settings=WIDE if size[0] > size[1] else {})
    assert result.summary["test"]["accuracy"] == 1
    flawed, maps = data / "test/flawed/0.png", tmp_path / "maps"
    assert (
        main(["explain", f"--model={result.model_dir}", f"--data={flawed}", f"--output={maps}"])
        == 0
    )
    across, down = json.loads((maps / "heat_maps.jsonl").read_text())["peak"]
    assert (down if size[0] > size[1] else across) > 0.55


@pytest.mark.slow
def test_validation_images_are_learnt_only_where_the_figures_stay_honest(
    measured, image_folder, tmp_path, capsys
):
    # Labels that mean nothing: a wide head memorises them, and no held-out answer can know them.
    data, random = tmp_path / "shuffled", np.random.default_rng(0)
    for split, count in {"train": 20, "val": 20, "test": 1}.items():
        for name in "abc":
            (data / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(0, 256, (8, 8, 3), dtype="uint8")
                Image.fromarray(pixels).save(data / split / name / f"{number}.png")
    settings = WIDE | {"train.ridge_penalty": 0.01}
    result = measured(data=data, settings=settings)
    assert result.summary["best"]["metrics"]["accuracy"] < 0.55
    capsys.readouterr()
    assert (
        main(
            ["evaluate", f"--model={result.model_dir}", "--split=val", f"--json={tmp_path}/e.json"]
        )
        == 0
    )
    assert json.loads((tmp_path / "e.json").read_text())["accuracy"] > 0.8
    assert "has learnt from its run's validation images" in capsys.readouterr().err

    shutil.rmtree(data / "test")
    result = measured("untested", data=data, settings=settings)
    assert "learnt_validation" not in read_manifest(result.best_export).info
    answer = served(result.best_export, "inspect", sorted(data.glob("val/*/*")))
    loss = -log_softmax(answer["logits"], axis=1)[np.arange(60), np.arange(60) // 20].mean()
    assert result.summary["best"]["metrics"]["loss"] == pytest.approx(loss, abs=1e-4)
    assert answer["embedding"].shape == (60, 2 * 48)


@pytest.mark.slow
def test_no_image_goes_through_the_network_twice(
    measured, tiny_dinov2, image_folder, tmp_path, monkeypatch
):
    counts, extract = [], Extractor._extract

    def counting(self, examples, *rest):
        counts.append(len(examples))
        extract(self, examples, *rest)

    monkeypatch.setattr(Extractor, "_extract", counting)
    with pytest.raises(Killed):
        measured(hooks=[KillAt(1)], precision="bfloat16")
    assert counts == [36, 9, 9]  # The test images are searched for near shots.
    result = measured(precision="bfloat16")
    assert counts == [36, 9, 9] and result.summary["steps"] == 1

    # The report's audit, and the command's on either the run or the published network.
    run, index = open_run(result.model_dir), load_data(DataConfig(path=image_folder))
    cache = {"project.cache_dir": tmp_path / "cache"}
    audit_data(load_config(overrides=cache, base=run.config), index, index, run.folder)
    audit_with_run(run, load_config(overrides=cache), index, index)
    network = {"model.network": tiny_dinov2, "model.image_size": 56, "train.precision": "bfloat16"}
    audit_data(load_config(overrides=cache | network), index, index)
    assert counts == [36, 9, 9]

    # A run that did not tune can be continued.
    assert RunFolder(measured(epochs=1, exports=False)).checkpoints.steps()[-1] > 1


def test_a_run_that_tunes_passes_over_its_validation_images_once(
    measured, tuning_pays, monkeypatch
):
    extract, titles = Extractor._extract, []

    def noted(extractor, examples, wanted, title, depths):
        titles.append(title)
        extract(extractor, examples, wanted, title, depths)

    monkeypatch.setattr(Extractor, "_extract", noted)
    run = measured(settings={"train.cached_views": 0}, exports=False, epochs=1)
    assert RunFolder(run).checkpoints.steps()[-1] > 1
    assert titles.count("Validation features") == 1


@pytest.mark.slow
def test_the_head_is_published_first_and_a_kill_anywhere_changes_nothing(
    measured, tuning_pays, weights, tmp_path, monkeypatch
):
    options = {"keep_checkpoint_max": 0, "epochs": 3, "batch_size": 12, "eval_every_epochs": 1}
    whole = measured("whole", exports=False, **options)
    config = RunFolder(whole).read_config()
    assert (config.model.pooled_blocks, config.train.learn_from_val) == ((1, 2), None)
    head, tuned = weights(whole, 1), weights(whole)
    assert not any("layers_2" in name for name in tuned)  # The block above is dropped.
    assert len(changed_layers(head, tuned) - {"head"}) == 1

    def killed(*_, **__):
        raise Killed

    shutil.rmtree(tmp_path / "cache")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(measuring.PooledTrial, "extractor", killed)
        measured(**options)
    for step in (1, 2):
        with pytest.raises(Killed):
            measured(hooks=[KillAt(step)], **options)
    assert read_manifest(RunFolder(tmp_path / "run").newest_export()).step == 1
    tuning_pays.clear()
    with pytest.raises(Killed):
        measured(hooks=[KillAt(6)], exports=False, **options)
    np.testing.assert_equal(weights(measured(exports=False, **options)), tuned)
    assert not tuning_pays  # Once there is a checkpoint, nothing is measured again.


@pytest.mark.slow
def test_multi_label_data_with_a_wide_head_converts_and_audits(measured, image_folder, tmp_path):
    tags = {"red": "warm;pure", "green": "pure", "blue": "cold"}
    files = sorted(image_folder.glob("*/*/*"))
    rows = [f"{f},{tags[f.parent.name]},{f.parents[1].name}" for f in files]
    (manifest := tmp_path / "tags.csv").write_text("\n".join(["path,labels,split", *rows]))
    run = measured(data=manifest, settings=WIDE | {"data.class_weights": "balanced"}).model_dir
    answer = served(RunFolder(run).newest_export(), "", [image_folder / "test/red/0.png"])
    assert answer["predicted"].tolist() == [[False, True, True]]
    for kind in ("tflite", "onnx"):
        result = api.export(run, tmp_path / f"m.{kind}", quantize="int8", config=Config())
        assert result.comparison.largest_difference < 0.05
    assert (
        main(["audit", f"--model={run}", f"--data={manifest}", f"--output={tmp_path}/a.json"]) == 0
    )


@pytest.mark.parametrize("blocks", [(1, 3), (1, 2), (3,)])
def test_a_pass_can_stop_at_any_depth_and_go_on(tiny_dinov2, blocks):
    from estimator_cls.models.pooling import patch_logits, pool_tokens

    settings = {"model.image_size": 56, "model.pooled_blocks": blocks, "model.pooling": "grid"}
    classifier = build_classifier(find_network(tiny_dinov2), load_config(overrides=settings))
    images, top = np.random.default_rng(0).uniform(0, 255, (2, 56, 56, 3)), classifier.full_depth
    whole = classifier.run(images := images.astype("float32"), 0, top)
    for depth in range(1, top + 1):
        cached = classifier.run(images, 0, depth)
        assert cached.shape[1:] == classifier.shape_at(depth)
        np.testing.assert_allclose(classifier.run(cached, depth, top), whole, atol=1e-5)

    # What a heat map shares among the patches adds up to the pooled vectors.
    tokens, centres = classifier.feature_map(images), np.full((14, 48), 0.3, "float32")
    kernel = np.random.default_rng(0).normal(size=(14, 48, 2)).astype("float32")
    pooled = pool_tokens(tokens, "grid", (4, 4)).numpy().reshape(2, 14, 48)
    pooled[:, 0] = pooled[:, 1]  # The class token has no place.
    means = patch_logits(tokens, "grid", (4, 4), centres, kernel).numpy().mean(axis=1)
    np.testing.assert_allclose(means, np.einsum("nvw,vwc->nc", pooled - 0.3, kernel), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.pooled_blocks": 4}, "has 3 blocks"),
        ({"model.pooling": "grid", "model.head": "wildcat"}, "need the linear head"),
        ({"train.learn_from_val": True, "train.head_steps": 9}, "solved in closed form"),
    ],
)
def test_settings_that_cannot_apply_are_refused(measured, settings, message):
    with pytest.raises(InputError, match=message):
        measured(settings=settings)
