"""The built-in server's guards, and its shutdown."""

import contextlib
import gzip
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

import grpc
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from estimator_cls.data.images import preprocess
from estimator_cls.errors import InputError
from estimator_cls.predictors.graph_model import GraphModel
from estimator_cls.runs.model_paths import find_export
from estimator_cls.serving import Client, ServingError, StatusCode, json_tensors
from estimator_cls.serving.server import Batching, ModelSource, connections
from estimator_cls.serving.server.budget import Budget
from estimator_cls.serving.tensor_protos import checked_bytes, from_protos, to_proto
from tests.serving.exports import BLUE, RED, picture
from tests.serving.wire import b64, connect, listening, send, wait_until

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
    text = to_proto(np.array([bytes(MIB - 4)], object))
    text.tensor_shape.dim[0].size = 512
    assert checked_bytes("x", text) == 512 * MIB
    text.tensor_shape.dim[0].size += 1
    for own in (proto, text):
        with pytest.raises(ServingError, match="tensor parsing error"):
            from_protos({"x": own})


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
        call = pool.submit(client.run, "", ONE)
        try:
            wait_until(lambda: len(gate.entered) == 2)
            stopped = pool.submit(server.stop)
            wait_until(lambda: not listening(urlsplit(server.rest_url).port))
            uploading.send(b": 4}")
        finally:
            gate.open.set()
        assert json.load(uploading.getresponse()) == {"outputs": 8}
        assert rest.result().json == {"outputs": 2}
        assert call.result()["y"].tolist() == [[2, 2]]
        stopped.result()


def test_a_port_in_use_names_its_flag_before_any_load(serve, doubler, built_in, monkeypatch):
    monkeypatch.delattr(GraphModel, "_initialize")
    with pytest.raises(InputError, match="Choose another --rest_api_port"):
        serve(doubler, rest_port=urlsplit(built_in.rest_url).port)
    with pytest.raises(InputError, match="Choose another --port"):
        serve(doubler, grpc_port=int(built_in.grpc_address.rpartition(":")[2]))


def test_cors_headers_are_on_errors_too(serve, doubler):
    reply = send(serve(doubler, cors=True).rest_url, "GET", "/v1/nothing")
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (400, "*")


DOT = picture((250, 10, 10), size=(1, 1))


def test_the_export_itself_takes_a_thousand_images_and_names_a_wrong_shape(trained_run):
    with GraphModel(find_export(trained_run)) as model:
        files = np.array([DOT] * 1001, object)
        assert len(model.run("", {"image_bytes": files[1:]})["class_ids"]) == 1000
        with pytest.raises(ServingError, match=r"^The request has over 1,000 images.*time\.$"):
            model.run("", {"image_bytes": files})
        with pytest.raises(ServingError, match=r"\[16, 16, 3\], and the signature takes \[-1, 16,"):
            model.run("pixels", {"image": np.zeros((16, 16, 3), np.float32)})


def test_the_pixels_of_one_request(monkeypatch):
    monkeypatch.setattr(preprocess, "MOST_REQUEST_MEGAPIXELS", 3)
    spec, large = preprocess.ImageSpec(7, 5, max_megapixels=1), picture("red", size=(1000, 1000))
    np.testing.assert_array_equal(
        preprocess.preprocess_request(tf.constant([large] * 3), spec),
        preprocess.preprocess_batch([large] * 3, spec),
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="decodes to over 3 megapixels"):
        preprocess.preprocess_request(tf.constant([large] * 3 + [DOT]), spec)


@pytest.mark.parametrize("batching", [None, Batching.automatic(), Batching()])
def test_a_large_request_runs_in_pieces(serve, trained_run, monkeypatch, batching):
    url = serve(
        ModelSource.from_model("model", trained_run), batching=batching, warmup=False
    ).rest_url
    sizes, run = [], GraphModel.run
    monkeypatch.setattr(
        GraphModel, "run", lambda m, s, i, o: sizes.append(len(i["image_bytes"])) or run(m, s, i, o)
    )
    images = [b64(RED)] * 999 + [b64(BLUE)]
    rows = send(url, "POST", PREDICT, {"instances": images}).json["predictions"]
    assert [row["class_names"] for row in rows] == ["red"] * 999 + ["blue"]
    assert sizes == [32] * 31 + [8]
    status, message = send(url, "POST", PREDICT, {"instances": [*images, b64(RED)]}).error
    assert status == 400 and "1000" in message.replace(",", "") and len(sizes) == 32


def test_large_requests_fill_a_queue_of_their_own(serve, doubler, gate):
    batching = Batching(max_execution_batch_size=100, num_batch_threads=8)
    url, large = serve(doubler, batching=batching).rest_url, {"inputs": [[1, 1]] * 1000}
    with ThreadPoolExecutor(3) as pool:
        held = [pool.submit(send, url, "POST", PREDICT, large) for _ in "ab"]
        try:
            wait_until(lambda: len(gate.entered) == 2)
            status, message = send(url, "POST", PREDICT, {"inputs": [[1, 1]] * 101}).error
            assert status == 503 and "2,000 rows" in message
            held.append(pool.submit(send, url, "POST", PREDICT, {"inputs": [[1, 1]]}))
            wait_until(lambda: len(gate.entered) == 3)
        finally:
            gate.open.set()
        assert [len(future.result().json["outputs"]) for future in held] == [1000, 1000, 1]


