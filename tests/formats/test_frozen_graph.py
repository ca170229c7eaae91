import gc

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, softmax

from estimator_cls.conversion.converter import convert_graph
from estimator_cls.formats.frozen_graph import freeze
from estimator_cls.formats.record import WEIGHTS_ONLY
from estimator_cls.formats.registry import FILE_FORMATS
from estimator_cls.predictors.exported import EdgePredictor
from estimator_cls.runs.edge_files import Description


@pytest.mark.parametrize("file_format", FILE_FORMATS.values(), ids=FILE_FORMATS)
def test_an_activation_with_a_custom_gradient_converts(file_format):
    """EfficientNet's swish is one."""

    def answers(image):
        return {"probabilities": tf.nn.softmax(tf.nn.silu(tf.reduce_mean(image, [1, 2])))}

    image = np.random.default_rng(0).normal(size=(1, 2, 2, 3)).astype("float32")
    content = convert_graph(freeze(answers, 2, 2), file_format, None, lambda: [image])
    file = EdgePredictor("swish", content, file_format, Description(labels=list("abc")))
    means = image.mean(axis=(1, 2))
    expected = softmax(means * expit(means), axis=1)
    np.testing.assert_allclose(file.run_pixels(image), expected, atol=1e-6)


@pytest.mark.parametrize("file_format", FILE_FORMATS.values(), ids=FILE_FORMATS)
def test_8_bit_weights_alone_keep_a_faint_channel_beside_a_bright_one(file_format):
    random = np.random.default_rng(0)
    kernel = random.normal(size=(3, 3, 3, 2048)).astype("float32")
    kernel[:, :, 0] = 0
    dense = random.normal(size=(2048, 40)).astype("float32") / 200

    def answers(image):
        features = tf.nn.relu(tf.nn.conv2d(image, kernel, 1, "VALID"))
        return {"probabilities": tf.nn.softmax(tf.reduce_mean(features, [1, 2]) @ dense)}

    # One range for the activations would round the two channels that count to 0.
    image = (random.random((1, 4, 4, 3)) * [1000, 1, 1]).astype("float32")
    content = convert_graph(freeze(answers, 4, 4), file_format, WEIGHTS_ONLY, list)
    file = EdgePredictor("faint", content, file_format, Description(labels=["a"] * 40))
    np.testing.assert_allclose(file.run_pixels(image), answers(image)["probabilities"], rtol=0.05)
    assert len(content) < 1.4 * (kernel.size + dense.size)


def live_graphs():
    return sum(issubclass(type(thing), tf.Graph) for thing in gc.get_objects())


@pytest.mark.parametrize("file_format", FILE_FORMATS.values(), ids=FILE_FORMATS)
def test_a_conversion_leaves_no_graph_with_its_weights_behind(file_format):
    weights = np.random.default_rng(0).random((3, 500_000), np.float32)

    def answers(image):
        return {"probabilities": tf.nn.softmax(tf.reduce_mean(image, [1, 2]) @ weights)}

    graph = freeze(answers, 2, 2)
    gc.collect()
    gc.disable()  # In a process with many objects, it hardly ever runs by itself.
    try:
        before = live_graphs()
        convert_graph(graph, file_format, None, list)
        assert live_graphs() <= before
    finally:
        gc.enable()
