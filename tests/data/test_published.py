"""Data sets as they are published and exported. Each remedy in a message is followed."""

import json
import re
import shlex
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from estimator_cls import describe as command
from estimator_cls.config import load_config
from estimator_cls.data import load_data, read_encoded
from estimator_cls.data.readers import locating
from estimator_cls.data.tfrecord.example import serialize_example
from estimator_cls.data.tfrecord.framing import frame
from tests.data.kinds import encode, picture
from tests.data.views import ids_by_split, labels, reasons, refusal, sizes

CASES = Path(__file__).parents[3] / "shared/inputs/cases.json"


def lines(*rows):
    return "".join(f"{row}\n" for row in rows)


def mask():
    return encode(Image.fromarray(np.eye(22, 30, dtype=np.uint8) * 255))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("index.csv", "photo,grade\nw1/a.png,ok\nw2/b.png,ok\nw1/c.png,bad\nw2/d.png,bad"),
        ("_x.csv", "file, ok, bad, odd\na.png, 1, 0, 0\nb.png, 1, 0, 0\nc.png,0,1,0\nd.png,0,1,0"),
        ("gt/all.txt", "w1/a.png ok\nw2/b.png  ok\nw1/c.png bad\nw2/d.png bad\n"),
        ("gt/all.txt", "image label\na ok\nb ok\nc bad\nd bad\n"),
        ("gt/all.tsv", "a.png\tok\t1\nb.png\tok\t1\nc.png\tbad\t3\nd.png\tbad\t3"),
        ("y.json", '{"a.png": "ok", "b.png": "ok", "c.png": "bad", "d.png": "bad"}'),
        ("y.json", '{"ok": ["w1/a", "w2/b"], "bad": ["w1/c", "w2/d"]}'),
        (
            "out.manifest",
            lines(
                *(
                    json.dumps(
                        {"source-ref": f"s3://b/{n}.png", "j": 7, "j-meta": {"class-name": c}}
                    )
                    for n, c in zip("abcd", ["ok", "ok", "bad", "bad"], strict=True)
                )
            ),
        ),
    ],
)
@pytest.mark.parametrize("top", ["", "Validation/", "release 2/data/train/"])
def test_a_table_beats_storage_folders_wherever_it_lies(put, load, top, name, text):
    put(*(f"{top}day{path}.png" for path in ("1/a", "2/b", "1/c", "2/d")))
    put(top + name, content=text.replace("w1/", "day1/").replace("w2/", "day2/"))
    index = load(strict=True)
    assert {Path(key).stem: own for key, own in labels(index).items()} == {
        **dict.fromkeys("ab", ("ok",)),
        **dict.fromkeys("cd", ("bad",)),
    }
    assert f"{top}day1/a.png" in labels(index) and len(index.class_names) == 2
    assert sizes(index) == {"val" if top == "Validation/" else "train": 4}


@pytest.mark.parametrize(
    "text",
    [
        "path,season\noak/1.png,a\noak/2.png,b\nelm/3.png,a\nelm/4.png,b",
        "filename,label\n1.png,a\n2.png,b\n3.png,a\n4.png,b",
        "path,x,y\noak/1.png,a,b\noak/2.png,b,c\nelm/3.png,a,d",
        "path,label\noak/1.png,a\noak/2.png,b",
        "file,site,grade\n1.png,oak,a\n2.png,oak,b\n3.png,elm,a\n4.png,elm,b",
    ],
)
def test_a_table_and_class_folders_that_differ_are_both_offered(put, choices, text):
    put("oak/1.png", "oak/2.png", "elm/3.png", "elm/4.png")
    put("facts.csv", content=text)
    assert choices().keys() == {("a", "b"), ("elm", "oak")}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "oak/1.png 0\noak/2.png 0\nelm/3.png 1\nelm/4.png 1"),
        ("LICENSE.txt", "oak/1.png CC-BY\noak/2.png CC0\nelm/3.png CC0\nelm/4.png CC-BY"),
        ("all.csv", "path\noak/1.png\noak/2.png\nelm/3.png\nelm/4.png"),
        ("train.txt", "oak/1.png\nelm/3.png"),
        ("oak/boxes.txt", "1.png 0 0 5 5\n2.png 1 1 6 7"),
        ("words.txt", "oak\tQuercus\nelm\tUlmus"),
        ("notes.txt", "Caf\xe9, 1 2 3".encode("cp1252")),
        ("m.csv", "path,author\noak/1.png,a\noak/2.png,b\nelm/3.png,a\nelm/4.png,b"),
        ("m.csv", "path,blurb\noak/1.png,a\noak/2.png,b\nelm/3.png,c\nelm/4.png,d"),
        ("m.csv", "file,class,stars\n1.png,oak,1\n2.png,oak,2\n3.png,elm,1\n4.png,elm,2"),
    ],
)
def test_a_table_that_gives_no_other_classes_changes_nothing(put, load, name, text):
    put("oak/1.png", "oak/2.png", "elm/3.png", "elm/4.png")
    before = load()
    put(name, content=text)
    assert (after := load(strict=True)).splits == before.splits
    assert not after.layout.warnings


