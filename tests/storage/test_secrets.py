"""No password or signature in a URL is printed or saved."""

import json
import shutil
from pathlib import Path

import pytest

from estimator_cls import api
from estimator_cls.__main__ import main
from estimator_cls.config import Config
from estimator_cls.errors import InputError
from estimator_cls.support.urls import as_url, with_urls, without_secrets

SIGNED = "https://127.0.0.1:1/x/{}?X-Amz-Credential=hunter2/2026&X-Amz-Signature=hunter2"
SECRET_URLS = [
    "s3://key:hunter2/hunter2@bucket/run",
    "s3://key:12/hunter2@bucket/run",
    "s3://key:hunter2?/hunter2@bucket/../run",
    "https://me:hunter2/hunter2@127.0.0.1:1/a.png",
    "https://me:hunter2@127.0.0.1:1/a.png?by=a@b&sig=hunter2",
    "https://hunter2@127.0.0.1:1/a.png",
    "https://127.0.0.1:1/a.png?hunter2",
    "https://127.0.0.1:1/get/?token=hunter2",
    "https://127.0.0.1:1/files/?d=a.png&token=hunter2",
    "az://container/a.png?sv=1&sig=hunter2",
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("url", SECRET_URLS)
def test_a_secret_is_refused_in_a_path_and_hidden_in_a_message(url):
    with pytest.raises(InputError, match="password or a signature") as raised:
        api.describe(url)
    assert "hunter2" not in str(raised.value) + with_urls(f"Cannot use '{url}'.")
    assert without_secrets(hidden := without_secrets(url)) == hidden and "hunter2" not in hidden


@pytest.mark.parametrize(
    "url",
    [
        "abfs://container@account.dfs.core.windows.net/photos",
        "http://127.0.0.1:8080/logo@2x.png",
        "s3://bucket/12:30/a@b.png",
        "s3://bucket/train-?.tfrecord",
        "file:///a:b/c@d",
    ],
)
def test_a_url_without_a_secret_stays_as_it_is(url):
    assert as_url(url) == with_urls(url) == url


@pytest.mark.parametrize(
    "text",
    [
        "path,label\n{0},red\n{1},blue",
        "{0},red\n{1},blue",
        "{0},{1},red\n{1},{0},blue",
        "path,source\nred/0.png,{0}\nblue/0.png,{1}",
        "path,label,split\n{0},red,{1}",
        "path,label\n{0},red\n{0},blue",
        '[{{"image": "{0}", "label": ["{1}"]}}]',
    ],
)
def test_no_message_about_a_table_has_its_signatures(text, capsys):
    Path("t.csv").write_text(text.format(SIGNED.format("my a.png"), SIGNED.format("b.png")))
    with pytest.raises(InputError) as raised:
        api.train("t.csv", "run", config=Config())
    saved = "".join(file.read_text() for file in Path("run").glob("*.csv"))
    assert "hunter2" not in str(raised.value) + saved + capsys.readouterr().err


def test_urls_that_differ_only_in_their_queries_stay_apart():
    assert len({without_secrets(f"https://127.0.0.1:1/get?id={number}") for number in (1, 2)}) == 2


def test_a_table_of_signed_urls_trains_from_its_copies_and_leaks_nothing(image_folder, capsys):
    shutil.copytree(image_folder / "train", "copies")
    names = [*(str(file.relative_to("copies")) for file in Path("copies").glob("*/*")), "red/x.png"]
    rows = [f"{SIGNED.format(name)},{name.partition('/')[0]}" for name in names]
    Path("t.csv").write_text("\n".join(["path,label", *rows]))
    settings = {"model.network": "small_cnn", "model.image_size": 16, "train.max_steps": 2}
    settings["export.exporters"] = "best"
    trained = api.train("t.csv", "run", config=Config(), settings=settings)
    assert sum(trained.summary["examples"].values()) == 36
    api.predict("run", "t.csv", output="run/rows.jsonl", config=Config())
    last = json.loads(Path("run/rows.jsonl").read_text().splitlines()[-1])
    assert "red/x.png" in last["id"] and "red/x.png" in Path("run/skipped.csv").read_text()
    assert main(["describe", "--data=t.csv"]) == 0
    assert "hunter2" not in "".join(capsys.readouterr())
    files = (path for path in Path("run").rglob("*") if path.is_file())
    assert [file for file in files if b"hunter2" in file.read_bytes()] == []
