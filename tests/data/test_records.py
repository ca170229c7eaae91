import json
import os
import random

import numpy as np
import pytest
import tensorflow as tf

from estimator_cls import records
from estimator_cls.data import read_encoded, scan
from estimator_cls.data.readers import shard
from estimator_cls.data.tfrecord import framing
from estimator_cls.errors import InputError
from tests.data.kinds import CONVERTED_KINDS, encode, picture, pillow_pixels
from tests.data.views import content, ids_by_split, labels, reasons

PNGS = [encode(picture(seed)) for seed in range(30)]


def feature(value):
    values = value if isinstance(value, list) else [value]
    if isinstance(values[0], int):
        return {"int64_list": {"value": values}}
    if isinstance(values[0], float):
        return {"float_list": {"value": values}}
    return {"bytes_list": {"value": [tf.compat.as_bytes(own) for own in values]}}


def write(path, rows, compression=""):
    """With TensorFlow's own writer, so that our reader is checked against it."""
    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            features = {"feature": {key: feature(value) for key, value in row.items()}}
            writer.write(tf.train.Example(features=features).SerializeToString())
    return path


def simple(count=3):
    return [{"image": PNGS[number], "label": number % 2} for number in range(count)]


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
@pytest.mark.parametrize(
    ("train", "other", "split"),
    [
        ("train_0.tfrecord", "test_0.tfrecord", "test"),
        ("train-00000-of-00001", "validation-00000-of-00001", "val"),
        ("train_000.tfrec", "val_000.tfrec", "val"),
        ("train/part.tfrecords.gz", "valid/part.tfrecords.gz", "val"),
    ],
)
def test_encoded_images_by_folder(root, load, monkeypatch, train, other, split, compression):
    write(root / train, simple(3), compression)
    write(root / other, simple(1), compression)
    index = load()
    assert ids_by_split(index) == {
        "train": [f"{train}#{n}" for n in range(3)],
        split: [f"{other}#0"],
    }
    assert [(read_encoded(e), e.labels) for e in index.splits["train"]] == [
        (PNGS[number], (number % 2,)) for number in range(3)
    ]
    monkeypatch.delattr(shard, "frames")  # A second start reads no record and decodes no image.
    monkeypatch.delattr(scan, "probe_all")
    assert load() == index


def test_globs_and_other_keys(root, load, load_training):
    rows = [{"jpg": PNGS[n], "kind": name, "key": n} for n, name in enumerate(["ant", "bee"])]
    write(root / "train_0.bin", rows)
    write(root / "test_0.bin", rows[1:])
    with pytest.raises(InputError, match=r"keys 'jpg', 'key', 'kind'.*data.records.image_key"):
        load(root / "*.bin")
    keys = {"image_key": "jpg", "label_key": "kind", "id_key": "key"}
    index = load_training(root / "train_*.bin", eval_path=root / "test_*.bin", records=keys)
    assert (labels(index, "train"), labels(index, "val")) == (
        {"0": ("ant",), "1": ("bee",)},
        {"1": ("bee",)},
    )


@pytest.mark.parametrize("channels", [1, 3])
def test_raw_pixels(root, load, channels):
    pixels = np.asarray(picture())[..., :channels]
    write(root / "a.tfrecord", [{"image": pixels.tobytes(), "label": 0}])
    with pytest.raises(InputError, match=r"data.records.raw_shape"):
        load()
    with pytest.raises(InputError, match="do not fit"):
        load(records={"raw_shape": (5, 5, 3)})
    (example,) = load(records={"raw_shape": pixels.shape}).select("all")
    assert (pillow_pixels(read_encoded(example)) == pixels).all()


def test_named_classes_file_names_and_boxes(root, put, load):
    on_disk = put("files/a.png")
    edges = {"xmin": [0.2, 0.0], "xmax": [0.4, 1.0], "ymin": [0.0, 0.5], "ymax": [0.5, 1.0]}
    boxes = {**edges, "label": [1, 0], "text": ["beak", "wing"]}
    first = {"image/filename": "files/a.png", "image/class/label": 0, "image/class/text": "wren"}
    first |= {f"image/object/bbox/{key}": value for key, value in boxes.items()}
    second = {"image/encoded": PNGS[9], "image/class/label": 1, "image/class/text": "auk"}
    write(
        root / "a.tfrecord",
        [{**first, "image/id": "one", "image/object/id": ["b1", "b2"]}, {**second, "image/id": 2}],
    )

    index = load()
    assert (index.class_names, labels(index)) == (
        ("wren", "auk"),
        {"one": ("wren",), "2": ("auk",)},
    )
    assert read_encoded(index.select("all")[0]) == on_disk.read_bytes()
    index = load(boxes=True, box_width_factor=2)
    assert [(e.id, e.label_names, e.box) for e in index.select("all")] == [
        ("b1", ("beak",), (3, 0, 15, 11)),
        ("b2", ("wing",), (0, 11, 30, 22)),
    ]
    assert reasons(index) == {"2": "no box"}


