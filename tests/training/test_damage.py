"""A damaged cache changes no result, and a damaged run file is made again or named."""

import gzip
import json
import shutil

import numpy as np
import pytest

from estimator_cls import api
from estimator_cls.__main__ import main
from estimator_cls.analysis.report import quick_report
from estimator_cls.config import Config, DataConfig
from estimator_cls.data import load_data, read_encoded
from estimator_cls.data.demo import write_digits
from estimator_cls.data.images import probe
from estimator_cls.errors import InputError, RunError
from estimator_cls.features.copies import Fingerprints
from estimator_cls.features.shards import FeatureStore
from estimator_cls.runs.folder import RunFolder
from estimator_cls.training import claiming, completion
from tests.data.kinds import GRAPH_KINDS


def zeroed(file):
    content = file.read_bytes()
    at, length = len(content) // 2, min(max(len(content) // 4, 1), 4096)
    file.write_bytes(content[:at] + bytes(length) + content[at + length :])


def truncated(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def deleted(file):
    shutil.rmtree(file) if file.is_dir() else file.unlink()


HARMS = [zeroed, truncated, deleted]


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        ("zip", "scans/*"),
        ("zip", "built/*"),
        ("zip", "archives/*/skipped.json"),
        ("zip", "archives/*/files/train/red/0.png"),
        ("zip", "fingerprints/*/*"),
        ("records", "records/*"),
        ("records", "inflated/*/records"),
        ("demo", "demo/*/digits/val/3/*"),
    ],
)
def test_the_cache_of_the_data(image_folder, tmp_path, kind, pattern, harm):
    cache, path = tmp_path / "cache", tmp_path / "records"
    if kind == "zip":
        path = shutil.make_archive(tmp_path / "a", "zip", image_folder)
    elif kind == "records":
        assert main(["records", f"--data={image_folder}", f"--output={path}"]) == 0
        for shard in path.glob("*.tfrecord"):
            shard.write_bytes(gzip.compress(shard.read_bytes()))

    def result():
        data = DataConfig(path=write_digits(cache) / "val" if kind == "demo" else path)
        index = load_data(data, cache_dir=cache)
        examples, config = index.select("all"), Config(data=data, project={"cache_dir": cache})
        prints = Fingerprints(config).rows(examples)[np.arange(len(examples))]
        return index, list(map(read_encoded, examples)), prints.tolist()

    clean = result()
    harm(min(cache.glob(f"*/{pattern}")))
    assert result() == clean


def test_a_shard_with_any_byte_changed_gives_no_wrong_row(tmp_path):
    values, digests = np.arange(1, 7, dtype=np.float32).reshape(3, 2), ["a", "b", "c"]
    with FeatureStore(tmp_path, (2,)).adding(3) as add:
        add(digests, values)
    (shard,) = tmp_path.iterdir()
    sound = shard.read_bytes()
    for at in range(len(sound)):
        shard.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        store = FeatureStore(tmp_path, (2,))
        for digest, value in zip(digests, values, strict=True):
            assert digest not in store or (store.rows([digest])[np.arange(1)] == value).all()


@pytest.mark.slow
def test_damaged_features_and_an_image_that_changes_leave_no_trace(
    fit, weights, image_folder, tmp_path, monkeypatch
):
    data, options = shutil.copytree(image_folder, tmp_path / "data"), {"max_steps": 3}
    options |= {"data": data, "trainable": "head"}
    file, load = data / "train/red/0.png", claiming.load_index
    original = file.read_bytes()

    def changing(*arguments):
        index = load(*arguments)
        shutil.copy(data / "train/blue/0.png", file)
        return index

    with (
        monkeypatch.context() as patch,
        pytest.raises(RunError, match=r"red/0\.png.*changed after"),
    ):
        patch.setattr(claiming, "load_index", changing)
        fit("changed", **options)
    file.write_bytes(original)
    clean = weights(fit("clean", settings={"project.cache_dir": tmp_path / "c"}, **options))
    np.testing.assert_equal(weights(fit("after", **options)), clean)
    for at, shard in enumerate(sorted(tmp_path.glob("cache/*/features/*/*"))):
        HARMS[at % 3](shard)
    np.testing.assert_equal(weights(fit("damaged", **options)), clean)


def test_a_scan_that_runs_out_of_memory_is_not_remembered(image_folder, tmp_path, monkeypatch):
    def failing(error):
        def decode(*_):
            raise error

        monkeypatch.setattr(probe, "_decode", decode)
        load_data(DataConfig(path=image_folder), cache_dir=tmp_path)

    with pytest.raises(RunError, match=r"Out of memory while checking .*\.png"):
        failing(MemoryError())
    with pytest.raises(InputError, match="no usable"):
        failing(OSError("could not create decoder object"))  # As libwebp says it.
    monkeypatch.undo()
    assert not load_data(DataConfig(path=image_folder), cache_dir=tmp_path).skipped


