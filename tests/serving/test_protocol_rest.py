"""REST rules that hold for TensorFlow Serving and for the built-in server alike."""

import gzip
import json
import math
import re
from functools import partial
from pathlib import Path

import pytest

from tests.serving.exports import BLUE, CLASSES, GREEN, RED, SIZE
from tests.serving.wire import b64, send

CASES_FILE = Path(__file__).parents[3] / "shared" / "serving" / "cases.json"
CASES = json.loads(CASES_FILE.read_text()) if CASES_FILE.exists() else []
NO_CASES = pytest.param(None, marks=pytest.mark.skip(reason=f"{CASES_FILE} is absent"))
ONE_IMAGE = {"instances": [b64(RED)]}


@pytest.fixture
def http(rest_url):
    return partial(send, rest_url)


@pytest.fixture
def echo(http):
    def call(signature, verb="predict", **body):
        return http("POST", f"/v1/models/echo:{verb}", {"signature_name": signature, **body})

    return call


@pytest.mark.parametrize("case", CASES or [NO_CASES], ids=lambda case: case and case["name"])
def test_reference_case(http, case):
    body, expect = case["body"], case["expect"]
    if body:
        body = body.replace("$B64", b64(RED)["b64"])
        body = body.replace("$PIX", json.dumps([[[1, 2.5, 3]] * SIZE] * SIZE))
    reply = http(case["method"], case["path"], body)
    assert reply.status == case["status"]
    if expect["key"] is None:
        with pytest.raises(ValueError, match=r"Expecting value|Extra data"):
            json.loads(reply.body)
        return
    value = reply.json[expect["key"]]
    if "error_contains" in expect:
        assert expect["error_contains"] in value
    if "rows" in expect:
        if expect["key"] == "predictions":
            value = {name: [row[name] for row in value] for name in value[0]}
        assert set(value) == {"probabilities", "class_ids", "class_names"}
        assert {len(column) for column in value.values()} == {expect["rows"]}
        assert value["class_names"][0] == CLASSES[value["class_ids"][0]]


@pytest.mark.parametrize(
    ("method", "path", "status", "text"),
    [
        ("GET", "/V1/MODELS/m", 200, "model_version_status"),
        ("GET", "/v1/models/m/METADATA", 200, "model_version_status"),
        ("GET", "/v1/models/m/VERSIONS/001", 200, "AVAILABLE"),
        ("GET", "/v1/models/%6d", 200, "AVAILABLE"),
        ("GET", "/v1/models", 400, "Missing model name"),
        ("GET", "/v1/models/", 400, "Malformed request"),
        ("GET", "/v1/other", 400, "Malformed request"),
        ("GET", "/v1/models/m:predict", 400, "Malformed request"),
        ("GET", "/v1/models/m/versions/-1", 400, "Malformed request"),
        ("GET", "/v1/models/m/versions/1/labels/a", 400, "Malformed request"),
        ("GET", "/v1/models/m/labels/none/metadata", 400, "Unrecognized servable version label"),
        ("GET", "/v1/models/m/versions/9/metadata", 404, "Servable not found"),
        ("GET", "/v1/models/unheard", 404, "Could not find any versions"),
        ("POST", "/v1/models/m", 400, "Malformed request"),
        ("POST", "/v1/models/m:explain", 400, "Malformed request"),
        ("PUT", "/v1/models/m:predict", 400, "Malformed request"),
        ("POST", "/V1/Models/m/Versions/1:predict", 200, "predictions"),
    ],
)
def test_routes(http, method, path, status, text):
    reply = http(method, path, None if method == "GET" else ONE_IMAGE)
    assert (reply.status, reply.headers["Content-Type"]) == (status, "application/json")
    assert text in reply.body.decode()


def test_replies_without_a_json_body(http):
    assert http("GET", f"/v1/models/m/versions/{2**63}")[:2] == (400, b"")
    assert http("OPTIONS", "/v1/models/m", headers={"Origin": "null"})[:2] == (400, b"")
    allowed = http("OPTIONS", "/v1/models/m", headers={"Origin": "https://example.org"})
    assert allowed[:2] == (200, b"")
    assert "Access-Control-Allow-Origin" not in allowed.headers
    for path in ("/v1", "/healthz", "/monitoring/prometheus/metrics"):
        assert http("GET", path).status == 404


