"""The rule that a reading must account for the data, and the ways to choose one."""

import contextlib
import itertools
import json
import os
import pty
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.feather
import pytest
from PIL import Image, ImageDraw, ImageFilter

from estimator_cls import api
from estimator_cls.config import Config, DataConfig
from estimator_cls.data import load_data
from estimator_cls.data.data_record import data_changes, write_data_record
from estimator_cls.data.readers.detect import read_listing
from estimator_cls.data.readers.pattern import Patterns, escaped
from estimator_cls.data.readers.reading import UnclearDataError
from estimator_cls.data.streaming import list_images
from estimator_cls.errors import InputError
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import labels_text
from estimator_cls.training.data_source import load_index
from tests.data.kinds import encode, picture
from tests.data.test_published import NAMES, hub_file, lines
from tests.data.views import ids_by_split, labels, load_chosen, reasons, refusal, sizes


def soft_mask(seed=0, kind="PNG"):
    image = Image.new("L", picture().size)
    ImageDraw.Draw(image).rectangle((4 + seed % 9, 5, 9 + seed % 9, 9), 255)
    return encode(image.filter(ImageFilter.GaussianBlur(0.9)), kind)


def test_a_clone_is_read_by_its_table_and_not_by_its_top_folders(put, load, choices, root):
    put("doc/overview.png", *(f"src/pkg/data/images/{n}.png" for n in range(6)))
    put("src/pkg/main.py", content="pass")
    rows = (f"images/{n}.png  {'ab'[n % 2]}" for n in range(6))
    put("src/pkg/data/labels.csv", content=lines(*rows))
    assert (index := load()).class_names == ("a", "b")
    assert reasons(index) == {"doc/overview.png": "in no table"}
    (root / "src/pkg/data/labels.csv").unlink()
    assert [*choices()] == [("doc", "src")]


@pytest.mark.parametrize("cell", ["p{n}", "data/scans/p{n}/"])
def test_a_table_may_label_whole_folders(put, load, choices, cell):
    put(*(f"scans/p{n}/{view}.png" for n in range(6) for view in "ab"))
    rows = (f"{cell.format(n=n)},{'xy'[n % 2]}" for n in range(6))
    put("patients.csv", content=lines("patient,diagnosis", *rows))
    index = choices()["x", "y"]
    assert labels(index)["scans/p1/b.png"] == ("y",)
    assert len({example.group for example in index.select("all")}) == 6


def test_numbered_folders_may_be_batches_of_named_files(put, choices):
    put(*(f"line{n}/{name}_{n}{k}.png" for n in range(3) for name in ("ok", "ng") for k in "12"))
    assert {("ng", "ok"), ("line0", "line1", "line2")} <= choices().keys()


def test_lists_count_their_classes_together_or_not_at_all(put, load):
    put(*(f"{n}.png" for n in range(12)))
    put("classes.txt", content="cat\ndog\nfox")
    put("val.txt", content=lines(*(f"{n}.png {1 + n % 2}" for n in range(6, 12))))
    put("train.txt", content=lines(*(f"{n}.png {1 + n % 3}" for n in range(6))))
    assert labels(load())["6.png"] == labels(load())["0.png"] == ("cat",)
    put("train.txt", content=lines(*(f"{n}.png {1 + n % 2}" for n in range(6))))
    assert load().class_names == ("1", "2")


def test_a_column_that_may_not_be_the_labels_is_a_question(put, choices):
    put(*(f"{n}.png" for n in range(6)))
    rows = (f"{n}.png,{'ab'[n % 2]},{'ab'[n < 3]}" for n in range(6))
    put("t.csv", content=lines("path,label,corrected_label", *rows))
    assert ("a", "b") in choices()
    rows = (f"{n}.png,{('nut', 'bolt')[n % 2]},{('dent', 'rust')[n < 3]}" for n in range(6))
    put("t.csv", content=lines("path,category,defect_type", *rows))
    assert {*choices()} == {("bolt", "nut"), ("dent", "rust")}
    put("t.csv", content=lines("path,photographer", *(f"{n}.png,{'ab'[n % 2]}" for n in range(6))))
    assert [*choices()] == [("a", "b")]


def test_a_size_that_is_also_an_id_hides_no_table(put, load):
    put(*(f"test/{n:05}.png" for n in range(4)))
    rows = (f'"2"\t"{"ab"[n % 2]}"\t"test/{n:05}.png"' for n in range(4))
    put("t.tsv", content=lines('"Width"\t"ClassId"\t"Path"', *rows))
    assert load().class_names == ("a", "b")


