"""No command writes over its own input, or over a user's files that have our names."""

import json
import shutil

import pytest

from estimator_cls import api
from estimator_cls.__main__ import main
from estimator_cls.config import Config
from estimator_cls.errors import InputError
from estimator_cls.training import pipeline

TINY = ["--network=small_cnn", "--image_size=16", "--max_steps=1"]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def home(image_folder, trained_run, tmp_path, monkeypatch):
    """A run, class folders, and a manifest whose images have the suffixes of our outputs."""
    monkeypatch.setattr("estimator_cls.api.arguments.start_tensorflow", lambda config: None)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained_run, "run")
    shutil.copytree(image_folder, "photos")
    rows = [f"{file},{file.parent.name}" for file in sorted(tmp_path.glob("photos/train/*/*"))]
    for suffix in ("png", "html", "json", "csv", "onnx"):
        shutil.copy("photos/test/red/0.png", f"listed.{suffix}")
        rows.append(f"listed.{suffix},red")
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]))
    (tmp_path / "settings.json").write_text("{}")
    (tmp_path / "link.json").symlink_to("labels.csv")
    return tmp_path


@pytest.mark.parametrize(
    "line",
    [
        "validate --model=run --data=labels.csv --json=labels.csv",
        "validate --model=run --data=link.json --junit=labels.csv",
        "validate --model=run --data=labels.csv --json=listed.json",
        "validate --model=run --json=run/summary.json",
        "validate --model=run --json={export}/assets.extra/manifest.json",
        "validate --model=run --data=photos --push_to=photos/train/serving",
        "evaluate --model=run --data=labels.csv --json=listed.png",
        "evaluate --model=run --json=run/config.yaml",
        "evaluate --model={export} --json=run/model_files/examples.json",
        "evaluate --model=run --config=settings.json --json=settings.json",
        "evaluate --model=run --data=photos --tensorboard=photos/test/curves",
        "compare run run --data=labels.csv --output=listed.html",
        "compare run run --json=run/summary.json",
        "predict --model=run --data=labels.csv --output=labels.csv",
        "predict --model=run --data=labels.csv --output=listed.csv",
        "predict --model=run --data=photos --output=run/skipped.csv",
        "predict --model=run --data=photos --output=photos/new/rows.csv",
        "preview --data=labels.csv --output=listed.png",
        "preview --data=photos/train --set=data.eval_path=photos/val --output=photos/val/red/0.png",
        "audit --data=labels.csv --output=labels.csv",
        "audit --data=labels.csv --output=a.html --output=listed.json",
        "audit --data=photos --model=run --output=run/summary.json",
        "report --model=run --data=labels.csv --output=listed.html",
        "export --model_dir=run --data=labels.csv --output=listed.onnx",
        "export --model_dir=run --output=run/model_files",
        "shrink --model=run --max_size_mb=1 --data=labels.csv --output=listed.onnx",
        "shrink --model=run --max_size_mb=1 --unlabelled=photos --output=photos/small.onnx",
        "explain --model=run --data=photos --output=photos/maps",
        "explain --model=run --data=photos --output=run/checkpoints",
        "records --data=photos --output=photos/records",
        "train --data=photos --model_dir=photos/train/run",
        "train --data=photos/train --eval_data=photos/val --model_dir=photos/val/run",
    ],
)
def test_an_output_is_never_an_input(home, line, capsys):
    before, (export,) = contents(home), sorted(home.glob("run/export/best/*"))[-1:]
    assert main(line.format(export=export).split()) == 2
    assert "Write it somewhere else" in capsys.readouterr().err
    assert contents(home) == before


def test_the_rule_holds_in_python_and_between_two_outputs(home):
    before = contents(home)
    with pytest.raises(InputError, match="inside the data"):
        api.predict("run", ["listed.csv"], "listed.csv", config=Config())
    with pytest.raises(InputError, match="inside the data"):
        api.export("run", "listed.onnx", settings={"data.path": "labels.csv"}, config=Config())
    assert main(["validate", "--model=run", "--json=x", "--junit=./x"]) == 2
    assert contents(home) == before


NAMES = [
    *("config.yaml", "labels.txt", "summary.json", "metrics.jsonl", "output.log", "skipped.csv"),
    *("report.html", "compare.html", "answers.npz", "tensorboard/a", "model_files/packages.txt"),
    *("checkpoints/5/state.json", "export/best/1/a"),
]


@pytest.mark.parametrize("names", [*([name] for name in NAMES), NAMES], ids=[*NAMES, "all"])
def test_training_leaves_a_users_files_with_our_names(image_folder, tmp_path, names, capsys):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"format_version": 1, "examples": 3}))
    before = contents(tmp_path)
    assert main(["train", f"--data={image_folder}", f"--model_dir={tmp_path}", *TINY]) == 2
    assert "is not a run folder" in capsys.readouterr().err and contents(tmp_path) == before


@pytest.mark.slow
def test_training_shares_a_folder_with_other_files_and_with_its_own_refusal(home):
    for name in ("mine/docs/.partial-draft.txt", "mine/.partial-notes", "mine/docs/report.html"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("mine")
    (home / "photos/train/red/empty.png").touch()
    before, line = contents(home / "mine"), ["train", "--data=photos", "--model_dir=mine", *TINY]
    assert main([*line, "--strict"]) == 2 and (home / "mine/skipped.csv").exists()
    assert main([*line, "--set=export.exporters=best"]) == 0
    assert before.items() < contents(home / "mine").items()


@pytest.mark.parametrize("name", ["index.html", "heat_maps.jsonl", "0.png.png"])
def test_other_folder_outputs_leave_them_too(home, name):
    (mine := home / "mine").mkdir()
    (mine / name).write_text("{}")
    flags = ["--data=photos/test/red/0.png", "--output=mine"]
    assert main(["explain", "--model=run", *flags]) == 2
    assert main(["records", "--data=photos", "--output=mine"]) == 2
    assert contents(mine) == {mine / name: b"{}"}


def test_the_folder_is_locked_before_it_is_looked_at(image_folder, tmp_path, monkeypatch):
    def second_trainer(*_):
        monkeypatch.undo()
        api.train(image_folder, tmp_path / "runs/one", config=Config())

    monkeypatch.setattr(pipeline.resume, "check_ours", second_trainer)
    with pytest.raises(InputError, match="Another process is training"):
        api.train(image_folder, tmp_path / "runs/one", config=Config())
    assert not contents(tmp_path)
