import json
import shutil
import sys
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter

from estimator_cls import api, export, validate
from estimator_cls.backbones.catalogue import NETWORKS
from estimator_cls.config import Config
from estimator_cls.conversion import converter
from estimator_cls.errors import InputError
from estimator_cls.formats.rounding import balanced_rounding
from estimator_cls.predictors.graph_model import GraphModel
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_export
from tests.inference.conftest import TINY

pytest_plugins = ["tests.formats.shared"]
pytestmark = pytest.mark.usefixtures("frozen_once")

FORMATS = ["tflite", "onnx"]


@pytest.fixture
def float_files(converted):
    return {kind: converted(kind).path for kind in FORMATS}


@pytest.fixture
def flat_calibration(monkeypatch):
    """Ranges taken from flat grey images clip the real ones: real damage to a real file."""
    convert = converter.convert_graph

    def on_flat_images(graph, kind, quantize, batches):
        return convert(graph, kind, quantize, lambda: (batch / 255 + 127 for batch in batches()))

    monkeypatch.setattr(converter, "convert_graph", on_flat_images)


def test_the_files_need_only_their_runtimes(trained_run, float_files):
    pixels = np.random.default_rng(0).uniform(0, 255, (5, 1, 1, 3)) * np.ones((16, 16, 3))
    pixels = pixels.astype(np.float32)
    with GraphModel(find_export(trained_run)) as model:
        expected = model.run("pixels", {"image": pixels})["probabilities"]
    litert = Interpreter(str(float_files["tflite"])).get_signature_runner()
    np.testing.assert_allclose(litert(image=pixels)["probabilities"], expected, atol=1e-3)
    session = onnxruntime.InferenceSession(float_files["onnx"])
    np.testing.assert_allclose(
        session.run(["probabilities"], {"image": pixels})[0], expected, atol=1e-3
    )
    onnx.checker.check_model(float_files["onnx"])

    with zipfile.ZipFile(float_files["tflite"]) as archive:
        in_tflite = {name: archive.read(name).decode() for name in archive.namelist()}
    rule = read_manifest(find_export(trained_run)).model["preprocessing"]
    for carried in (in_tflite, session.get_modelmeta().custom_metadata_map):
        assert carried["labels.txt"] == "blue\ngreen\nred\n"
        assert json.loads(carried["manifest.json"])["model"]["preprocessing"] == rule


@pytest.mark.parametrize("kind", FORMATS)
def test_every_command_takes_the_file(kind, float_files, trained_run, ten_images, tmp_path, capsys):
    file = float_files[kind]
    assert api.evaluate(file, ten_images).accuracy == 0.7
    ours, theirs = (api.predict(model, ten_images) for model in (file, trained_run))
    assert [row.class_name for row in ours] == [row.class_name for row in theirs]

    flags = [f"--model={file}", f"--data={ten_images}", f"--push_to={tmp_path}"]
    flags.append("--min_images=8")
    assert validate.main([*flags, "--min_metric=accuracy=0.8"]) == 1
    assert "min_metric: accuracy 0.7000" in capsys.readouterr().err
    assert validate.main([*flags, f"--baseline={trained_run}"]) == 0
    (pushed,) = tmp_path.glob(f"*/model.{kind}")
    assert pushed.read_bytes() == file.read_bytes()
    assert validate.main([f"--model={tmp_path}", f"--baseline={file}", "--min_images=9"]) == 0