def test_the_work_of_a_reading_grows_with_the_files_and_no_faster(put, root, tmp_path):
    def python_steps(count):
        put(*(f"{n % 3}/{n}.png" for n in range(count)), content="never opened")
        put("t.csv", content=lines("id,label", *(f"{n},kind {n % 4}" for n in range(count))))
        put("test.txt", content=lines(*(f"{n}.png" for n in range(0, count, 5))))
        steps = itertools.count()

        def trace(*_):
            next(steps)
            return trace

        sys.settrace(trace)
        try:
            read_listing(root, DataConfig(), tmp_path / "cache")
        finally:
            sys.settrace(None)
        return next(steps)

    python_steps(20)  # It imports and compiles what the others use.
    first, second = np.diff([python_steps(count) for count in (400, 800, 1600)])
    assert second < 2.2 * first


def test_a_class_called_mask_stays(put, load):
    put(*(f"{name}/{n}.png" for name in ("real", "photo", "mask") for n in range(3)))
    assert (index := load()).class_names == ("mask", "photo", "real") and not index.skipped


@pytest.mark.parametrize("mask", ["{c}/{c}{n}.png", "{c}/gt/{c}{n}.jpg", "labels/{c}{n}.png"])
def test_masks_with_soft_edges_are_left_out(put, load, mask):
    for name, n in ((name, n) for name in "ab" for n in range(4)):
        put(f"{name}/{name}{n}.jpg", content=encode(picture(n + 9 * ord(name)), "JPEG"))
        put(mask.format(c=name, n=n), content=soft_mask(n, "JPEG" if "jpg" in mask else "PNG"))
    index = load()
    assert sizes(index) == {"train": 8} and Counter(reasons(index).values()) == {"a mask": 8}


def test_an_id_takes_the_photo_and_not_its_mask(put, load):
    put("1.tif", "2.tif")
    put("1.png", "2.png", content=soft_mask())
    table = put("t.csv", content="id,label\n1,a\n2,b")
    assert labels(load(table)) == labels(load()) == {"1.tif": ("a",), "2.tif": ("b",)}


def test_ids_match_files_padded_with_zeros(put, load):
    put(*(f"cells/{n:03}.png" for n in (0, 7, 100, 101, 102)), "cells/0102.png")
    table = put("t.csv", content="id,label\n0,a\n7,b\n100,a\n101,b\n102,a")
    assert [*labels(load(table, strict=True))] == [
        f"cells/{n:03}.png" for n in (0, 7, 100, 101, 102)
    ]


def test_blank_rows_beside_one_list_are_a_question(put, load):
    put(*(f"{n}.png" for n in range(5)))
    table = put("t.csv", content="path,label\n0.png,cat\n1.png,dog\n2.png,cat;dog\n3.png,\n4.png,")
    assert "2 rows are blank" in refusal(load, table)
    assert sizes(load(table, manifest={"blank": "skip"})) == {"train": 3}
    assert labels(load(table, manifest={"blank": "negative"}))["3.png"] == ()


@pytest.mark.parametrize("mark", ["-1", "-1.0", "None", "nan", "N/A"])
def test_a_placeholder_in_a_table_is_a_question(put, load, choices, mark):
    put(*(f"{n}.png" for n in range(3)))
    table = put("t.csv", content=f"path,label\n0.png,a\n1.png,b\n2.png,{mark}")
    assert [set(names) for names in choices(table)] == [{"a", "b"}, {"a", "b", mark}]
    put("t.csv", content=f"path,label\n0.png,1\n2.png,{mark}")
    assert set(load(table).class_names) == {"1", mark}


@pytest.mark.parametrize("name", ["no_label", "Unlabeled", "not labelled", "_unlabelled"])
def test_a_folder_of_unlabelled_images_is_no_class(put, load, name):
    put("none/1.png", "b/2.png", *(f"{name}/{n}.png" for n in range(5)))
    assert load().class_names == ("b", "none")
    assert name in load(no_label=[]).class_names


@pytest.mark.parametrize(
    "write", [str, lambda row: str(np.array(row, float)), lambda row: " ".join(map(str, row))]
)
def test_one_hot_cells(put, load, write):
    put(*(f"{n}.png" for n in range(3)))
    rows = (f'{n}.png,"{write(row)}"' for n, row in enumerate(np.eye(3, dtype=int).tolist()))
    index = load(put("t.csv", content=lines("path,label", *rows)))
    assert labels(index) == {f"{n}.png": (str(n),) for n in range(3)} and not index.multi_label


