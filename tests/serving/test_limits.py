"""The built-in server's guards, and its shutdown."""

import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest

from estimator_cls.errors import InputError
from estimator_cls.predictors.graph_model import GraphModel
from estimator_cls.serving import Client, ServingError, StatusCode
from estimator_cls.serving.server import ModelSource
from estimator_cls.serving.tensor_protos import from_protos, to_proto
from tests.serving.wire import connect, listening, send, wait_until

MIB = 2**20
PREDICT = "/v1/models/model:predict"
ECHO = "/v1/models/echo:predict"
ONE = {"x": np.ones([1, 2], np.float32)}


@pytest.fixture
def doubler(scalers):
    return ModelSource.from_model("model", scalers[2])


@pytest.fixture
def gate(serve, monkeypatch):
    """Holds every run inside the model until the test opens it."""
    gate, run = SimpleNamespace(entered=[], open=threading.Event()), GraphModel.run

    def held(self, *arguments):
        gate.entered.append(arguments)
        gate.open.wait()
        return run(self, *arguments)

    monkeypatch.setattr(GraphModel, "run", held)
    yield gate
    gate.open.set()


def test_it_listens_on_loopback_by_default(built_in):
    assert built_in.rest_url.startswith("http://127.0.0.1:")
    assert built_in.grpc_address.startswith("127.0.0.1:")


def test_a_large_body_is_refused_before_it_is_sent(built_in):
    assert send(built_in.rest_url, "POST", ECHO, b"", {"Content-Length": 100 * MIB + 1}).error == (
        413,
        "The request body is larger than 100 MiB. Send fewer images at a time.",
    )


def test_a_large_chunked_body_is_refused(built_in):
    assert send(built_in.rest_url, "POST", ECHO, (bytes(MIB) for _ in range(101))).status == 413


def test_the_limit_applies_after_gzip(built_in):
    request = json.dumps({"signature_name": "int32", "inputs": 1}).encode()

    def padded_to(size):
        body = gzip.compress(request.ljust(size), compresslevel=1)
        return send(built_in.rest_url, "POST", ECHO, body, {"Content-Encoding": "gzip"})

    assert padded_to(100 * MIB).status == 200
    status, message = padded_to(100 * MIB + 1).error
    assert status == 400 and "inflates to more than 100 MiB" in message


@pytest.mark.parametrize(
    "value",
    ["[" * 10**6, '{"a":' * 10**5, "[" * 99 + "]" * 99, "9" * 10**5, "9" * 400, f'"{"x" * MIB}"'],
    ids=["lists", "objects", "rank", "digits", "huge", "string"],
)
def test_absurd_json_is_a_short_400(built_in, value):
    reply = send(
        built_in.rest_url, "POST", ECHO, f'{{"signature_name":"float32","inputs":{value}}}'
    )
    assert reply.status == 400 and len(reply.body) < 500


def test_a_small_proto_cannot_claim_a_huge_tensor():
    proto = to_proto(np.ones([1], np.float32))
    proto.tensor_shape.dim[0].size = 2**40
    with pytest.raises(ServingError, match="tensor parsing error"):
        from_protos({"x": proto})


def test_expect_100_continue_is_answered(built_in):
    body = b'{"signature_name": "int32", "inputs": 7}'
    connection = connect(built_in.rest_url)
    connection.request("POST", ECHO, None, {"Expect": "100-continue", "Content-Length": len(body)})
    assert connection.sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.send(body)
    assert json.load(connection.getresponse()) == {"outputs": 7}
    connection.close()


def test_a_full_queue_is_a_503_and_the_server_recovers(serve, doubler, gate):
    server = serve(doubler, max_pending_requests=2, batching=None)
    with ThreadPoolExecutor(2) as pool, Client(server.grpc_address, retries=0) as client:
        held = [pool.submit(send, server.rest_url, "POST", PREDICT, {"inputs": 1}) for _ in "ab"]
        try:
            wait_until(lambda: len(gate.entered) == 2)
            assert send(server.rest_url, "POST", PREDICT, {"inputs": 1}).status == 503
            with pytest.raises(ServingError) as caught:
                client.run("", ONE)
            assert caught.value.code == StatusCode.UNAVAILABLE
            assert client.status() == {2: "AVAILABLE"}
        finally:
            gate.open.set()
        assert [future.result().status for future in held] == [200, 200]
        assert client.run("", ONE)["y"].tolist() == [[2, 2]]


def test_a_slow_model_or_upload_is_a_504(serve, doubler, gate):
    url = serve(doubler, timeout_seconds=0.05).rest_url
    assert send(url, "POST", PREDICT, {"inputs": 1}).status == 504
    assert send(url, "POST", PREDICT, b"{", {"Content-Length": 10}).status == 504


def test_stopping_answers_the_requests_in_progress(serve, doubler, gate):
    server = serve(doubler, batching=None)
    uploading = connect(server.rest_url)
    uploading.request("POST", PREDICT, b'{"inputs"', {"Content-Length": 13})
    with ThreadPoolExecutor(3) as pool, Client(server.grpc_address, retries=0) as client:
        rest = pool.submit(send, server.rest_url, "POST", PREDICT, {"inputs": 1})
        grpc = pool.submit(client.run, "", ONE)
        try:
            wait_until(lambda: len(gate.entered) == 2)
            stopped = pool.submit(server.stop)
            wait_until(lambda: not listening(urlsplit(server.rest_url).port))
            uploading.send(b": 4}")
        finally:
            gate.open.set()
        assert json.load(uploading.getresponse()) == {"outputs": 8}
        assert rest.result().json == {"outputs": 2}
        assert grpc.result()["y"].tolist() == [[2, 2]]
        stopped.result()


def test_a_port_in_use_names_its_flag(serve, doubler, built_in):
    with pytest.raises(InputError, match="Choose another --rest_api_port"):
        serve(doubler, rest_port=urlsplit(built_in.rest_url).port)
    with pytest.raises(InputError, match="Choose another --port"):
        serve(doubler, grpc_port=int(built_in.grpc_address.rpartition(":")[2]))


def test_cors_headers_are_on_errors_too(serve, doubler):
    reply = send(serve(doubler, cors=True).rest_url, "GET", "/v1/nothing")
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (400, "*")