def test_lists_give_the_splits_and_folders_the_classes(put, load):
    put(*(f"set/pics/{name}/{n}.png" for name in ("rye bread", "bun") for n in range(3)))
    put("set/splits/trainlist.txt", content="rye bread/0\nrye bread/1\nbun/0\nbun/1")
    put("set/splits/testlist.txt", content="rye bread/2\nbun/2")
    index = load(strict=True)
    assert labels(index, "test") == {
        "set/pics/rye bread/2.png": ("rye bread",),
        "set/pics/bun/2.png": ("bun",),
    }
    assert sizes(index) == {"train": 4, "test": 2} and not index.skipped


def test_a_table_for_one_split_joins_the_class_folders_of_another(put, load):
    put("train/a/1.png", "train/b/2.png", "val/v1.png", "val/v2.png", "test/t1.png")
    put("val_labels.csv", content="id,label\nv1,b\nv2,a")
    index = load()
    assert ids_by_split(index) == {
        "train": ["train/a/1.png", "train/b/2.png"],
        "val": ["val/v1.png", "val/v2.png"],
    }
    assert reasons(index) == {"test/t1.png": "in no table"}


def test_tables_that_disagree_are_both_offered(put, load, choices):
    put("img/1.png", "img/2.png")
    put("anna.csv", content="file,label\n1.png,a\n2.png,b")
    put("sample_submission.csv", content="file,label\n1.png,a\n2.png,a")
    assert load().class_names == ("a", "b")
    put("bert.csv", content="file,label\n1.png,c\n2.png,d")
    assert choices().keys() == {("a", "b"), ("c", "d")}


@pytest.mark.parametrize(
    "written",
    [
        "{}",
        "{}.png",
        "ignored/../{}.png",
        "gs://some-bucket/raw/{}.png",
        "https://host.invalid/x/{}.png?sig=1",
        "/data/local-files/?d=up/{}.png",
        "D:\\work\\{}.png",
    ],
)
def test_a_name_is_found_in_any_folder(put, load, written):
    put("lot 1/scans/k7.png", "lot 2/k8.png", "lot 2/masks/k8.png")
    table = put(
        "t.csv", content=lines("image,label", *(f"{written.format(k)},{k}" for k in ("k7", "k8")))
    )
    assert labels(load(table)) == {"lot 1/scans/k7.png": ("k7",), "lot 2/k8.png": ("k8",)}


@pytest.mark.parametrize("start", ["", "set/", "v1/set/", "photos [1]/v1/set/"])
@pytest.mark.parametrize("place", ["v1/set/t.csv", "v1/set/lists/t.csv"])
def test_a_path_may_start_at_any_folder_above(put, load, start, place):
    files = [put(f"v1/set/p{n}/front.png") for n in (1, 2)]
    table = put(place, content=f"path,label\n{start}p1/front.png,a\n{start}p2/front.png,b")
    assert [*map(read_encoded, load(table).select("all"))] == [file.read_bytes() for file in files]