def test_scores_are_no_labels(put, load):
    put("0.png", "1.png")
    table = put("t.csv", content='path,label\n0.png,"[0.9, 0.1]"\n1.png,"[0.2, 0.8]"')
    assert "holds scores" in refusal(load, table)


@pytest.mark.parametrize(
    ("given", "classes"),
    [
        (np.eye(3)[[0, 1, 2, 2]].tolist(), {"0": 1, "1": 1, "2": 2}),
        (np.eye(2, dtype=bool)[[0, 1, 1, 1]].tolist(), {"0": 1, "1": 3}),
        ([["a"], ["b"], [None], None], {"a": 1, "b": 1}),
        (["a", "b", float("nan"), None], {"a": 1, "b": 1}),
    ],
)
def test_labels_in_memory(tmp_path, given, classes):
    images = [picture(n) for n in range(4)]
    found = api.describe((images, given), config=Config(), settings={"project.cache_dir": tmp_path})
    assert {name: counts["train"] for name, counts in found.classes.items()} == classes


@pytest.mark.parametrize("seed", range(3))
def test_known_copies_stay_on_one_side(put, load_training, seed):
    put(*(f"{c}/{n}_jpg.rf.{copy:032x}.jpg" for c in "ab" for n in range(5) for copy in range(3)))
    splits = ids_by_split(load_training(seed=seed))
    train, val = ({name.partition(".")[0] for name in splits[split]} for split in ("train", "val"))
    assert val and not train & val


def test_traffic_signs_keep_their_test_labels(put, load):
    put(*(f"Train/{c}/{c}_{n}.png" for c in range(3) for n in range(2)))
    put(*(f"{folder}/{c}.png" for folder in ("Test", "Meta") for c in range(3)))
    rows = (f"30,5,5,25,25,{c},Train/{c}/{c}_{n}.png" for c in range(3) for n in range(2))
    header = "Width,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,ClassId,Path"
    put("Train.csv", content=lines(header, *rows))
    put(
        "Test.csv", content=lines(header, *(f"30,5,5,25,25,{2 - c},Test/{c}.png" for c in range(3)))
    )
    put(
        "Meta.csv",
        content=lines("Path,ClassId,ShapeId", *(f"Meta/{c}.png,{c},1" for c in range(3))),
    )
    index = load(strict=True)
    assert sizes(index) == {"train": 6, "test": 3}
    assert labels(index, "test")["Test/0.png"] == ("2",)


def test_several_ways_to_split_are_offered(put, choices, load):
    put(*(f"images/{c}/{n}.png" for c in "ab" for n in range(2)))
    for fold in (0, 1):
        put(f"lists/train{fold}.txt", content=f"a/{fold}.png\nb/{fold}.png")
        put(f"lists/test{fold}.txt", content=f"a/{1 - fold}.png\nb/{1 - fold}.png")
    assert choices().keys() == {("a", "b")}
    index = load(label_files=["lists/train1.txt", "lists/test1.txt"])
    assert ids_by_split(index)["test"] == ["images/a/0.png", "images/b/0.png"]


def test_a_broken_table_is_never_passed_over(put, load, choices):
    put("a/1.png", "a/2.png", "b/3.png", "b/4.png")
    put("t.csv", content='path,label\n1.png,x\n2.png,"y\n3.png,x')
    assert "line 3: a quotation mark" in refusal(load) and [*choices()] == [("a", "b")]


def test_a_saved_hugging_face_folder(load, root):
    for split, seeds in {"train": [0, 1], "holdout": [2], "extra": [3]}.items():
        hub_file(
            root / split / "data-00000-of-00001.arrow", "y", [0, 1][: len(seeds)], NAMES, seeds
        )
        state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
        (root / split / "state.json").write_text(json.dumps(state))
    hub_file(root / "train/cache-0a1b.arrow", "y", [0, 1], NAMES)
    (root / "dataset_dict.json").write_text('{"splits": ["train", "holdout", "extra"]}')
    index = load(strict=True)
    assert sizes(index) == {"train": 2, "test": 1}
    assert reasons(index) == {"extra/data-00000-of-00001.arrow": "in no split"}


