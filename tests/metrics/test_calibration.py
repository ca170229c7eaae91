import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from scipy.special import expit, softmax

from estimator_cls.config import load_config
from estimator_cls.data.sources import read_encoded
from estimator_cls.estimator.checkpoints.tensor_files import read_tensors
from estimator_cls.metrics.calibration import (
    calibration_error,
    confidence_cuts,
    fit_temperature,
)
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.models.decisions import DecisionVariables
from estimator_cls.predictors.graph_model import GraphModel
from estimator_cls.recipe.builder import RecipeBuilder
from estimator_cls.recipe.stats import DeviceStats, dataset_stats
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_export
from estimator_cls.tasks import MULTI_LABEL, SINGLE_LABEL, task_of
from estimator_cls.training import publishing
from estimator_cls.training.data_source import load_index
from estimator_cls.training.job import Job
from estimator_cls.training.stored_answers import read_split_answers


def honest(multi_label, count=6000):
    """Logits, and targets that are drawn from their own probabilities."""
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (count, 4))
    if multi_label:
        return logits, random.random(logits.shape) < expit(logits)
    return logits, random.multinomial(1, softmax(logits, axis=1))


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("factor", [0.4, 3.0])
def test_the_temperature_undoes_a_scaling(multi_label, factor):
    logits, targets = honest(multi_label)
    temperature = fit_temperature(logits * factor, targets, task_of(multi_label))
    assert temperature == pytest.approx(factor, rel=0.05)
    after = task_of(multi_label).probabilities(logits * factor / temperature)
    before = DecisionRule(task_of(multi_label), temperature).uncalibrated(after)
    np.testing.assert_allclose(
        before, task_of(multi_label).probabilities(logits * factor), atol=1e-9
    )
    errors = [calibration_error(own, targets, task_of(multi_label)) for own in (before, after)]
    assert errors[1] < 0.02 < 0.08 < errors[0]


@pytest.mark.parametrize("count", [2, 10, 100])
@pytest.mark.parametrize("margin", [1.0, 6.0])
def test_a_validation_set_without_errors_earns_only_the_confidence_of_its_size(count, margin):
    targets = np.eye(2)[np.arange(count) % 2]
    temperature = fit_temperature(targets * margin, targets, SINGLE_LABEL)
    confidence = softmax(targets * margin / temperature, axis=1).max(axis=1)
    np.testing.assert_allclose(confidence, (count + 1) / (count + 2), atol=1e-4)


@pytest.mark.parametrize(
    ("scale", "expected"), [(0.0, 1.0), (np.nan, 1.0), (-5.0, 10.0), (1e-3, 0.1)]
)
def test_useless_logits_give_a_bounded_temperature(scale, expected):
    targets = np.eye(3)[np.arange(30) % 3]
    assert fit_temperature(targets * scale, targets, SINGLE_LABEL) == expected


def test_calibration_error_and_cuts_by_hand():
    probabilities = np.array([[0.9, 0.1], [0.9, 0.1], [0.45, 0.55], [0.0, 1.0]])
    targets = np.eye(2)[[0, 1, 1, 1]]
    assert calibration_error(probabilities, targets, SINGLE_LABEL) == pytest.approx(
        (0.8 + 0.45) / 4
    )
    cuts = confidence_cuts(probabilities.max(axis=1), np.array([True, False, True, True]))
    assert {(0.0, 3, 4), (0.9, 2, 3), (0.95, 1, 1)} <= set(cuts)


def test_multi_label_decisions_are_those_of_the_uncalibrated_model():
    logits, targets = honest(multi_label=True, count=300)
    logits = (3 * logits).astype(np.float32)
    decisions = DecisionVariables(4, MULTI_LABEL)
    decisions.fit(logits, targets, np.arange(len(logits)))
    assert decisions.temperature.numpy() > 2
    cooler = DecisionRule.fitted(logits / 3, targets, MULTI_LABEL)
    expected = cooler.predicted(cooler.probabilities(logits / 3))
    np.testing.assert_array_equal(decisions.answers(logits)["predicted"], expected)


def test_the_export_is_calibrated_and_the_stored_answers_are_its_own(flawed_run):
    export = find_export(flawed_run)
    manifest = read_manifest(export)
    index = load_index(load_config(flawed_run / "config.yaml"), RunFolder(flawed_run))
    temperature = manifest.model["temperature"]
    assert abs(temperature - 1) > 0.02
    summary = json.loads((flawed_run / "summary.json").read_bytes())
    answers = read_split_answers(RunFolder(flawed_run), manifest, index)
    assert {split: own.examples for split, own in answers.items()} == {
        split: index.splits[split] for split in ("val", "test")
    }
    with GraphModel(export) as model:
        for split, scored in answers.items():
            files = {"image_bytes": np.array([read_encoded(e) for e in scored.examples], object)}
            served, logits = (
                model.run("serving_default", files),
                model.run("inspect", files)["logits"],
            )
            expected = softmax(logits / temperature, axis=1)
            np.testing.assert_allclose(served["probabilities"], expected, atol=1e-5)
            np.testing.assert_allclose(scored.scores.probabilities, expected, atol=1e-4)
            np.testing.assert_array_equal(served["probabilities"].argmax(1), logits.argmax(1))
            before = calibration_error(softmax(logits, axis=1), scored.scores.targets, SINGLE_LABEL)
            assert summary["calibration"][split]["error_before"] == pytest.approx(before, abs=1e-4)
    manifest.step += 1
    assert read_split_answers(RunFolder(flawed_run), manifest, index) == {}


def test_a_clusters_logits_are_not_kept_and_the_export_is_scored_instead(
    flawed_run, tmp_path, monkeypatch
):
    monkeypatch.setattr("estimator_cls.models.decisions.current_group", lambda: Mock(size=2))
    decisions = DecisionVariables(4, SINGLE_LABEL)
    decisions.fit(*honest(multi_label=False, count=50), np.arange(50))
    assert decisions.variables[-1].numpy() == 0
    run = shutil.copytree(flawed_run, tmp_path / "run")
    monkeypatch.setattr(publishing, "read_validation_logits", lambda _: ([], []))
    index = load_index(load_config(run / "config.yaml"), RunFolder(run))
    config = RunFolder(run).read_config()
    recipe = RecipeBuilder(config, dataset_stats(index), DeviceStats(0, 2), RunFolder(run)).build()
    with publishing.Publisher(Job(RunFolder(run), recipe, index)) as publisher:
        found = publisher.complete_exports()
    kept = json.loads((run / "summary.json").read_bytes())["calibration"]["val"]
    assert found["calibration"]["val"] == pytest.approx(kept, abs=1e-4)


def test_validation_logits_stay_out_of_the_export(flawed_run):
    shipped = read_tensors(find_export(flawed_run) / "variables" / "variables")
    kept = DecisionVariables(3, SINGLE_LABEL).variables[2].shape
    assert tuple(kept) not in {np.shape(tensor) for tensor in shipped.values()}


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_temperature_is_applied_only_where_it_helps_held_out_answers(multi_label):
    logits, targets = honest(multi_label)
    task, samples = task_of(multi_label), np.split(np.arange(6000), 40)

    def applied(factor):
        rules = (
            DecisionRule.fitted(logits[rows] * factor, targets[rows], task) for rows in samples
        )
        return np.mean([rule.temperature != 1 for rule in rules])

    assert applied(1) <= 0.1 and applied(3) == applied(0.3) == 1
