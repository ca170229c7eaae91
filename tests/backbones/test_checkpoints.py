"""The families that are built from a checkpoint's tensors. `benchmarks/parity.py` has PyTorch."""

import itertools

import huggingface_hub
import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import load_file
from scipy.special import erf

from estimator_cls import api
from estimator_cls.__main__ import main
from estimator_cls.backbones.families.joined import Joined
from estimator_cls.backbones.lookup import find_network
from estimator_cls.compat.tf_internals import must_compile
from estimator_cls.config import Config, load_config
from estimator_cls.errors import InputError, RunError
from estimator_cls.estimator.devices.hardware import cpu_features
from estimator_cls.formats.registry import FILE_FORMATS
from estimator_cls.models.heat_maps import logits_and_maps
from estimator_cls.runs.folder import RunFolder
from tests.classifiers import build_classifier
from tests.tiny_checkpoints import SIDE, convnext, mobilenet, resnet, siglip
from tests.tiny_dinov2 import write_tiny_dinov2

FAMILIES = [convnext, siglip, mobilenet, resnet]
IMAGES = np.random.default_rng(0).uniform(0, 255, (2, SIDE, SIDE, 3)).astype("float32")


def reading_all(network):
    blocks = range(1, network.block_count + 1)
    settings = {"model.image_size": SIDE, "model.pooled_blocks": [*blocks], "model.pooling": "grid"}
    return build_classifier(network, load_config(overrides=settings))


def test_convnexts_first_block_computes_what_its_tensors_say(tmp_path):
    classifier = build_classifier(find_network(convnext(tmp_path)), load_config())
    tensors = load_file(tmp_path / "model.safetensors")

    def affine(name, values, product):
        return product(values, tensors[f"{name}.weight"]) + tensors[f"{name}.bias"]

    def norm(name, x):
        standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return affine(name, standard, np.multiply)

    patches = ((IMAGES / 255 - 0.5) / 0.25).reshape(2, 8, 4, 8, 4, 3)
    stem = norm("stem.1", affine("stem.0", patches, lambda *x: np.einsum("nhawbc,ocab->nhwo", *x)))
    padded, block = np.pad(stem, [(0, 0), (3, 3), (3, 3), (0, 0)]), "stages.0.blocks.0"
    windows = np.lib.stride_tricks.sliding_window_view(padded, (7, 7), (1, 2))
    mixed = affine(f"{block}.conv_dw", windows, lambda *x: np.einsum("nhwcab,ciab->nhwc", *x))
    hidden = affine(f"{block}.mlp.fc1", norm(f"{block}.norm", mixed), np.inner)
    change = affine(f"{block}.mlp.fc2", hidden * (1 + erf(hidden / 2**0.5)) / 2, np.inner)
    expected = stem + change * tensors[f"{block}.gamma"]
    np.testing.assert_allclose(classifier.run(IMAGES, 0, 2), expected, atol=1e-4)


@pytest.mark.parametrize("write", FAMILIES)
def test_a_pass_can_stop_at_any_depth_and_has_a_heat_map(tmp_path, write):
    classifier = reading_all(find_network(write(tmp_path)))
    whole = classifier.run(IMAGES, 0, top := classifier.full_depth)
    for depth in range(1, top + 1):
        cached = classifier.run(IMAGES, 0, depth)
        assert cached.shape[1:] == classifier.shape_at(depth)
        np.testing.assert_allclose(classifier.run(cached, depth, top), whole, atol=1e-5)
    logits, _, maps = logits_and_maps(classifier, IMAGES, None)
    np.testing.assert_allclose(logits, classifier.head(whole), atol=1e-5)
    assert maps.shape[1] == maps.shape[2] >= 4


@pytest.mark.parametrize("write", [convnext, siglip, write_tiny_dinov2])
def test_blocks_that_share_a_trace_keep_their_own_weights_and_precision(tmp_path, write):
    classifier = build_classifier(find_network(str(write(tmp_path))), load_config())
    images = np.random.default_rng(0).uniform(0, 255, (2, *classifier.shape_at(0))).astype("f")

    def traced(precision):
        with classifier.computing_in(precision):
            function = tf.function(lambda x: classifier.feature_map(x), autograph=False)
            return function.get_concrete_function(tf.TensorSpec(images.shape))

    exact, rounded = traced("float32"), traced("bfloat16")
    calls = [op.get_attr("f").name for op in exact.graph.get_operations() if "Call" in op.type]
    assert len(set(calls)) < len(calls)
    expected = classifier.feature_map(images)  # Eagerly, each block runs its own ops.
    np.testing.assert_allclose(exact(images), expected, atol=1e-4)
    functions = [str(each.graph.as_graph_def().library) for each in (exact, rounded)]
    assert ["DT_BFLOAT16" in text for text in functions] == [False, True]


