"""Runs what the README tells people to type, word for word."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text("utf-8")
# The environment that runs this test was made by these.
SET_UP = ("make ", ". .venv/bin/activate")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_serving(server, port):
    while server.poll() is None:
        with (
            contextlib.suppress(OSError),
            urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/models/model") as status,
        ):
            if b"AVAILABLE" in status.read():
                return
        time.sleep(0.2)
    pytest.fail("The server ended.")


@pytest.mark.pretrained
def test_every_command_works_on_the_default_weights(image_folder, tmp_path):
    """Only the ports differ from the README's, which may be taken."""
    shutil.copytree(image_folder / "train", tmp_path / "photos")
    shutil.copy(image_folder / "test/red/1.jpg", tmp_path / "photo.jpg")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # The suite's own TensorFlow settings are not a user's.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    shell = {"cwd": tmp_path, "env": inherited | {"PATH": path}, "text": True}
    port, ran = free_port(), []
    with contextlib.ExitStack() as servers:
        for line in "".join(blocks("sh")).replace("|\n", "|").splitlines():
            command = line.partition("#")[0].strip().replace("8501", str(port))
            if not command or command.startswith(SET_UP):
                continue
            ran.append(command)
            if " serve " in command:
                command = f"exec {command} --rest_api_port={port} --port={free_port()}"
                server = servers.enter_context(subprocess.Popen(["bash", "-c", command], **shell))
                servers.callback(server.terminate)
                wait_until_serving(server, port)
                continue
            printed = subprocess.check_output(["bash", "-c", command], **shell)
            if "curl" in command:
                assert json.loads(printed)["predictions"][0]["class_names"] == "red"
        for code in blocks("python"):
            program = [sys.executable, "-c", code.replace("8501", str(port))]
            assert "red" in subprocess.check_output(program, **shell)
    assert len(ran) >= 10
    assert "network: dinov2_small" in (tmp_path / "runs/photos/config.yaml").read_text()
    for written in re.findall(r"--output (\S+)", "\n".join(ran)):
        assert (tmp_path / written).exists()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        name, _, anchor = target.partition("#")
        linked = page.parent / name if name else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