@pytest.mark.parametrize("given", [[[0, 2], [1]], [[1, 0, 1], [0, 1, 0]]])
def test_several_labels(root, load, given):
    write(root / "a.tfrecord", [{"image": PNGS[n], "label": own} for n, own in enumerate(given)])
    assert (load().multi_label, [e.labels for e in load().select("all")]) == (True, [(0, 2), (1,)])


@pytest.mark.parametrize(
    ("label", "settings"),
    [(2, {"class_names": "ant,bee"}), (2, {"records": {"num_classes": 2}}), (-3, {})],
)
def test_a_label_out_of_range(root, load, label, settings):
    write(root / "a.tfrecord", [*simple(2), {"image": PNGS[5], "label": label}])
    with pytest.raises(
        InputError, match=f"a.tfrecord#2 has the label {label}, which is out of range"
    ):
        load(**settings)


@pytest.mark.parametrize(("at", "words"), [(2, "no sound record"), (400, "wrong checksum")])
def test_damage_costs_only_its_own_record(root, load, at, words):
    path = write(root / "a.tfrecord", simple(30))
    raw = bytearray(path.read_bytes())
    raw[at] ^= 0xFF
    path.write_bytes(raw[:-10])
    index = load()
    assert [read_encoded(example) for example in index.select("all")] == PNGS[1:29]
    assert words in reasons(index)["a.tfrecord#0"]
    assert "truncated" in reasons(index)["a.tfrecord#29"]


def test_a_cut_gzip_file_and_a_missing_shard_are_reported(root, load, log):
    path = write(root / "train-00000-of-00002", simple(30), "GZIP")
    os.truncate(path, path.stat().st_size - 300)
    index = load()
    assert (len(index.select("all")), len(index.skipped)) == (29, 1)
    assert "Only 1 of the 2 shards" in log.text


@pytest.fixture
def convert(tmp_path):
    def run(data, *flags, output=tmp_path / "out"):
        places = ["--data", data, "--output", output, "--cache_dir", tmp_path / "cache"]
        return records.main([*map(str, places), *flags])

    return run


def test_the_command_keeps_examples_and_labels(root, put, load, convert, tmp_path):
    put(*(f"{split}/{name}/{n}.png" for split in ("train", "val") for name in "ab" for n in "123"))
    assert convert(root, "--shards", "2") == 0
    output = tmp_path / "out"
    assert content(load(output)) == content(load())
    metadata = json.loads((output / "metadata.json").read_text())
    assert (metadata["class_names"], metadata["examples"]) == (["a", "b"], {"train": 6, "val": 6})

    last = output / "val-00001-of-00002.tfrecord"
    *_, payload = tf.data.TFRecordDataset(str(last)).as_numpy_iterator()
    found = tf.train.Example.FromString(payload).features.feature
    assert found["image/encoded"].bytes_list.value == [(root / "val/b/3.png").read_bytes()]
    assert found["image/class/label"].int64_list.value == [1]
    assert found["image/class/text"].bytes_list.value == [b"b"]
    os.truncate(last, last.stat().st_size - len(payload) - 16)
    assert "missing from its file" in reasons(load(output))[f"{last.name}#2"]


def test_the_command_keeps_groups_and_sets_of_labels(put, load, convert, tmp_path):
    put("a.png", "b.png")
    put("c.tif", content=CONVERTED_KINDS["tiff"])
    path = put("m.csv", content="path,group,dog,cat\na.png,g,1,1\nb.png,g,0,0\nc.tif,,1,1")
    assert convert(path) == 0
    index = load(tmp_path / "out")
    assert (index.class_names, index.multi_label, labels(index)) == (
        ("dog", "cat"),
        True,
        labels(load(path)),
    )
    assert {e.id: e.group for e in index.select("all")} == {
        "a.png": "g",
        "b.png": "g",
        "c.tif": None,
    }


def test_the_command_overwrites_nothing(root, put, convert, capsys, tmp_path):
    put("a/1.png")
    assert (convert(root, output=root / "records"), convert(root, output=tmp_path)) == (2, 2)
    errors = capsys.readouterr().err
    assert "inside the data" in errors
    assert "is in use" in errors


def test_damage_anywhere_in_a_file_costs_only_the_records_that_it_touches(tmp_path):
    payloads, dice = [bytes([number]) * (20 + number) for number in range(1, 6)], random.Random(0)
    sound = b"".join(map(framing.frame, payloads))
    for at in range(len(sound)):
        for raw in (sound[:at], sound[:at] + dice.randbytes(dice.choice([1, 9])) + sound[at + 1 :]):
            (tmp_path / "f").write_bytes(raw)
            read = [own.payload for own in framing.frames(tmp_path / "f") if not own.fault]
            assert set(read) <= set(payloads) and (len(raw) == at or len(read) >= 4)