def test_status_lists_versions_highest_first(http):
    fine = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert http("GET", "/v1/models/two%20words").json == {
        "model_version_status": [{"version": "2", **fine}, {"version": "1", **fine}]
    }


def test_metadata(http):
    document = http("GET", "/v1/models/two%20words/labels/old%20one/metadata").json
    assert document["model_spec"] == {"name": "two words", "signature_name": "", "version": "1"}
    signatures = document["metadata"]["signature_def"]["signature_def"]
    assert set(signatures) == {"serving_default", "__saved_model_init_op"}
    assert set(signatures["serving_default"]) == {"inputs", "outputs", "method_name", "defaults"}
    dims = [{"size": "-1", "name": ""}, {"size": "2", "name": ""}]
    assert signatures["serving_default"]["inputs"]["x"] == {
        "dtype": "DT_FLOAT",
        "tensor_shape": {"dim": dims, "unknown_rank": False},
        "name": "serving_default_x:0",
    }


@pytest.mark.parametrize(
    ("selector", "factor"), [("", 2), ("/versions/1", 1), ("/labels/old%20one", 1)]
)
def test_version_selection(http, selector, factor):
    reply = http("POST", f"/v1/models/two%20words{selector}:predict", {"instances": [[1, 2]]})
    assert reply.json == {"predictions": [[factor, 2 * factor]]}


def test_input_shapes_are_not_compared_with_the_signature(http):
    reply = http("POST", "/v1/models/two%20words:predict", {"inputs": [[1, 2, 3]]})
    assert reply.json == {"outputs": [[2, 4, 6]]}


def test_images_in_both_formats(http):
    images = [b64(BLUE), b64(GREEN)]
    rows = http("POST", "/v1/models/m:predict", {"instances": images}).json["predictions"]
    columns = http("POST", "/v1/models/m:predict", {"inputs": images}).json["outputs"]
    assert columns["class_names"] == [CLASSES[2], CLASSES[1]]
    assert rows == [{name: values[i] for name, values in columns.items()} for i in (0, 1)]


def test_an_op_that_rejects_its_input_is_a_400(http):
    assert http("POST", "/v1/models/m:predict", {"instances": ["no image"]}).status == 400


def test_order_of_checks(http):
    def error(model, body, verb="predict"):
        return http("POST", f"/v1/models/{model}:{verb}", body).json["error"]

    assert "JSON Parse error" in error("other", "{")
    assert "must be a string" in error("other", {"signature_name": 1})
    assert "Servable not found" in error("other", {"signature_name": "none"})
    assert "not found in signature def" in error("m", {"signature_name": "none"})
    assert "empty array" in error("other", {"examples": []}, "classify")


def test_trailing_bytes_and_the_content_type_are_ignored(http):
    body = b" \n" + json.dumps(ONE_IMAGE).encode() + b"}] \xff more"
    assert http("POST", "/v1/models/m:predict", body, {"Content-Type": "image/png"}).status == 200


def test_gzip(http):
    body = json.dumps(ONE_IMAGE).encode()
    headers = {"Content-Encoding": "x-gzip", "Accept-Encoding": "gzip"}
    reply = http("POST", "/v1/models/m:predict", gzip.compress(body), headers)
    assert reply.json["predictions"][0]["class_names"] == "red"
    for broken in (body, gzip.compress(body)[:-12]):
        status, message = http("POST", "/v1/models/m:predict", broken, headers).error
        assert status == 400 and "document is empty" in message


@pytest.mark.parametrize(
    ("signature", "value"),
    [
        ("float32", 2.5),
        ("float32", []),
        ("float32", [[], []]),
        ("float64", [0.1, 1 / 3, 1e300]),
        ("int8", [-128, 127]),
        ("uint8", [[0], [255]]),
        ("int64", [-(2**63), 2**63 - 1]),
        ("uint64", [2**64 - 1]),
        ("bool", [True, False]),
        ("string", ["", 'é\n"\\\0', "YQ=="]),
    ],
)
def test_values_come_back_unchanged(echo, signature, value):
    assert echo(signature, inputs=value).json == {"outputs": value}


