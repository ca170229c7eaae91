"""The gate judges what the model is for, on images that are enough, unseen and the same."""

import json
import shutil

import numpy as np
import pytest

from estimator_cls import api
from estimator_cls.config import Config
from estimator_cls.data.image_records import content_hash, write_hashes
from estimator_cls.data.loading import load_data
from estimator_cls.errors import InputError
from estimator_cls.runs.manifest import (
    TRAINED_ON_FILE,
    Figures,
    Sample,
    read_manifest,
    write_manifest,
)
from tests.analysis.scenes import scene
from tests.metrics.test_assessment import target
from tests.serving.exports import CLASSES, save_classifier

RED, GREEN, BLUE = CLASSES
# Red stands for a defect. A faint one is nearly as green as it is red.
PARTS = [(RED, (200, 60, 60), 25), (RED, (135, 120, 60), 20), (GREEN, (60, 200, 60), 130)]
PARTS += [(GREEN, (120, 135, 60), 30), (GREEN, (100, 150, 60), 30)]


@pytest.fixture(autouse=True)
def _tensorflow_as_it_is(monkeypatch):
    monkeypatch.setattr("estimator_cls.api.arguments.start_tensorflow", lambda config: None)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    for kind, (name, tint, count) in enumerate(PARTS):
        (root / name).mkdir(exist_ok=True)
        for number in range(count):
            scene([kind, number], tint, (24, 24)).save(root / name / f"{kind}-{number}.png")
    return root


def changed(export, folder, model=(), **fields):
    copy = shutil.copytree(export, folder / "1")
    manifest = read_manifest(copy)
    fields["model"] = manifest.model | dict(model)
    write_manifest(copy, manifest.model_copy(update=fields))
    return copy


@pytest.fixture(scope="module")
def inspectors(tmp_path_factory):
    """Models that weigh red more or less, with the target that each has, if any."""
    root = tmp_path_factory.mktemp("inspectors")
    weights = {"lax": 0.8, "careful": 1.3, "noisy": 1.8}
    plain = {
        name: save_classifier(root / name / "1", weights=6 * np.diag([red, 1, 1]))
        for name, red in weights.items()
    }

    def with_target(name, level=0.95):
        info = target(level, classes=[RED])
        return changed(plain[name], root / f"{name} {level}", info)

    aimed = {f"{name} 0.95": with_target(name) for name in weights}
    return plain | aimed | {"careful 0.9": with_target("careful", 0.9)}


def gate(model, data=None, **options):
    return api.validate(model, data, config=Config(), **options)


def failures(model, data=None, **options):
    return {check.name: check.detail for check in gate(model, data, **options).failures}


@pytest.mark.parametrize("paired", [False, True])
def test_a_more_accurate_model_that_misses_defects_is_refused(inspectors, parts, paired):
    found = failures(inspectors["lax"], parts, baseline=inspectors["careful 0.95"], paired=paired)
    assert list(found) == ["baseline_target", "baseline_metrics"]
    assert "drops the target recall 0.95 of 'red'" in found["baseline_target"]
    assert (
        "positive_recall for 'red' 0.5556 against the baseline's 1.0" in found["baseline_metrics"]
    )
    assert not failures(inspectors["lax"], parts, baseline=inspectors["careful"], paired=paired)


def test_false_alarms_may_rise_only_for_a_target_that_the_baseline_misses(inspectors, parts):
    assert not failures(inspectors["careful 0.95"], parts, baseline=inspectors["lax"])
    found = failures(inspectors["noisy 0.95"], parts, baseline=inspectors["careful 0.95"])
    assert list(found) == ["baseline_metrics"] and "false_alarm_rate" in found["baseline_metrics"]


def test_a_weaker_target_is_refused_though_the_answers_are_the_same(inspectors, parts):
    found = failures(inspectors["careful 0.9"], parts, baseline=inspectors["careful 0.95"])
    assert list(found) == ["baseline_target"] and "weakens" in found["baseline_target"]


def test_new_images_that_contradict_the_target_are_refused_without_a_flag(inspectors, parts):
    report = gate(inspectors["lax 0.95"], parts)
    assert [finding.code for finding in report.findings] == ["target_contradicted"]
    assert json.loads(report.to_json())["findings"][0]["blocks"] and not report.passed


