"""A review's requests and its table, without a browser."""

import csv
import errno
import json
import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

from estimator_cls import api
from estimator_cls.config import Config, DataConfig
from estimator_cls.data.loading import load_data, load_training_data
from estimator_cls.errors import InputError
from estimator_cls.reviewing.label_table import LabelTable
from estimator_cls.support import atomic

BLANK = ["", "", "", False]


def post(review, route, body, **headers):
    headers = {"Content-Type": "application/json", **headers}
    return urllib3.request("POST", review.url + route, body=json.dumps(body), headers=headers)


def ask(review, queue="label", **more):
    return post(review, "questions", {"queue": queue, **more}).json()


def label(review, photo, name, was=None):
    change = {"id": photo["id"], "was": was or photo["answer"], "now": [name, "person", "", False]}
    return post(review, "answers", [change])


def asked_photos(review):
    return [question["photos"][0] for question in ask(review)["questions"]]


def rows_of(table):
    with table.open(encoding="utf-8-sig") as file:
        return {os.path.basename(row["path"]): row for row in csv.DictReader(file)}


def read_by_train(table):
    return {
        os.path.basename(example.id): example.label_names
        for example in load_data(DataConfig(path=table)).select("all")
    }


def test_only_the_random_photos_validate_and_give_the_accuracy(review, heap, table):
    before = {file: file.read_bytes() for file in heap.iterdir()}
    page, kinds = review(heap), {}
    while questions := ask(page)["questions"]:
        for question in questions:
            photo = question["photos"][0]
            kinds[photo["name"]] = question["kind"]
            assert bool(question["likely"]) == (len(kinds) > 20 and question["kind"] != "random")
            assert label(page, photo, photo["name"].partition("-")[0]).json() == {"outdated": []}
    drawn = {name for name, kind in kinds.items() if kind == "random"}
    assert len(kinds) == 54 and 5 <= len(drawn) <= 18
    accuracy = ask(page)["accuracy"]
    assert (accuracy["photos"], accuracy["value"]) == (len(drawn), 1)
    index = load_training_data(DataConfig(path=table), seed=0)
    assert {os.path.basename(example.id) for example in index.splits["val"]} == drawn
    assert read_by_train(table) == {name: (name.partition("-")[0],) for name in kinds}
    assert {file: file.read_bytes() for file in heap.iterdir()} == before


def test_of_given_data_only_the_validation_split_gives_the_accuracy(review, image_folder):
    assert ask(review(image_folder))["accuracy"]["photos"] == 9


def test_names_read_back_as_they_were_typed_or_are_refused(review, heap, table):
    page, names = review(heap), ["red", "apple", "red apple", "=1+1", 'a "b", c', "007", "<b>é"]
    given = {}
    for name in names:
        photo = asked_photos(page)[0]
        assert label(page, photo, name).status == 200
        given[photo["name"]] = (name,)
        assert read_by_train(table) == given
    for name in ("Red", "None", "unlabelled", " apple", "a\nb", "x" * 300):
        reply = label(page, asked_photos(page)[0], name)
        assert reply.status == 400 and repr(name[:200])[:-1] in reply.json()["error"]
    assert read_by_train(table) == given


def test_two_tabs_two_servers_and_a_spreadsheet_lose_nothing(review, heap, table):
    one, other = review(heap), review(heap)
    photos = asked_photos(one)
    with ThreadPoolExecutor(5) as threads:
        list(threads.map(label, [one, other] * 2, photos, "abcd"))
    assert label(other, photos[0], "late").json() == {"outdated": [photos[0]["id"]]}
    assert label(other, photos[0], "a").json() == {"outdated": []}
    table.write_text(table.read_text().replace('"d"', '"edited"').replace('","', '";"'))
    label(one, photos[4], "e")
    labels = [(name,) for name in ("a", "b", "c", "edited", "e")]
    assert read_by_train(table) == dict(zip((p["name"] for p in photos), labels, strict=True))

    undo = {"id": photos[4]["id"], "was": ["e", "person", "", False], "now": BLANK}
    post(other, "answers", [undo])
    assert photos[4]["name"] not in rows_of(table)


