"""The usual wrong ways to send an image are refused as TensorFlow Serving does, with the cause."""

import base64
import json

import pytest

from estimator_cls.serving.server import ModelSource, Server, ServerOptions
from tests.serving.exports import RED
from tests.serving.wire import send

TEXT = base64.b64encode(RED + b"\xff\xfe\xfd" * 2).decode()
DATA_URL = f"data:image/png;base64,{TEXT}"
UNDECODED, NOT_JSON, NO_IMAGE = "Unable to base64 decode", "JSON Parse error", "Not an image"


@pytest.fixture(scope="module")
def post(trained_run):
    sources = [ModelSource("model", trained_run / "export/best")]
    with Server(sources, ServerOptions(grpc_port=None, rest_port=0)) as server:
        yield lambda sent: send(server.rest_url, "POST", "/v1/models/model:predict", sent)


def body(instance):
    return json.dumps({"instances": [instance]}).encode()


@pytest.mark.parametrize(
    ("sent", "key_phrase", "cause"),
    [
        (body({"b64": DATA_URL}), UNDECODED, "it is a data URL"),
        (body({"b64": TEXT.replace("/", "_").replace("+", "-")}), UNDECODED, "URL-safe"),
        (body({"b64": f"b'{TEXT}'"}), UNDECODED, 'it holds "\'"'),
        (body({"b64": TEXT[:101]}), UNDECODED, "cut short"),
        (body(TEXT), NO_IMAGE, "under the key b64"),
        (body(DATA_URL), NO_IMAGE, "without a data: prefix"),
        (body({"b64": base64.b64encode(TEXT.encode()).decode()}), NO_IMAGE, "encoded once"),
        (RED, NOT_JSON, "The body is a file itself"),
        (b"--edge\r\nContent-Disposition: form-data\r\n\r\n" + RED, NOT_JSON, "a form upload"),
    ],
    ids=range(9),
)
def test_the_refusal_names_the_cause(post, sent, key_phrase, cause):
    reply = post(sent)
    assert reply.status == 400
    assert key_phrase in reply.json["error"] and cause in reply.json["error"]


@pytest.mark.parametrize("sent", [body("a few words"), b'{"instances": ['])
def test_no_cause_is_made_up(post, sent):
    assert "b64" not in post(sent).json["error"]
