"""The answers by which a file is judged, when its export has learnt the validation images."""

import dataclasses

import pytest

from estimator_cls.config import Config
from estimator_cls.conversion.held_out import held_out_probabilities
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_model
from estimator_cls.training.labelled_data import training_data
from estimator_cls.training.stored_answers import read_scores

pytest_plugins = ["tests.formats.shared"]


def validation_of(run):
    model = find_model(run)
    return model, training_data(model, Config()).splits["val"]


def test_they_are_the_ones_that_the_run_reported(default_run):
    model, val = validation_of(default_run)
    held_out = held_out_probabilities(model.path, model.run, val)
    digests, scores = read_scores(model.run, read_manifest(model.path))["val"]
    assert list(held_out) == digests
    for digest, reported in zip(digests, scores.probabilities, strict=True):
        assert held_out[digest] == pytest.approx(reported, abs=1e-5)


def test_other_images_with_the_same_labels_get_none(default_run):
    model, val = validation_of(default_run)
    others = [
        dataclasses.replace(example, digest=f"{at:032}", image_digest="")
        for at, example in enumerate(val)
    ]
    assert held_out_probabilities(model.path, model.run, others) == {}


def test_an_export_that_has_not_learnt_them_needs_none(trained_run):
    model, val = validation_of(trained_run)
    assert held_out_probabilities(model.path, model.run, val) == {}