def test_an_answer_that_cannot_be_written_is_not_taken(review, heap, table, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    page = review(heap)
    photo = asked_photos(page)[0]
    with monkeypatch.context() as patch:
        patch.setattr(atomic, "write_bytes", full)
        reply = label(page, photo, "red")
    assert (reply.status, ask(page)["answered"]) == (503, 0) and "No space" in reply.json()["error"]
    assert label(page, photo, "red").status == 200 and len(rows_of(table)) == 1


def test_other_sites_and_other_files_are_refused(review, heap, table):
    page = review(heap)
    photo = asked_photos(page)[0]
    change = [{"id": photo["id"], "was": BLANK, "now": ["red", "person", "", False]}]
    for headers in (
        {"Origin": "http://example.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "example.test", "Origin": "http://example.test"},
        {"Content-Type": "text/plain"},
    ):
        assert post(page, "answers", change, **headers).status == 403
    assert post(page, "answers", [{**change[0], "id": "other"}]).status == 400
    assert post(page, "answers", change, Review="an earlier table's").status == 503
    assert post(page, "answers", "nonsense").status == 400
    assert not table.exists()

    def status(path, **headers):
        return urllib3.request("GET", page.url + path, headers=headers).status

    assert status(f"small/{photo['id']}") == 200
    assert status(f"small/{photo['id']}", Host="example.test") == 403
    others = (
        f"heat/{photo['id']}",
        f"small/{photo['name']}",
        "small/%2e%2e/labels.csv",
        "labels.csv",
    )
    assert {*map(status, others)} == {404}


def test_the_marks_outlast_a_spreadsheets_headings(heap, table):
    table.write_text(
        "Path,Label,Review Source,REVIEW_PICK\nheap/red-val-0.png,red,suggestion,page\n"
    )
    (row,) = LabelTable(table, heap, Config()).rows.values()
    assert (row.answer.source, row.pick, row.others) == ("suggestion", "page", ())


def test_a_users_own_table_keeps_its_columns_and_a_copy(review, heap, table):
    names = sorted(file.name for file in heap.iterdir())[::2]
    lines = [f"{name};{name.partition('-')[0]};note {at}\r\n" for at, name in enumerate(names)]
    table.write_text("".join(["File name;Class;comment\r\n", *lines]), "utf-16")
    original, page = table.read_bytes(), review(heap)
    assert (ask(page)["answered"], ask(page)["photos"]) == (27, 54)
    assert table.read_bytes() == original
    photo = asked_photos(page)[0]
    label(page, photo, "red")
    rows = rows_of(table)
    assert (rows[names[3]]["comment"], rows[names[3]]["review_source"]) == ("note 3", "given")
    assert rows[photo["name"]]["review_source"] == "person" and len(read_by_train(table)) == 28
    assert sum(row["split"] == "val" for row in rows.values()) >= 3
    (copy,) = table.parent.glob("labels.csv.before-review-*")
    assert copy.read_bytes() == original


def test_photos_that_a_folders_own_table_omits_are_reviewed(review, heap):
    (heap / "own.csv").write_text("path,label\nred-val-0.png,red\nblue-val-0.png,blue\n")
    state = ask(review(heap))
    assert (state["answered"], state["photos"]) == (2, 54)


def test_a_runs_photos_join_the_new_ones_in_their_splits(review, trained_run, heap, table):
    for file in heap.iterdir():
        file.write_bytes(file.read_bytes() + b"new")
    state = ask(review(heap, model=trained_run))
    assert (state["answered"], state["photos"]) == (54, 108)
    splits = load_data(DataConfig(path=table)).splits
    assert {name: len(split) for name, split in splits.items()} == {
        "train": 36,
        "val": 9,
        "test": 9,
    }


def test_what_a_table_could_not_keep_is_refused_at_once(review, heap, table, tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.write(heap / "red-val-0.png", "a.png")
    (tmp_path / "several.csv").write_text("path,labels\nheap/red-val-0.png,red;round\n")
    for data, words in (
        ("photos.zip", "in a folder"),
        ("several.csv", "one label"),
        ("", "inside"),
    ):
        with pytest.raises(InputError, match=words):
            review(tmp_path / data)
    with pytest.raises(InputError, match="does not exist yet"):
        review()
    assert not table.exists()
    shutil.copy(tmp_path / "several.csv", table)
    with pytest.raises(InputError, match="line 2"):
        api.review(heap, table, port=0, config=Config())