def test_namesakes_are_told_apart_or_named(put, load, root):
    put("train_x/1.png", "test_x/1.png", "train_x/2.png", "test_x/2.png")
    table = put("t.csv", content="id,label,split\n1,a,train\n2,b,test")
    assert ids_by_split(load(table)) == {"train": ["train_x/1.png"], "test": ["test_x/2.png"]}
    put("p/3.png", "q/3.png")
    message = refusal(load, table := put("t.csv", content="id,label\n3,a"))
    assert "several files fit: 'p/3.png', 'q/3.png'" in message and "--image_root" in message
    assert labels(load(table, image_root=root / "q")) == {"3.png": ("a",)}
    put("q/3.png", content=(root / "p/3.png").read_bytes())
    assert labels(load(table)) == {"p/3.png": ("a",)}


@pytest.mark.parametrize("start", ["", "gs://bucket/"])
def test_a_missing_file_does_not_get_its_namesakes_pixels(put, load, start):
    put("x/cat/1.png", "x/cat/2.png", "x/dog/2.png")
    rows = (f"{start}{name}/{n}.png,{name}" for name in ("cat", "dog") for n in (1, 2))
    index = load(put("t.csv", content=lines("path,label", *rows)), max_bad_fraction=1)
    assert reasons(index) == {f"{start}dog/1.png": "file not found"}


def test_namesakes_are_not_compared_in_pairs(put, load, monkeypatch):
    png = encode(picture())
    put(*(f"all/c{n}/1.png" for n in range(300)), content=png)
    calls, hints_in = [], locating._hints_in
    monkeypatch.setattr(locating, "_hints_in", lambda path: calls.append(path) or hints_in(path))
    table = put("t.csv", content=lines("file,label", *(f"1.png,c{n}" for n in range(300))))
    assert labels(load(table))["all/c7/1.png"] == ("c7",) and len(calls) < 5 * 300


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("Target", ["16 0", "0 7", "7"], {"0", "7", "16"}),
        ("tags", ["dry flat", "wet flat old", "new"], {"dry", "flat", "wet", "old", "new"}),
        ("labels", ["BALD EAGLE", "GOLDEN EAGLE", "GREAT GRAY OWL"], None),
        ("label", ["red hat", "red cap", "blue hat"], None),
        ("label", ["[x]", "{y}", "z"], None),
        ("y", ['{"choices": ["a", "b"]}', "a", '[{"value": {"labels": ["c"]}}]'], {*"abc"}),
        ("y", ["['a' 'b']", '["\\u00e9"]', "[1 2]"], {*"ab\u00e912"}),
    ],
)
def test_what_a_cell_holds(put, load, column, cells, expected):
    put("0.png", "1.png", "2.png")
    quoted = (cell.replace('"', '""') for cell in cells)
    rows = (f'{n}.png,"{cell}"' for n, cell in enumerate(quoted))
    index = load(put("t.csv", content=lines(f"path,{column}", *rows)))
    assert (set(index.class_names), index.multi_label) == (expected or set(cells), bool(expected))


def test_json_never_becomes_a_class_and_a_doubtful_space_stops(put, load, choices):
    put("0.png", "1.png", "2.png")
    table = put("t.csv", content='path,label\n0.png,"{""a"": 1, ""b"": 2}"')
    assert "not clear what the labels in that are" in refusal(load, table)
    put("t.csv", content="path,label\n0.png,rust\n1.png,scab\n2.png,scab rust")
    assert choices(table).keys() == {("rust", "scab"), ("rust", "scab", "scab rust")}


@pytest.mark.parametrize("wrapper", ["images/", "Leaves v2/", "x/x/", "data/raw_images/"])
def test_wrappers_and_folders_of_documents_are_no_classes(put, load, wrapper):
    put(f"{wrapper}a/1.png", f"{wrapper}b/2.png")
    put("docs/paper.pdf", f"{wrapper}notes/README.md", content="x")
    assert labels(load(strict=True)) == {f"{wrapper}a/1.png": ("a",), f"{wrapper}b/2.png": ("b",)}


def test_a_lone_class_of_a_model_is_no_wrapper(put, root, tmp_path):
    put("dent/monday/1.png", "dent/friday/2.png")
    config = load_config(overrides={"data.path": root}).data
    assert load_data(config, cache_dir=tmp_path, model_classes=["ok", "dent"]).class_names == (
        "dent",
    )


def test_voc_below_any_folder_and_in_split_folders(put, load):
    for split in ("train", "val"):
        put(f"export/{split}/images/1.png")
        xml = "<annotation><object><name>ant</name></object></annotation>"
        put(f"export/{split}/Annotations/1.xml", content=xml)
    assert labels(load(), "val") == {"export/val/images/1.png": ("ant",)}


