"""The container's files, and the `serve` command started from them."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from estimator_cls import serve as serve_command
from estimator_cls.errors import InputError
from estimator_cls.serving import Client
from estimator_cls.serving.op_lists import DEFAULT_SERVING_VERSION, read_op_list
from estimator_cls.serving.server import config_files
from tests.serving.exports import RED, publish
from tests.serving.wire import free_ports, listening, send, wait_until

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
DEFAULT_TARGET = DOCKERFILE.rpartition("\nFROM ")[2]
ENTRYPOINT = json.loads(re.search("^ENTRYPOINT (.*)", DEFAULT_TARGET, re.MULTILINE)[1])


def healthy(port):
    environment = {**os.environ, "REST_API_PORT": str(port), "MODEL_NAME": "model"}
    check = ["bash", ROOT / "deploy" / "healthcheck.sh"]
    return subprocess.run(check, env=environment, capture_output=True).returncode == 0


def test_the_image_runs_the_server_as_a_plain_user_and_each_image_alone():
    assert DEFAULT_TARGET.startswith("tensorflow/serving:${TF_SERVING_VERSION}")
    assert ENTRYPOINT[0] == "/usr/bin/tensorflow_model_server"
    assert "--batching_parameters_file=/etc/tf-serving/limits.config" in ENTRYPOINT
    for name, at_once in {"limits": 1, "batching": 32}.items():
        batching = config_files.read_batching_config(ROOT / f"deploy/config/{name}.config")
        assert (batching.max_batch_size, batching.rows_at_once) == (1000, at_once)
        assert batching.max_enqueued_batches * at_once >= 2000  # Or a large request never fits.
    assert [int(user) > 0 for user in re.findall(r"^USER (\d+)", DOCKERFILE, re.M)] == [True, True]
    allowed = set((ROOT / ".dockerignore").read_text().splitlines())
    for line in re.findall("^COPY (.*)", DOCKERFILE, re.MULTILINE):
        for source in (word for word in line.split()[:-1] if word[0] not in "-$"):
            assert (ROOT / source).exists()
            assert allowed & {f"!{source}", f"!{source.partition('/')[0]}"}


def test_the_manuals_flags_for_no_batching_also_drop_its_file(capsys):
    """TensorFlow Serving stops if it has the one without the other, and so does `serve`."""
    manual = (ROOT / "docs/serving.md").read_text()
    added = re.search("`(--enable_batching=false [^`]*)`", manual)[1].split()
    batching = [flag for flag in ENTRYPOINT if "batching" in flag]
    for flags, stops in ((added[:1], True), (added, False)):
        assert (
            serve_command.main(
                [*batching, *flags, "--model_base_path=b", "--port=0", "--rest_api_port=0"]
            )
            == 2
        )
        assert ("needs --enable_batching" in capsys.readouterr().err) == stops


def test_one_serving_version_everywhere():
    workflow = yaml.safe_load((ROOT / "deploy" / "github-workflow.yml").read_text())
    assert workflow["jobs"]["validate"]["env"]["TF_SERVING_VERSION"] == DEFAULT_SERVING_VERSION
    assert f"ARG TF_SERVING_VERSION={DEFAULT_SERVING_VERSION}\n" in DOCKERFILE
    assert read_op_list(f"{DEFAULT_SERVING_VERSION}-gpu").tensorflow == DEFAULT_SERVING_VERSION


def test_compose_serves_only_what_the_gate_has_pushed_and_only_on_loopback():
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
    (model,) = config_files.read_model_config(ROOT / "deploy" / "compose.models.config")
    model_dir = re.search(r"--model_dir (\S+)", services["train"]["command"])[1]
    gate = services["gate"]
    assert gate["entrypoint"][-1] == "estimator_cls.validate"
    assert gate["command"].startswith(f"--model {model_dir} --push_to {model.base_path} ")
    assert gate["depends_on"]["train"]["condition"] == "service_completed_successfully"
    assert not model.base_path.is_relative_to(model_dir)
    assert all("runs:/runs" in services[name]["volumes"] for name in ("train", "gate"))
    assert "runs:/runs:ro" in services["serve"]["volumes"]
    assert [port.partition(":")[0] for port in services["serve"]["ports"]] == ["127.0.0.1"] * 2


def test_serve_starts_from_the_containers_flags_and_files(tmp_path, classifier):
    files = shutil.copytree(ROOT / "deploy" / "config", tmp_path / "etc")
    base = publish(classifier, tmp_path / "model" / "1").parent
    config = (files / "models.config").read_text().replace("/models/model", str(base))
    (files / "models.config").write_text(config)
    grpc_port, port = free_ports(2)
    flags = [
        *ENTRYPOINT[1:],
        "--model_config_file_poll_wait_seconds=1",
    ]
    local = {"=8500": f"={grpc_port}", "=8501": f"={port}", "/etc/tf-serving": str(files)}
    flags = [re.sub("|".join(local), lambda match: local[match[0]], flag) for flag in flags]
    assert not healthy(port)
    command = [sys.executable, "-m", "estimator_cls.serve", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        try:
            wait_until(lambda: listening(grpc_port) or process.poll() is not None)
            url = f"http://127.0.0.1:{port}"
            assert healthy(port)
            for address in (url, f"127.0.0.1:{grpc_port}"):
                with Client(address) as client:
                    assert client.predict([RED])[0]["class_names"] == "red"
            metrics = send(url, "GET", "/monitoring/prometheus/metrics").body.decode()
            assert ':tensorflow:serving:request_count{model_name="model",status="OK"} 2' in metrics

            (files / "new.config").write_text(config.replace('"model"', '"renamed"'))
            (files / "new.config").replace(files / "models.config")
            wait_until(lambda: not healthy(port))
            assert send(url, "GET", "/v1/models/model").status == 200, "a 200 is not enough"
            wait_until(lambda: b"AVAILABLE" in send(url, "GET", "/v1/models/renamed").body)

            process.send_signal(signal.SIGTERM)
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, out) == (0, f"REST: {url}\ngRPC: 127.0.0.1:{grpc_port}\n")
    assert all(
        re.match("model version|renamed version|Open http|Finishing", line)
        for line in err.splitlines()
    )


MODEL = 'config { name: "m" base_path: "/m" model_platform: "tensorflow" }'


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        ("read_model_config", "", "lists no models"),
        ("read_model_config", "models {}", 'no field named "models"'),
        ("read_model_config", f"model_config_list {{ {MODEL} {MODEL} }}", "name of its own"),
        ("read_model_config", 'model_config_list { config { name: "m" } }', "model_platform"),
        ("read_model_config", f"model_config_list {{ {MODEL.replace('/', '')} }}", "absolute"),
        ("read_batching_config", "max_batch_size: 32", "not a BatchingParameters"),
        ("read_batching_config", "max_batch_size { value: 0 }", "at least 1"),
        ("read_batching_config", "allowed_batch_sizes: [4, 8]", "end at 1000"),
        ("read_metrics_path", "prometheus_config { enabled: true }", "enabled"),
    ],
)
def test_bad_config_files_are_named(tmp_path, read, text, message):
    (tmp_path / "bad.config").write_text(text)
    with pytest.raises(InputError, match=f"bad.config.*{message}"):
        getattr(config_files, read)(tmp_path / "bad.config")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Say what to serve"),
        (["--model=a", "--model_base_path=b"], "in one way"),
        (["--model=absent"], "absent does not exist"),
        (["--model_base_path=b", "--batching_parameters_file=c"], "needs --enable_batching"),
        (["--model_base_path=b", "--port=0", "--rest_api_port=0"], "at least one port"),
        (["--model_base_path=b", "--port=70000"], "port"),
        (["--model_base_path=b", "--host="], "--host is empty"),
    ],
)
def test_bad_flags(capsys, flags, message):
    assert serve_command.main(flags) == 2
    assert message in capsys.readouterr().err
