"""How the built-in server finds, swaps and drops versions."""

import shutil
import threading
import weakref

import pytest

from benchmarks.serving_swaps import requests_across_swaps
from estimator_cls.errors import InputError, RunError
from estimator_cls.predictors.graph_model import GraphModel
from estimator_cls.serving.server import ModelSource, Server, ServerOptions, repository
from estimator_cls.serving.warmup import WARMUP_FILE
from tests.serving.exports import RED, publish, save_classifier
from tests.serving.wire import free_ports, listening, send, wait_until


@pytest.fixture
def base(tmp_path, scalers):
    return publish(scalers[1], tmp_path / "base" / "1").parent


def factor(server, selector=""):
    reply = send(server.rest_url, "POST", f"/v1/models/model{selector}:predict", {"inputs": 1})
    return reply.json["outputs"] if reply.status == 200 else reply.status


def states(server):
    entries = send(server.rest_url, "GET", "/v1/models/model").json["model_version_status"]
    return [(int(e["version"]), e["state"], e["status"]["error_code"]) for e in entries]


def test_the_highest_number_is_served_and_other_names_are_skipped(serve, base, scalers):
    server = serve(base)
    for name in ("tmp-8", ".8", "v8", "8.0", "٨", str(2**63)):
        publish(scalers[2], base / name)
    server.poll()
    assert factor(server) == 1
    publish(scalers[2], base / "007")
    server.poll()
    assert (factor(server), factor(server, "/versions/7")) == (2, 2)
    assert factor(server, "/versions/1") == 404
    assert states(server) == [(7, "AVAILABLE", "OK"), (1, "END", "OK")]


@pytest.mark.parametrize("fault", ["plain file", "empty", "no variables", "warm-up"])
def test_a_broken_version_leaves_the_old_one_serving(serve, base, scalers, fault):
    server, new = serve(base), base / "2"
    if fault == "plain file":
        new.touch()
    elif fault == "empty":
        new.mkdir()
    elif fault == "no variables":
        shutil.rmtree(publish(scalers[2], new) / "variables")
    else:
        (publish(scalers[2], new) / "assets.extra").mkdir()
        (new / WARMUP_FILE).write_bytes(b"not a record file")
    server.poll()
    assert factor(server) == 1
    (number, state, code), old = states(server)
    assert (number, state, old) == (2, "END", (1, "AVAILABLE", "OK")) and code != "OK"


def test_a_half_copied_version_loads_once_it_is_whole(serve, base, scalers):
    server = serve(base)
    shutil.copytree(scalers[2], base / "2", ignore=shutil.ignore_patterns("variables"))
    server.poll()
    shutil.copytree(scalers[2] / "variables", base / "2" / "variables")
    server.poll()
    assert factor(server) == 2


def test_retries_are_bounded_until_the_version_is_selected_again(serve, base, scalers, monkeypatch):
    server, tried = serve(base, load_retries=2, load_retry_seconds=0), []
    monkeypatch.setattr(repository, "GraphModel", lambda p: tried.append(p.name) or GraphModel(p))
    (base / "2").mkdir()
    for _ in range(6):
        server.poll()
    assert tried == ["2"] * 3
    publish(scalers[2], base / "3")
    server.poll()
    shutil.rmtree(base / "3")
    server.poll()
    assert tried[3:] == ["3", "2"] and factor(server) == 2


def test_removing_and_overwriting_versions(serve, base, scalers):
    publish(scalers[2], base / "2")
    server = serve(base)
    shutil.copytree(scalers[1], base / "2", dirs_exist_ok=True)
    server.poll()
    assert factor(server) == 2, "an overwritten folder is not noticed"
    hidden = base.rename(base.with_name("unmounted"))
    server.poll()
    assert factor(server) == 2, "a missing base path unloads nothing"
    shutil.rmtree(hidden.rename(base) / "2")
    server.poll()
    assert factor(server) == 1, "removing the newest version rolls back"
    shutil.rmtree(base / "1")
    server.poll()
    assert factor(server) == 404 and states(server) == [(2, "END", "OK"), (1, "END", "OK")]


def test_an_unloaded_version_is_freed(serve, base, scalers, monkeypatch):
    loaded = weakref.WeakSet()

    def load(path):
        loaded.add(model := GraphModel(path))
        return model

    monkeypatch.setattr(repository, "GraphModel", load)
    server = serve(base)
    assert factor(server) == 1
    publish(scalers[2], base / "2")
    server.poll()
    assert [model.path.name for model in loaded] == ["2"]


@pytest.mark.parametrize(
    ("policy", "served"),
    [({"latest": 2}, [3, 2]), ({"latest": None}, [3, 2, 1]), ({"specific": {1, 9}}, [1])],
)
def test_version_policies(serve, base, scalers, policy, served):
    for name in "23":
        publish(scalers[2], base / name)
    server = serve(ModelSource("model", base, **policy))
    assert [number for number, _, _ in states(server)] == served


def test_model_means_a_run_a_base_folder_or_one_version(serve, tmp_path, scalers):
    best = publish(scalers[1], tmp_path / "run" / "export" / "best" / "5").parent
    servers = [
        serve(ModelSource.from_model("model", p)) for p in (tmp_path / "run", best, best / "5")
    ]
    publish(scalers[2], best / "6")
    for server in servers:
        server.poll()
    assert [factor(server) for server in servers] == [2, 2, 1]


def test_labels(serve, base, scalers):
    def labelled(version):
        return ModelSource("model", base, labels={"stable": version})

    with pytest.raises(InputError, match="--allow_version_labels_for_unavailable_models"):
        serve(labelled(1))
    server = serve(labelled(1), allow_labels_for_unavailable_versions=True)
    assert factor(server, "/labels/stable") == 1
    with pytest.raises(InputError, match="Load the version first"):
        server.poll([labelled(2)])
    publish(scalers[2], base / "2")
    server.poll()
    assert factor(server, "/labels/stable") == 404, "a label does not keep its version loaded"
    server.poll([labelled(2)])
    assert factor(server, "/labels/stable") == 2
    server.poll([])
    assert factor(server) == 404


def test_there_is_no_fallback_at_start(serve, base):
    (base / "2").mkdir()
    with pytest.raises(RunError, match="version 2 cannot be served"):
        serve(base)
    with pytest.raises(InputError, match="is one version"):
        serve(base / "1")


def test_the_ports_open_only_after_the_first_load(tmp_path, scalers, monkeypatch):
    polled, poll = threading.Event(), repository.Repository.poll
    monkeypatch.setattr(repository.Repository, "poll", lambda self: (poll(self), polled.set()))
    (port,) = free_ports(1)
    options = ServerOptions(grpc_port=None, rest_port=port, poll_seconds=0.02)
    server = Server([ModelSource("model", tmp_path / "later")], options)
    starting = threading.Thread(target=server.start)
    starting.start()
    try:
        wait_until(polled.is_set)
        assert not listening(port)
        publish(scalers[2], tmp_path / "later" / "1")
        starting.join()
        assert factor(server) == 2
    finally:
        server.stop()


@pytest.mark.slow
def test_2000_requests_across_five_swaps_lose_none(classifier, tmp_path):
    other = save_classifier(tmp_path / "other", weights=[[0, 6, 0], [6, 0, 0], [0, 0, 6]])
    outcome = requests_across_swaps([classifier, other], RED, tmp_path / "base")
    assert outcome.answered >= 2000 and outcome.lost == []
    assert outcome.swaps == ["AVAILABLE", "AVAILABLE", "END", "AVAILABLE", "AVAILABLE"]
    assert len(outcome.by_export) == 2 and min(outcome.by_export.values()) > 100