def test_compare_decides_as_the_gate_does(inspectors, parts):
    def compared(old, new):
        return api.compare(inspectors[old], inspectors[new], parts, config=Config())

    result = compared("careful 0.95", "lax")
    assert (result.verdict, result.difference.metric) == ("worse", "positive_recall")
    assert "False alarms" in result.sentence() and "drops the target" in result.notes()[-1]
    assert [row["verdict"] for row in result.to_dict()["criteria"]] == ["worse", "better"]
    assert "worse, because it weakens" in compared("careful 0.95", "careful 0.9").sentence()
    assert compared("lax", "careful 0.95").verdict == "better"
    assert compared("careful 0.95", "noisy 0.95").verdict == "worse"


def test_two_photos_of_one_class_pass_nothing(classifier, parts, tmp_path):
    (tmp_path / RED).mkdir()
    for name in ("0-0.png", "0-1.png"):
        shutil.copy(parts / RED / name, tmp_path / RED)
    report = gate(classifier, tmp_path, min_metrics={"accuracy": 0.95})
    details = {check.name: check.detail for check in report.checks}
    assert [check.name for check in report.failures] == ["min_images"]
    assert "just 2 images" in details["min_images"]
    assert f"no image is of {GREEN!r}, {BLUE!r}" in details["data"]
    assert gate(classifier, tmp_path, min_metrics={"accuracy": 0.95}, min_images=2).passed


def test_shots_of_one_object_count_once(classifier, tmp_path):
    for number, (name, tint, _) in enumerate([PARTS[0], PARTS[2]]):
        (tmp_path / name).mkdir()
        for thing, shot in np.ndindex(6, 5):
            whole = scene([number, thing], tint, (68, 64))
            whole.crop((shot, 0, shot + 64, 64)).save(tmp_path / name / f"{thing}-{shot}.png")
    assert "60 images of 12 objects" in failures(classifier, tmp_path)["min_images"]


def test_validation_images_are_not_unseen(classifier_copy, classifier, parts):
    examples = load_data(Config().data.model_copy(update={"path": parts})).select("all")
    hashes = list(map(content_hash, examples))
    write_hashes(classifier_copy / TRAINED_ON_FILE, {"images": hashes[:5], "validated": hashes})
    found = failures(classifier_copy, parts)["data"]
    assert "5 training images left out; 230 validation images left out" in found
    result = api.compare(classifier, classifier_copy, parts, config=Config())
    assert "230 validation images" in result.sentence() and not result.to_dict()["unseen"]


def recorded(export, folder, accuracy, fingerprint="a", images=100):
    counts = {"images": images, "objects": images, "unscored_classes": [BLUE]}
    sample = Sample(split="test", fingerprint=fingerprint, **counts)
    return changed(export, folder, figures=Figures(sample=sample, metrics={"accuracy": accuracy}))


def test_recorded_figures_are_compared_only_if_their_images_are_the_same(classifier, tmp_path):
    old, worse = (
        recorded(classifier, tmp_path / "a", 0.9),
        recorded(classifier, tmp_path / "b", 0.8),
    )
    assert not failures(old, baseline=worse)
    assert "0.8000 against the baseline's 0.9" in failures(worse, baseline=old)["baseline_metrics"]
    other = recorded(classifier, tmp_path / "c", 0.99, fingerprint="b")
    assert "of different images" in failures(other, baseline=old)["baseline_metrics"]
    assert "which images" in failures(old, baseline=classifier)["baseline_metrics"]


def test_recorded_figures_count_their_images_too(classifier, tmp_path):
    few = recorded(classifier, tmp_path, 1.0, images=2)
    assert list(failures(few, min_metrics={"accuracy": 0.95})) == ["min_images"]
    assert list(failures(few, min_images=3)) == ["min_images"] and not failures(few)
    checks = gate(few, min_metrics={"accuracy": 0.95}, min_images=2).checks
    assert checks[-1].status == "passed" and f"no image is of {BLUE!r}" in checks[-1].detail


def test_a_bucket_without_an_export_at_that_level_is_no_first_release(s3, classifier):
    served = f"{s3.url}/served"
    with pytest.raises(InputError, match="holds no export"):
        gate(classifier, baseline=f"{s3.url}/srved", push_to=served)
    assert gate(classifier, baseline=f"{served}/model", push_to=f"{served}/model").pushed_to
    before = s3.keys(s3.url)
    with pytest.raises(InputError, match=r"holds no export, but 'model/"):
        gate(classifier, baseline=served, push_to=served)
    assert s3.keys(s3.url) == before
