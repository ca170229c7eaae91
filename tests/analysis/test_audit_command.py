import csv
import io
import json
import re
import shutil

import pytest

from estimator_cls import api, audit, records
from estimator_cls.analysis.audit.corrections import check_listable, manifest_text
from estimator_cls.analysis.audit.findings import AuditFindings
from estimator_cls.config import DataConfig
from estimator_cls.data.index import inert_cell
from estimator_cls.data.loading import load_data
from estimator_cls.errors import InputError
from estimator_cls.features.extractor import Extractor
from tests.analysis.scenes import FORMULA, MARKUP, SUNFLOWER, scene
from tests.classifiers import fit_run


def content(path):
    index = load_data(DataConfig(path=path, no_label=[]))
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


def test_the_page_gives_the_probability_beside_the_label_that_it_is_of(outputs):
    page = (outputs / "findings.html").read_text("utf-8")
    issues = json.loads((outputs / "findings.json").read_bytes())["label_issues"]
    shown = re.findall(r"</b>, (\d+)% likely<br>Suggested", page)
    assert shown == [f"{100 * (1 - issue['score']):.0f}" for issue in issues]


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
    check_listable(index := load_data(DataConfig(path=given, no_label=[])))
    (tmp_path / "written.csv").write_text(manifest_text(AuditFindings(index)), "utf-8")
    assert content(tmp_path / "written.csv") == content(given)


@pytest.mark.slow
def test_an_audit_reuses_the_features_of_training(flawed_data, tiny_resnet, tmp_path, monkeypatch):
    data, cache = flawed_data / "train", tmp_path / "cache"
    settings = {"project.cache_dir": cache, "train.trainable": "head", "train.max_steps": 2}
    fit_run(data, tmp_path / "run", settings | {"model.network": tiny_resnet})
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


@pytest.fixture
def audits(image_folder, tmp_path, monkeypatch):
    """Work beside some `photos`, with an audit that finds nothing. Lists the audits made."""
    made = []

    def find_nothing(config, index, audited):
        made.append(audited)
        return AuditFindings(audited)

    monkeypatch.setattr("estimator_cls.analysis.audit.data_audit.audit_data", find_nothing)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(image_folder / "val", "photos")
    (tmp_path / "photos/red").rename("photos/r\u00f6d")
    return made


def run_audit(data="photos", output="findings.csv"):
    return audit.main([f"--data={data}", f"--output={output}"])


def as_excel_saves(content, edit=None, encoding="utf-8-sig", delimiter=","):
    """Sort the rows anew, quote only where needed, and end the lines as Windows does."""
    header, *rows = csv.reader(io.StringIO(content.decode("utf-8-sig")))
    table = [header, *reversed(rows)]
    if edit:
        edit(table)
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(table)
    return text.getvalue().encode(encoding)


def correct_a_label(table):
    table[1][1] = "blue"


def change_a_split(table):
    table[1][-1] = "test"


def add_notes(table):
    for row in table:
        row.append("notes" if row is table[0] else "blurred")


def add_a_note_outside_the_table(table):
    table[1].append("ask Anna")


SAVED_AS = [("utf-8-sig", ","), ("utf-8", ";"), ("cp1252", ";"), ("utf-16", "\t")]


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize(
    "edit", [correct_a_label, list.pop, change_a_split, add_notes, add_a_note_outside_the_table]
)
def test_an_edited_csv_is_refused_before_the_slow_work(audits, tmp_path, capsys, edit, saved_as):
    assert run_audit() == 0
    file = tmp_path / "findings.csv"
    file.write_bytes(edited := as_excel_saves(file.read_bytes(), edit, *saved_as))
    assert run_audit() == 2
    assert "--data findings.csv with another --output" in capsys.readouterr().err
    assert file.read_bytes() == edited and len(audits) == 1


@pytest.mark.parametrize("saved_as", [each for each in SAVED_AS if each[0] != "cp1252"])
def test_an_unedited_csv_is_replaced(audits, tmp_path, saved_as):
    assert run_audit() == 0
    file = tmp_path / "findings.csv"
    file.write_bytes(as_excel_saves(file.read_bytes(), None, *saved_as))
    (tmp_path / "photos/blue/0.png").rename("photos/green/moved.png")
    assert run_audit() == 0
    assert "moved.png" in file.read_text("utf-8")
    shutil.rmtree(tmp_path / "cache")
    assert run_audit() == 0


def test_corrections_are_audited_into_another_file_and_stay_protected(audits, tmp_path):
    assert run_audit() == 0
    file = tmp_path / "findings.csv"
    file.write_bytes(edited := as_excel_saves(file.read_bytes(), correct_a_label))
    assert run_audit(data="findings.csv") == 2 and file.read_bytes() == edited
    assert run_audit(data="findings.csv", output="second.csv") == 0
    assert content(tmp_path / "second.csv") == content(file)
    assert run_audit(output="second.csv") == 2


def test_a_correction_saved_during_the_audit_is_kept(audits, tmp_path, monkeypatch):
    assert run_audit() == 0
    file = tmp_path / "findings.csv"
    edited = as_excel_saves(file.read_bytes(), correct_a_label)

    def save_meanwhile(config, index, audited):
        file.write_bytes(edited)
        return AuditFindings(audited)

    monkeypatch.setattr("estimator_cls.analysis.audit.data_audit.audit_data", save_meanwhile)
    assert run_audit() == 2 and file.read_bytes() == edited


def test_corrections_in_a_bucket_are_kept(s3, audits):
    url = f"{s3.url}/findings.csv"
    assert run_audit(output=url) == run_audit(output=url) == 0
    s3.files.pipe(url, edited := as_excel_saves(s3.files.cat(url), correct_a_label))
    with pytest.raises(InputError, match=f"{url} has rows that differ"):
        api.audit("photos", url)
    assert s3.files.cat(url) == edited


def test_the_table_marks_near_shots(flawed_data):
    findings = AuditFindings(load_data(DataConfig(path=flawed_data)), near_leaks=[[3, 50]])
    rows = list(csv.DictReader(io.StringIO(manifest_text(findings))))
    assert [row["findings"] for row in rows[:3]] == ["near shot 1", "near shot 1", ""]


def test_a_run_brings_its_own_data(flawed_run, flawed_data):
    own, given = api.audit(model=flawed_run), api.audit(flawed_data, model=flawed_run)
    assert own.counts["Images"] == given.counts["Images"] == 70
    assert own.to_dict()["leaks"] == given.to_dict()["leaks"] != []
