"""The page at `/`, in Chromium."""

import base64
import json
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from estimator_cls import api
from estimator_cls.config import Config
from estimator_cls.serving.server import ModelSource
from tests.serving.wire import send

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def run(image_folder, built_once):
    """Red has a hostile name, and the WILDCAT head gives the export heat maps."""
    files = sorted(image_folder.glob("train/*/*"))
    labels = [file.parent.name.replace("red", HOSTILE) for file in files]
    settings = {"model.network": "small_cnn", "model.image_size": 16, "model.head": "wildcat"}
    settings |= {"train.batch_size": 12, "train.max_steps": 60, "train.eval_every_steps": 60}
    settings |= {"export.exporters": "best", "export.probabilities_name": "scores"}

    def train(folder):
        api.train(files, folder / "run", labels=labels, config=Config(), settings=settings)

    return built_once("page_run", train) / "run"


def test_photos_are_answered_and_a_file_that_is_none_is_explained(
    page, serve, run, image_folder, tmp_path
):
    server = serve(ModelSource.from_model("a model's name", run))
    red = shutil.copy(image_folder / "test/red/1.jpg", tmp_path / "it's $(red).jpg")
    (notes := tmp_path / "notes.jpg").write_text("no image")
    # The first listener turns interception on in the background, and a key press could beat that.
    page.on("filechooser", lambda chooser: None)
    page.goto(server.rest_url)
    expect(page.locator("#about")).to_contain_text(f"3 classes: {HOSTILE}, blue, green")
    page.keyboard.press("Tab")
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Enter")
    chooser.value.set_files([red, notes, image_folder / "test/blue/0.png"])
    expect(page.get_by_role("status")).to_have_text("2 of 3 answered, 1 failed")
    assert page.locator(".card h2").all_inner_texts() == [HOSTILE, "No answer", "blue"]
    expect(page.locator("#privacy")).to_contain_text("does not store")

    first, (expected,) = page.locator(".card").first, api.predict(run, [red], config=Config())
    assert first.locator(".decided span").all_inner_texts() == [
        HOSTILE,
        f"{expected.probability:.1%}",
    ]
    assert first.locator(".unknown").is_visible() == expected.unknown
    expect(first).to_contain_text(f" ms · version {next(run.glob('export/best/*')).name}")
    expect(first.locator("canvas")).to_be_visible()
    first.get_by_role("checkbox").uncheck()
    expect(first.locator("canvas")).to_be_hidden()
    expect(page.locator(".failed .error")).to_contain_text("cannot read this file")

    first.locator("summary").click()
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.locator("img[src=x]").count() == 0
    assert all(url.removeprefix("blob:").startswith(server.rest_url) for url in page.asked)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    first.get_by_role("button", name="Copy the curl command").click()
    expect(first.locator(".copy").first).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == first.locator(".curl").inner_text()
    curl, python = (first.locator(f".{kind}").inner_text() for kind in ("curl", "python"))
    answer = json.loads(subprocess.check_output(["bash", "-c", curl], cwd=tmp_path))
    assert answer["predictions"][0]["class_names"] == HOSTILE
    assert HOSTILE in subprocess.check_output(
        [sys.executable, "-c", python], cwd=tmp_path, text=True
    )


def test_photos_can_be_dropped_and_pasted_and_a_lost_server_is_named(
    page, serve, run, image_folder
):
    server = serve(ModelSource.from_model("model", run))
    page.goto(server.rest_url)
    give = """([kind, b64]) => {
        const data = new DataTransfer();
        data.items.add(new File([Uint8Array.from(atob(b64), (c) => c.charCodeAt(0))], "a.png"));
        dispatchEvent(kind === "drop" ? new DragEvent(kind, {dataTransfer: data})
                                      : new ClipboardEvent(kind, {clipboardData: data}));
    }"""
    green = base64.b64encode((image_folder / "test/green/0.png").read_bytes()).decode()
    for kind in ("drop", "paste"):
        page.evaluate(give, [kind, green])
    expect(page.locator(".card h2")).to_have_text(["green", "green"])
    expect(page.get_by_role("status")).to_have_text("2 of 2 answered")
    server.stop()
    page.evaluate(give, ["drop", green])
    expect(page.locator(".failed .error")).to_contain_text("The server does not answer")
    page.get_by_role("button", name="Clear").click()
    expect(page.locator(".card")).to_have_count(0)


def test_each_failure_has_a_next_step_and_an_unknown_photo_no_class(
    page, serve, run, image_folder, tmp_path
):
    page.goto(serve(ModelSource.from_model("model", run)).rest_url)
    red = image_folder / "test/red/1.jpg"
    (damaged := tmp_path / "damaged.jpg").write_bytes(red.read_bytes()[:40] + b"\xff\xd9")
    (heic := tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))

    def as_unknown(route):
        reply = route.fetch()
        route.fulfill(
            response=reply, body=re.sub('"unknown": false', '"unknown": true', reply.text())
        )

    page.route("**/*:predict", as_unknown)
    page.locator("#files").set_input_files([damaged, heic, red])
    expect(page.locator(".card h2")).to_have_text(["No answer", "No answer", "Unknown"])
    of_damaged, of_heic = page.locator(".failed .error").all_inner_texts()
    assert "save it again as JPEG" in of_damaged and not re.search(r"[Nn]ode|\[\[|/", of_damaged)
    assert "Most Compatible" in of_heic
    expect(page.get_by_role("button", name="Try again")).to_have_count(0)

    page.get_by_role("button", name="Clear").click()
    page.evaluate(
        "() => {window.wait = AbortSignal.timeout.bind(AbortSignal); "
        "AbortSignal.timeout = () => wait(2000)}"
    )
    page.route("**/*:predict", lambda route: None)
    page.locator("#files").set_input_files(red)
    expect(page.locator(".failed .error")).to_contain_text("has not answered in 45 seconds")
    page.unroute_all(behavior="ignoreErrors")
    page.evaluate("() => {AbortSignal.timeout = wait}")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".card h2")).to_have_text(HOSTILE)


def test_it_can_be_turned_off(serve, classifier):
    for wanted, status in ((True, 200), (False, 404)):
        assert send(serve(classifier.parent, page=wanted).rest_url, "GET", "/").status == status
