"""The loader, and the files that an export carries beside its graph."""

import json

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from estimator_cls.predictors.graph_model import GraphModel
from estimator_cls.serving import ServingError
from estimator_cls.serving.answers import compare, read_answers, write_answers
from estimator_cls.serving.json_tensors import REST_TYPES, to_array, to_json
from estimator_cls.serving.warmup import WARMUP_FILE, replay_warmup
from tests.serving.exports import RED, example, save_function, strings


def test_the_loader_fills_tables_from_assets_after_a_move(tmp_path):
    (tmp_path / "words.txt").write_text("a\nb\n")
    words = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
    table = tf.lookup.StaticHashTable(words, -1)
    spec = tf.TensorSpec([None], tf.string, "word")
    saved = save_function(tmp_path / "a", lambda word: {"id": table[word]}, spec, table=table)
    (tmp_path / "words.txt").unlink()
    with GraphModel(saved.rename(tmp_path / "b")) as model:
        assert model.run("", {"word": np.array(["b", "c"])})["id"].tolist() == [1, -1]
        with pytest.raises(ServingError, match=r"takes the inputs \['word'\]"):
            model.run("", {"text": strings(b"a")})


def test_warm_up_records_of_every_kind(classifier_copy):
    examples = {"example_list": {"examples": [example(RED)]}}

    def classify_log(signature):
        request = {"model_spec": {"signature_name": signature}, "input": examples}
        return PredictionLog(classify_log={"request": request})

    def replay(logs):
        with tf.io.TFRecordWriter(str(classifier_copy / WARMUP_FILE)) as writer:
            for log in logs:
                writer.write(log.SerializeToString())
        return replay_warmup(model, classifier_copy)

    def multi_log(method):
        task = {"model_spec": {"signature_name": "classify"}, "method_name": method}
        return PredictionLog(multi_inference_log={"request": {"tasks": [task], "input": examples}})

    with GraphModel(classifier_copy) as model:
        assert replay([classify_log("classify"), multi_log("tensorflow/serving/classify")]) == 2
        for logs, message in (
            ([classify_log("classify"), classify_log("pixels")], "record 2 fails"),
            ([multi_log("tensorflow/serving/regress")], "one output Tensor"),
            ([PredictionLog()], "Unsupported log_type"),
            ([classify_log("classify")] * 1001, "exceeds the maximum"),
        ):
            with pytest.raises(ServingError, match=message):
                replay(logs)


def test_answers_round_trip_with_trailing_zero_bytes(tmp_path):
    inputs, outputs = {"a/b": strings(b"\0\xff\0", b"")}, {"y": np.array(2.5, np.float32)}
    write_answers(tmp_path, {"s": (inputs, outputs)})
    np.testing.assert_equal(read_answers(tmp_path), {"s": (inputs, outputs)})


def classified(scores, class_id):
    return {
        "p": np.array([scores]),
        "id": np.array([class_id]),
        "name": np.array(["abc"[class_id]]),
    }


def test_compare_excuses_only_what_rounding_explains():
    tie, clear = [0.4501, 0.4499, 0.1], [0.6, 0.3, 0.1]
    assert compare(classified(tie, 0), classified([0.4499, 0.4501, 0.1], 1)) == []
    assert len(compare(classified(tie, 0), classified(tie, 2))) == 1
    assert compare(classified(clear, 0), classified(clear, 1)) == [
        "id: 1 of 1 values differ; [0] is 1, expected 0",
        "name: 1 of 1 values differ; [0] is 'b', expected 'a'",
    ]

    def flags(*predicted):
        return {"p": np.array([[0.5001, 0.9]]), "predicted": np.array([predicted])}

    assert compare(flags(True, True), flags(False, True)) == []
    assert compare(flags(True, True), flags(True, False))
    assert compare(flags(True, True), flags(True, False), thresholds=[0.5, 0.9]) == []


def test_compare_names_structural_differences():
    one = np.ones(1)
    assert compare({"a": one, "b": one, "c": one}, {"b": np.ones(2), "c": [1], "d": one}) == [
        "d: unexpected output",
        "a: missing",
        "b: shape [2], expected [1]",
        "c: type int64, expected float64",
    ]
    assert compare({"a": one * np.nan}, {"a": one * np.nan})


@settings(deadline=None, max_examples=60)
@given(st.data(), st.sampled_from(sorted(set(REST_TYPES) - {"DT_STRING"})))
def test_json_carries_numbers_exactly(data, type_name):
    array = data.draw(arrays.arrays(REST_TYPES[type_name], arrays.array_shapes(min_dims=0)))
    np.testing.assert_array_equal(
        to_array(json.loads(to_json(array)), type_name), array, strict=True
    )