@pytest.mark.skipif("avx2" not in cpu_features(), reason="Only x86 CPUs fuse.")
@pytest.mark.parametrize("write", [convnext, siglip, write_tiny_dinov2])
def test_fused_blocks_have_the_plain_gradients_and_stay_out_of_later_traces(tmp_path, write):
    classifier = build_classifier(find_network(str(write(tmp_path))), load_config())
    images = np.random.default_rng(0).uniform(0, 255, (2, *classifier.shape_at(0))).astype("f")
    variables = [variable.value for variable, _ in classifier.unfreeze(1)[2:]]

    def gradients(pixels):
        with tf.GradientTape() as tape:
            features = classifier.run(pixels, 0, classifier.full_depth, learning_from=1)
            loss = tf.reduce_sum(tf.sin(features))
        return tape.gradient(loss, variables)

    def traced(function):
        return tf.function(lambda x: function(x), autograph=False).get_concrete_function(images)

    def needs_xla(function):
        return any(
            must_compile(each.attr) for each in function.graph.as_graph_def().library.function
        )

    with classifier.computing_in("float32"):
        fused, fused_pass = traced(gradients), traced(classifier.feature_map)
    assert needs_xla(fused) and needs_xla(fused_pass)
    assert not needs_xla(traced(classifier.feature_map))
    for given, expected in zip(fused(images), gradients(images), strict=True):
        np.testing.assert_allclose(given, expected, atol=1e-3 * max(np.abs(expected).max(), 1))


def test_a_joined_network_gives_each_members_features(tmp_path):
    members = [find_network(write(tmp_path / write.__name__)) for write in (convnext, siglip)]
    joined, *alone = map(reading_all, [Joined.of(members), *members])
    expected = np.hstack([each.run(IMAGES, 0, each.full_depth) for each in alone[::-1]])
    np.testing.assert_allclose(joined.run(IMAGES, 0, joined.full_depth), expected, atol=1e-5)
    depth = joined.last_start + 1
    resumed = joined.run(joined.run(IMAGES, 0, depth), depth, joined.full_depth)
    np.testing.assert_allclose(resumed, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda t: t.update({"stages.0.blocks.0.grn.weight": np.ones(32)}), "grn.weight has no"),
        (lambda t: t.pop("stages.1.blocks.1.mlp.fc2.bias"), "it lacks 'stages_1_blocks_1_mlp"),
    ],
)
def test_a_variant_that_would_answer_wrongly_is_refused(tmp_path, change, reason):
    with pytest.raises(InputError, match=reason):
        build_classifier(find_network(convnext(tmp_path, change)), load_config())


def test_a_gated_models_error_keeps_the_hubs_reason(monkeypatch):
    def gated(*_, **__):
        raise OSError("403 Client Error.\n\nAccess to model a/b is restricted. Accept its licence.")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", gated)
    with pytest.raises(RunError, match=r"is restricted\. Accept its licence.*HF_TOKEN"):
        find_network("hf://a/b")


@pytest.mark.slow
@pytest.mark.parametrize("write", FAMILIES)
def test_each_family_gets_the_measured_recipe_and_every_format(image_folder, tmp_path, write):
    settings = {"model.network": write(tmp_path / "network"), "export.exporters": "best"}
    settings["export.max_accuracy_drop"] = 12
    result = api.train(image_folder, run := tmp_path / "run", config=Config(), settings=settings)
    assert RunFolder(run).read_config().train.ridge_penalty
    assert result.summary["test"]["accuracy"] == 1
    (tmp_path / "network/model.safetensors").unlink()  # The run has all that it needs.
    assert main(["validate", f"--model={run}"]) == 0
    assert api.predict(run, image_folder / "test/red/0.png")[0].novelty > 0
    for kind, quantize in itertools.product(FILE_FORMATS, (None, "int8")):
        file = api.export(run, tmp_path / f"m.{kind}", quantize=quantize, settings=settings)
        assert file.comparison.largest_difference < (0.5 if quantize else 1e-4), (kind, quantize)
