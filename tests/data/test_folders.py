import csv
import io
import os
import subprocess
import sys
import tarfile
import zipfile

import pytest
from PIL import Image

from estimator_cls.data import DataIndex, Skipped, read_encoded, scan
from estimator_cls.data.demo import write_digits
from estimator_cls.data.loading import BadDataError
from estimator_cls.errors import InputError
from tests.data.kinds import CONVERTED_KINDS, GRAPH_KINDS, encode, picture
from tests.data.views import content, ids_by_split, labels, reasons


def test_nested_and_linked_folders_take_the_top_folders_name(root, put, load, tmp_path):
    put("cat/a.png", "cat/2020/june/b.png", "dog/no_extension", "dog/wrong.jpg")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/c.png").write_bytes(encode(picture(99)))
    (root / "fox").symlink_to(tmp_path / "elsewhere")
    (root / "cat/loop").symlink_to(root)
    (root / "cat/2020/up").symlink_to(root / "cat")
    assert labels(load()) == {
        "cat/a.png": ("cat",),
        "cat/2020/june/b.png": ("cat",),
        "dog/no_extension": ("dog",),
        "dog/wrong.jpg": ("dog",),
        "fox/c.png": ("fox",),
    }


@pytest.mark.parametrize("val", ["val", "Valid", "VALIDATION"])
def test_split_folders_and_labels_by_name(put, load, val):
    put(
        "Train/ant/1.png",
        "Train/bee/1.png",
        "Train/cow/1.png",
        f"{val}/cow/1.png",
        "TEST/bee/1.png",
    )
    index = load()
    assert [len(index.splits[name]) for name in ("train", "val", "test")] == [3, 1, 1]
    assert (index.select("val")[0].labels, index.select(None)[0].labels) == ((2,), (1,))
    assert len(index.select("all")) == 5


def test_a_class_may_be_called_test_and_numbers_sort_as_numbers(put, load, root):
    put("a/test/1.png", "a/control/1.png", "b/10/1.png", "b/9/1.png")
    assert load(root / "a").class_names == ("control", "test")
    assert load(root / "b").class_names == ("9", "10")
    with pytest.raises(InputError, match=r"no split 'val'. Choose one of: train, all"):
        load(root / "a").select("val")


def test_clutter_is_ignored_and_loose_images_are_reported(put, load):
    put("cat/a.png", "dog/a.png", "stray.png", "__MACOSX/cat/a.png", "cat/.ipynb_checkpoints/a.png")
    put("cat/.DS_Store", "cat/._a.png", "dog/Thumbs.db", "LICENSE.txt", content="junk")
    index = load(strict=True)
    assert (index.class_names, reasons(index)) == (("cat", "dog"), {"stray.png": "no label"})
    assert labels(load(keep_unlabelled=True))["stray.png"] == ()


@pytest.fixture
def spoiled(root, put):
    put(*(f"{name}/{number}.png" for name in ("cat", "dog") for number in range(30)))
    put("cat/empty.jpg", content=b"")
    put("cat/cut.jpg", content=GRAPH_KINDS["jpeg"][:-40])
    put("dog/=page.png", content="<html>")
    (root / "dog/gone.png").symlink_to(root / "nowhere")
    os.mkfifo(root / "dog/pipe.png")


def test_bad_files_are_skipped_counted_and_listed(spoiled, load, log, tmp_path):
    index = load()
    assert len(index.select("all")) == 60
    assert "Skipped 5 of 65" in log.text
    index.write_skipped(tmp_path / "skipped.csv")
    with (tmp_path / "skipped.csv").open() as file:
        rows = {row["id"]: row["reason"].split(":")[0] for row in csv.DictReader(file)}
    assert rows == {
        "cat/cut.jpg": "truncated or damaged image",
        "cat/empty.jpg": "empty file",
        "dog/=page.png": "not an image",
        "dog/gone.png": "file not found",
        "dog/pipe.png": "cannot be read",
    }


@pytest.mark.parametrize(
    ("settings", "words"), [({"strict": True}, "--strict"), ({"max_bad_fraction": 0.07}, "than 7%")]
)
def test_too_many_bad_files_are_an_error(spoiled, load, settings, words):
    with pytest.raises(BadDataError, match=words) as caught:
        load(**settings)
    assert "cat/empty.jpg: empty file" in str(caught.value)
    assert len(caught.value.index.skipped) == 5


