import json
import os
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from estimator_cls import api, predict, records
from estimator_cls.config import Config
from estimator_cls.data.tfrecord.framing import frames
from estimator_cls.errors import InputError
from estimator_cls.models.saved_run import open_run
from estimator_cls.predictors.exported import SavedModelPredictor
from estimator_cls.runs.model_paths import find_export
from estimator_cls.serving.server import ModelSource, Server, ServerOptions


@pytest.fixture
def mixed(image_folder, tmp_path):
    """Unlabelled, with bad files among the good, and names that a spreadsheet would evaluate."""
    root, test = tmp_path / "mixed", image_folder / "test"
    root.mkdir()
    (root / "0.jpg").write_bytes(b"")
    shutil.copy(test / "red" / "0.png", root / "1.png")
    (root / "2.jpg").write_bytes((test / "red" / "1.jpg").read_bytes()[:-300])
    Image.open(test / "green" / "0.png").save(root / "3.tiff")
    os.mkfifo(root / "4.png")
    shutil.copy(test / "blue" / "1.jpg", root / "=1+1;@é.jpg")
    return root


def test_bad_files_keep_their_rows_and_no_cell_is_a_formula(trained_run, mixed, read_csv, capsys):
    assert predict.main([f"--model={trained_run}", f"--data={mixed}", "--batch_size=4"]) == 0
    printed = capsys.readouterr()
    rows = read_csv(printed.out)
    assert [(row["id"], row["class"], row["error"].partition(":")[0]) for row in rows] == [
        ("0.jpg", "", "empty file"),
        ("1.png", "red", ""),
        ("2.jpg", "", "truncated or damaged image"),
        ("3.tiff", "green", ""),
        ("4.png", "", "cannot be read"),
        ("'=1+1;@é.jpg", "blue", ""),
    ]
    assert sum(float(rows[1][f"probability{k}"]) for k in ("", "_2", "_3")) == pytest.approx(1)
    assert "3 of 6 rows" in printed.err


def test_npz_rows_line_up_and_load_without_pickle(trained_run, mixed, tmp_path):
    with open_run(trained_run).restored() as (classifier, *_):
        layer, shape = classifier.output_layer(0), classifier.shape_at(1)
    options = {"logits": True, "embeddings": True, "batch_size": 1}
    written = api.predict(trained_run, mixed, tmp_path / "a.npz", **options)
    api.predict(trained_run, mixed, tmp_path / "b.npz", layers=[layer], **options)
    assert (written.rows, written.errors) == (6, 3)
    with np.load(tmp_path / "a.npz") as exported, np.load(tmp_path / "b.npz") as inner:
        assert exported["ids"][-1] == "=1+1;@é.jpg"
        assert exported["labels"].tolist() == [-1, 2, -1, 1, -1, 0]
        assert exported["class_names"].tolist() == ["blue", "green", "red"]
        assert exported["errors"][:2].tolist() == ["empty file", ""]
        assert np.isnan(exported["embeddings"][::2]).all()
        assert exported["logits"][1::2].argmax(axis=1).tolist() == [2, 1, 0]
        for name in ("probabilities", "logits", "embeddings"):
            np.testing.assert_allclose(inner[name], exported[name], atol=1e-4)
        assert inner[f"layer/{layer}"].shape == (6, *shape)


def test_extras_take_no_second_pass_through_the_network(trained_run, image_folder, monkeypatch):
    files = [(image_folder / "test/red/1.jpg").read_bytes()]
    with SavedModelPredictor.open(find_export(trained_run), ["embeddings"]) as predictor:
        monkeypatch.setattr(predictor.model, "run", run := Mock(wraps=predictor.model.run))
        answers = predictor.run(files)
    assert run.call_count == 1
    assert set(answers) == {"probabilities", "unknown", "novelty", "embeddings"}


def test_a_manifest_keeps_its_order(trained_run, mixed, tmp_path):
    manifest, output = tmp_path / "list.csv", tmp_path / "out.jsonl"
    manifest.write_text("path,label\n3.tiff,\n,x\ngone.jpg,\n1.png,never seen\n")
    flags = [f"--data={manifest}", f"--image_root={mixed}", f"--output={output}", "--top_k=2"]
    assert predict.main([f"--model={trained_run}", *flags]) == 0
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert [(row["class"], row["error"], len(row["top_k"])) for row in rows] == [
        ("green", None, 2),
        (None, "no path", 0),
        (None, "file not found", 0),
        ("red", None, 2),
    ]


