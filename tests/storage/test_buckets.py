"""Data, runs, models and outputs in a bucket."""

import inspect
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from estimator_cls import SessionRunHook, api
from estimator_cls.__main__ import main
from estimator_cls.config import Config, load_config, save_config
from estimator_cls.errors import InputError, RunError
from estimator_cls.serving import Client
from estimator_cls.serving.server import ServerOptions
from estimator_cls.support import cache

TINY = {"model.network": "small_cnn", "model.image_size": 16, "export.exporters": "best"}
TINY |= {"train.batch_size": 12, "train.max_steps": 40, "train.eval_every_steps": 40}
TINY |= {"train.save_checkpoints_steps": 10, "train.keep_checkpoint_max": 2}


@pytest.fixture(autouse=True)
def _tensorflow_is_running(monkeypatch):
    for module in (api.arguments, inspect.getmodule(api.serve)):
        monkeypatch.setattr(module, "start_tensorflow", lambda config: None)


@pytest.fixture
def photos(s3, image_folder):
    s3.files.put(f"{image_folder}/", url := f"{s3.url}/photos", recursive=True)
    return url


@pytest.mark.slow
def test_a_killed_run_resumes_on_an_empty_disk_and_is_pushed_and_served(
    s3, photos, image_folder, tmp_path, weights, capsys, monkeypatch
):
    run, served = f"{s3.url}/runs/one", f"{s3.url}/served"
    flags = [f"--data={photos}", f"--model_dir={run}", *(f"--set={k}={v}" for k, v in TINY.items())]
    trainer = subprocess.Popen([sys.executable, "-m", "estimator_cls.train", *flags])

    def kill(method, path):  # In the middle of an upload.
        if method == "PUT" and path.endswith("checkpoints/30/state.json"):
            trainer.kill()
            return 500
        return None

    s3.interfere = kill
    assert trainer.wait() == -signal.SIGKILL
    assert "checkpoints/30/model.ckpt.index" in s3.keys(run)
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr("estimator_cls.storage.claim._SILENT_SECONDS", 0)
    s3.reset()
    assert main(["train", *flags]) == 0
    printed = capsys.readouterr()
    assert f"Resuming {run} from step 20" in printed.err and f"--model {run}\n" in printed.out
    assert str(tmp_path) not in printed.out and os.listdir(tmp_path) == ["cache"]

    s3.files.get(run, str(copy := tmp_path / "copy"), recursive=True)
    unbroken = api.train(image_folder, tmp_path / "local", config=Config(), settings=TINY)
    for name, value in weights(unbroken.model_dir).items():
        np.testing.assert_allclose(weights(copy)[name], value, atol=1e-4)
    assert sorted(step.name for step in copy.glob("checkpoints/[0-9]*")) == ["30", "40"]
    assert f"path: {photos}\n" in (copy / "config.yaml").read_text()
    assert not any(
        s3.secret.encode() in file.read_bytes() for file in copy.rglob("*.*") if file.is_file()
    )

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    s3.reset()
    gate = [f"--model={run}", f"--baseline={served}", f"--push_to={served}", "--min_images=9"]
    assert main(["validate", *gate, f"--json={s3.url}/gate.json"]) == 0
    first = json.loads(s3.files.cat(f"{s3.url}/gate.json"))["pushed_to"]
    assert first.startswith(f"{served}/") and not any("checkpoints" in p for p in s3.fetched())
    placed = [p for m, p in s3.requests if m == "PUT" and f"s3:/{p}".startswith(first)]
    assert placed[-1].endswith("/saved_model.pb") and len(placed) > 3

    options = ServerOptions(grpc_port=None, rest_port=0, poll_seconds=0)
    with api.serve(served, options) as server, Client(server.rest_url) as client:
        s3.files.pipe(f"{served}/9999999999/variables/variables.index", b"still being copied")
        s3.interfere = lambda method, path: 500
        server.poll()
        s3.reset()
        server.poll()
        assert client.status() == {int(first.rpartition("/")[2]): "AVAILABLE"}
        second = api.validate(run, push_to=served, config=Config()).pushed_to
        server.poll()
        assert client.metadata().version == int(second.name)
        assert client.predict(image_folder / "test/red/0.png")[0]["class_names"] == "red"
    assert api.evaluate(run, config=Config()).accuracy == unbroken.summary["test"]["accuracy"]
    written = api.export(run, format="tflite", config=Config()).path
    assert str(written) == f"{run}/export/step-40.tflite"
    assert api.load(written).predict(f"{photos}/test/blue/0.png")[0].class_name == "blue"


