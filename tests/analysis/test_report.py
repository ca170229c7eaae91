import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from estimator_cls import report
from estimator_cls.analysis.audit.findings import AuditFindings
from estimator_cls.analysis.charts import learning_curves
from estimator_cls.analysis.report import quick_report
from estimator_cls.analysis.report.breakdown import class_rows, confident_mistakes, confusion_of
from estimator_cls.analysis.report.page import RunReport
from estimator_cls.config import load_config
from estimator_cls.data.index import DataIndex
from estimator_cls.metrics.intervals import wilson_interval
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_export
from estimator_cls.training.data_source import load_index
from estimator_cls.training.stored_answers import SplitAnswers
from tests.analysis.scenes import FORMULA, MARKUP, SUNFLOWER, example


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self._pieces = [], []
        self.feed(source)
        self.text = " ".join("".join(self._pieces).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self._pieces.append(data)


@pytest.fixture(scope="module")
def full_report(flawed_run, tmp_path_factory):
    output = tmp_path_factory.mktemp("report") / "report.html"
    assert report.main([f"--model={flawed_run}", f"--output={output}"]) == 0
    return output


def made_up_report(run, names, answers):
    """The page for other classes and answers, beside a real run's history and config."""
    index = DataIndex(
        "x",
        tuple(names),
        answers.scores.rule.task,
        dict.fromkeys(("train", "val"), answers.examples),
    )
    config, export = load_config(run / "config.yaml"), find_export(run)
    return RunReport(
        RunFolder(run),
        config,
        index,
        export,
        read_manifest(export),
        {"val": answers},
        AuditFindings(index),
    ).html()


def test_chromium_shows_names_as_text_and_needs_no_other_file(chromium, full_report, tmp_path):
    options = [
        *("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *("--enable-logging=stderr", "--window-size=1160,3600", f"--user-data-dir={tmp_path}"),
        *("--dump-dom", f"--screenshot={tmp_path}/report.png"),
    ]
    done = subprocess.run(
        [chromium, *options, full_report.as_uri()], capture_output=True, timeout=180, check=True
    )
    page = Page(done.stdout.decode())
    for text in (f"Labelled {MARKUP}", f"Said {SUNFLOWER}", '"><b id=file>.png', "<i>broken.png"):
        assert text in page.text
    attributes = [pair for _, own in page.elements for pair in own.items()]
    assert not [pair for pair in attributes if pair[0].startswith("on") or pair == ("id", "file")]
    sources = [value for name, value in attributes if name in ("src", "href")]
    assert sum(source.startswith("data:image/") for source in sources) >= 5
    assert all(source.startswith(("data:image/", "#")) for source in sources)
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.elements}
    assert b"CONSOLE" not in done.stderr  # Where a refused load would be logged.
    with Image.open(tmp_path / "report.png") as screenshot:
        pixels = np.asarray(screenshot.convert("RGB"))
    assert (pixels == (29, 78, 216)).all(axis=2).sum() > 500  # The charts' blue.


def test_a_run_ends_with_a_report_of_its_own_figures(flawed_run):
    summary = json.loads((flawed_run / "summary.json").read_bytes())
    text = Page((flawed_run / "report.html").read_text("utf-8")).text
    low, high = wilson_interval(round(summary["test"]["accuracy"] * 13), 13)
    for expected in (
        f"Test accuracy{summary['test']['accuracy']:.1%}",
        f"{100 * low:.1f}\N{EN DASH}{high:.1%}, 13 images",
        f"Validation accuracy{summary['best']['metrics']['accuracy']:.1%}",
        f"{summary['calibration']['test']['error_before']:.3f} before calibration",
        f"best: step {summary['best']['step']}",
        "1 picture lies in more than one split",
        "1 file was skipped",
        "estimator-cls serve --model",
        "network: small_cnn",
    ):
        assert expected in text
    assert "Likely label errors" not in text


def test_the_command_adds_the_audit_and_the_checks(full_report):
    text = Page(full_report.read_text("utf-8")).text
    assert "Likely label errors" in text
    assert "The export passes" in text


def test_training_does_not_score_a_resized_copy(flawed_run):
    log = (flawed_run / "output.log").read_text("utf-8")
    assert "1 of 13 validation images are copies of training images" in log
    assert f"val/{FORMULA}/leak.jpg" in (flawed_run / "skipped.csv").read_text("utf-8")


def test_a_large_set_is_not_searched_and_the_report_does_not_call_it_clean(
    flawed_run, tmp_path, monkeypatch
):
    run = shutil.copytree(flawed_run, tmp_path / "run")
    config = load_config(run / "config.yaml", overrides={"project.cache_dir": tmp_path / "cache"})
    monkeypatch.setattr(quick_report, "MOST_IMAGES", 10)
    quick_report.write_run_report(RunFolder(run), config, load_index(config))
    text = Page((run / "report.html").read_text("utf-8")).text
    assert "more than one split" not in text
    assert "To look for label errors, copies, leaks" in text


def test_a_fault_in_the_report_does_not_fail_the_run(flawed_run, tmp_path, caplog):
    config = load_config(flawed_run / "config.yaml")
    quick_report.write_run_report(RunFolder(tmp_path), config, load_index(config))
    assert "report.html was not written" in caplog.text


def test_moved_and_changed_data_with_damaged_answers(flawed_run, flawed_data, tmp_path, capsys):
    run = shutil.copytree(flawed_run, tmp_path / "run")
    data = shutil.copytree(flawed_data, tmp_path / "data")
    (run / "answers.npz").write_bytes(b"PK\3\4 cut short")
    (data / "val" / FORMULA / "0.png").unlink()
    assert report.main([f"--model={run}", f"--data={tmp_path}/nowhere"]) == 2
    assert "Give its new place" in capsys.readouterr().err
    assert report.main([f"--model={run}", f"--data={data}", "--noaudit"]) == 0
    text = Page((run / "report.html").read_text("utf-8")).text
    assert "The data has changed since training" in text
    assert "11 images" in text


def test_two_hundred_classes_show_the_confused_ones(flawed_run):
    true = np.arange(2000) % 200
    said = np.where((true >= 150) & (np.arange(2000) < 200), true - 100, true)
    said[true == 199] = 7
    names = [f"class {c}" for c in range(200)]
    scored = SplitAnswers.of(
        [example(at, [c]) for at, c in enumerate(true)], 0.8 * np.eye(200)[said] + 0.001, {}
    )
    confusion = confusion_of(scored.scores, names)
    assert confusion.pairs[0] == ("class 199", "class 7", 10)
    assert confusion.names[:2] == ["class 199", "class 7"]
    assert confusion.counts[0][:2] == [0, 10]
    source = made_up_report(flawed_run, names, scored)
    assert "The 16 most confused of 200 classes" in Page(source).text
    assert len(source) < 150_000


def test_multi_label_figures(flawed_run):
    examples = [example(0, [0, 1]), example(1, []), example(2, [1]), example(3, [0])]
    probabilities = np.array([[0.9, 0.8, 0], [0.7, 0.1, 0], [0.1, 0.05, 0], [0.6, 0.2, 0]])
    info = {"multi_label": True, "thresholds": [0.5, 0.3, 0.5]}
    scored = SplitAnswers.of(examples, probabilities, info)
    figures = {
        own.name: (own.scores.recall, own.scores.precision)
        for own in class_rows(scored.scores, "abc")
    }
    np.testing.assert_equal(figures, {"a": (1, 2 / 3), "b": (0.5, 1), "c": (np.nan, np.nan)})
    mistakes = confident_mistakes(scored, "abc", 5)
    assert [(m.example.id, m.predicted, m.confidence) for m in mistakes] == [
        ("2.png", [], 0.95),
        ("1.png", ["a"], 0.7),
    ]
    text = Page(made_up_report(flawed_run, "abc", scored)).text
    assert f"Validation mAP{(5 / 6 + 3 / 4) / 2:.1%}" in text
    perfect = SplitAnswers.of(examples, scored.scores.targets * 1.0, info)
    assert "There is none among" in made_up_report(flawed_run, "abc", perfect)


def test_curves_survive_a_cut_line_and_mark_stages_and_the_best_step(tmp_path):
    rows = [
        {"step": step, "stage": "head" if step <= 50 else "tune", "split": "val", "loss": loss}
        for step, loss in ((25, 1.0), (50, None), (75, 0.0), (100, 0.5))
    ]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)) + '\n{"st')
    assert not learning_curves(RunFolder(tmp_path).read_history()[:1], "accuracy", 75)
    (chart,) = learning_curves(RunFolder(tmp_path).read_history(), "accuracy", 75)
    assert chart.series[0].line == [(155, 20), (365, 200), (470, 110)]
    assert chart.marks == [(260, "tune begins", "stage"), (365, "best: step 75", "best")]