@pytest.mark.parametrize("name", ["t.feather", "t.arrow"])
def test_feather(load, root, name):
    images = [encode(picture(n)) for n in range(2)]
    pyarrow.feather.write_feather(pa.table({"image": images, "label": ["a", "b"]}), root / name)
    assert load().class_names == load(root / name).class_names == ("a", "b")


def test_a_workbook_with_a_sheet_for_each_split(put, load, root):
    put(*(f"img/{n:02}.png" for n in range(4)))
    book = openpyxl.Workbook()
    book.active.append(["Read me", "first"])
    for title, ids in {"Train": (0, 1), "Test": (2, 3)}.items():
        sheet = book.create_sheet(title)
        for row in (["Parts of June"], [], ["Image ID", "Class"], *([n, n % 2 + 1.0] for n in ids)):
            sheet.append(row)
    book.save(root / "parts.xlsx")
    for index in (load(strict=True), load(root / "parts.xlsx")):
        assert index.class_names == ("1", "2")
        assert ids_by_split(index)["test"] == ["img/02.png", "img/03.png"]
    assert "is damaged" in refusal(load, put("parts.xlsx", content="PK"))


def test_a_skipped_task_has_no_label_even_among_lists(put, load):
    put(*(f"{n}.png" for n in range(4)))

    def task(n, *choices, skipped=False):
        annotation = {"result": [{"value": {"choices": choices}}], "was_cancelled": skipped}
        return {"data": {"image": f"/up/{n}.png"}, "annotations": [annotation] * bool(choices)}

    tasks = [task(0, "a", "b"), task(1, "b"), task(2, "a", skipped=True), task(3)]
    put("export.json", content=json.dumps(tasks))
    assert reasons(load()) == {"2.png": "no label", "3.png": "no label"}


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a/1.dcm", b"x", "DICOM.*16-bit PNG"),
        ("a/IM0001.dicom", bytes(128) + b"DICM", "DICOM"),
        ("a/1.MP4", b"x", "video.*ffmpeg"),
        ("set.npz", b"PK", r"NumPy.*api\.train"),
        ("imagelabels.mat", b"x", "MATLAB.*loadmat"),
        ("labels.ods", b"x", r"\.xlsx"),
        (
            "t.csv",
            "label," + ",".join(f"p{n}" for n in range(64)) + "\n" + "1," * 64 + "1",
            "pixels",
        ),
    ],
)
def test_formats_that_are_not_read_are_named(put, load, name, content, words):
    put(name, content=content)
    with pytest.raises(InputError, match=words):
        load()


def test_a_class_in_an_unread_format_does_not_vanish(put, load):
    put("a/1.png", "b/2.png")
    put("c/1.dcm", content="x")
    assert "DICOM" in refusal(load)


def test_an_image_that_is_blank_on_white_is_named(put, load):
    put("a/1.png", "b/2.png")
    for name, colour in {"a/white.png": "white", "b/black.png": "black"}.items():
        strokes = Image.new("RGBA", (9, 9))
        ImageDraw.Draw(strokes).line((0, 0, 8, 8), colour)
        put(name, content=encode(strokes))
    assert "a/white.png: blank" in refusal(load)
    assert [*reasons(load(max_bad_fraction=1))] == ["a/white.png"]


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("{split}/{group}/{_}_{label}_{_}.jpg", "Valid/p7/20_1_0_99.JPG", ("1", "val", "p7")),
        ("**/{label}/*", "a/b/c/1.png", ("c", None, None)),
        ("**/{label}/*", "c/1.png", ("c", None, None)),
        ("./{label}/{label}/**", "fruit/pear/x/1.png", ("fruit pear", None, None)),
        ("*/{label}.*", "x/ox.1.png", ("ox", None, None)),
        ("{split}/{label}/*", "docs/a/1.png", None),
        ("{label}/*.png", "a/b/1.png", None),
        ("{_}_" * 30 + "{label}.png", "a_" * 100, None),
        (escaped("v{1}*\\/") + "{label}/*", "v{1}*\\/a/1.png", ("a", None, None)),
        ("caf\u00e9/{label}/*", "cafe\u0301/a/1.png", ("a", None, None)),
    ],
)
def test_what_a_pattern_reads(pattern, path, expected):
    fields = Patterns([pattern]).match(path)
    assert (fields and fields[:3]) == expected


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("{class}/*", "{class} is not understood"),
        ("{label/*", "{ is not understood"),
        ("{label}{group}.png", "nothing tells where"),
        ("{label}/*.jpg", "must match an image's whole path"),
    ],
)
def test_a_pattern_that_is_wrong(put, load, pattern, words):
    put("a/1.png")
    assert words in refusal(load, pattern=pattern)


