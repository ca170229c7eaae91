"""Every command and format on the default architecture, with neither the hub nor its weights."""

import json
import shutil

import huggingface_hub
import numpy as np
import onnx
import pytest

from estimator_cls import api
from estimator_cls.__main__ import main
from estimator_cls.backbones.catalogue import NETWORKS
from estimator_cls.backbones.hub import weights_folder
from estimator_cls.backbones.lookup import find_network
from estimator_cls.backbones.preset import PresetNetwork
from estimator_cls.config import Config, load_config
from estimator_cls.config.warm_start import WarmStartConfig
from estimator_cls.errors import InputError
from estimator_cls.models.warm_start import warm_start
from estimator_cls.runs.manifest import read_manifest
from tests.classifiers import build_classifier

pytest_plugins = ["tests.formats.shared"]
pytestmark = pytest.mark.usefixtures("frozen_once")


@pytest.fixture
def run(default_run):
    return default_run


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Takes the hub's place. It has the `commits` that a test puts there, and notes each call."""

    class Hub:
        def __init__(self):
            self.commits, self.asked = {}, []

        def download(self, repository, name, revision):
            self.asked.append(revision)
            if not self.commits:
                raise ConnectionError("no route to host")
            commit = revision or list(self.commits)[-1]
            if not (self.commits[commit] / name).exists():
                raise huggingface_hub.errors.EntryNotFoundError(name)
            (tmp_path / "hub" / commit).mkdir(parents=True, exist_ok=True)
            return shutil.copy(self.commits[commit] / name, tmp_path / "hub" / commit)

    fake = Hub()
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.download)
    return fake


@pytest.mark.parametrize("kind", ["tflite", "onnx"])
@pytest.mark.parametrize("quantize", [None, "float16", "dynamic", "int8"])
def test_each_format_and_quantisation_passes_the_gate(run, image_folder, tmp_path, kind, quantize):
    result = api.export(run, file := tmp_path / f"m.{kind}", quantize=quantize, config=Config())
    assert result.comparison.largest_difference < (0.02 if quantize else 1e-4)
    # The weights are about 460 kB as float32, the statistics behind `unknown` 20, ONNX's resize 20.
    assert file.stat().st_size < {None: 620, "float16": 370}.get(quantize, 320) * 1000
    gate = [f"--model={file}", f"--data={image_folder}", "--min_metric=accuracy=1"]
    assert main(["validate", *gate, "--min_images=9"]) == 0
    if kind == "onnx":
        onnx.checker.check_model(file)
        ops = [node.op_type for node in onnx.load(file).graph.node]
        assert ops.count("LayerNormalization") >= 2 * ops.count("Erf") > 0


def test_a_warm_start_at_another_size_resizes_the_positions(run, tiny_dinov2):
    config = load_config(overrides={"model.image_size": 42, "model.weights": tiny_dinov2})
    network = find_network("dinov2_small", config.model.weights)
    published = build_classifier(network, config, 3)
    started = build_classifier(network, config, 3, load_weights=False)
    warm_start(started, WarmStartConfig(path=run, exclude="head/"), ["blue", "green", "red"])
    ours, theirs = (one.blocks[0].interpolated_position_embeddings for one in (started, published))
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)


@pytest.mark.slow
def test_a_finished_run_needs_no_hub(run, hub, image_folder, tmp_path):
    photo, checkpoint = image_folder / "test/red/1.jpg", run / "checkpoints"
    for command in (
        ["export", f"--model_dir={run}", f"--output={tmp_path}/saved"],
        ["evaluate", f"--model={checkpoint}"],
        ["predict", f"--model={checkpoint}", f"--data={photo}"],
        ["explain", f"--model={run}", f"--data={photo}", f"--output={tmp_path}/maps"],
        ["audit", f"--model={run}", f"--data={image_folder}", f"--output={tmp_path}/audit.json"],
        ["report", f"--model={run}", f"--output={tmp_path}/report.html"],
    ):
        assert main(command) == 0, command
    assert json.loads((tmp_path / "maps/heat_maps.jsonl").read_text())["class"] == "red"
    assert api.evaluate(tmp_path / "saved", image_folder).accuracy == 1


def test_a_listed_network_is_built_without_the_hub(hub):
    config = load_config(overrides={"model.image_size": 32})
    classifier = build_classifier(NETWORKS["resnet18"], config, 2, load_weights=False)
    assert sum(np.prod(v.shape) for v in classifier.blocks[0].weights) == 7 * 7 * 3 * 64 + 4 * 64
    assert not hub.asked


@pytest.mark.slow
def test_listed_weights_come_from_their_pinned_commit(hub, tiny_dinov2, tmp_path):
    presets = [network for network in NETWORKS.values() if isinstance(network, PresetNetwork)]
    assert all(len(network.revision) == 40 and network.architecture for network in presets)
    network = NETWORKS["dinov2_small"]
    hub.commits = {network.revision: tmp_path.joinpath(tiny_dinov2), "newer": tmp_path}
    assert (weights_folder(network.source, network.revision) / "model.safetensors").exists()
    assert set(hub.asked) == {network.revision}


@pytest.mark.slow
def test_another_network_keeps_the_commit_that_it_started_on(
    hub, tiny_dinov2, image_folder, tmp_path
):
    hub.commits = {"first": tmp_path.joinpath(tiny_dinov2)}
    settings = {"model.network": "hf://some/one", "train.trainable": "head", "train.max_steps": 6}
    result = api.train(image_folder, tmp_path / "run", config=Config(), settings=settings)
    assert read_manifest(result.best_export).model["network_revision"] == "first"
    hub.commits["second"] = hub.commits["first"]
    assert find_network("hf://some/one").revision == "second"
    assert find_network("hf://some/one@first").revision == "first"

    hub.commits = {}
    settings["train.max_steps"] = 12
    result = api.train(image_folder, tmp_path / "run", config=Config(), settings=settings)
    assert read_manifest(result.final_export).model["network_revision"] == "first"
    (tmp_path / "run/model_files/network.json").write_text("{")
    with pytest.raises(InputError, match=r"network.json is damaged. Delete it"):
        api.export(tmp_path / "run", config=Config())


def test_quantisation_aware_training_is_refused_at_once(image_folder, tmp_path, hub, capsys):
    flags = [f"--data={image_folder}", f"--model_dir={tmp_path}/run", "--set=train.quant=true"]
    assert main(["train", *flags, "--network=dinov2_small"]) == 2
    assert "export --quantize dynamic" in capsys.readouterr().err
    assert not hub.asked
