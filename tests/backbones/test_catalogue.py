"""The catalogue, and the example configs. The full-size networks have a marker of their own."""

import itertools
import json
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from estimator_cls import api, networks, records, train, validate
from estimator_cls.backbones.catalogue import NETWORKS
from estimator_cls.backbones.families.applications import KerasApplication
from estimator_cls.backbones.lookup import find_network
from estimator_cls.config import Config, load_config
from estimator_cls.errors import InputError, RunError
from estimator_cls.formats.registry import FILE_FORMATS
from estimator_cls.predictors.graph_model import GraphModel, read_saved_model
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_export
from tests.classifiers import build_classifier, save_preset

CONFIGS = Path(__file__).parents[2] / "examples/configs"
SHRUNK = ["--set=model.pretrained=false", "--set=export.exporters=best", "--batch_size=4"]
APPLICATIONS = [name for name, network in NETWORKS.items() if isinstance(network, KerasApplication)]
FAMILIES = [
    *("mobilenet_v1_050", "mobilenet_v2", "mobilenet_v3_small", "resnet_v1_50", "resnet_v2_50"),
    *("inception_v3", "inception_resnet_v2", "efficientnet_v2_b0", "vgg_16"),
    *("vit_base", "dinov2_small", "resnet18"),
    *("convnext_tiny", "mobilenet_v3_timm", "siglip2_base"),
]


def test_the_command_lists_every_network(capsys):
    assert networks.main([]) == 0
    table, families = capsys.readouterr().out.split("\n\n")
    assert [line.split()[0] for line in table.splitlines()[1:]] == list(NETWORKS)
    assert all(name in families for name in ("SigLIP 2", "ConvNeXt", "MobileNetV3", "ResNet"))
    assert "a run starts from dinov2_small" in families


@pytest.mark.parametrize(
    "name",
    [name for name in APPLICATIONS if "include_preprocessing" not in NETWORKS[name].arguments],
)
def test_a_records_preprocessing_is_that_of_keras(name):
    network = NETWORKS[name]
    module = sys.modules[getattr(keras.applications, network.source).__module__]
    pixels = np.random.default_rng(0).uniform(0, 255, (1, 2, 2, 3))
    ours = (pixels / 255 - network.mean) / network.std
    expected = module.preprocess_input(pixels.copy())
    np.testing.assert_allclose(ours[..., ::-1] if network.bgr else ours, expected, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "mobilenet_v3_small",
        *(
            pytest.param(name, marks=pytest.mark.full_size)
            for name in ("resnet_v1_50", "inception_v3", "efficientnet_v2_b0", "efficientnet_v2_s")
        ),
    ],
)
def test_weights_from_a_file_give_the_features_that_keras_gives(tmp_path, name):
    network = NETWORKS[name]
    build, side = getattr(keras.applications, network.source), network.smallest_side + 32
    model = build(include_top=False, weights=None, input_shape=(side, side, 3))
    pixels = np.random.default_rng(0).uniform(0, 255, (8, side, side, 3)).astype("float32")
    prepared = sys.modules[build.__module__].preprocess_input(pixels.copy())
    for layer in model.layers:  # One pass then gives statistics that keep the features in range.
        layer.momentum = layer.rate = 0.0
    model(prepared, training=True)
    bare = build(include_top=False, weights=None, input_shape=(side, side, 3), **network.arguments)
    bare.set_weights(model.get_weights()[-len(bare.weights) :])
    bare.save_weights(file := tmp_path / "notop.weights.h5")
    config = load_config(overrides={"model.image_size": side, "model.weights": file})
    ours = build_classifier(network, config, 2).feature_map(tf.constant(pixels))
    assert np.std(ours) > 0.1
    assert np.std(ours - model(prepared)) < 0.01 * np.std(ours)


