"""What the server and the client keep and count of their answers."""

import errno
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from estimator_cls import api
from estimator_cls.config import Config
from estimator_cls.errors import InputError
from estimator_cls.serving import Client, capture
from estimator_cls.serving.capture import Capture, pin, read_record
from estimator_cls.serving.server import ModelSource, ServerOptions


def offer(keeper, files, confidence=0.99, unknown=False):
    outputs = {
        "scores": np.tile([confidence, 1 - confidence], (len(files), 1)),
        "ids": np.zeros(len(files), int),
        "unknown": np.full(len(files), unknown),
    }
    keeper.offer(files, outputs, "model", lambda: 7)


def kept(folder):
    return {file.read_bytes(): read_record(file) for file in folder.glob("[!.]*")}


def test_doubtful_and_unknown_images_are_kept_with_a_falling_random_share(tmp_path):
    keeper = Capture(tmp_path, 1)
    keeper._dice.seed(0)
    offer(keeper, [b"sure %d" % number for number in range(5000)])
    offer(keeper, [b"doubtful"], confidence=0.6)
    offer(keeper, [b"unknown"], unknown=True)
    keeper.close()
    records = kept(tmp_path)
    assert records[b"doubtful"].answer == {"scores": [0.6, 0.4], "ids": 0, "unknown": False}
    assert (records[b"unknown"].version, records[b"unknown"].random) == (7, False)
    drawn = [int(file[5:]) for file, record in records.items() if record.random]
    assert len(drawn) == len(records) - 2 and set(range(50)) <= set(drawn)
    assert 30 < sum(number >= 2500 for number in drawn) < 70


def test_the_oldest_make_room_but_never_a_reviewed_image_or_a_users_file(tmp_path):
    (tmp_path / "mine.jpg").write_bytes(b"mine")
    for week in range(3):
        keeper = Capture(tmp_path, 100_000 / 1e9)
        offer(keeper, [bytes([week, number]) * 2000 for number in range(10)], confidence=0.5)
        keeper.close()
        if not week:
            pin(reviewed := min(tmp_path.glob("[0-9a-f]*")))
        assert sum(file.stat().st_size for file in tmp_path.rglob("*.*") if file.is_file()) < 1e5
    weeks = [file[0] for file in kept(tmp_path) if file != b"mine"]
    assert reviewed.exists() and (weeks.count(0), weeks.count(2)) == (1, 10) and len(weeks) <= 12
    assert (tmp_path / "mine.jpg").exists()


def test_a_stalled_disk_holds_up_no_request_and_little_memory(tmp_path, monkeypatch):
    is_free = threading.Event()
    monkeypatch.setattr(Capture, "_write", lambda *_: is_free.wait())
    monkeypatch.setattr(capture, "_MOST_WAITING_BYTES", 100_000)
    keeper = Capture(tmp_path, 1)
    offer(keeper, [b"image"] * 1000, confidence=0.5)
    assert len(keeper._waiting) <= 12
    is_free.set()
    keeper.close()


def test_a_folder_that_cannot_be_made_is_named_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Choose another folder"):
        Client("http://127.0.0.1:1", capture=tmp_path / "file")


def test_server_and_client_capture_and_count_their_answers(
    serve, trained_run, image_folder, tmp_path
):
    source, photos = (
        ModelSource.from_model("model", trained_run),
        sorted(image_folder.glob("test/*/*")),
    )
    server = serve(source, capture=tmp_path / "server", metrics_path="/metrics")
    with Client(server.rest_url, capture=tmp_path / "client") as client:
        rows, version = client.predict(photos), client.metadata().version
    with Client(server.grpc_address) as client:
        client.classify(by_classify := image_folder / "val/red/0.png")
    text = urllib3.request("GET", f"{server.rest_url}/metrics").data.decode()
    server.stop()

    for folder in ("client", "server"):
        records = kept(tmp_path / folder)
        for photo, row in zip(photos, rows, strict=True):
            record = records[photo.read_bytes()]
            assert (record.version, record.answer["class_names"]) == (version, row["class_names"])
    assert by_classify.read_bytes() in records
    values = {
        (sample.name, sample.labels.get("class")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels.get("version") == str(version)
    }
    assert [values["estimator_cls_answers_total", name] for name in ("blue", "red")] == [3, 4]
    assert values["estimator_cls_unknown_total", None] == sum(row["unknown"] for row in rows)
    assert values["estimator_cls_confidence_count", None] == 10
    with pytest.raises(InputError, match="no usable labelled"):
        api.train(tmp_path / "server", tmp_path / "run", config=Config())


def test_a_full_disk_fails_no_request(
    serve, trained_run, image_folder, tmp_path, monkeypatch, caplog
):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    server = serve(ModelSource.from_model("model", trained_run), capture=tmp_path)
    monkeypatch.setattr(Path, "write_bytes", full)
    with Client(server.rest_url, retries=0, batch_size=1) as client:
        assert len(client.predict(sorted(image_folder.glob("test/*/*")))) == 9
    server.stop()
    assert caplog.text.count("No space left") == 1 and not kept(tmp_path)


def test_a_clients_question_about_the_classes_is_no_photo(trained_run, tmp_path):
    options = ServerOptions(grpc_port=None, rest_port=0, capture=tmp_path)
    with api.serve(trained_run, options=options) as server, api.load(server.rest_url) as model:
        assert model.class_names == ("blue", "green", "red")
    assert not kept(tmp_path)