@pytest.mark.slow
def test_failed_and_slow_requests_lose_nothing(s3, photos, tmp_path, monkeypatch):
    run, count = f"{s3.url}/run", itertools.count()
    failed = set()

    def flaky(method, path):
        if (number := next(count)) % 23 == 0:
            time.sleep(0.2)
        if number % 5 == 0 and (method, path) not in failed:
            failed.add((method, path))
            return 500
        return None

    class Outage(SessionRunHook):
        def after_run(self, run_context, run_values):
            if run_context.step in (15, 25):  # First the credentials expire, then the store fails.
                status = 403 if run_context.step == 15 else 500
                s3.interfere = lambda method, path: status

    s3.interfere = flaky
    with pytest.raises(RunError, match="the cache keeps what was made") as raised:
        api.train(photos, run, config=Config(), settings=TINY, hooks=[Outage()])
    assert s3.secret not in str(raised.value)
    s3.reset()
    assert json.loads(s3.files.cat(f"{run}/summary.json"))["status"] == "running"
    assert main(["clear_cache"]) == 0

    s3.interfere = flaky
    monkeypatch.setattr("estimator_cls.training.fitting.fit_model", None)
    result = api.train(photos, run, config=Config(), settings=TINY)
    s3.reset()
    local = {
        str(p.relative_to(result.model_dir)) for p in result.model_dir.rglob("*") if p.is_file()
    }
    assert (
        s3.keys(run) == {*local, "trainer.txt"}
        and {"report.html", "checkpoints/40/state.json"} < local
    )
    summary = json.loads(s3.files.cat(f"{run}/summary.json"))
    assert summary["status"] == "finished"
    assert summary["best"]["export"] == f"{run}/export/best/{result.best_export.name}"

    before = s3.contents(run)
    s3.reset()
    with pytest.raises(InputError, match="holds another run"):
        api.train(photos, run, config=Config(), settings=TINY | {"train.seed": 7})
    with pytest.raises(InputError, match="images differ"):
        api.train(
            photos, run, config=Config(), settings=TINY | {"data.eval_path": f"{photos}/test"}
        )
    with pytest.raises(InputError, match="belongs to the run's training"):
        api.export(run, f"{run}/export/best", config=Config())
    api.train(photos, run, config=Config(), settings=TINY)
    assert not s3.writes() and s3.contents(run) == before


@pytest.mark.parametrize(
    "key",
    [
        "checkpoints/500/model.pt",
        "export/best/2024/weights.bin",
        "export/best/2024/saved_model.pb",
        "model_files/uploads.json",
        "trainer.txt",
    ],
)
def test_training_refuses_another_tools_folder_until_its_files_are_moved(s3, image_folder, key):
    s3.files.pipe(f"{(run := f'{s3.url}/proj')}/{key}", b"theirs")
    s3.reset()
    with pytest.raises(InputError, match="training would write there"):
        api.train(image_folder, run, config=Config(), settings=TINY)
    assert not s3.writes() and s3.contents(run) == {key: b"theirs"}
    s3.files.rm(f"{run}/{key}")
    with pytest.raises(InputError, match="nothing does not exist"):
        api.train("nothing", run, config=Config(), settings=TINY)


def test_a_run_with_bad_data_writes_nothing_and_lists_the_files_here(s3, image_folder, capsys):
    shutil.copytree(image_folder, "data")
    Path("data/train/red/0.png").write_bytes(b"damaged")
    assert main(["train", "--data=data", f"--model_dir={s3.url}/run", "--strict"]) == 2
    listed = re.search(r"All are listed in (.*)\.", capsys.readouterr().err)[1]
    assert "train/red/0.png" in Path(listed).read_text() and not s3.keys(s3.url)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_training_is_given_copies_of_the_models_that_its_settings_name(
    s3, trained_run, tmp_path, monkeypatch, is_resumed
):
    s3.files.pipe(f"{s3.url}/weights.h5", b"weights")
    s3.files.put(f"{trained_run}/config.yaml", f"{s3.url}/teacher/config.yaml")
    urls = {"model.weights": f"{s3.url}/weights.h5", "train.teacher": f"{s3.url}/teacher"}
    run = tmp_path / "run"
    if is_resumed:
        shutil.copytree(trained_run, run)
        save_config(load_config(run / "config.yaml", overrides=urls), run / "config.yaml")
    given = []
    monkeypatch.setattr(
        "estimator_cls.training.pipeline.train_run",
        lambda config, *others: given.append(config) or (run, {}),
    )
    api.train(None, run, config=Config(), settings={} if is_resumed else urls)
    (config,) = given
    assert config.model.weights.read_bytes() == b"weights"
    assert (config.train.teacher / "config.yaml").is_file()
    save_config(config, "saved.yaml")
    assert all(f": {url}\n" in Path("saved.yaml").read_text() for url in urls.values())


def test_an_audit_takes_weights_from_a_bucket(s3, image_folder, tiny_dinov2):
    s3.files.put(f"{tiny_dinov2}/", f"{s3.url}/weights", recursive=True)
    settings = {"model.weights": f"{s3.url}/weights", "model.image_size": 28}
    found = api.audit(image_folder, config=Config(), settings=settings)
    assert found.counts["Images"] == 54
    assert any(path.endswith(".safetensors") for path in s3.fetched())


