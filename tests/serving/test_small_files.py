"""A TFLite file behind the server: the same requests as a SavedModel's, with versions."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from estimator_cls.serving import Client, ServingError
from estimator_cls.serving.server import ModelSource
from tests.serving.wire import b64, send

pytest_plugins = ["tests.formats.shared"]


@pytest.fixture
def file(converted):
    return converted("tflite").path


def test_it_answers_as_its_saved_model_does(file, trained_run, image_folder, serve):
    images = sorted(image_folder.glob("test/*/*"))
    small, full = (serve(ModelSource.from_model("model", path)) for path in (file, trained_run))
    with Client(full.rest_url) as reference:
        expected, ranked = reference.predict(images), reference.classify(images[:1])[0]
        signatures = reference.metadata().signatures
    for address in (small.rest_url, small.grpc_address):
        with Client(address) as client, ThreadPoolExecutor(4) as pool:
            assert client.metadata().signatures == {
                name: signature for name, signature in signatures.items() if name != "inspect"
            }
            for (row,), wanted in zip(pool.map(client.predict, images), expected, strict=True):
                for name, value in wanted.items():
                    exact = isinstance(value, str | bool)
                    assert row[name] == (value if exact else pytest.approx(value, 1e-3, 1e-4))
            assert dict(client.classify(images[:1])[0]) == pytest.approx(dict(ranked), abs=1e-4)
            with pytest.raises(ServingError, match="shape"):
                client.run("pixels", {"image": np.zeros((1, 5, 5, 3), np.float32)})
    body = {"instances": [b64(b"no image")]}
    replies = [
        send(server.rest_url, "POST", "/v1/models/model:predict", body) for server in (small, full)
    ]
    assert replies[0].error == replies[1].error and replies[0].status == 400


def test_a_new_version_takes_over_and_a_damaged_one_does_not(file, tmp_path, serve):
    def add(number):
        (tmp_path / str(number)).mkdir()
        return shutil.copy(file, tmp_path / str(number) / "model.tflite")

    add(1)
    server = serve(ModelSource.from_model("model", tmp_path))
    add(2)
    server.poll()
    add(3).write_bytes(file.read_bytes()[:1000])
    server.poll()
    with Client(server.rest_url) as client:
        assert client.status() == {1: "END", 2: "AVAILABLE", 3: "END"}
