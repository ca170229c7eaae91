"""One broken export for each check, refused for the right reason."""

import json
from dataclasses import replace

import pytest
import tensorflow as tf

from estimator_cls.config import DataConfig
from estimator_cls.data import load_data
from estimator_cls.runs.manifest import MANIFEST_FILE, write_labels
from estimator_cls.serving.op_lists import read_op_list
from estimator_cls.serving.server import ModelSource
from estimator_cls.serving.validation import CHECK_NAMES, ValidationOptions, validate_export
from tests.serving.broken_exports import BROKEN, WORDS, compiled
from tests.serving.exports import (
    CLASSES,
    FLOATS,
    save_classifier,
    save_function,
    write_colour_folders,
)

CONFUSED = [[0, 6, 0], [6, 0, 0], [0, 0, 6]]  # Takes red for green, and green for red.


def validated(path, **options):
    few_images = {"min_images": 6} if options.get("data") else {}
    return validate_export(path, ValidationOptions(**few_images, **options))


def failures(path, **options):
    report = validated(path, **options)
    assert all(check.remedy for check in report.failures)
    return {check.name: check.detail for check in report.failures}


def statuses(path, **options):
    report = validated(path, **options)
    return {check.name: check.status for check in report.checks}


# These need data, a baseline or a server, and are broken in the tests further down.
GATES = {"data", "min_metric", "baseline_classes", "baseline_metrics", "rest_server", "grpc_server"}
# And these in test_gate.py.
GATES |= {"findings", "min_images", "baseline_target"}


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    root = tmp_path_factory.mktemp("colours")
    return load_data(DataConfig(path=write_colour_folders(root / "data")), cache_dir=root / "cache")


@pytest.fixture(scope="module")
def confused(tmp_path_factory):
    return save_classifier(
        tmp_path_factory.mktemp("confused") / "1", weights=CONFUSED, accuracy=0.5
    )


def test_every_check_has_a_broken_export():
    assert {case[0] for case in BROKEN} | GATES == set(CHECK_NAMES)


@pytest.mark.parametrize(
    ("check", "reason", "damage", "also"), BROKEN, ids=[f"{c[0]}-{i}" for i, c in enumerate(BROKEN)]
)
def test_a_broken_export_is_refused(classifier_copy, check, reason, damage, also):
    damage(classifier_copy)
    found = failures(classifier_copy.parent)
    assert reason in found.get(check, ""), found
    assert set(found) <= {check, *also}, found


def test_a_good_export_passes_every_check(classifier, colours, built_in):
    result = statuses(
        classifier,
        data=colours,
        min_metrics={"accuracy": 1, "loss": 0.1},
        baseline=classifier,
        server=built_in.rest_url,
        grpc_server=built_in.grpc_address,
        model_name="m",
    )
    assert result == dict.fromkeys(CHECK_NAMES, "passed") | {"decision": "skipped"}


def test_renamed_inputs_and_outputs(tmp_path, colours):
    names = {"image_bytes": "photo", "probabilities": "scores", "class_ids": "classes"}
    export = save_classifier(tmp_path / "1", names=names)
    others = statuses(export, data=colours)
    assert others.pop("decision") == "skipped" and set(others.values()) == {"passed"}


def test_a_foreign_export_skips_what_needs_our_files(scalers):
    skipped = {name for name, status in statuses(scalers[1]).items() if status != "passed"}
    ours = {"manifest", "warmup", "labels", "signatures_agree", "decision", "recorded_answers"}
    assert skipped == ours
    assert not failures(scalers[1])


def test_a_rejected_guess_is_not_the_exports_fault(tmp_path):
    export = save_function(tmp_path / "1", lambda w: {"y": tf.strings.to_number(w)}, WORDS)
    assert statuses(export)["requests"] == "skipped" and not failures(export)


def test_functions_that_only_python_can_reach_do_not_count(tmp_path):
    helper = tf.function(lambda x: compiled(x), input_signature=[FLOATS], autograph=False)
    assert not failures(save_function(tmp_path / "1", lambda x: {"y": x + 1}, helper=helper))


def test_a_stray_higher_number_would_be_picked_instead(classifier_copy):
    classifier_copy.with_name("2").touch()
    assert "would pick" in failures(classifier_copy)["layout"]


def test_an_older_server_and_a_waiver(classifier, tmp_path):
    older = read_op_list("2.19.0").model_dump()
    del older["ops"]["DecodeImage"]
    (tmp_path / "old.json").write_text(json.dumps(older))
    version = str(tmp_path / "old.json")
    assert failures(classifier, serving_version=version) == {
        "ops": "TensorFlow Serving 2.19.1 has no op DecodeImage"
    }
    assert not failures(classifier, serving_version=version, skip=frozenset({"ops"}))


def test_min_metric(confused, colours):
    assert failures(confused, data=colours, min_metrics={"accuracy": 0.9, "loss": 99}) == {
        "min_metric": "accuracy 0.3333 (floor 0.9)"
    }
    assert "cap 0.1" in failures(confused, data=colours, min_metrics={"loss": 0.1})["min_metric"]


def test_data_that_cannot_be_scored_fails_the_gate(classifier, scalers, colours):
    cats = tuple(replace(example, label_names=("cat",)) for example in colours.select(None))
    other = replace(colours, class_names=("cat",), splits={"test": cats})
    assert "lacks: 'cat'" in failures(classifier, data=other)["data"]
    found = failures(scalers[1], data=colours, min_metrics={"accuracy": 0})
    assert set(found) == {"data", "min_images", "min_metric"}


def test_a_regression_against_the_baseline(classifier, confused, colours):
    data, figures = colours, "0.3333 against the baseline's 1.0000"
    found = failures(confused, baseline=classifier.parent, data=data)
    assert list(found) == ["baseline_metrics"] and figures in found["baseline_metrics"]
    assert not failures(confused, baseline=classifier, data=data, max_regression=0.7)
    assert not failures(classifier, baseline=confused, data=data)


@pytest.mark.parametrize(
    ("classes", "change"),
    [(CLASSES[::-1], "reorders"), (["rot", *CLASSES[1:]], "adds 'red' and drops 'rot'")],
)
def test_a_changed_class_list(classifier, classifier_copy, classes, change):
    write_labels(classifier_copy, classes)
    found = failures(classifier, baseline=classifier_copy)
    assert list(found) == ["baseline_classes"] and change in found["baseline_classes"]


@pytest.mark.parametrize(
    ("name", "reason"), [("model", "values differ"), ("other", "Servable not found")]
)
def test_a_server_that_answers_differently(classifier, confused, serve, name, reason):
    server = serve(ModelSource.from_model("model", confused))
    addresses = {"server": server.rest_url, "grpc_server": server.grpc_address}
    found = failures(classifier, model_name=name, **addresses)
    assert list(found) == ["rest_server", "grpc_server"]
    assert all(reason in detail for detail in found.values())


def test_a_foreign_export_is_scored_on_multi_label_data(classifier_copy, colours):
    (classifier_copy / MANIFEST_FILE).unlink()
    assert not failures(classifier_copy, data=replace(colours, multi_label=True))
