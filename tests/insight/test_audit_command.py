import csv
import json
import shutil

import pytest

from estimator_cls import api, audit, records
from estimator_cls.config import Config, DataConfig
from estimator_cls.data.index import inert_cell
from estimator_cls.data.loading import load_data
from estimator_cls.insight.corrections import check_listable, manifest_text
from estimator_cls.insight.findings import Findings
from estimator_cls.models.features.extractor import Extractor
from tests.insight.scenes import FORMULA, MARKUP, SUNFLOWER, scene


def content(path):
    index = load_data(DataConfig(path=path))
    rows = [
        (split, e.digest, sorted(e.label_names), e.box, bool(e.group))
        for split, examples in index.splits.items()
        for e in examples
    ]
    return set(index.class_names), index.multi_label, sorted(rows, key=str)


@pytest.fixture(scope="module")
def outputs(flawed_data, tiny_resnet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    wanted = [f"--output={folder}/findings.{kind}" for kind in ("json", "csv", "html")]
    assert audit.main([f"--data={flawed_data}", f"--network={tiny_resnet}", *wanted]) == 0
    return folder


def test_the_json_names_every_planted_fault(outputs):
    found = json.loads((outputs / "findings.json").read_bytes())
    assert {(i["id"], i["given"], i["suggested"]) for i in found["label_issues"]} == {
        (f"train/{SUNFLOWER}/wrong.png", SUNFLOWER, MARKUP),
        (f"train/{FORMULA}/conflict.png", FORMULA, MARKUP),
        (f'test/{MARKUP}/"><b id=file>.png', MARKUP, SUNFLOWER),
    }
    leak = [f"train/{FORMULA}/0.png", f"val/{FORMULA}/leak.jpg"]
    conflict = [f"train/{MARKUP}/1.png", f"train/{FORMULA}/conflict.png"]
    assert (found["leaks"], found["conflicts"]) == ([leak], [conflict])
    assert sorted(found["duplicates"]) == sorted([leak, conflict])


def test_the_page_shows_pictures_and_keeps_names_as_text(outputs):
    page = (outputs / "findings.html").read_text("utf-8")
    assert page.count('src="data:image/') >= 7
    assert "&lt;img src=x" in page
    assert MARKUP not in page
    assert "<b id=file>" not in page


def test_the_csv_is_the_same_data_with_suspects_first_and_no_formulas(outputs, flawed_data):
    assert content(outputs / "findings.csv") == content(flawed_data)
    with (outputs / "findings.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [bool(row["suggested"]) for row in rows[:4]] == [True, True, True, False]
    assert all(inert_cell(cell) == cell for row in rows for cell in row.values())


@pytest.mark.parametrize(
    "rows",
    [
        [{"label": name} for name in ("-1", "+1", "a", "b", "a,b", "a|b", "['a']", "train", 'x"y')],
        [{"labels": names} for names in (["it's", "@b"], [], ["a b"], ["a", "b"])],
        [{"label": n, "group": "=p", "xmin": 2, "ymin": 3, "xmax": 50, "ymax": 40} for n in "ab"],
    ],
    ids=["awkward names", "multi-label", "boxes and groups"],
)
def test_other_manifests_read_back_as_they_were(tmp_path, rows):
    for at in range(len(rows)):
        scene(at).save(tmp_path / f"={at}, x.png")
    for row in rows if "label" in rows[0] else ():
        row["label"] = [row["label"]]
    lines = (json.dumps({"path": f"={at}, x.png", **row}) for at, row in enumerate(rows))
    (given := tmp_path / "given.jsonl").write_text("\n".join(lines))
    check_listable(index := load_data(DataConfig(path=given)))
    (tmp_path / "written.csv").write_text(manifest_text(Findings(index)), "utf-8")
    assert content(tmp_path / "written.csv") == content(given)


@pytest.mark.slow
def test_an_audit_reuses_the_features_of_training(flawed_data, tiny_resnet, tmp_path, monkeypatch):
    data, cache = flawed_data / "train", tmp_path / "cache"
    settings = {"project.cache_dir": cache, "train.trainable": "head", "train.max_steps": 2}
    settings["export.exporters"] = "best"
    api.train(data, tmp_path / "run", config=Config(), settings=settings, network=tiny_resnet)
    monkeypatch.setattr(Extractor, "_extract", lambda *_: pytest.fail("They were computed again."))
    arguments = [f"--data={data}", f"--network={tiny_resnet}", f"--cache_dir={cache}"]
    assert audit.main([*arguments, f"--output={tmp_path}/a.json"]) == 0
    assert json.loads((tmp_path / "a.json").read_bytes())["leaks"] == []


def test_one_split_on_a_runs_features(flawed_data, flawed_run, tmp_path):
    arguments = [f"--data={flawed_data}", f"--model={flawed_run}", "--split=test"]
    assert audit.main([*arguments, f"--output={tmp_path}/a.json"]) == 0
    found = json.loads((tmp_path / "a.json").read_bytes())
    assert found["examples"] == 13
    assert found["label_issues"][0]["id"].endswith("<b id=file>.png")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--output=a.txt", ".html, .json or .csv"),
        ("--output={data}/a.csv", "inside the data"),
        ("--split=tset", "no split"),
        ("--network=small_cnn", "no published weights"),
        ("--model={data}", "not in a run folder"),
    ],
)
def test_bad_usage(flawed_data, capsys, flag, message):
    assert audit.main([f"--data={flawed_data}", flag.format(data=flawed_data)]) == 2
    assert message in capsys.readouterr().err


def test_records_cannot_become_a_manifest(flawed_data, tmp_path, capsys):
    shutil.copytree(flawed_data / "val", tmp_path / "images")
    assert records.main([f"--data={tmp_path}/images", f"--output={tmp_path}/records"]) == 0
    assert audit.main([f"--data={tmp_path}/records", f"--output={tmp_path}/a.csv"]) == 2
    assert "holds records" in capsys.readouterr().err