def test_a_pattern_selects_and_groups_a_tables_images(put, load):
    put(*(f"{camera}/p{n}_x.png" for camera in ("left", "right") for n in range(2)))
    rows = (f"{camera}/p{n}_x.png,{'ab'[n]}" for camera in ("left", "right") for n in range(2))
    table = put("t.csv", content=lines("path,label", *rows))
    for index in (load(pattern="left/{group}_*"), load(table, pattern="left/{group}_*")):
        assert {(e.id, e.label_names, e.group) for e in index.select("all")} == {
            ("left/p0_x.png", ("a",), "p0"),
            ("left/p1_x.png", ("b",), "p1"),
        }


def test_images_to_be_predicted_never_stop_and_a_models_classes_choose(put, root, tmp_path):
    put("Dataset/a/1.png", "Dataset/b/2.png", "Examples/3.png")
    config = DataConfig(path=root)
    assert len(list_images(config, tmp_path).entries) == 3
    assert load_data(config, cache_dir=tmp_path, model_classes="ab").class_names == ("a", "b")


@pytest.mark.parametrize(("typed", "status"), [("9\n1\n", 0), ("\n", 2)])
def test_a_terminal_is_asked(put, root, tmp_path, typed, status):
    put("Dataset/a/1.png", "Dataset/b/2.png", "Examples/3.png")
    ours, theirs = pty.openpty()
    os.write(ours, typed.encode())
    command = ["-m", "estimator_cls.describe", f"--data={root}", f"--cache_dir={tmp_path}/c"]
    done = subprocess.run(
        [sys.executable, *command], stdin=theirs, stderr=theirs, stdout=subprocess.PIPE, timeout=60
    )
    shown = os.read(ours, 2**16).decode()
    os.close(ours)
    os.close(theirs)
    assert "--pattern 'Dataset/{label}/**'" in shown and done.returncode == status
    assert (b"2 images in 2 classes" in done.stdout) == (status == 0)


CLASSES = ["cat", "dog", "mask", "photo", "train", "0", "1", "none", "Red Oak", "ok", "grade_2"]
PHOTOS = [encode(picture(seed)) for seed in range(64)]


def build_tree(rng, root):
    """Write a data set with known labels. Return those by path, and what makes it untidy."""
    flaws = set(rng.sample(["wrapper", "stray", "table", "masks", "stored"], rng.randrange(4)))
    classes = rng.sample(CLASSES, rng.randrange(2, 5))
    top = rng.choice(["data/", "v2/raw/", "src/pkg/assets/"]) if "wrapper" in flaws else ""
    splits = rng.choice([{"": "train"}, {"train/": "train", "Valid/": "val", "test/": "test"}])
    by_table, truth, files = rng.random() < 0.4, {}, {}
    store = rng.choice(["batch1/", "images/"]) * ("stored" in flaws)
    mask = rng.choice(["{folder}{n}.png", "{folder}{n}_mask.png", "{folder}masks/{n}.png"])
    for split_folder, split in splits.items():
        for name in [name for name in classes for _ in range(rng.randrange(3, 6))]:
            n, folder = len(truth), top + split_folder + ("" if by_table else f"{name}/")
            folder += store.replace("1", str(n % 2))
            files[f"{folder}{n}.jpg"] = PHOTOS[n % 64]
            truth[f"{folder}{n}.jpg"] = (name,), split
            if "masks" in flaws:
                files[mask.format(folder=folder, n=n)] = soft_mask(n)
    if by_table:
        rows = (f"{path.removeprefix(top)},{name}" for path, ((name,), _) in truth.items())
        files[f"{top}index.csv"] = lines(f"file,{rng.choice(['label', 'kind'])}", *rows).encode()
    if "stray" in flaws:
        stray = rng.choice(["docs/", "examples/", "doc/img/", *["gallery/"] * bool(top)])
        files |= {f"{stray}fig{n}.png": PHOTOS[-n] for n in range(rng.randrange(1, 40))}
    if "table" in flaws:
        column = rng.choice(["rating", "author", "label", "site"])
        rows = (f"{path.rpartition('/')[2]},{rng.randrange(1, 4)}" for path in truth)
        files["facts.csv"] = lines(f"filename,{column}", *rows).encode()
        if by_table and column == "label" and b"kind" in files[f"{top}index.csv"]:
            del files["facts.csv"]  # It alone would say `label`, and so be the labels.
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content)
    return truth, flaws


