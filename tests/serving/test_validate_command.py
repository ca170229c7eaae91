import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from estimator_cls import validate
from estimator_cls.estimator.versions import list_versions
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import write_labels
from estimator_cls.serving.answers import read_answers, write_answers
from estimator_cls.serving.server import ModelSource
from tests.serving.exports import CLASSES, write_colour_folders


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    # TensorFlow is already running in this process, on the devices that other tests need.
    monkeypatch.setattr("estimator_cls.api.arguments.start_tensorflow", lambda config: None)

    def run(*arguments):
        status = validate.main([f"--cache_dir={tmp_path / 'cache'}", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def test_a_passing_export_is_pushed_readably(run, classifier_copy, tmp_path):
    (classifier_copy / "saved_model.pb").chmod(0o600)
    (target := tmp_path / "serving").mkdir()
    flags = ["--model", classifier_copy, "--baseline", target, "--push_to", target]
    umask = os.umask(0o022)
    try:
        first, second = run(*flags), run(*flags, "--json")
    finally:
        os.umask(umask)
    assert first[0] == second[0] == 0 and "this is the first version" in first[1]
    old, new = (target / str(number) for number in list_versions(target))
    assert sorted(target.iterdir()) == [old, new] and f"Published as {old}" in first[1]
    assert json.loads(second[1])["pushed_to"] == str(new)
    assert (new / "saved_model.pb").stat().st_mode & 0o777 == 0o644
    assert run("--model", target)[0] == 0


def test_a_refusal_names_the_check_and_remedy_in_every_format(run, classifier_copy, tmp_path):
    write_labels(classifier_copy, ["[bold]<a>&\x1b[2J", *CLASSES[1:]])
    moved = classifier_copy.parent.rename(tmp_path / "[red]\x01 ]]>")
    files = ["--junit", tmp_path / "out.xml", f"--json={tmp_path / 'out.json'}"]
    status, out, err = run("--model", moved, "--push_to", tmp_path / "serving", *files)
    assert status == 1 and not (tmp_path / "serving").exists()
    assert "[bold]<a>&" in out and "\x1b" not in out + err and "\x01" not in out + err
    assert "labels: class 0" in err and "Remedy: Restore" in err
    report = json.loads((tmp_path / "out.json").read_text())
    failed = [check["name"] for check in report["checks"] if check["status"] == "failed"]
    assert (report["passed"], failed) == (False, ["labels"])
    suite = ElementTree.parse(tmp_path / "out.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("tests")) == ("1", str(len(report["checks"])))
    assert "[bold]<a>&" in suite.find("testcase[@name='labels']/failure").text
    assert ElementTree.fromstring(run("--junit", "--model", moved)[1]).tag == "testsuites"


def test_data_and_metrics(run, classifier, tmp_path):
    flags = ["--model", classifier, "--data", write_colour_folders(tmp_path / "data")]
    flags.append("--min_images=1")
    status, out, _ = run(*flags, "--min_metric", "accuracy=0.9", "--json")
    assert (status, json.loads(out)["metrics"]["accuracy"]) == (0, 1)
    for extra, message in (
        ("--min_metric=acuracy=0.9", "Did you mean accuracy?"),
        ("--split=test", "no split 'test'"),
    ):
        status, _, err = run(*flags, extra)
        assert status == 2 and message in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model="], "Give --model"),
        (["--model=absent"], "absent does not exist"),
        (["--min_metric=accuracy"], "NAME=VALUE"),
        (["--min_metric=accuracy=nan"], "NAME=VALUE"),
        (["--serving_version=1.15"], "2.20"),
        (["--serving_version=absent.json"], "Cannot read the op list"),
        (["--skip=xlaa"], "Did you mean xla?"),
        (["--skip=load"], "cannot be waived"),
        (["--server=127.0.0.1:8501"], "http://host:8501"),
        (["--grpc_server=http://127.0.0.1:8500"], "host:8500"),
        (["--grpc_server=127.0.0.1"], "host:8500"),
        (["--server="], "--server is empty"),
        (["--baseline=absent"], "not a folder"),
        (["--push_to", __file__], "folder of numbered versions"),
        (["--json", "--junit"], "Only one of"),
    ],
)
def test_bad_usage(run, classifier, flags, message):
    status, out, err = run("--model", classifier, *flags)
    assert (status, out) == (2, "") and message in err


def test_help_needs_no_tensorflow():
    script = (
        "import sys; from estimator_cls import serve, validate\n"
        "serve.main(['--help']); validate.main(['--help']); print('tensorflow' in sys.modules)"
    )
    out = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "--rest_api_port" in out and "--push_to" in out and out.endswith("False\n")


def test_a_trained_run_passes_every_check(run, trained_run, image_folder, serve):
    server = serve(ModelSource.from_model("model", trained_run))
    status, out, err = run(
        *("--model", trained_run, "--data", image_folder, "--baseline", trained_run, "--json"),
        *("--server", server.rest_url, "--grpc_server", server.grpc_address, "--min_images=9"),
    )
    assert status == 0, err
    assert {check["status"] for check in json.loads(out)["checks"]} == {"passed"}


def test_the_independent_replay_notices_a_changed_answer(classifier, classifier_copy):
    recorded = read_answers(classifier_copy)
    recorded["pixels"][1]["probabilities"][0, 0] += 0.01
    write_answers(classifier_copy, recorded)
    script = Path(__file__).parents[2] / "scripts" / "replay_export.py"
    replay = subprocess.run(
        [sys.executable, "-I", script, classifier, classifier_copy], capture_output=True, text=True
    )
    differing = [line.split()[1] for line in replay.stdout.splitlines() if "DIFFERS" in line]
    assert (replay.returncode, differing) == (1, ["pixels/probabilities:"])


@pytest.mark.parametrize("name", ["answers.npz", "tf_serving_warmup_requests"])
def test_losing_a_side_file_does_not_open_the_gate(run, classifier_copy, name):
    (classifier_copy / "assets.extra" / name).unlink()
    status, _, err = run("--model", classifier_copy)
    assert status == 1 and f"{name} is missing" in err


def test_a_wrong_folder_is_bad_usage(run, classifier_copy, tmp_path):
    (folder := tmp_path / "run").mkdir()
    (folder / "summary.json").write_text(
        json.dumps(RunFolder(folder).new_summary({}, {"status": "failed"}))
    )
    for flag, message in {"--push_to": "is a run folder", "--baseline": "no export yet"}.items():
        status, _, err = run("--model", classifier_copy, flag, folder)
        assert status == 2 and message in err