def test_a_damaged_record_keeps_its_place(trained_run, ten_images, tmp_path):
    folder = tmp_path / "records"
    assert records.main([f"--data={ten_images}", f"--output={folder}"]) == 0
    before = api.predict(trained_run, folder, config=Config())
    (shard,) = folder.glob("*-of-*")
    content = bytearray(shard.read_bytes())
    content[list(frames(shard))[3].offset + 20] ^= 1
    shard.write_bytes(content)
    after = api.predict(trained_run, folder, config=Config())
    assert "wrong checksum" in after.pop(3).error
    del before[3]
    assert [(r.id, r.class_name) for r in after] == [(r.id, r.class_name) for r in before]


def test_split_folders_need_no_classes(trained_run, image_folder, tmp_path):
    shutil.copytree(image_folder / "train" / "red", tmp_path / "train")
    shutil.copytree(image_folder / "test" / "blue", tmp_path / "test")
    rows = api.predict(trained_run, tmp_path, split="test", batch_size=2, max_batches=1)
    assert [(row.id, row.class_name) for row in rows] == [
        ("test/0.png", "blue"),
        ("test/1.jpg", "blue"),
    ]


def test_python_callers_pass_paths_or_bytes(trained_run, mixed):
    rows = api.predict(trained_run, [mixed / "1.png", b"text", (mixed / "3.tiff").read_bytes()])
    assert [(row.id, row.class_name or row.error) for row in rows] == [
        (str(mixed / "1.png"), "red"),
        ("1", "not an image"),
        ("2", "green"),
    ]


def test_an_image_that_only_the_graph_rejects_spoils_no_other(trained_run, mixed, monkeypatch):
    monkeypatch.setattr("estimator_cls.data.streaming.to_servable", lambda raw, *_, **__: raw)
    red, tiff = ((mixed / name).read_bytes() for name in ("1.png", "3.tiff"))
    for model in (trained_run, trained_run / "checkpoints"):
        rows = api.predict(model, [red, tiff, red])
        assert [row.class_name for row in rows] == ["red", None, "red"]
        assert rows[1].error.startswith("the model rejects it")


@pytest.mark.slow
def test_the_server_gives_the_exports_rows(trained_run, multi_label_run, mixed, read_csv, capsys):
    runs = {"model": trained_run, "lights": multi_label_run.model_dir}
    sources = [ModelSource(name, find_export(run).parent) for name, run in runs.items()]
    with Server(sources, ServerOptions(grpc_port=0, rest_port=0)) as server:
        for name, address in (("model", server.grpc_address), ("lights", server.rest_url)):
            local = api.predict(runs[name], mixed)
            assert api.predict(data=mixed, server=address, model_name=name) == local
        flags = [f"--server={server.rest_url}", f"--data={mixed}"]
        assert predict.main([*flags, "--model_name=lights"]) == 0
        red = read_csv(capsys.readouterr().out)[1]
        assert {red["class"], red["class_2"], red["class_3"]} == {"'=r", "g", "b"}
        assert json.loads(red["predicted"]) == list(local[1].predicted)
        assert predict.main([*flags, "--model_name=other"]) == 1


def test_a_failure_leaves_the_earlier_output(trained_run, mixed, tmp_path, capsys):
    output = tmp_path / "out" / "rows.csv"
    output.parent.mkdir()
    output.write_text("earlier")
    flags = [f"--model={trained_run}", f"--output={output}"]
    assert predict.main([*flags, f"--data={mixed}", "--strict"]) == 2
    assert "0.jpg: empty file" in capsys.readouterr().err
    assert predict.main([*flags, f"--data={mixed / '0.jpg'}"]) == 1
    assert [file.read_text() for file in output.parent.iterdir()] == ["earlier"]


def test_bad_usage_is_named(trained_run, mixed, tmp_path):
    for options, message in [
        ({"output": tmp_path / "rows.xlsx"}, "ends in .csv"),
        ({"output": tmp_path / "rows.csv", "logits": True}, "ends in .npz"),
        ({"output": mixed / "rows.csv"}, "inside the data"),
        ({"server": "http://127.0.0.1:1"}, "either --model"),
        ({"split": "test"}, "no split 'test'"),
        ({"layers": ["nothing"]}, "no layer 'nothing'"),
        ({"max_batches": 0}, "max_batches is 0"),
    ]:
        with pytest.raises(InputError, match=message):
            api.predict(trained_run, mixed, **options)
