import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from estimator_cls import __main__ as commands
from estimator_cls import train as train_command
from estimator_cls.predictors.graph_model import GraphModel
from estimator_cls.runs.model_paths import find_export

TRAIN = [sys.executable, "-m", "estimator_cls.train"]
SMALL = ["--network", "small_cnn", "--image_size", "16", "--batch_size", "12"]


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture
def copied_run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "copy")


@pytest.mark.readme
def test_the_demo_from_a_folder_with_its_own_config_module(tmp_path):
    (tmp_path / "config.py").write_text("raise SystemExit('the user config.py was imported')")
    done = subprocess.run([*TRAIN, "--gpu", "0"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.startswith("This is the demo")
    starts = (
        "This",
        "Checking",
        "Layout",
        "Warning: No GPU",
        "Data",
        "The",
        "  ",
        "Training",
        "Step",
        "tune",
    )
    noise = [
        line
        for line in done.stderr.splitlines()
        if not line.startswith((*starts, "Exported", "Finished"))
    ]
    assert not noise

    summary = json.loads((tmp_path / "runs/demo/summary.json").read_text())
    assert summary["test"]["accuracy"] >= 0.95
    assert f"accuracy {summary['test']['accuracy']:.4f}" in done.stdout
    assert "runs/demo/export/best/" in done.stdout
    assert "estimator-cls serve --model runs/demo" in done.stdout


FIRST_IMPORT = """
import os, sys, traceback

class Watch:
    def find_spec(self, name, *_):
        if name in ("tensorflow", "keras"):
            print(*(frame.name for frame in traceback.extract_stack()), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Watch())
from estimator_cls.__main__ import main
main(sys.argv[1:])
"""


@pytest.mark.parametrize(
    "line",
    [
        "train --data={data} --model_dir=run",
        "validate --model={run} --data={data}",
        "evaluate --model={run}",
        "compare {run} {run}",
        "predict --model={run} --data={data}",
        "export --model_dir={run} --output=m.onnx",
        "report --model={run} --output=r.html",
        "audit --data={data}",
        "explain --model={run} --data={data}",
        "preview --data={data}",
    ],
    ids=lambda line: line.split()[0],
)
def test_tensorflow_is_not_loaded_before_its_devices_and_kernels_are_chosen(
    line, trained_run, image_folder, tmp_path
):
    arguments = [word.format(run=trained_run, data=image_folder) for word in line.split()]
    command = [sys.executable, "-c", FIRST_IMPORT, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert "start_tensorflow" in done.stdout, done.stdout + done.stderr


HELP_AND_TYPOS = """
import contextlib, io, json, sys
from estimator_cls.__main__ import _COMMANDS, main

outcomes = {}
for command in _COMMANDS:
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        statuses = [main([command, flag]) for flag in ("--help", "--modle_dir=x")]
    outcomes[command] = statuses, "tensorflow" in sys.modules, out.getvalue(), err.getvalue()
print(json.dumps(outcomes))
"""


def test_help_and_typos_do_not_load_tensorflow():
    outcomes = json.loads(subprocess.check_output([sys.executable, "-c", HELP_AND_TYPOS]))
    assert list(outcomes) == list(commands._COMMANDS)
    for command, (statuses, loaded_tensorflow, out, err) in outcomes.items():
        assert (statuses, loaded_tensorflow) == ([0, 2], False), command
        assert out.startswith(f"usage: estimator-cls {command}")
        assert err.startswith("Error: Unknown flag --modle_dir."), command


@pytest.mark.slow
def test_sigkill_mid_epoch_ends_with_the_same_weights(image_folder, tmp_path, weights):
    def flags(name):
        settings = [
            "model.dropout=0.3",
            "data.augment.crop_probability=1",
            "data.augment.flip_horizontal=0.5",
        ]
        return [
            *("--data", str(image_folder), "--model_dir", str(tmp_path / name), "--gpu", "none"),
            *("--network", "small_cnn", "--image_size", "16", "--batch_size", "5"),
            *("--max_steps", "160", "--eval_every_steps", "160", "--save_checkpoints_steps", "11"),
            *(f"--set={setting}" for setting in settings),
        ]

    with subprocess.Popen([*TRAIN, *flags("killed")], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "killed/checkpoints/checkpoint").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (tmp_path / "killed/export").exists()
    assert train_command.main(flags("killed")) == train_command.main(flags("whole")) == 0
    assert "Resuming" in (tmp_path / "killed/output.log").read_text()
    expected = weights(tmp_path / "whole")
    for name, value in weights(tmp_path / "killed").items():
        np.testing.assert_allclose(value, expected[name], atol=1e-6, rtol=0)


def test_the_run_folder(trained_run):
    names = {"config.yaml", "labels.txt", "output.log", "metrics.jsonl", "skipped.csv"}
    names |= {"summary.json", "model_files", "checkpoints", "tensorboard", "export"}
    names |= {"report.html", "answers.npz"}
    assert {path.name for path in trained_run.iterdir()} == names
    summary = json.loads((trained_run / "summary.json").read_text())
    assert (summary["format_version"], summary["status"], summary["steps"]) == (2, "finished", 60)
    assert summary["examples"] == {"train": 36, "val": 9, "test": 9}
    assert summary["best"]["export"] == str(find_export(trained_run))
    assert summary["best"]["metrics"]["accuracy"] == summary["test"]["accuracy"] == 1
    assert "Step 30 validation" in (trained_run / "output.log").read_text()


def test_the_signatures(trained_run, image_folder):
    export = find_export(trained_run)
    assert (export / "assets.extra/labels.txt").read_text() == "blue\ngreen\nred\n"
    files = np.array(
        [(image_folder / f"test/{n}/1.jpg").read_bytes() for n in ("red", "blue")], object
    )
    with GraphModel(export) as model:
        shapes = {
            name: {
                key: [d.size for d in t.tensor_shape.dim]
                for key, t in {**s.inputs, **s.outputs}.items()
            }
            for name, s in model.signatures.items()
        }
        answer = model.run("serving_default", {"image_bytes": files})
        assert model.run("", {"image_bytes": files[:0]})["probabilities"].shape == (0, 3)
        with pytest.raises(Exception, match="16"):
            model.run("pixels", {"image": np.zeros((1, 20, 20, 3), "float32")})
    outputs = {"probabilities": [-1, 3], "class_ids": [-1], "class_names": [-1]}
    outputs |= {"novelty": [-1], "unknown": [-1]}
    assert shapes == {
        "serving_default": {"image_bytes": [-1], **outputs},
        "pixels": {"image": [-1, 16, 16, 3], **outputs},
        "classify": {"inputs": [-1], "classes": [-1, 3], "scores": [-1, 3]},
        "inspect": {
            "image_bytes": [-1],
            "embedding": [-1, 128],
            "logits": [-1, 3],
            "heat_map": [-1, 4, 4],
            **outputs,
        },
    }
    assert answer["class_names"].tolist() == [b"red", b"blue"]
    assert (answer["class_ids"].dtype, answer["class_ids"].tolist()) == (np.int64, [2, 0])


@pytest.mark.slow
def test_a_finished_run_says_so_and_more_steps_continue_it(copied_run, image_folder, capsys):
    flags = ["--data", str(image_folder), "--model_dir", str(copied_run), *SMALL]
    before = snapshot(copied_run)
    assert train_command.main([*flags, "--max_steps", "60"]) == 0
    output = capsys.readouterr()
    assert "already finished at step 60" in output.err
    assert f"{copied_run}/export/best/" in output.out
    assert train_command.main([*flags, "--batch_size", "4"]) == 0
    assert "not applied: train.batch_size is 12 there and 4 here" in capsys.readouterr().err
    assert snapshot(copied_run) == before

    assert train_command.main([*flags, "--max_steps", "65"]) == 0
    assert json.loads((copied_run / "summary.json").read_text())["final"]["step"] == 65


@pytest.mark.slow
def test_the_saved_config_reproduces_the_run(trained_run, tmp_path, weights):
    flags = ["--config", str(trained_run / "config.yaml"), "--model_dir", str(tmp_path / "again")]
    assert train_command.main(flags) == 0
    np.testing.assert_equal(weights(tmp_path / "again"), weights(trained_run))


def test_another_network_or_other_data_are_refused(copied_run, image_folder, tmp_path, capsys):
    renamed = shutil.copytree(image_folder, tmp_path / "renamed")
    for split in renamed.iterdir():
        (split / "red").rename(split / "rose")
    relabelled = shutil.copytree(image_folder, tmp_path / "relabelled")
    (relabelled / "val/red/0.png").rename(relabelled / "val/blue/9.png")
    doubled = shutil.copytree(image_folder, tmp_path / "doubled")
    shutil.copy(doubled / "val/red/0.png", doubled / "val/red/copy.png")
    before = snapshot(copied_run)
    for flags, message in [
        (["--data", str(doubled)], "1 new ('val/red/copy.png')"),
        (["--data", str(relabelled)], "1 new ('val/blue/9.png'); 1 gone ('val/red/0.png')"),
        (["--image_size", "20"], "16x16 there and 20x20 here"),
        (["--network", "resnet18"], "model.network is small_cnn there and resnet18 here"),
        (["--data", str(renamed)], "only the run has 'red'; only the data has 'rose'"),
    ]:
        assert train_command.main(["--model_dir", str(copied_run), *flags]) == 2
        assert message in capsys.readouterr().err
    assert snapshot(copied_run) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--network", "resnet81"], "Did you mean resnet18?"),
        (["--network", "dinov2_small", "--image_size", "150"], "--image_size 154"),
        (["--batch_size", "two"], "train.batch_size cannot be 'two'"),
        (["--gpu", "first"], "session.gpu cannot be 'first'"),
        (["--set", "train.epoch=1"], "Did you mean train.epochs?"),
        (["--set", "train.monitor=acuracy"], "Did you mean accuracy?"),
        ([*SMALL, "--trainable", "top"], "stage2_1_conv"),
        (["--trainable", "all,stage1"], "cannot be listed with other names"),
        (["--model_name", "vgg_16"], "Use --network."),
        (["--learning_rate", "1"], "Use --set train.learning_rate=VALUE."),
        (["--warm_start", "runs/absent"], "There is no runs/absent to warm-start from"),
        (["--network", "vit_base", "--set", "train.quant=true"], "it is a transformer"),
        (["photos"], "Unexpected argument 'photos'"),
    ],
)
def test_bad_usage(image_folder, tmp_path, capsys, flags, message):
    assert (
        train_command.main(["--data", str(image_folder), "--model_dir", str(tmp_path), *flags]) == 2
    )
    assert message in capsys.readouterr().err


def test_the_users_own_files_are_never_overwritten(image_folder, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("mine")
    for folder, message in [
        (tmp_path, "not a run folder"),
        (image_folder / "runs", "inside the data"),
    ]:
        assert train_command.main(["--data", str(image_folder), "--model_dir", str(folder)]) == 2
        assert message in capsys.readouterr().err
    assert (tmp_path / "config.yaml").read_text() == "mine"
    assert not (image_folder / "runs").exists()


def test_a_new_run_is_not_mixed_with_old_exports(copied_run, capsys):
    shutil.rmtree(copied_run / "checkpoints")
    assert train_command.main(["--model_dir", str(copied_run)]) == 2
    assert "exports but no checkpoints" in capsys.readouterr().err


def test_divergence_is_status_1_and_spoils_nothing(copied_run, capsys):
    exports = snapshot(copied_run / "export")
    flags = [
        "--model_dir",
        str(copied_run),
        "--max_steps",
        "90",
        "--set",
        "train.learning_rate=1e38",
    ]
    assert train_command.main(flags) == 1
    assert "Training diverged" in capsys.readouterr().err
    assert snapshot(copied_run / "export") == exports
    assert (copied_run / "checkpoints/60").exists()
    assert json.loads((copied_run / "summary.json").read_text())["status"] == "failed"


def test_a_failed_download_is_not_a_random_start(image_folder, tmp_path, capsys, monkeypatch):
    import huggingface_hub

    def refuse(*_, **__):
        raise ConnectionError("no route to host")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    flags = ["--data", str(image_folder), "--model_dir", str(tmp_path), "--network", "resnet18"]
    assert train_command.main(flags) == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert "no route to host" in error
    assert "give its folder as model.weights" in error
    assert not list(tmp_path.glob("checkpoints/*"))