def test_splits_below_classes_and_a_class_called_train(put, load, root):
    put(*(f"a/{name}/{split}/1.png" for name in "xy" for split in ("train", "test")))
    assert sizes(load(root / "a")) == {"train": 2, "test": 2}
    put("b/train/1.png", "b/bus/1.png")
    put("b/train/notes.txt", content="steam")
    assert load(root / "b").class_names == ("bus", "train")


@pytest.mark.parametrize(
    ("photo", "other", "drawn"),
    [
        ("{c}/rgb/{c}1.jpg", "{c}/GT/{c}1.png", True),
        ("{c}/{c} (1).png", "{c}/{c} (1)_mask_1.png", False),
        ("{c}/1.png", "{c}/seg-1.png", False),
        ("{c}/1.jpg", "{c}/1.png", True),
        ("{c}/a/1.png", "{c}/b/1_outline.png", True),
        ("{c}/{c}1.png", "masks/{c}1.png", True),
        ("images/{c}/1.png", "segmentations/{c}/1.png", True),
    ],
)
def test_masks_are_left_out(put, load, photo, other, drawn):
    for name in ("ill", "well"):
        put(photo.format(c=name))
        put(other.format(c=name), content=mask() if drawn else None)
    assert labels(load(strict=True)) == {photo.format(c=c): (c,) for c in ("ill", "well")}
    assert len(load(keep_masks=True, labels_from="folders").select("all")) == 4


def test_what_only_sounds_like_a_mask(put, load):
    put("mask/1.png", "no mask/1.png", "mask/1_label.png", "mask/day2/1.png", "mask/7_mask.png")
    assert len((index := load()).select("all")) == 5 and not index.layout.warnings
    put("no mask/1_mask.png")
    assert reasons(index := load()) == {"no mask/1_mask.png": "a mask"}
    assert "data.keep_masks=true" in index.layout.notes[0]


@pytest.mark.parametrize("packed", [False, True])
def test_the_same_classes_under_several_top_folders(put, load, choices, root, tmp_path, packed):
    put(*(f"{top}/{name}/1.png" for top in ("day", "night") for name in ("fox", "owl")))
    path = root
    if packed:
        with tarfile.open(path := tmp_path / "all.tgz", "w:gz") as archive:
            archive.add(root, "wild")
        assert "holds no day. At its top it has 'wild'" in refusal(load, path / "day")
    assert choices(path).keys() == {("fox", "owl"), ("day", "night")}


@pytest.mark.parametrize("twice", [False, True])
def test_splits_with_more_words_in_their_names(put, load, twice):
    folders = [f"{name}/" * (1 + twice) for name in ("leaf_train", "leaf-val2", "leaf_new")]
    put(*(f"{folder}{name}/1.png" for folder in folders[:2] for name in "ab"), f"{folders[2]}1.png")
    index = load()
    assert index.class_names == ("a", "b") and sizes(index) == {"train": 2, "val": 2}
    assert list(reasons(index)) == [f"{folders[2]}1.png"]


@pytest.mark.parametrize(
    "folders", [("toy train", "test tube"), ("test1/a", "test2/a", "test1/b", "test2/b", "x")]
)
def test_classes_with_a_splits_word_in_their_names(put, load, folders):
    put(*(f"{folder}/1.png" for folder in (*folders, "zebra")))
    assert {*load(labels_from="folders").class_names} == {
        name.partition("/")[0] for name in (*folders, "zebra")
    }


@pytest.mark.parametrize(("train", "test"), [("train", "test2"), ("train/train", "test/test")])
def test_a_contests_unlabelled_test_images(put, choices, train, test):
    put(*(f"{train}/{name}.{n}.png" for name in ("ox", "yak") for n in range(3)))
    put(f"{test}/1.png", f"{test}/2.png")
    put("exampleSubmission.csv", content="id,label\n1,0\n2,1")
    assert sizes(index := choices()["ox", "yak"]) == {"train": 6}
    assert set(reasons(index)) == {f"{test}/1.png", f"{test}/2.png"}


def test_a_second_copy_among_the_classes(put, choices):
    put("a/1.png", "b/2.png", "again/a/1.png", "again/b/2.png")
    assert choices().keys() == {("a", "b"), ("a", "again", "b")}


