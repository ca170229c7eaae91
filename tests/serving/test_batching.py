from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from prometheus_client.parser import text_string_to_metric_families

from estimator_cls.predictors.graph_model import GraphModel
from estimator_cls.serving import ServingError, StatusCode
from estimator_cls.serving.server import Batching
from estimator_cls.serving.server.batcher import Batcher
from estimator_cls.serving.server.metrics import Metrics
from tests.serving.exports import BLUE, CLASSES, GREEN, RED, save_function
from tests.serving.wire import b64, send

AN_HOUR = 3600 * 10**6  # A batch then runs only when it is full, or the batcher closes.


@pytest.fixture(scope="module")
def doubler(scalers):
    with GraphModel(scalers[2]) as model:
        yield model


def rows(count, width=2):
    return {"x": np.arange(count * width, dtype=np.float32).reshape(count, width)}


def answers(model, batching, requests):
    """Queue the requests together, and return their futures once all have run."""
    batcher = Batcher(batching, Metrics())
    try:
        return [batcher.submit(model, "", inputs) for inputs in requests]
    finally:
        batcher.close()


def test_a_bad_image_fails_only_its_own_request(serve, classifier):
    batching = Batching(max_batch_size=5, batch_timeout_micros=AN_HOUR)
    url = serve(classifier.parent, batching=batching, metrics_path="/metrics").rest_url

    def predict(image):
        reply = send(url, "POST", "/v1/models/model:predict", {"instances": [b64(image)]})
        return reply.json["predictions"][0]["class_names"] if reply.status == 200 else reply.status

    with ThreadPoolExecutor(5) as pool:
        got = list(pool.map(predict, [RED, GREEN, RED[:40], BLUE, RED]))
    assert got == [CLASSES[0], CLASSES[1], 400, CLASSES[2], CLASSES[0]]

    send(url, "POST", "/v1/models/made-up:predict", {})
    families = text_string_to_metric_families(send(url, "GET", "/metrics").body.decode())
    samples = {
        (sample.name.removeprefix(":tensorflow:serving:"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert samples["request_count", "model", "OK"] == 4
    assert samples["request_count", "model", "INVALID_ARGUMENT"] == 1
    assert samples["request_count", "", "NOT_FOUND"] == 1
    assert samples["request_latency_count", "predict", "REST", "model"] == 4
    assert samples["batching_session:batch_size_count",] < 4, "some requests shared a run"


def test_only_like_requests_are_merged_and_each_gets_its_own_rows(doubler, monkeypatch):
    shapes, run = [], doubler.run
    monkeypatch.setattr(doubler, "run", lambda s, i, o: shapes.append(i["x"].shape) or run(s, i, o))
    requests = [rows(1), rows(2, width=3), rows(3), rows(2)]
    futures = answers(doubler, Batching(4, AN_HOUR), requests)
    assert sorted(shapes) == [(2, 2), (2, 3), (4, 2)]
    for inputs, future in zip(requests, futures, strict=True):
        np.testing.assert_array_equal(future.result()["y"], inputs["x"] * 2)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [({"x": np.array(1, np.float32)}, "at least one dimension"), (rows(40), "larger than maximum")],
)
def test_what_cannot_be_batched_is_refused_only_when_strict(doubler, inputs, message):
    with pytest.raises(ServingError, match=message):
        answers(doubler, Batching(max_batch_size=32), [inputs])
    (future,) = answers(doubler, Batching.automatic(), [inputs])
    np.testing.assert_array_equal(future.result()["y"], inputs["x"] * 2)


def test_outputs_without_a_batch_dimension(tmp_path):
    with GraphModel(save_function(tmp_path, lambda x: {"y": tf.reduce_sum(x, 0)})) as model:
        (strict,) = answers(model, Batching(), [rows(3)])
        # Two rows in all, which the output's two columns must not be mistaken for.
        lenient = answers(model, Batching(2, AN_HOUR, strict=False), [rows(1), rows(1)])
    assert strict.exception().code == StatusCode.FAILED_PRECONDITION
    assert [future.result()["y"].tolist() for future in lenient] == [[0, 1], [0, 1]]


def test_a_full_batch_queue_is_unavailable(doubler):
    with pytest.raises(ServingError) as caught:
        answers(doubler, Batching(4, AN_HOUR, max_enqueued_batches=2), [rows(3)] * 3)
    assert caught.value.code == StatusCode.UNAVAILABLE
