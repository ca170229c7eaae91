"""An ONNX file resizes photos as the server does, and every file gives its decision."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

from estimator_cls.conversion.converter import convert_graph
from estimator_cls.data.convert import encode_png
from estimator_cls.data.images.portable_resize import framing_of
from estimator_cls.data.images.preprocess import in_photo, preprocess
from estimator_cls.data.images.spec import ImageSpec
from estimator_cls.formats.frozen_graph import freeze
from estimator_cls.formats.registry import FILE_FORMATS
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.tasks import task_of

SIZES = [(61, 97), (5, 7), (40, 3)]
ORDER = ["probabilities", "class_ids", "predicted", "unknown", "novelty", "peak"]
SPEC = ImageSpec(12, 16, 0.875, "crop", "bicubic")
# The second class is answered from a probability of 0.1, and so where it is not the likeliest.
RULE = DecisionRule(task_of(False), thresholds=0.1, positives=(1,))


def noise(height, width):
    return np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)


def served_pixels(photo, spec):
    return preprocess(encode_png(Image.fromarray(photo)), spec).numpy()


@pytest.mark.parametrize("method", ["bilinear", "bicubic", "lanczos", "area", "nearest"])
def test_the_products_give_the_servers_pixels(method):
    modes = [("stretch", 1.0, False), ("crop", 0.875, False), ("pad", 1.0, True)]
    for (mode, share, grey), size in itertools.product(modes, SIZES):
        spec, photo = ImageSpec(12, 16, share, mode, method, grey), noise(*size)
        ours = framing_of(spec).resized(tf.constant(photo[None], tf.float32))[0]
        np.testing.assert_allclose(ours, served_pixels(photo, spec), atol=0.01)


def test_a_photo_of_the_models_size_still_turns_grey():
    spec, photo = ImageSpec(12, 16, resize_mode="stretch", grayscale=True), noise(12, 16)
    ours = framing_of(spec).resized(tf.constant(photo[None], tf.float32))[0]
    np.testing.assert_allclose(ours, served_pixels(photo, spec), atol=0.01)


def answers(image):
    flat = tf.reshape(image, [-1, 12 * 16 * 3])
    logits = flat[:, 5:8] / 255 + [1.5, 0.5, 0]
    return RULE.in_graph(logits) | {"novelty": flat[:, 90] / 100, "peak": flat[:, 200:202] / 32}


@pytest.fixture(scope="module")
def graph():
    return freeze(answers, 12, 16, framing_of(SPEC))


def test_an_onnx_file_takes_any_size_and_points_into_the_photo(graph, tmp_path):
    file = tmp_path / "m.onnx"
    file.write_bytes(convert_graph(graph, FILE_FORMATS["onnx"], None, list))
    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file)
    assert [output.name for output in session.get_outputs()] == ORDER
    for size in SIZES:
        photo = noise(*size)
        expected = answers(served_pixels(photo, SPEC)[None])
        found = dict(zip(ORDER, session.run(None, {"image": np.float32([photo] * 2)}), strict=True))
        np.testing.assert_allclose(found["probabilities"][1:], expected["probabilities"], atol=1e-4)
        peak = in_photo(expected["peak"], [size], SPEC)
        np.testing.assert_allclose(found["peak"][1:], peak, atol=0.01)

    resized = np.float32([noise(12, 16)])
    for name in ("probabilities", "peak"):
        (found,) = session.run([name], {"image": resized})
        np.testing.assert_allclose(found, answers(resized)[name], atol=1e-5)


def test_a_tflite_file_gives_the_decision_as_floats_in_the_same_order(graph):
    content = convert_graph(graph, FILE_FORMATS["tflite"], None, list)
    interpreter = Interpreter(model_content=content)
    by_name = interpreter.get_signature_runner().get_output_details()
    by_position = interpreter.get_output_details()
    assert [each["index"] for each in by_position] == [by_name[name]["index"] for name in ORDER]
    assert {each["dtype"] for each in by_position} == {np.float32}

    found = FILE_FORMATS["tflite"].load(content, 1)(np.full((1, 12, 16, 3), 150, np.float32))
    assert found["probabilities"].argmax() == 0
    assert (found["class_ids"].tolist(), found["class_ids"].dtype) == ([1], np.int64)
    assert found["predicted"].tolist() == [[False, True, False]]
    assert (found["unknown"].tolist(), found["unknown"].dtype) == ([True], bool)