@pytest.mark.parametrize(
    ("signature", "value"),
    [
        ("int32", 1.0),
        ("int32", True),
        ("int32", 2**31),
        ("int64", 2**63),
        ("uint64", -1),
        ("bool", 1),
        ("float32", None),
        ("float32", False),
        ("float32", "1"),
        ("float32", {"b64": "YQ=="}),
        ("string", 1),
    ],
)
def test_nothing_is_converted(echo, signature, value):
    for key in ("instances", "inputs"):
        status, message = echo(signature, **{key: [value]}).error
        assert status == 400 and "not of expected type" in message


def test_float_spelling(echo):
    values = [3, 0.5, 3e-05, 9e6, 0.1, 1 / 3, 1e39, -math.inf, math.nan]
    text = re.sub(r"\s", "", echo("float32", inputs=values).body.decode())
    assert text == '{"outputs":[3.0,0.5,3e-05,9e+06,0.1,0.333333343,Infinity,-Infinity,NaN]}'


@pytest.mark.parametrize("signature", ["float16", "uint16"])
def test_unsupported_input_types(echo, signature):
    assert echo(signature, inputs=[1]).status == 501
    assert echo(signature, instances=[1]).status == 400


def test_unsupported_output_type(echo):
    assert echo("to_half", inputs=[1]).status == 400


def test_binary_strings(echo):
    raw = b"\xff\xfe\0"
    assert echo("binary", instances=[b64(raw), "a"]).json["predictions"] == [b64(raw), b64(b"a")]
    assert echo("binary", inputs=b64(raw)).json == {"outputs": b64(raw)}
    assert b"\xff\xfe" in echo("string", inputs=[b64(raw)]).body
    assert echo("binary", inputs=[{"b64": "-_-_"}]).status == 400
    assert echo("binary", inputs=[{"b64": "YQ==", "more": 1}]).status == 400


def test_several_inputs_and_outputs(echo):
    rows = echo("pair", instances=[{"a": 1, "b": 2}, {"a": 3, "b": 4}]).json
    assert rows == {"predictions": [{"a": 1, "sum": 3}, {"a": 3, "sum": 7}]}
    columns = echo("pair", inputs={"a": [1, 3], "b": 2, "c": None}).json
    assert columns == {"outputs": {"a": [1, 3], "sum": [3, 5]}}


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        ("pair", {"instances": [1]}),
        ("pair", {"inputs": [1]}),
        ("pair", {"instances": [{"a": 1}]}),
        ("pair", {"instances": [{"a": 1, "b": 2, "c": 3}]}),
        ("float32", {"instances": 1}),
        ("float32", {"instances": [1, {"x": 1}]}),
        ("float32", {"instances": [[1], [1, 2]]}),
        ("float32", {"inputs": [1, [2]]}),
        ("float32", {"inputs": [[1], 2]}),
    ],
)
def test_malformed_tensors(echo, signature, body):
    assert echo(signature, **body).status == 400


@pytest.mark.parametrize("signature", ["total", "uneven"])
def test_only_the_row_format_needs_a_common_first_dimension(echo, signature):
    assert echo(signature, instances=[1, 2]).status == 400
    assert echo(signature, inputs=[1, 2]).status == 200


def test_classify(http):
    body = {"signature_name": "classify", "examples": [{"image_bytes": b64(GREEN)}] * 2}
    first, second = http("POST", "/v1/models/m:classify", body).json["results"]
    assert [label for label, _ in first] == CLASSES
    assert first[1][1] == pytest.approx(second[1][1]) and first[1][1] > 0.9


def test_examples_with_context(echo):
    body = {"context": {"bias": 0.5}, "examples": [{"x": [2.0], "n": 3}, {"x": 1.0, "n": False}]}
    assert echo("regress", "regress", **body).json == {"results": [6.5, 0.5]}
    assert echo("scores", "classify", **body).json == {"results": [[["", 6.5]], [["", 0.5]]]}


@pytest.mark.parametrize(
    ("signature", "examples"),
    [
        ("scores", {"x": 1.0}),
        ("scores", [1.0]),
        ("scores", [{"x": None}]),
        ("scores", [{"x": [[1.0]]}]),
        ("scores", [{"x": [1.0, 1]}]),
        ("scores", [{"n": 2**63}]),
        ("scores", [{"x": 1}]),
        ("flat_scores", [{"x": 1.0}]),
        ("regress", [{"x": 1.0}]),
        ("string", [{"x": 1.0}]),
        ("none", [{"x": 1.0}]),
    ],
)
def test_bad_classify_requests(echo, signature, examples):
    assert echo(signature, "classify", examples=examples).status == 400