def test_a_split_with_an_unknown_name(put, root, choices, load_training):
    put(*(f"{split}/{name}/1.png" for split in ("train", "spare") for name in "ab"))
    assert choices().keys() == {("a", "b"), ("spare", "train")}
    index = load_training(pattern="train/{label}/*", eval_path=root / "spare")
    assert sizes(index) == {"train": 2, "val": 2}


def test_tables_label_the_split_that_has_no_class_folders(put, load):
    put("Train/0/a.png", "Train/1/b.png", "Test/c.png", "Test/d.png")
    put("Train.csv", content="ClassId,Path\n0,Train/0/a.png\n1,Train/1/b.png")
    put("Test.csv", content="ClassId,Path\n1,Test/c.png\n0,Test/d.png")
    assert labels(load(strict=True), "test") == {"Test/c.png": ("1",), "Test/d.png": ("0",)}


@pytest.mark.parametrize("name", ["eval_folds.csv", "folds.csv"])
def test_a_table_of_folds_gives_no_labels(put, choices, name):
    put(*(f"pics/{n}.png" for n in "abcd"))
    put(name, content="image_id,fold\na.png,0\nb.png,0\nc.png,1\nd.png,2")
    put("x.csv", content="image_id,hat,tie\na.png,1,-1\nb.png,-1,1\nc.png,1,1\nd.png,-1,-1")
    assert sizes(choices()["hat", "tie"]) == {"train": 4}


def test_a_columns_setting_spares_the_lists_of_splits(put, load, choices):
    put(*(f"pics/{n}.png" for n in "abcd"))
    put("all.csv", content="file,kind,site\na.png,x,u\nb.png,y,u\nc.png,x,v\nd.png,y,v")
    put("train_val_list.txt", content="a.png\nb.png")
    put("test_list.txt", content="c.png\nd.png")
    assert sizes(choices()["x", "y"]) == {"train": 2, "test": 2}
    assert "no column 'kin'" in refusal(load, manifest={"label_column": "kin"})


def test_a_test_table_may_lack_the_columns_of_the_settings(put, load):
    put(*(f"pics/{n}.png" for n in "abcd"))
    put("train.csv", content="file,kind,site\na.png,x,u\nb.png,y,v")
    put("test.csv", content="file,kind\nc.png,x\nd.png,y")
    manifest = {"label_column": "kind", "group_column": "site"}
    assert sizes(load(manifest=manifest)) == {"train": 2, "test": 2}
    put("test.csv", content="file,site\nc.png,u\nd.png,v")
    assert sizes(index := load(manifest=manifest)) == {"train": 2}
    assert index.class_names == ("x", "y")


@pytest.mark.parametrize(
    ("photo", "other"),
    [
        ("{}/images/{}.png", "{}/labels/{}.txt"),
        ("images/{}/{}.png", "labels/{}/{}.txt"),
        ("{}-{}.png", "{}-{}.json"),
    ],
)
def test_a_label_file_for_each_image_is_named(put, load, photo, other):
    names = [("train", "p"), ("train", "q"), ("val", "r")]
    put(*(photo.format(*name) for name in names))
    put(*(other.format(*name) for name in names), content="0 0.5 0.5 0.2 0.2")
    assert "as YOLO and LabelMe write them" in refusal(load)


def test_a_column_that_groups_rows(put, load):
    put(*(f"{n}.png" for n in range(8)))
    rows = (f"{n}.png,{'ab'[n // 4]},{n // 4},W{n // 2},{n}" for n in range(8))
    table = put("t.csv", content=lines("path,label,kind_id,Wafer ID,row_id", *rows))
    assert {e.group for e in load(table).select("all")} == {"W0", "W1", "W2", "W3"}
    assert "share their 'Wafer ID' stay on one side" in load(table).layout.notes[0]
    assert {e.group for e in load(table, manifest={"group_column": "none"}).select("all")} == {None}


def test_a_confidence_of_zero_is_an_absent_label(put, load):
    put("1.png", "2.png")
    table = put("t.csv", content="path,tag,confidence\n1.png,a,0.0\n1.png,b,0.8\n2.png,a,")
    assert labels(load(table)) == {"1.png": ("b",), "2.png": ("a",)}
    put("t.csv", content="path,tag,confidence\n1.png,b,0")
    assert labels(load(table, manifest={"confidence_column": "none"})) == {"1.png": ("b",)}


