"""The review's page, in Chromium."""

import contextlib
import csv
import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from estimator_cls import api
from estimator_cls.config import Config
from tests.serving.wire import free_ports

HOSTILE = "<img src=x onerror=alert(1)>"


def rows_of(table):
    with table.open(encoding="utf-8-sig") as file:
        return {row["path"]: row for row in csv.DictReader(file)}


def shown(page):
    """Wait for a question, and name its first photo."""
    expect(page.locator("#stage")).to_have_attribute("aria-busy", "false")
    return page.locator("#photos img").first.get_attribute("alt")


def type_its_colour(page):
    name = shown(page)
    page.keyboard.type(name.partition("-")[0])
    page.keyboard.press("Enter")
    return f"heap/{name}"


def saved(page):
    expect(page.get_by_role("status")).to_have_text("✓ Saved")


@pytest.mark.slow
def test_a_fresh_folder_is_labelled_across_a_kill_and_then_trained_on(
    page, heap, table, tiny_dinov2, tmp_path
):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "estimator_cls.review", "--data", heap, "--labels", table]
    command += ["--port", str(port), "--network", tiny_dinov2]

    @contextlib.contextmanager
    def serving():
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                yield server.stdout.readline().split()[1]
            finally:
                server.kill()

    with serving() as url:
        page.goto(url)
        answered = [type_its_colour(page) for _ in range(11)]
        saved(page)
    assert list(rows_of(table)) == answered
    answered.append(type_its_colour(page))
    expect(page.get_by_role("status")).to_have_text("1 answer not saved yet")
    expect(page.get_by_role("alert")).to_contain_text("Run its command again")

    with serving():
        saved(page)
        page.reload()
        answered += [type_its_colour(page) for _ in range(13)]
        saved(page)
        assert list(rows_of(table)) == answered
        page.get_by_role("button", name="Accept", exact=True).click()
        expect(page.locator("#title")).to_contain_text("Are these all")
        rejected = shown(page)
        page.locator(".photo").first.click()
        page.keyboard.press("Enter")
        assert shown(page) == rejected
        page.keyboard.press("Delete")
        saved(page)
    rows = rows_of(table)
    assert rows.pop(f"heap/{rejected}")["label"] == "" and len(rows) > len(answered)
    for path, row in rows.items():
        source = "person" if path in answered else "suggestion"
        assert (row["label"], row["review_source"]) == (re.split("[/-]", path)[1], source)
    run = api.train(table, tmp_path / "run", network=tiny_dinov2, config=Config())
    assert sum(run.summary["examples"].values()) == len(rows)
    assert run.summary["best"]["metrics"]["accuracy"] == 1


def test_planted_errors_are_corrected_by_keyboard(page, review, image_folder, table, tmp_path):
    photos = shutil.copytree(image_folder / "train", tmp_path / "photos")
    (photos / "green").rename(photos / HOSTILE)
    (photos / "red/1.jpg").rename(photos / "blue/planted.jpg")
    (photos / HOSTILE / "2.png").rename(photos / "red/planted.png")
    shutil.copy(photos / "blue/4.png", photos / "red/copy.png")
    page.goto(review(photos).url)
    expect(page.locator("#title")).to_have_text("One picture has different labels")
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    page.keyboard.press("3")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#title")).to_have_text("One picture has different labels")
    saved(page)
    assert {row["review_source"] for row in rows_of(table).values()} == {"given"}
    page.keyboard.press("2")
    for _ in range(2):
        assert "planted" in shown(page)
        page.keyboard.press("Enter")
    saved(page)

    page.get_by_role("button", name="Browse").click()
    expect(page.locator("#title")).to_have_text(f"{HOSTILE} (12)")
    page.locator(".photo").nth(0).click()
    page.locator(".photo").nth(1).click()
    page.keyboard.press("+")
    saved(page)
    rows = rows_of(table)
    changed = {p: row["label"] for p, row in rows.items() if row["label"] != p.split("/")[1]}
    assert changed == {
        "photos/blue/planted.jpg": "red",
        "photos/red/planted.png": HOSTILE,
        "photos/red/copy.png": "blue",
    }
    groups = [row["group"] for row in rows.values() if row["group"]]
    assert len(groups) == 2 and len(set(groups)) == 1
    assert page.locator("img[src=x]").count() == 0
    page.get_by_role("button", name="Check").click()
    expect(page.locator("#stage")).to_have_attribute("aria-busy", "false")
    assert not re.search("really|different labels", page.locator("#title").inner_text())


def test_a_runs_mistake_comes_with_its_heat_map(page, review, trained_run, image_folder, table):
    names = {"test/red/0.png": "new", "test/blue/0.png": "new"}
    table.write_text(
        "path,label\n" + "".join(f"{image_folder / n},{v}\n" for n, v in names.items())
    )
    page.goto(review(model=trained_run).url)
    while "test/red/0.png" not in os.path.normpath(shown(page)):
        page.keyboard.press("ArrowRight")
    expect(page.locator("#title")).to_have_text("Is this really “new”?")
    heat_map = page.get_by_alt_text("Where the trained model looked")
    expect(heat_map).to_have_js_property("naturalWidth", 256)