def test_missing_weights_and_wrong_sizes_name_the_remedy(tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise Exception("URL fetch failure")

    monkeypatch.setattr("keras.src.utils.file_utils.get_file", offline)
    network, small = NETWORKS["mobilenet_v1_025"], {"model.image_size": 32}
    with pytest.raises(RunError, match=r"URL fetch failure.*model.weights=FILE"):
        build_classifier(network, load_config(overrides=small), 2)
    (file := tmp_path / "empty.weights.h5").touch()
    with pytest.raises(InputError, match=r"empty.weights.h5 does not fit mobilenet_v1_025"):
        build_classifier(network, load_config(overrides=small | {"model.weights": file}), 2)
    with pytest.raises(InputError, match=r"at least 75 pixels.*--image_size 75"):
        NETWORKS["inception_v3"].check_size((64, 96))


def test_a_vit_is_cut_into_blocks_that_give_its_own_features(tmp_path):
    import keras_hub

    backbone = keras_hub.models.ViTBackbone((8, 8, 3), 4, 2, 2, 8, 16)
    network = find_network(save_preset(backbone, tmp_path, 8))
    classifier = build_classifier(network, load_config(), 2)
    pixels = tf.random.stateless_uniform((2, 8, 8, 3), [0, 0], 0, 255)
    assert classifier.full_depth == 5
    assert [tap.depth for tap in network.taps] == [3, 5]
    np.testing.assert_allclose(
        classifier.feature_map(pixels), backbone(pixels / 127.5 - 1), atol=1e-4
    )


# Two steps from random weights teach it nothing.
UNTRAINED = "--waive=no_better_than_guessing"


def trains_and_validates(run, *flags):
    assert train.main([f"--model_dir={run}", "--max_steps=2", *SHRUNK, *flags]) == 0
    assert validate.main([f"--model={run}", UNTRAINED]) == 0
    return find_export(run)


@pytest.mark.full_size
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_trains_and_exports_in_every_format(image_folder, tmp_path, name):
    side = 2 * (NETWORKS[name].patch_size or 0) or NETWORKS[name].smallest_side + 32
    flags = [f"--data={image_folder}", f"--network={name}", f"--image_size={side}"]
    trains_and_validates(run := tmp_path / "run", *flags, "--trainable=all")
    # After two steps from random weights, the answers are ties that any rounding may break.
    settings = {"export.max_accuracy_drop": 100, "export.calibration_images": 6}
    for kind, quantize in itertools.product(FILE_FORMATS, (None, "float16", "dynamic", "int8")):
        file = tmp_path / f"m.{kind}"
        api.export(run, file, quantize=quantize, config=Config(), settings=settings)
        assert validate.main([f"--model={file}", UNTRAINED]) == 0, (kind, quantize)


@pytest.mark.slow
def test_the_voc_example(tmp_path):
    voc, random = tmp_path / "VOC2007", np.random.default_rng(0)
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (voc / folder).mkdir(parents=True)
    for n in range(12):
        Image.fromarray(random.integers(256, size=(20, 30, 3), dtype="uint8")).save(
            voc / f"JPEGImages/{n}.jpg"
        )
        names = [["cat"], ["dog"], ["cat", "dog"]][n % 3]
        objects = "".join(f"<object><name>{name}</name></object>" for name in names)
        (voc / f"Annotations/{n}.xml").write_text(f"<annotation>{objects}</annotation>")
    (voc / "ImageSets/Main/train.txt").write_text("\n".join(map(str, range(6))))
    (voc / "ImageSets/Main/val.txt").write_text("\n".join(map(str, range(6, 12))))
    flags = [f"--config={CONFIGS}/voc_wildcat_resnet101.yaml", "--set=model.network=small_cnn"]
    export = trains_and_validates(tmp_path / "run", *flags, f"--data={voc}", "--image_size=16")
    files = {"image_bytes": np.array([(voc / "JPEGImages/0.jpg").read_bytes()], object)}
    with GraphModel(export) as model:
        assert model.run("inspect", files)["class_maps"].shape == (1, 4, 4, 2)
        answer = model.run("", files)
    thresholds = read_manifest(export).model["thresholds"]
    assert thresholds != [0.5, 0.5]
    np.testing.assert_array_equal(answer["predicted"], answer["probabilities"] >= thresholds)


@pytest.mark.slow
def test_the_mobilenet_example(image_folder, tmp_path):
    assert records.main([f"--data={image_folder}", f"--output={tmp_path}/records"]) == 0
    flags = [f"--config={CONFIGS}/mobilenet_v1_last_layer.yaml", f"--data={tmp_path}/records"]
    trains_and_validates(
        tmp_path / "run", *flags, "--set=model.network=mobilenet_v1_025", "--image_size=32"
    )
    saved = tf.train.list_variables(str(tmp_path / "run/checkpoints"))
    slots = [name for name, shape in saved if name.startswith("optimizer/") and shape]
    assert len(slots) == 4
    assert all("head" in name for name in slots)


@pytest.mark.parametrize(
    "shrinking",
    [
        ["--set=model.network=small_cnn", "--set=model.auxiliary_layer=auto", "--image_size=16"],
        pytest.param(["--image_size=75"], marks=pytest.mark.full_size),
    ],
)
@pytest.mark.slow
def test_the_inception_example(image_folder, tmp_path, shrinking):
    flags = [f"--config={CONFIGS}/inception_v3_rmsprop.yaml", f"--data={image_folder}"]
    export = trains_and_validates(tmp_path / "run", *flags, *shrinking)
    row = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    terms = [row[f"{term}_loss"] for term in ("classification", "auxiliary", "regularization")]
    assert row["loss"] == pytest.approx(sum(terms), rel=1e-5)
    assert "auxiliary" not in str(read_saved_model(export).meta_graphs[0].graph_def)
    exported = tf.train.load_checkpoint(str(export / "variables/variables"))
    values = {
        exported.get_tensor(k).tobytes()
        for k in exported.get_variable_to_shape_map()
        if "weights" in k
    }
    saved = tf.train.load_checkpoint(str(tmp_path / "run/checkpoints"))
    kernels = [key for key in saved.get_variable_to_shape_map() if "head/kernel" in key]
    assert [
        key.partition("/")[0] for key in kernels if saved.get_tensor(key).tobytes() in values
    ] == ["averages"]


@pytest.mark.full_size
def test_the_voc_example_builds_its_own_network(image_folder, tmp_path):
    flags = [f"--config={CONFIGS}/voc_wildcat_resnet101.yaml", f"--data={image_folder}"]
    export = trains_and_validates(tmp_path / "run", *flags, "--image_size=64")
    assert read_manifest(export).model["network"] == "resnet_v1_101"