def test_minus_one_in_a_column_of_a_class(put, load):
    put("1.png", "2.png", "3.png")
    table = put("t.txt", content="3\nBald Young\n1.png -1  1\n2.png  1 -1\n3.png  1  1")
    assert refusal(load, table).count("data.manifest.uncertain") == 3
    assert labels(load(table, manifest={"uncertain": "negative"}))["1.png"] == ("Young",)
    assert labels(load(table, manifest={"uncertain": "positive"}))["1.png"] == ("Bald", "Young")
    assert [*labels(load(table, manifest={"uncertain": "skip"}))] == ["3.png"]


def test_names_in_a_code_page(load, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("XXXX/1.png", encode(picture()))
    path.write_bytes(path.read_bytes().replace(b"XXXX", "\u826f\u54c1".encode("cp932")))
    assert "not UTF-8" in (message := refusal(load, path)) and "data.archive_encoding" in message
    assert load(path, archive_encoding="cp932").class_names == ("\u826f\u54c1",)


def test_numbered_columns_and_labels_in_file_names(put, choices):
    put("images/Red_Oak_1.png", "images/Red_Oak_2.png", "images/elm_1.png", "images/elm_2.png")
    put("annotations/xmls/elm_1.xml", content="<annotation/>")
    put("annotations/trainval.txt", content="# Image Id Genus\nRed_Oak_1 1 5\nelm_1 2 5")
    put("annotations/test.txt", content="Red_Oak_2 1 5\nelm_2 2 6")
    indexes = choices()
    assert labels(indexes["1", "2"], "test")["images/elm_2.png"] == ("2",)
    assert labels(indexes["Red_Oak", "elm"], "test")["images/Red_Oak_2.png"] == ("Red_Oak",)


def hub_file(path, column, values, feature, seeds=None):
    images = [{"bytes": encode(picture(n)), "path": "a.png"} for n in seeds or range(len(values))]
    metadata = {"huggingface": json.dumps({"info": {"features": {column: feature}}})}
    table = pa.table(
        {"img": images, column: values, "site": ["x"] * len(values)}, metadata=metadata
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=50)
    else:
        with pa.ipc.new_stream(path, table.schema) as stream:
            stream.write(table)


NAMES = {"_type": "ClassLabel", "names": ["zinc, raw", "iron", "unused"]}


@pytest.mark.parametrize("name", ["en/{}-00000-of-00001.parquet", "{}/data-00000-of-00001.arrow"])
def test_the_hubs_files(load, root, name):
    hub_file(root / name.format("train"), "metal", [1, 0] * 70, NAMES)
    hub_file(root / name.format("validation"), "metal", [0], NAMES, [500])
    hub_file(root / name.format("test"), "metal", [-1], NAMES)
    for _ in ("unpacked", "remembered"):
        index = load(strict=True)
        assert (index.class_names, sizes(index)) == (
            ("zinc, raw", "iron"),
            {"train": 140, "val": 1},
        )
        last = index.splits["train"][-1]
        assert (last.labels, read_encoded(last)) == ((0,), encode(picture(139)))


def test_parquet_of_lists_of_subsets_and_cut_short(load, choices, root):
    hub_file(
        file := root / "a/train.parquet", "y", [[0, 1], []], {"_type": "List", "feature": NAMES}
    )
    hub_file(root / "b/train.parquet", "y", [1, 2], NAMES)
    assert ("iron", "unused") in choices()
    assert [*labels(choices()["zinc, raw", "iron"]).values()] == [("zinc, raw", "iron"), ()]
    file.write_bytes(file.read_bytes()[:-9])
    assert re.search(r"train\.parquet is truncated", refusal(load, file))


def test_parquet_that_only_names_the_images(put, load, root):
    put("d/1.png", "d/2.png")
    pq.write_table(
        pa.table({"file_name": ["d/1.png", "d/2.png"], "label": [3, 4]}), root / "m.parquet"
    )
    assert labels(load()) == {"d/1.png": ("3",), "d/2.png": ("4",)}


def test_cvat(put, load):
    put("images/Train/a.png", "images/Train/b.png", "images/Test/a.png")
    put(
        "annotations.xml",
        content="""<?xml version="1.0" encoding="utf-8"?><annotations><version>1.1</version>
        <meta><task><labels><label><name>nut</name></label></labels></task></meta>
        <image id="0" name="a.png" subset="Train"><tag label="nut" source="manual"/></image>
        <image id="1" name="b.png" subset="Train">
          <box label="bolt" xtl="1.0" ytl="2.0" xbr="9.0" ybr="8.0"/></image>
        <image id="2" name="a.png" subset="Test"><tag label="bolt"/></image></annotations>""",
    )
    assert labels(load(), "test") == {"images/Test/a.png": ("bolt",)}
    assert labels(load(), "train")["images/Train/a.png"] == ("nut",)
    assert [e.box for e in load(boxes=True).select("all")] == [(1, 2, 9, 8)]


def test_teachable_machine(put, load, choices, root, tmp_path):
    with zipfile.ZipFile(project := tmp_path / "project.tm", "w") as archive:
        archive.writestr("manifest.json", '{"type": "image", "appdata": {"epochs": 50}}')
        for n in range(4):
            archive.writestr(f"Class {n % 2 + 1}-!-{n // 2}.jpg", encode(picture(n), "JPEG"))
    assert next(iter(choices(project))) == ("Class 1", "Class 2")
    put("Class 1-samples.zip", "Class 2-samples.zip", content=project.read_bytes())
    assert "unpack each into a folder" in refusal(load)


def test_cub_200(put, load):
    birds = ["001.Sooty_Albatross", "002.Least_Auklet"]
    paths = [f"{bird}/{bird[4:]}_{n:04}.jpg" for bird in birds for n in range(3)]
    put(*(f"CUB/images/{path}" for path in paths))
    for name, values in {
        "images": paths,
        "classes": birds,
        "image_class_labels": "111222",
        "train_test_split": "110101",
        "bounding_boxes": ["1.0 2.0 9.0 9.0"] * 6,
        "attributes/certainties": ["not visible", "guessing"],
    }.items():
        put(f"CUB/{name}.txt", content=lines(*(f"{n} {own}" for n, own in enumerate(values, 1))))
    put("attributes.txt", content="1 has_bill_shape::curved")
    index = load(strict=True)
    assert labels(index, "test") == {f"CUB/images/{paths[n]}": (birds[n // 3],) for n in (2, 4)}
    assert (index.class_names, sizes(index)) == (tuple(birds), {"train": 4, "test": 2})


def test_coco(put, load):
    for split, found in {"train": [(1, 3), (1, 9), (1, 9)], "val": [(2, 3)]}.items():
        put(f"{split}2017/01.jpg", f"{split}2017/02.jpg")
        images = [{"id": n, "file_name": f"0{n}.jpg", "width": 30} for n in (1, 2)]
        whole = {
            "info": {"year": 2017},
            "images": images,
            "annotations": [
                {"image_id": i, "category_id": c, "bbox": [1, 2, 3, 4]} for i, c in found
            ],
            "categories": [{"id": 3, "name": "car"}, {"id": 9, "name": "stop sign"}],
        }
        put(f"annotations/instances_{split}2017.json", content=json.dumps(whole))
        captions = {"images": images, "annotations": [{"image_id": 1, "caption": "A car."}]}
        put(f"annotations/captions_{split}2017.json", content=json.dumps(captions))
    index = load(strict=True)
    assert labels(index, "train") == {
        "train2017/01.jpg": ("car", "stop sign"),
        "train2017/02.jpg": (),
    }
    assert labels(index, "val") == {"val2017/01.jpg": (), "val2017/02.jpg": ("car",)}


def test_label_studios_json(put, load):
    put("up/1.png", "up/2.png")

    def task(n, choice):
        said, guessed = ([{"result": [{"value": {"choices": [c]}}]}] for c in (choice, "guess"))
        return {
            "id": n,
            "data": {"image": f"/data/{n}.png"},
            "annotations": said,
            "predictions": guessed,
        }

    put("project-1.json", content=json.dumps([task(1, "a"), task(2, "b")]))
    assert labels(load()) == {"up/1.png": ("a",), "up/2.png": ("b",)}


def test_tensorflow_datasets(put, load):
    for split, numbers in {"train": [1, 0], "validation": [1]}.items():
        rows = ({"image": [encode(picture(n))], "label": [n]} for n in numbers)
        records = b"".join(frame(serialize_example(row)) for row in rows)
        put(f"beans/0.1.0/beans-{split}.tfrecord-00000-of-00001", content=records)
    put("beans/0.1.0/label.labels.txt", content="spot\nrust\n")
    put("beans/0.1.0/dataset_info.json", content='{"name": "beans"}')
    index = load()
    assert (index.class_names, [*labels(index, "val").values()]) == (("spot", "rust"), [("rust",)])


def test_describe_tells_all_without_tensorflow(put, root, tmp_path):
    put("img/1.png", "img/2.png", "img/3.png")
    extra = [f"fact {n}" for n in range(30)]
    put("t.csv", content=lines(",".join(["path,label", *extra]), "img/1.png,[b]", "img/2.png,a"))
    script = "from estimator_cls.describe import main; import sys; main(); "
    script += "print('tensorflow' in sys.modules)"
    flags = ["--data", root, "--cache_dir", tmp_path / "cache", "--json", tmp_path / "d.json"]
    text = subprocess.check_output([sys.executable, "-c", script, *flags], text=True)
    assert text.endswith("False\n") and all(repr(name) in text for name in extra)
    assert re.search(r"\[b\] +1\n", text) and "1, in no table: 'img/3.png'" in text
    found = json.loads((tmp_path / "d.json").read_text())
    assert found["classes"] == {"[b]": {"train": 1}, "a": {"train": 1}}
    assert found["columns"]["t.csv"]["unused"] == extra and found["layout"] in text


def test_describe_decodes_a_sample_unless_asked(put, root, tmp_path, capsys):
    put(*(f"a/{n:03}.png" for n in range(400)), content=encode(picture()))
    put("a/001.png", content="cut")

    def described(*flags):
        status = command.main([f"--data={root}", f"--cache_dir={tmp_path}/c", "--json", *flags])
        found = json.loads(capsys.readouterr().out)
        assert status == 2 or "only one class" in found["not_trainable"]
        return status, found["unchecked"], found["left_out"]

    assert described() == (0, 200, {})
    assert described("--check_all", "--strict") == (2, 0, {"not an image": ["a/001.png"]})


# What a stop must say of the cases that no flag reads.
CAUSES = {
    "zip_with_gbk_names": "data.archive_encoding=gbk",
    "white_on_transparent": "dark background",
    "webdataset_shards": "WebDataset",
    "dicom_folders": "16-bit PNG",
    "videos_in_class_folders": "{label}/{group}",
    "arrays_npz": "api.train((images, labels))",
    "pixel_csv": "api.train((images, labels))",
}


@pytest.mark.skipif(not CASES.exists(), reason="the shared inputs are not here")
@pytest.mark.parametrize("file", ["cases.json", "more_cases.json"])
def test_the_shared_cases(tmp_path, capsys, monkeypatch, file):
    monkeypatch.chdir(CASES.parent)

    def is_right(flags, expected):
        status, out = command.main(flags), capsys.readouterr().out
        found = json.loads(out) if status == 0 else {"classes": None}
        if [*(found["classes"] or ())] != expected["classes"]:
            return False
        total = expected.get("total") or sum(expected["splits"].values())
        return (found["splits"], sum(found["splits"].values()), found["multi_label"]) == (
            expected.get("splits", found["splits"]),
            total,
            expected["multi_label"],
        )

    for case in json.loads(CASES.with_name(file).read_text()):
        name, expected = case["name"], case["expect"]
        flags = [f"--data={case['data']}", *case["flags"], f"--cache_dir={tmp_path}", "--json"]
        if name in ("good_only_train", "rest_image_forms") or is_right(flags, expected):
            continue
        assert case["must"] == "explain" and command.main(flags) == 2, name
        message = capsys.readouterr().err
        printed = [
            shlex.split(line)[2:] for line in re.findall("estimator-cls describe .*", message)
        ]
        assert (
            CAUSES[name] in message
            if name in CAUSES
            else any(is_right(choice, expected) for choice in printed)
        ), name