@pytest.mark.parametrize("kind", FORMATS)
def test_a_damaged_file_is_refused(kind, float_files, ten_images, tmp_path, capsys):
    content, file = float_files[kind].read_bytes(), tmp_path / f"m.{kind}"
    file.write_bytes(content[: len(content) // 2])
    assert validate.main([f"--model={file}"]) == 1
    assert "manifest:" in capsys.readouterr().err
    with pytest.raises(InputError, match="is damaged"):
        api.predict(file, ten_images)

    # It still loads, but takes other pixels for the mean: as wrong weights would, it moves answers.
    mean = 255 * np.array(NETWORKS["small_cnn"].mean, np.float32)
    assert mean.tobytes() in content
    file.write_bytes(content.replace(mean.tobytes(), (mean * np.float32([9, 0, -9])).tobytes()))
    assert validate.main([f"--model={file}"]) == 1
    assert "recorded_answers:" in capsys.readouterr().err


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("quantize", "shrinks"),
    [
        pytest.param("float16", 1.8, marks=pytest.mark.slow),
        pytest.param("dynamic", 3, marks=pytest.mark.slow),
        ("int8", 2.8),
    ],
)
def test_quantised_files_are_smaller_and_as_good(kind, quantize, shrinks, converted):
    file, printed = converted(kind, quantize)
    full_row, small_row = (line.split() for line in printed.splitlines()[1:3])
    assert (small_row[:2], small_row[-1]) == ([kind, quantize], full_row[-1])
    assert file.stat().st_size * shrinks < converted(kind).path.stat().st_size
    assert validate.main([f"--model={file}"]) == 0
    if (kind, quantize) == ("tflite", "int8"):
        tensors = Interpreter(str(file)).get_tensor_details()
        maps = [tensor["dtype"] for tensor in tensors if len(tensor["shape"]) == 4]
        assert maps.count(np.float32) == 2 < maps.count(np.int8)  # The image, and the head's input.


def test_a_damaging_quantisation_is_refused(trained_run, flat_calibration, tmp_path, capsys):
    file = tmp_path / "m.tflite"
    flags = [f"--model_dir={trained_run}", "--quantize=int8", f"--output={file}"]
    assert export.main(flags) == 1
    error = capsys.readouterr().err
    assert "loses 66.67 points" in error and "train.quant" in error
    assert not list(tmp_path.iterdir())
    assert export.main([*flags, "--max_accuracy_drop=70"]) == 0
    assert file.exists()


@pytest.mark.slow
def test_a_refusal_keeps_the_runs_other_results(image_folder, flat_calibration, tmp_path):
    settings = TINY | {"export.exporters": "best,final,tflite", "export.quantize": "int8"}
    settings["train.eval_every_steps"] = settings["train.max_steps"]  # One export is enough.
    result = api.train(image_folder, tmp_path / "run", config=Config(), settings=settings)
    assert result.summary["status"] == "finished" and result.summary["test"]
    assert result.best_export.exists() and result.final_export.exists()
    assert not result.edge_files
    assert "was refused" in result.refusals["tflite"]


def check_export_of_checkpoint(model, run, step, images):
    assert model.is_relative_to(run / "export")
    exported, expected = (api.evaluate(m, images) for m in (model, run / f"checkpoints/{step}"))
    assert exported.loss == pytest.approx(expected.loss, 1e-3)


@pytest.mark.slow
def test_a_checkpoint_becomes_a_saved_model(run_copy, ten_images, capsys):
    flags = [f"--model_dir={run_copy}/checkpoints/30", "--set=export.input_name=photo"]
    assert export.main(flags) == 0
    version = find_export(run_copy / "export/step-30")
    assert f"Wrote step 30 to {version}" in capsys.readouterr().out
    manifest = read_manifest(version)
    assert (manifest.step, manifest.model["input_name"]) == (30, "photo")
    assert manifest.metrics["accuracy"] > 0.5
    check_export_of_checkpoint(version, run_copy, 30, ten_images)
    assert validate.main([f"--model={version.parent}"]) == 0


@pytest.mark.slow
def test_a_checkpoint_becomes_a_converted_file(run_copy, ten_images):
    result = api.export(run_copy / "checkpoints/60", format="onnx", config=Config())
    assert result.step == 60
    check_export_of_checkpoint(result.path, run_copy, 60, ten_images)


def test_bad_usage_is_named(trained_run, tmp_path, capsys, monkeypatch):
    loose = shutil.copytree(find_export(trained_run), tmp_path / "1")
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    for flags, message in [
        (["--format=tfilte"], "Did you mean tflite?"),
        (["--quantize=int8"], "is not quantised"),
        (["--format=tflite", "--quantize=int4"], "int8"),
        (["--format=onnx", f"--output={tmp_path}/m.tflite"], "ends in .onnx"),
        (["--format=onnx"], "pip install 'estimator-cls[edge]'"),
        ([f"--output={trained_run}/export/best"], "belongs to the run"),
        ([f"--model_dir={loose}", f"--output={tmp_path}/m.tflite"], "Pass --data"),
    ]:
        assert export.main([f"--model_dir={trained_run}", *flags]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("window", [1, 9])
def test_rounding_stays_on_the_grid_and_its_errors_cancel(window):
    kernel = np.random.default_rng(0).normal(size=(window, 64, 8)).astype(np.float32)
    step = np.abs(kernel).max(axis=(0, 1)) / 127
    whole = balanced_rounding(kernel) / step
    np.testing.assert_allclose(whole, np.rint(whole), atol=1e-4)
    np.testing.assert_allclose(np.abs(whole).max(axis=(0, 1)), 127, atol=1e-4)
    errors = whole - kernel / step
    assert np.abs(errors).max() < 1 and np.abs(errors.sum(axis=0)).max() < 1
    assert np.abs(errors.sum(axis=(0, 1))).max() < 0.501
    assert not balanced_rounding(np.zeros_like(kernel)).any()


def test_an_onnx_file_keeps_activations_that_int8_damages_in_float(
    trained_run, float_files, flat_calibration, tmp_path
):
    result = api.export(trained_run, tmp_path / "m.onnx", quantize="int8", config=Config())
    assert result.comparison.converted.name == "onnx int8 weights"
    assert result.comparison.largest_difference < 0.02
    assert result.path.stat().st_size * 3 < float_files["onnx"].stat().st_size
    onnx.checker.check_model(result.path)
    assert validate.main([f"--model={result.path}"]) == 0
