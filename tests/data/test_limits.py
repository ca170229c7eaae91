"""Each limit on files and folders, from both sides."""

import io
import json
import os
import tarfile
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from PIL import Image

from estimator_cls.data import loading, read_encoded, sheet
from estimator_cls.data.images import probe
from estimator_cls.data.readers import archive, table_files
from estimator_cls.data.sources import opened, read_decodable
from estimator_cls.errors import InputError
from tests.data.kinds import CONVERTED_KINDS, encode, picture, pillow_pixels


def reasons(index):
    return {item.id: item.reason for item in index.skipped}


def test_a_large_file_is_read_only_if_it_starts_as_an_image(put, load, monkeypatch):
    put("cat/a.png")
    os.truncate(put("cat/clip.mp4", content=b"\0\0\0\x18ftypmp42"), 7 * 2**30)
    os.truncate(put("cat/over.png"), 2**31 + 1)
    os.truncate(put("cat/at.png"), 2**31)
    whole, read = [], probe.read_source

    def start_of(source):
        whole.extend([os.path.basename(source.path)] * (source.length < 0))
        return read(source._replace(length=2**16))

    monkeypatch.setattr(probe, "read_source", start_of)
    index = load(max_bad_fraction=1)
    assert reasons(index) == {"cat/clip.mp4": "video", "cat/over.png": "over 2 GiB"}
    assert sorted(whole) == ["a.png", "at.png"]


def test_the_size_of_a_manifest(put, load, monkeypatch):
    put("a.png")
    table = put("labels.csv", content="path,label\na.png,cat\n")
    with monkeypatch.context() as patch:
        patch.setattr(table_files, "_LARGEST_BYTES", table.stat().st_size)
        assert load(table).class_names == ("cat",)
    os.truncate(table, 2**30 + 1)
    with pytest.raises(InputError, match="over 1 GiB"):
        load(table)


def test_the_depth_of_folders(put, load):
    put("cat/" + "d/" * 99 + "a.png", "dog/a.png")
    assert len(load().select("all")) == 2
    put("cat/" + "d/" * 100 + "a.png")
    with pytest.raises(InputError, match="more than 100 levels deep"):
        load()


def test_a_member_with_a_long_or_deep_name_costs_no_other(load, tmp_path):
    good = ["cat/a.png", "dog/" + "\u82b1" * 80 + ".png", "dog/" + "d/" * 98 + "a.png"]
    bad = ["dog/" + "\u82b1" * 90 + ".png", *("dog/" + "d/" * n + "a.png" for n in (99, 1100))]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as file:
        for seed, name in enumerate(bad + good):
            file.writestr(name, encode(picture(seed)))
    index = load(tmp_path / "a.zip", max_bad_fraction=1)
    assert {example.id for example in index.select("all")} == set(good)
    assert [*reasons(index)] == bad and "does not suit this file system" in reasons(index)[bad[0]]


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_links_count_against_the_free_space(load, tmp_path, monkeypatch, kind):
    content = encode(picture())
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        (info := tarfile.TarInfo("cat/a.png")).size = len(content)
        tar.addfile(info, io.BytesIO(content))
        (link := tarfile.TarInfo("cat/b.png")).type = kind
        link.linkname = "cat/a.png" if kind == tarfile.LNKTYPE else "a.png"
        tar.addfile(link)
    disk = SimpleNamespace(free=2 * len(content) - 1)
    monkeypatch.setattr(archive.shutil, "disk_usage", lambda _: disk)
    with pytest.raises(InputError, match="more than the free space"):
        load(tmp_path / "a.tar")
    disk.free += 1
    assert len(load(tmp_path / "a.tar").select("all")) == 2


def test_few_class_names_are_compared_with_all_the_others(put, load_training, monkeypatch):
    put("big/a.png", "big/b.png", *(f"class {number}/a.png" for number in range(40)))
    asked = []
    monkeypatch.setattr(loading, "did_you_mean", lambda name, _: asked.append(name))
    assert len(load_training().class_names) == 41 and len(asked) == 5


@pytest.mark.parametrize("kind", CONVERTED_KINDS)
def test_every_way_to_read_a_converted_image_gives_the_same_pixels(put, load, kind):
    put("cat/a", content=CONVERTED_KINDS[kind])
    (example,) = load().select("all")
    expected = pillow_pixels(read_encoded(example))
    np.testing.assert_array_equal(
        pillow_pixels(read_decodable(example, example.conversion)), expected
    )
    with opened(example) as image:
        assert isinstance(image, Image.Image) and {*image.size} == {*expected.shape[:2]}


def test_the_preview_draws_no_letter_as_a_box(monkeypatch):
    usual = sheet._font()
    assert sheet._legible("gr\u00fcn", usual) == ("gr\u00fcn", usual)
    assert sheet._lacking("\u82b1 a", usual) == {"\u82b1"}
    assert not sheet._lacking(*sheet._legible("\u82b1 a", usual))
    monkeypatch.setenv("PATH", "")
    assert sheet._legible("\u82b1 a", usual) == ("\\u82b1 a", usual)


def test_the_keys_of_a_json_table(put, load):
    put("a.png")
    row = {"path": "a.png", "label": "cat"} | dict.fromkeys(map(str, range(9998)), 0)
    assert load(put("t.jsonl", content=json.dumps(row))).class_names == ("cat",)
    with pytest.raises(InputError, match="over 10,000 keys"):
        load(put("t.jsonl", content=json.dumps(row | {"more": 0})))


def test_the_values_of_a_tiff(put, load, root):
    put("a/sound.png", content=encode(picture(height=9, width=9)))
    for bands in (40, 41):
        values = np.zeros((bands, 10, 10), np.uint8)
        tifffile.imwrite(root / f"a/{bands}.tif", values, imagej=True, metadata={"axes": "CYX"})
    assert [*reasons(load(max_megapixels=0.001, max_bad_fraction=1))] == ["a/41.tif"]
