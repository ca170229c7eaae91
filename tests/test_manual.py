"""Runs what the README and the manual tell people to type, word for word."""

import contextlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import urllib3
import yaml

from estimator_cls.data.sources import digest_of
from tests.serving.wire import free_ports, listening, wait_until

ROOT = Path(__file__).parents[1]
NAVIGATION = yaml.safe_load((ROOT / "mkdocs.yml").read_bytes())["nav"]
GUIDES = [ROOT / "docs" / name for name in NAVIGATION[2]["Guides"]]
# They write nothing that the other guides read, so they can run beside those.
APART = ("inspection.md", "small-models.md", "models.md")
IN_OPENCV = """
import cv2, numpy as np, onnxruntime
session, network = onnxruntime.InferenceSession("cut.onnx"), cv2.dnn.readNetFromONNX("cut.onnx")
size, names = session.get_inputs()[0].shape[2:0:-1], [o.name for o in session.get_outputs()]
network.setInput(image := np.float32([cv2.resize(cv2.imread("photo.jpg"), size)]))
for ours, theirs in zip(session.run(names, {"resized": image}), network.forward(names)):
    np.testing.assert_allclose(np.float32(ours).ravel(), theirs.ravel(), atol=1e-3)
"""


def blocks(page):
    """Each block of code with its language, unless a comment above it says why it is not run."""
    found = re.findall(r"(?s)(<!-- not run: [^\n]*\n)?```(sh|python)\n(.*?)```", page.read_text())
    return [(language, code) for excused, language, code in found if not excused]


def review(command, shell):
    """Stand in for a person: answer twenty questions, with each photo's own folder as its class."""
    truth = {
        digest_of(f.read_bytes())[:16]: f.parent.name for f in shell["cwd"].glob("this_week/*/*")
    }
    with subprocess.Popen(
        ["bash", "-c", f"exec {command} --port=0"], stdout=subprocess.PIPE, **shell
    ) as server:
        try:
            url, answered = server.stdout.readline().split()[1], 0
            while answered < 20:
                asked = urllib3.request("POST", f"{url}questions", json={"queue": "label"}).json()
                for photo in (question["photos"][0] for question in asked["questions"]):
                    now = [truth.get(Path(photo["name"]).stem, ""), "person", "", False]
                    change = {"id": photo["id"], "was": photo["answer"], "now": now}
                    assert urllib3.request("POST", f"{url}answers", json=[change]).status == 200
                    answered += 1
        finally:
            server.terminate()
    assert server.returncode == 0


def follow(page, folder):
    """Only the ports differ from the page's, which may be taken. Return what was printed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # The suite's own TensorFlow settings are not a user's.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    shell = {"cwd": folder, "env": inherited | {"PATH": path}, "text": True}
    (rest, grpc), printed = free_ports(2), []
    with contextlib.ExitStack() as servers:
        for language, code in blocks(page):
            code = code.replace("8501", str(rest))
            if language == "python":
                printed.append(subprocess.check_output([sys.executable, "-c", code], **shell))
                continue
            lines = code.replace("|\n", "|").replace("\\\n", "").splitlines()
            for command in filter(None, (line.partition("#")[0].strip() for line in lines)):
                if " review " in command:
                    review(command, shell)
                    continue
                if " serve " not in command:
                    printed.append(subprocess.check_output(["bash", "-c", command], **shell))
                    continue
                command = f"exec {command} --rest_api_port={rest} --port={grpc}"
                server = servers.enter_context(subprocess.Popen(["bash", "-c", command], **shell))
                servers.callback(server.terminate)
                wait_until(lambda server=server: server.poll() is not None or listening(rest))
                assert server.poll() is None, command
    return printed


def run_files_elsewhere(folder):
    """Run the code of runtimes.md without this package, against the server's answers."""
    benchmark = runpy.run_path(str(ROOT / "benchmarks/runtimes.py"))
    agreements = benchmark["agreements"]
    photos, phone_file = sorted(folder.glob("new_photos/*/*.jpg"))[::3], folder / "photos.tflite"
    found = [
        *agreements(folder / "runs/photos", [folder / "whole.onnx"], photos),
        *agreements(phone_file, [phone_file], photos),
    ]
    assert len(found) == 4
    for way, is_same, differences in found:
        assert is_same.mean() >= 0.9, way
        assert np.median(differences) < (0.02 if way == "MediaPipe" else 0.002), way
        assert differences[-1] < 0.1, way

    cut = benchmark["code_blocks"]()["cut"]
    subprocess.check_call([sys.executable, "-c", cut], cwd=folder)
    subprocess.check_call([benchmark["PYTHON"], "-I", "-c", IN_OPENCV], cwd=folder)


def run_notebook(folder):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/tutorial.ipynb", 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": str(folder)}}).execute()
    return json.dumps(notebook.cells)


@pytest.mark.readme
def test_the_readme_the_tutorial_the_guides_and_the_notebook_work(s3, tmp_path):
    s3.files.mkdir("bucket")
    manual, notebook, readme = (tmp_path / name for name in ("manual", "notebook", "readme"))
    for folder in (manual, notebook, readme):
        shutil.copytree(ROOT / "examples", folder / "examples")

    def follow_all(pages):
        printed = {page.name: "".join(follow(page, manual)) for page in pages}
        if "small-models.md" in printed:
            run_files_elsewhere(manual)
        return printed

    with ThreadPoolExecutor(2) as pool:
        shown = pool.submit(run_notebook, notebook)
        printed = pool.submit(follow_all, [ROOT / "docs/tutorial.md"]).result()
        apart = pool.submit(follow_all, [page for page in GUIDES if page.name in APART])
        others = pool.submit(follow_all, [page for page in GUIDES if page.name not in APART])
        printed["README.md"] = "".join(pool.submit(follow, ROOT / "README.md", readme).result())
        printed |= apart.result() | others.result()

    for page in ("README.md", "tutorial.md", "serving.md"):
        assert re.search(r'"class_names": ?"cracked"', printed[page])
    assert "network: dinov2_small" in (manual / "runs/photos/config.yaml").read_text()
    assert "Published as s3://bucket/served/" in printed["buckets.md"]
    assert re.search(r'"class_names": ?"defective"', printed["inspection.md"])
    assert "Nothing has shifted" in printed["retraining.md"]
    counts = json.loads((manual / "runs/week2/summary.json").read_bytes())["examples"]
    assert sum(counts.values()) >= 180 + 19
    assert "Target:" in printed["decisions.md"]
    assert (manual / "photos.tflite").stat().st_size <= 5e6
    assert all(tag in shown.result() for tag in ("<table", "<img", "<iframe"))


@pytest.mark.parametrize("name", ["commands.md", "configuration.md", "api.md"])
def test_the_reference_is_current(name):
    page, file = runpy.run_path(str(ROOT / "scripts/reference.py"))["page"], ROOT / "docs" / name
    assert page(file) == file.read_text("utf-8"), "Run `make docs`."


def test_the_readmes_links_lead_somewhere():
    """`mkdocs build` checks the manual's own."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", (ROOT / "README.md").read_text()):
        name, _, anchor = target.partition("#")
        linked = ROOT / (name or "README.md")
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