def test_a_push_that_fails_leaves_no_version(s3, trained_run):
    def refuse(method, path):
        return (
            500 if method == "PUT" and "uploading" not in path and "saved_model" in path else None
        )

    s3.interfere = refuse
    with pytest.raises(RunError, match="Cannot write s3://"):
        api.validate(trained_run, push_to=f"{s3.url}/served", config=Config())
    assert not s3.keys(s3.url)


def test_only_what_has_changed_is_fetched(s3, photos, image_folder):
    s3.files.pipe(f"{photos}/train/", b"")  # As a console marks a folder.
    assert api.describe(photos).classes == api.describe(image_folder).classes
    s3.files.rm(f"{photos}/test/red", recursive=True)
    s3.files.pipe(f"{photos}/val/red/0.png", (image_folder / "test/red/0.png").read_bytes())
    next(cache.default_cache_dir().rglob("photos/train/blue/0.png")).write_bytes(b"damaged")
    s3.reset()
    found = api.describe(photos, check_all=True)
    assert found.classes["red"] == {"train": 12, "val": 3, "test": 0} and not found.left_out
    assert sorted(p.split("photos/")[1] for p in s3.fetched()) == [
        "train/blue/0.png",
        "val/red/0.png",
    ]


@pytest.mark.parametrize(
    "table, start",
    [
        ("photos/a.csv", "val/"),
        ("photos/lists/a.csv", "val/"),
        ("a.csv", "URL/val/"),
        ("", "URL/val/"),
    ],
)
def test_a_table_fetches_just_the_images_that_it_names(s3, photos, tmp_path, table, start):
    rows = [f"{start}{name}/{n}.png,{name}" for name in ("red", "blue") for n in (0, 2)]
    text = "\n".join(["path,label", *rows]).replace("URL", photos)
    (tmp_path / "local.csv").write_text(text)
    s3.files.pipe(f"{s3.url}/{table or 'unused'}", text.encode())
    s3.reset()
    found = api.describe(f"{s3.url}/{table}" if table else "local.csv")
    assert found.classes == {"blue": {"train": 2}, "red": {"train": 2}}
    assert sum(path.endswith(".png") for path in s3.fetched()) == 4


def test_outputs_go_to_a_bucket_and_never_over_an_input(s3, photos, trained_run, capsys):
    assert main(["records", f"--data={photos}", f"--output={s3.url}/shards"]) == 0
    assert api.describe(f"{s3.url}/shards/train*").splits == {"train": 36}
    flags = [f"--model={trained_run}", f"--data={photos}/val"]
    assert main(["predict", *flags, f"--output={s3.url}/rows.csv"]) == 0
    assert len(s3.files.cat(f"{s3.url}/rows.csv").splitlines()) == 10
    s3.files.pipe(f"{s3.url}/mine/labels.txt", b"mine")
    before = s3.keys(s3.url)
    for line, words in {
        f"predict {' '.join(flags)} --output={photos}/val/rows.csv": "Write it somewhere else",
        f"train --data={photos} --model_dir={photos}/run": "Write it somewhere else",
        f"train --data={photos} --model_dir={s3.url}/mine": "is not a run folder",
        f"records --data={photos} --output={s3.url}/mine": "is in use",
        f"sample_photos --output={photos}": "is in use",
        f"describe --data={s3.url}/nothing": f"{s3.url}/nothing does not exist",
        f"predict --model={s3.url}/nothing --data={photos}": f"{s3.url}/nothing does not exist",
    }.items():
        assert main(line.split()) == 2 and words in capsys.readouterr().err
    assert s3.keys(s3.url) == before


@pytest.mark.parametrize(
    "url, words",
    [
        ("az://bucket/run", r"pip install 'estimator-cls\[azure\]'"),
        ("s4://bucket/run", "no kind of store called s4"),
        ("s3://me:hunter2@bucket/run", "has a password"),
        ("s3://bucket/run?signature=hunter2", "or a signature"),
        ("s3://bucket/../run", "without `..`"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_and_makes_no_folder(s3, image_folder, url, words):
    for arguments in ((url, "run"), (image_folder, url)):
        with pytest.raises(InputError, match=words) as raised:
            api.train(*arguments, config=Config())
        assert "hunter2" not in str(raised.value) and set(os.listdir()) <= {"cache"}


def test_wrong_credentials_are_named_and_not_shown(s3):
    s3.interfere = lambda method, path: 403
    with pytest.raises(InputError, match="Check the credentials") as raised:
        api.describe(f"{s3.url}/photos")
    assert s3.secret not in str(raised.value)


def test_a_store_with_real_folders_works_too(s3, image_folder, trained_run, tmp_path):
    assert api.describe(f"file://{image_folder}").splits == {"train": 36, "val": 9, "test": 9}
    pushed = api.validate(f"file://{trained_run}", push_to=f"file://{tmp_path}/a/b").pushed_to
    assert (tmp_path / "a/b" / pushed.name / "saved_model.pb").is_file()