def test_no_cell_of_skipped_csv_is_a_formula(tmp_path):
    names = ["=1+1", "+a", "-a", "@a", " =a", "\t=a"]
    DataIndex("", (), False, {}, [Skipped(name, name) for name in names]).write_skipped(
        tmp_path / "s"
    )
    with (tmp_path / "s").open() as file:
        assert list(csv.reader(file))[1:] == [[f"'{name}"] * 2 for name in names]


def test_a_second_start_decodes_only_what_changed(put, load, monkeypatch, tmp_path):
    changed = put("cat/a.png", "cat/b.png", "dog/a.png")
    first = load()
    probed = []
    probe_all = scan.probe_all
    monkeypatch.setattr(
        scan, "probe_all", lambda own, *rest: probed.extend(own) or probe_all(own, *rest)
    )
    assert (load(), probed) == (first, [])

    before = changed.stat()
    changed.write_bytes(bytes(before.st_size))
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reasons(load(max_bad_fraction=1)) == {"cat/a.png": "not an image"}
    assert [source.path for source in probed] == [str(changed)]

    for memo in (tmp_path / "cache").rglob("*.json"):
        memo.write_bytes(memo.read_bytes()[:-9])
    assert len(load(max_bad_fraction=1).select("all")) == 2
    with pytest.raises(BadDataError, match="megapixels"):
        load(max_megapixels=0.0001)


def test_worker_processes_find_what_threads_do(spoiled, load, monkeypatch):
    threaded = load()
    monkeypatch.setattr(scan, "_PROCESSES_FROM", 1)
    assert load(threads=2, max_megapixels=100) == threaded


def test_a_file_that_vanishes_after_the_scan_is_named(put, load):
    path = put("cat/a.png")
    example = load().select("all")[0]
    path.unlink()
    with pytest.raises(InputError, match=r"cat/a\.png .* can no longer be read"):
        read_encoded(example)


def test_pillows_own_size_limit_does_not_undercut_ours(put, load, monkeypatch):
    put(".22/a.tif", content=CONVERTED_KINDS["tiff"])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    (example,) = load().select("all")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)  # As in a process that did not scan.
    assert read_encoded(example).startswith(b"\x89PNG")


def test_a_file_name_need_not_be_utf8(put, load):
    path = put(os.fsdecode(b"cat/caf\xe9.png"))
    for _ in ("scanned", "remembered"):
        (example,) = load().select("all")
        assert (example.id, read_encoded(example)) == ("cat/caf\\xe9.png", path.read_bytes())


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["cat/1", "cat/2"], "only one class, 'cat'"),
        (["cat/1", "dog/1", "fox/.DS_Store"], "Empty classes.*'fox'"),
        (["train/cat/1", "train/dog/1", "val/dogs/1"], "validation.*unknown.*'dogs'.*mean dog"),
        (["train/cat/1", "train/dog/1", "test/fox/1"], "test data.*unknown.*'fox'"),
        (["cat/1", "Cat/1"], "only in letter case"),
        (["caf\u00e9/1", "cafe\u0301/1"], "only in Unicode form"),
        (["cat/1", "cat /1"], "only in spaces"),
        (["cat/1", "a\nb/1"], "line break"),
        (["cat/1", os.fsdecode(b"\xff/1")], "not UTF-8"),
        (["val/cat/1", "val/dog/1"], "no usable training images"),
        (["train/1.png", "test/1.png"], "no class folders"),
        (["1.png"], "no usable labelled images"),
        (["cat/1", "dog/1"], "No validation split can be made"),
    ],
)
def test_faults_in_the_classes_are_named(put, load_training, files, words):
    put(*files)
    with pytest.raises(InputError, match=words):
        load_training()


def test_similar_names_can_be_allowed(put, load):
    put("a/1.png", "A/1.png")
    assert load(allow_similar_classes=True).class_names == ("A", "a")