def test_any_tree_gives_its_labels_or_stops(tmp_path):
    def found(index):
        return {e.id: (e.label_names, s) for s, part in index.splits.items() for e in part}

    outcomes = Counter()
    for seed in range(120):
        truth, flaws = build_tree(random.Random(seed), tmp_path / str(seed))
        config, cache = DataConfig(path=tmp_path / str(seed)), tmp_path / "cache"
        try:
            assert found(load_data(config, cache_dir=cache)) == truth, (seed, flaws)
            outcomes["read"] += 1
        except UnclearDataError as stop:
            assert flaws & {"stray", "table"}, (seed, flaws)
            offered = (found(load_chosen(config, choice, cache)) for choice in stop.choices)
            assert truth in offered, (seed, flaws)
            outcomes["stopped"] += 1
    assert outcomes["read"] > 2 * outcomes["stopped"] > 20, outcomes


def started_run(folder, index):
    run = RunFolder(folder)
    (run.checkpoints.folder / "1").mkdir(parents=True)
    (run.checkpoints.folder / "1/state.json").write_text("{}")
    run.labels_file.write_text(labels_text(index.class_names))
    index.write_skipped(run.skipped_file)
    write_data_record(run.examples_file, index)
    return run


def config_for(root, **settings):
    project = {"cache_dir": root.parent / "cache"}
    return Config(data=DataConfig(path=root, **settings), project=project)


@pytest.mark.parametrize("by_table", [False, True])
def test_a_resume_keeps_its_reading_whatever_has_come_since(put, root, tmp_path, by_table):
    names = [f"set/{'images' if by_table else 'ab'[n % 2]}/{n}.png" for n in range(10)]
    put(*names)
    if by_table:
        put("t.csv", content=lines("path,label", *(f"{p},{n % 2}" for n, p in enumerate(names))))
    run = started_run(tmp_path / "run", index := load_index(config_for(root)))
    put("docs/1.png")
    put("u.csv", content=lines("path,label", *(f"{p},{n // 5}" for n, p in enumerate(names))))
    with pytest.raises(UnclearDataError):
        load_index(config_for(root))
    resumed = load_index(config_for(root), run)
    assert (resumed.splits, resumed.readings) == (index.splits, index.readings)


def test_a_stored_reading_gives_way_to_data_that_is_laid_out_anew(put, root, tmp_path):
    put(*(f"old/set/{'ab'[n % 2]}/{n}.png" for n in range(10)))
    run = started_run(tmp_path / "run", load_index(config_for(root / "old")))
    (root / "old/set").rename(root / "new")
    assert not data_changes(run.examples_file, load_index(config_for(root / "new"), run))


# How an earlier release read each folder, in today's words.
EARLIER_READINGS = {
    "a table beat the folders": {"label_files": ["ratings.csv"]},
    "masks were photos": {"labels_from": "folders", "keep_masks": True},
    "no_label was a class": {"labels_from": "folders", "no_label": []},
    "a wrapper's neighbour was a class": {"pattern": "{label}/**"},
}


@pytest.mark.parametrize("settings", EARLIER_READINGS.values(), ids=EARLIER_READINGS)
def test_an_earlier_releases_run_resumes_with_its_own_reading(put, root, tmp_path, settings):
    names = [f"set/{('a', 'b', 'no_label')[n % 3]}/{n}.jpg" for n in range(18)]
    put(*names)
    put(*(name.replace("jpg", "png") for name in names), content=soft_mask())
    put("ratings.csv", content=lines("file,rating", *(f"{n}.jpg,{n % 2}" for n in range(18))))
    put(*[f"more/{n}.png" for n in range(100, 104)] if "pattern" in settings else ["top.png"])
    index = load_index(config_for(root, **settings))
    run = started_run(tmp_path / "run", index)
    record = json.loads(run.examples_file.read_text())
    run.examples_file.write_text(json.dumps({"format_version": 1, "ids": record["ids"]}))

    resumed = load_index(config_for(root), run)
    assert resumed.class_names == index.class_names
    assert not data_changes(run.examples_file, resumed)

    put("set/a/0.jpg")  # Other pixels.
    with contextlib.suppress(UnclearDataError):
        assert data_changes(run.examples_file, load_index(config_for(root), run))
