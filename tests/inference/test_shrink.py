"""`shrink` on the default architecture, made tiny: from the budget to a file that is served."""

import json
import pickle
import shutil

import numpy as np
import pytest

from estimator_cls import api
from estimator_cls.__main__ import main
from estimator_cls.config import Config
from estimator_cls.errors import InputError
from estimator_cls.runs.edge_files import read_description
from estimator_cls.serving import Client
from estimator_cls.serving.server import ModelSource, Server, ServerOptions
from estimator_cls.serving.validation import validate_export
from estimator_cls.shrinking import candidates
from estimator_cls.shrinking.search import Search


@pytest.fixture(scope="module")
def searched(tiny_dinov2, image_folder, built_once):
    """A folder with a run, and the results of two searches in it."""
    settings = {"model.weights": tiny_dinov2, "model.image_size": 42, "export.exporters": "best"}
    settings |= {"model.pooled_blocks": 3, "train.tune": False}
    settings |= {"decision.target_recall": 0.5, "decision.positive": "red"}

    def train_and_search(folder):
        run = api.train(image_folder, folder / "run", config=Config(), settings=settings).model_dir
        quantised = api.shrink(run, folder / "whole.onnx", max_size_mb=0.3, config=Config())
        budget = 0.9 * min(candidate.size_mb for candidate in quantised.frontier.candidates)
        cut = api.shrink(run, folder / "cut.onnx", max_size_mb=budget, config=Config())
        (folder / "quantised.pickle").write_bytes(pickle.dumps(quantised))
        (folder / "cut.pickle").write_bytes(pickle.dumps(cut))

    return built_once("searched", train_and_search)


@pytest.fixture
def run(searched, tmp_path_factory):
    """A copy, since a search locks its run and writes into it."""
    return shutil.copytree(searched / "run", tmp_path_factory.mktemp("searched") / "run")


@pytest.fixture
def quantised(searched):
    return pickle.loads((searched / "quantised.pickle").read_bytes())


@pytest.fixture
def cut(searched):
    return pickle.loads((searched / "cut.pickle").read_bytes())


def test_nothing_is_trained_if_quantising_is_enough(quantised):
    chosen = quantised.frontier.chosen
    assert quantised.path.stat().st_size == round(chosen.size_mb * 1e6) <= 300_000
    assert "3 blocks" in chosen.name and "42 px" in chosen.name and "float32" not in chosen.name
    assert chosen.interval[0] <= chosen.score <= chosen.interval[1]
    assert all("3 blocks" in candidate.name for candidate in quantised.frontier.candidates)


def test_a_tighter_budget_cuts_the_network_and_keeps_its_decisions(cut, quantised):
    assert cut.path.stat().st_size <= cut.frontier.budget.max_size_mb * 1e6
    assert "3 blocks" not in cut.frontier.chosen.name
    new, old = read_description(cut.path), read_description(quantised.path)
    assert new.labels == ["blue", "green", "red"] and new.info["unknown_rate"] == 0.05
    assert new.info["positive_ids"] == [2] and new.info["temperature"] != old.info["temperature"]
    assert validate_export(cut.path).passed


def test_evaluate_predict_and_the_server_agree(cut, image_folder):
    files = sorted(image_folder.glob("test/*/*"))
    rows = api.predict(cut.path, files, config=Config())
    right = np.mean([row.class_name == f.parent.name for row, f in zip(rows, files, strict=True)])
    assert right == api.evaluate(cut.path, image_folder, config=Config()).accuracy == cut.test_score
    options = ServerOptions(grpc_port=0, rest_port=0)
    with Server([ModelSource.from_model("model", cut.path)], options) as server:
        for address in (server.rest_url, server.grpc_address):
            with Client(address) as client:
                for row, served in zip(rows, client.predict(files), strict=True):
                    assert (served["class_names"], served["unknown"]) == (
                        row.class_name,
                        row.unknown,
                    )
                    assert served["probabilities"] == pytest.approx(
                        row.arrays["probabilities"], 1e-4
                    )


def test_a_search_resumes_and_its_frontier_is_in_the_report_once(run, cut, monkeypatch, capsys):
    monkeypatch.setattr(candidates, "train_run", None)
    monkeypatch.setattr(candidates, "Converter", None)
    again = run.parent / "again.onnx"
    flags = [f"--max_size_mb={cut.frontier.budget.max_size_mb}", f"--output={again}"]
    assert main(["shrink", f"--model={run}", *flags]) == 0
    assert again.read_bytes() == cut.path.read_bytes()
    printed = capsys.readouterr().out
    assert "95% interval" in printed and "chosen" in printed and "Test:" in printed
    assert (run / "report.html").read_text().count('id="frontier"') == 1


def test_no_trial_sees_the_test_split(run):
    summaries = [json.loads(file.read_bytes()) for file in run.glob("shrink/*/*/summary.json")]
    assert summaries and all(summary["test"] is None for summary in summaries)


def test_if_nothing_fits_the_nearest_is_named_and_nothing_is_written(run, tmp_path, capsys):
    flags = [f"--model={run}", "--max_size_mb=0.001", f"--output={tmp_path}/none.tflite"]
    assert main(["shrink", *flags]) == 1
    said = capsys.readouterr().err
    assert "Nothing fits in 0.001 MB" in said and "The nearest is" in said
    assert not list(tmp_path.iterdir())


def test_a_saved_model_is_published_as_a_version(run, tmp_path):
    result = api.shrink(run, tmp_path / "served", max_latency_ms=1e4, config=Config())
    assert result.path.parent == tmp_path / "served" and (result.path / "saved_model.pb").exists()


@pytest.mark.slow
def test_a_student_is_trained_when_no_part_of_the_network_fits(run, monkeypatch):
    monkeypatch.setattr(Search, "_quantise", lambda self: None)
    settings = {"model.network": "small_cnn", "train.max_steps": 30}
    result = api.shrink(run, max_size_mb=0.5, config=Config(), settings=settings)
    assert result.path == run / "export/small.tflite" and result.path.stat().st_size <= 500_000
    assert result.frontier.chosen.name.startswith("small_cnn student")
    assert not list(run.glob("shrink/*/*/model_files/teacher.npz"))  # No image lacks a label.
    assert read_description(result.path).info["positive_ids"] == [2]
    # A student has no held-out training answers, and three validation positives are too few.
    (refusal,) = validate_export(result.path).failures
    assert "[target_not_shown]" in refusal.detail


@pytest.mark.parametrize(
    "options, words",
    [
        ({}, "State a budget"),
        ({"max_size_mb": -1}, "above 0"),
        ({"max_latency_ms": float("nan")}, "above 0"),
        ({"max_size_mb": 5, "max_accuracy_drop": -1}, "0 or more"),
        ({"max_size_mb": 5, "unlabelled": "nowhere"}, "does not exist"),
        ({"max_size_mb": 5, "format": "onx"}, "Did you mean onnx"),
    ],
)
def test_bad_arguments_are_refused_at_once(run, options, words):
    with pytest.raises(InputError, match=words):
        api.shrink(run, config=Config(), **options)