@pytest.mark.parametrize(
    ("right_share", "count", "verdict"),
    [
        (0.9, 400, "Yes. Its answers claim 90% on average, and 90% came true"),
        (0.6, 400, "No, it is too sure. Of 400 answers given with about 0.90, 60% came true"),
        (1.0, 400, "No, it is right more often than it claims"),
        (0.9, 20, "Too few images to tell"),
    ],
)
def test_calibration_is_judged_in_words(flawed_run, right_share, count, verdict):
    examples = [example(at, [int(at >= right_share * count)]) for at in range(count)]
    scored = SplitAnswers.of(examples, np.tile([0.9, 0.1], (count, 1)), {})
    assert verdict in Page(made_up_report(flawed_run, "ab", scored)).text


@pytest.mark.slow
def test_a_cut_list_gives_the_command_that_shows_it_whole(flawed_run, tmp_path):
    def page(most):
        flags = [f"--model={flawed_run}", f"--output={tmp_path}/page.html", f"--most={most}"]
        assert report.main(flags) == 0
        return Page((tmp_path / "page.html").read_text("utf-8")).text

    text = page(1)
    assert re.search(r"% likelySuggested .*?, \d+% likely", text) and "For all of them" in text
    for _ in range(2):  # A group that was left out may be longer than any list that was shown.
        if lengths := re.findall(r"report --model \S+ --most (\d+)", text):
            text = page(max(map(int, lengths)))
    assert "For all of them" not in text


def test_it_fits_a_phones_width(page, full_report):
    page.goto(full_report.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    assert page.evaluate("document.documentElement.scrollWidth") == 320