def test_large_bodies_share_a_budget(serve, doubler, gate):
    url = serve(doubler, batching=None).rest_url

    def post(size):
        body = gzip.compress(b'{"inputs": 1}'.ljust(size), compresslevel=1)
        return send(url, "POST", PREDICT, body, {"Content-Encoding": "gzip"}).status

    with ThreadPoolExecutor(5) as pool:
        held = [pool.submit(post, size * MIB) for size in (100, 100, 56, 1)]
        try:
            wait_until(lambda: len(gate.entered) == 4)
            assert post(MIB + 1) == 503
        finally:
            gate.open.set()
        assert [future.result() for future in held] == [200] * 4 and post(2 * MIB) == 200


def test_a_request_that_is_alone_or_over_takes_nothing_from_others():
    budget = Budget(10, 1, "ten")
    with budget.share() as late:
        late(99)
    late(10)
    with budget.share() as first, budget.share() as second:
        first(5)
        second(5)
        with pytest.raises(ServingError, match="ten"):
            second(6)


def silent(url):
    own = socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60)
    own.sendall(b"POST /v1/models/model:predict HTTP/1.1\r\nHost: a")
    return own


def is_dropped(own):
    with own:
        try:
            return own.recv(1) == b""
        except ConnectionResetError:
            return True


def test_a_connection_without_a_request_is_dropped_and_one_with_a_slow_answer_is_not(
    serve, doubler, gate, monkeypatch
):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.5)
    url = serve(doubler).rest_url
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(send, url, "POST", PREDICT, {"inputs": 1})
        try:
            wait_until(lambda: gate.entered)
            assert is_dropped(silent(url))
        finally:
            gate.open.set()
        assert slow.result().status == 200


def test_a_connection_is_kept_for_a_while_after_an_answer(serve, doubler, monkeypatch):
    clock = SimpleNamespace(now=0.0, readings=0)

    def monotonic():
        clock.readings += 1
        return clock.now

    def sweep_at(seconds):
        clock.now, enough = seconds, clock.readings + 2
        wait_until(lambda: clock.readings >= enough)

    monkeypatch.setattr(connections, "time", SimpleNamespace(monotonic=monotonic))
    connection = connect(serve(doubler).rest_url)
    for seconds in (74.9, 74.9 + 75):
        connection.request("POST", PREDICT, b'{"inputs": 1}')
        assert json.load(connection.getresponse()) == {"outputs": 2}
        sweep_at(seconds)
    assert is_dropped(connection.sock)


def test_grpc_refuses_a_connection_too_many(serve, doubler, monkeypatch):
    monkeypatch.setattr(connections, "_MOST_CONNECTIONS", 2)
    address = serve(doubler).grpc_address
    apart = [("grpc.use_local_subchannel_pool", 1)]
    with contextlib.ExitStack() as stack:
        codes = []
        for _ in range(3):
            channel = stack.enter_context(grpc.insecure_channel(address, apart))
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary("/no/method")(b"", timeout=60)
            codes.append(caught.value.code())
    assert codes == [StatusCode.UNIMPLEMENTED] * 2 + [StatusCode.UNAVAILABLE]


def test_silent_connections_make_way_for_a_request(serve, doubler, monkeypatch):
    monkeypatch.setattr(connections, "_MOST_CONNECTIONS", 5)
    monkeypatch.setattr(connections, "HEADER_SECONDS", 3600)
    url = serve(doubler).rest_url
    crowd = [silent(url) for _ in range(20)]
    assert send(url, "POST", PREDICT, {"inputs": 1}).status == 200
    assert all(map(is_dropped, crowd[:16]))
    for own in crowd[16:]:
        with own:
            own.sendall(b"\r\n\r\n")
            assert own.recv(12) == b"HTTP/1.1 400"


LEAVES = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=4))
JSON = st.recursive(
    LEAVES,
    lambda own: st.lists(own, max_size=3) | st.dictionaries(st.just("b64"), own),
    max_leaves=9,
)


@settings(derandomize=True, deadline=None, max_examples=500, database=None)
@given(JSON, st.sampled_from(sorted(json_tensors.REST_TYPES)))
def test_any_json_is_a_tensor_that_can_be_sent_back_or_a_400(value, kind):
    try:
        array = json_tensors.to_array(value, kind)
    except ServingError as error:
        assert error.code == StatusCode.INVALID_ARGUMENT
    else:
        text = json_tensors.to_json(array, binary=True)
        np.testing.assert_array_equal(json_tensors.to_array(json.loads(text), kind), array)