def test_eval_data_is_the_validation_split(put, load_training, root):
    twin = put("one/ant/1.png", "one/bee/1.png")
    put("two/bee/2.png", content=twin.read_bytes())
    index = load_training(root / "one", eval_path=root / "two")
    assert ids_by_split(index) == {"train": ["ant/1.png", "bee/1.png"], "val": ["bee/2.png"]}
    assert index.splits["val"][0].labels == (1,)


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "no_suffix"])
def test_an_archive_reads_as_its_folder(put, load, root, tmp_path, name):
    put("train/cat/\u00e9.png", "train/dog/1.png", "val/dog/1.png", "__MACOSX/._train")
    (root / "val/dog/2.png").symlink_to("../../train/dog/1.png")
    if name.endswith(".zip"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for path in root.rglob("*"):
                archive.write(path, path.relative_to(tmp_path))
    else:
        with tarfile.open(tmp_path / name, "w:gz" if name.endswith("gz") else "w") as archive:
            archive.add(root, "wrapper")
    for _ in ("unpacked", "remembered"):
        assert content(load(tmp_path / name)) == content(load())
    assert load(tmp_path / name).name == name.partition(".")[0]


def test_no_member_escapes_the_cache(load, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    png = GRAPH_KINDS["png"]
    escapes = [f"{'../' * 5}outside/1.png", f"{outside}/2.png", "..\\" * 5 + "outside\\3.png"]
    with (
        tarfile.open(tmp_path / "a.tar", "w") as tar,
        zipfile.ZipFile(tmp_path / "a.zip", "w") as zip,
    ):
        link = tarfile.TarInfo("cat/link")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside)
        tar.addfile(link)
        for name in ["cat/ok.png", "cat/link/4.png", *escapes]:
            info = tarfile.TarInfo(name)
            info.size = len(png)
            tar.addfile(info, io.BytesIO(png))
            zip.writestr(name, png)
    for name in ("a.tar", "a.zip"):
        found = reasons(load(tmp_path / name, max_bad_fraction=1))
        assert {found[member] for member in escapes} == {"its path leads out of the archive"}
    assert not list(outside.iterdir())
    assert not any(path.is_symlink() for path in (tmp_path / "cache").rglob("*"))


def test_an_archives_manifest_reaches_no_file_outside(put, load, tmp_path):
    private = put("private.png")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("set/a.png", GRAPH_KINDS["png"])
        archive.writestr("set/labels.csv", f"path,label\na.png,cat\n{private},dog\n")
    assert labels(load(tmp_path / "a.zip", max_bad_fraction=1)) == {"a.png": ("cat",)}


@pytest.mark.parametrize(("mode", "kept"), [("w", 2048), ("w", 2100), ("w", 700), ("w:gz", 900)])
def test_a_truncated_archive_is_an_error(load, tmp_path, mode, kept):
    with tarfile.open(tmp_path / "a.tar", mode) as archive:
        for number in range(4):
            info = tarfile.TarInfo(f"cat/{number}.png")
            info.size = 1500
            archive.addfile(info, io.BytesIO(encode(picture(number)).ljust(1500)))
    os.truncate(tmp_path / "a.tar", kept)
    with pytest.raises(InputError, match="truncated or damaged archive"):
        load(tmp_path / "a.tar")


def test_a_path_that_is_not_there(load, root):
    with pytest.raises(InputError, match="does not exist"):
        load(root / "typo")
    with pytest.raises(InputError, match="No file matches"):
        load(root / "*.tfrecord")


def test_the_demo_has_every_digit_in_every_split(load, tmp_path):
    index = load(write_digits(tmp_path / "cache"))
    assert len(index.select("all")) == 1797
    assert [{e.labels[0] for e in own} for own in index.splits.values()] == [set(range(10))] * 3


def test_loading_needs_neither_tensorflow_nor_a_utf8_locale(put, root, tmp_path):
    put("caf\u00e9/1.png")
    manifest = put("m.csv", content="path,label\ncaf\u00e9/1.png,caf\u00e9")
    (root / "empty").mkdir()
    script = """
import pathlib, sys
from estimator_cls import config, data
for path in sys.argv[2:]:
    index = data.load_data(config.DataConfig(path=path), cache_dir=pathlib.Path(sys.argv[1]))
    print(ascii(index.select("all")[0].label_names[0]), "tensorflow" in sys.modules)
"""
    command = [sys.executable, "-c", script, tmp_path / "cache", root, manifest]
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert subprocess.check_output(command, text=True, env=ascii_only) == "'caf\\xe9' False\n" * 2


def test_split_folders_by_other_names(put, load):
    put("training_set/a/1.png", "training_set/b/1.png", "Test Data/a/1.png")
    assert {name: len(examples) for name, examples in load().splits.items()} == {
        "train": 2,
        "test": 1,
    }


def test_splits_are_not_taken_for_classes(put, load):
    put("seg_train/a/1.png", "seg_test/a/1.png")
    assert ids_by_split(load()) == {"train": ["seg_train/a/1.png"], "test": ["seg_test/a/1.png"]}


def test_companion_files_are_listed_but_are_no_fault(put, load):
    put("a/1.png", "b/2.png")
    put("a/1.png.json", "b/2.MOV", content="{}")
    assert set(reasons(load(strict=True))) == {"a/1.png.json", "b/2.MOV"}