@pytest.mark.parametrize("trainable", ["head", "all"])
def test_an_image_that_only_tensorflow_refuses_is_named(
    train, image_folder, tmp_path, monkeypatch, trainable
):
    monkeypatch.setattr(probe, "_decode", lambda image, raw: image.size)
    data = shutil.copytree(image_folder, tmp_path / "data")
    (data / "train/red/cut.jpg").write_bytes(GRAPH_KINDS["jpeg"][:-30])
    with pytest.raises(RunError, match=r"cannot decode train/red/cut\.jpg"):
        train(data=data, trainable=trainable, max_steps=4, batch_size=12)


# Each of these is noticed when it alone is damaged, and each group is made again in one start.
SIDE_FILES = [
    *("labels.txt", "report.html", "answers.npz", "skipped.csv"),
    *(f"model_files/{name}" for name in ("split.json", "trained_on.json", "packages.txt")),
]
EXPORT_FILES = [
    "export/best/*/saved_model.pb",
    "export/best/*/variables/variables.data*",
    "export/final/*/assets.extra/manifest.json",
]
REBUILT = {
    "side files": SIDE_FILES,
    "exports": EXPORT_FILES,
    # Damage to one of these changes how the rest of the run is read, so each has its own start.
    "summary": ["summary.json"],
    "checksums": ["model_files/checksums.json"],
    "state": ["checkpoints/60/state.json"],
    "weights": ["checkpoints/60/model.ckpt.data*"],
}
NAMED = ["config.yaml", "model_files/examples.json", "metrics.jsonl"]
QUICK_CASES = [("side files", zeroed), ("exports", truncated), ("state", deleted)]
CASES = [
    pytest.param(
        patterns,
        harm,
        id=f"{group}-{harm.__name__}",
        marks=[] if (group, harm) in QUICK_CASES else [pytest.mark.slow],
    )
    for group, patterns in REBUILT.items()
    for harm in HARMS
]


def again(run):
    return api.train(None, run, config=Config()).summary


def essence(run):
    folder = RunFolder(run)
    summary, best = folder.read_summary(), folder.newest_export()
    files = (folder.labels_file, folder.skipped_file, folder.split_file, folder.trained_on_file)
    return (
        [summary["steps"], summary["test"], summary["best"]["step"], summary["final"]["step"]],
        [file.read_bytes() for file in (*files, best / "assets.extra/labels.txt")],
        completion.missing_or_damaged_files(folder, folder.read_config()),
    )


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("pattern", [*SIDE_FILES, *EXPORT_FILES])
def test_damage_to_one_run_file_is_noticed(trained_run, tmp_path, pattern, harm):
    folder = RunFolder(shutil.copytree(trained_run, tmp_path / "run"))
    file, config = max(folder.path.glob(pattern)), folder.read_config()
    assert not completion.missing_or_damaged_files(folder, config)
    harm(file)
    assert file in completion.missing_or_damaged_files(folder, config)


@pytest.mark.parametrize(
    ("patterns", "harm"),
    [*CASES, pytest.param(["export/best"], deleted, id="all versions", marks=pytest.mark.slow)],
)
def test_run_files_are_made_again(trained_run, tmp_path, patterns, harm):
    run = shutil.copytree(trained_run, tmp_path / "run")
    for file in [max(run.glob(pattern)) for pattern in patterns]:
        harm(file)
    again(run)
    assert essence(run) == essence(trained_run)
    if patterns[0].startswith("export"):
        assert api.evaluate(run, config=Config()).accuracy == again(run)["test"]["accuracy"]


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", NAMED)
def test_a_run_file_that_cannot_be_made_again_is_named(trained_run, tmp_path, name, harm, capsys):
    harm((run := shutil.copytree(trained_run, tmp_path / "run")) / name)
    status = main(["train", f"--model_dir={run}"])
    assert status in (0, 2) and str(run / name) in capsys.readouterr().err
    assert (status == 0) == (name == "metrics.jsonl" or (name, harm) == (NAMED[1], deleted))


def test_a_whole_run_is_left_alone_and_one_without_a_record_is_still_checked(trained_run, tmp_path):
    folder = RunFolder(run := shutil.copytree(trained_run, tmp_path / "run"))
    folder.checksums_file.unlink()
    folder.split_file.unlink()  # As version 1 left it.
    before = folder.log_file.read_bytes()
    summary = again(run)
    assert folder.log_file.read_bytes() == before
    folder.summary_file.write_text(json.dumps({k: v for k, v in summary.items() if k != "steps"}))
    folder.labels_file.write_bytes(b"\xff\xfe")
    assert again(run)["steps"] == 60 and folder.read_labels() == ("blue", "green", "red")


@pytest.mark.slow
def test_a_kill_before_the_report_is_made_good(train, tmp_path, monkeypatch):
    def killed(*_):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(quick_report, "finish_run", killed)
        train(trainable="head", max_steps=2)
    run = RunFolder(tmp_path / "run")
    best = run.newest_export()
    assert run.read_summary()["status"] == "finished" and not run.report_file.exists()
    train(trainable="head", max_steps=2)
    assert run.report_file.exists() and run.newest_export() == best
