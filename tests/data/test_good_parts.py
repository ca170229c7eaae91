"""Data for `--good`: its classes, the published layouts, and the masks that score a peak."""

import numpy as np
import pytest
from PIL import Image

from estimator_cls.config import Config, DataConfig
from estimator_cls.data import load_data, load_training_data
from estimator_cls.data.mask_files import peak_hits
from estimator_cls.data.readers.masks import photos_stem
from estimator_cls.errors import InputError
from estimator_cls.features.copies import Fingerprints, duplicate_groups


def photos(folder, count, name="{:03}.png", start=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(start, start + count):
        random = np.random.default_rng([number, *str(folder)[-12:].encode()])
        Image.fromarray(random.integers(0, 256, (40, 60, 3), "uint8")).save(
            folder / name.format(number)
        )


def masks(folder, count, box, name="{:03}_mask.png", level=255):
    folder.mkdir(parents=True)
    for number in range(count):
        (mask := Image.new("L", (60, 40))).paste(level, box)
        mask.save(folder / name.format(number))


def counts(index):
    return {
        split: np.bincount([example.labels[0] for example in examples], minlength=2).tolist()
        for split, examples in index.splits.items()
    }


@pytest.fixture
def mvtec(tmp_path):
    photos(tmp_path / "nut/train/good", 10)
    photos(tmp_path / "nut/test/good", 3)
    for kind, box in {"dent": (0, 0, 6, 4), "scratch": (54, 36, 60, 40)}.items():
        photos(tmp_path / "nut/test" / kind, 2)
        masks(tmp_path / "nut/ground_truth" / kind, 2, box)
    return tmp_path / "nut"


def test_mvtec_is_read_and_each_photo_is_scored_by_its_own_mask(mvtec):
    index = load_training_data(DataConfig(path=mvtec, good="good"), seed=0)
    assert index.class_names == ("good", "defective")
    assert counts(index) == {"train": [8, 0], "val": [2, 0], "test": [3, 4]}
    test = index.splits["test"]
    for peak, hits in {(8, 7): [True] * 2 + [False] * 2, (14, 7): [False] * 4}.items():
        assert peak_hits(index, test, np.tile(peak, (7, 1)), (0.1, 0.1), None) == hits


def test_the_good_parts_own_folder_is_enough_and_any_other_gets_the_remedy(mvtec):
    index = load_data(DataConfig(path=mvtec / "train/good", good="good"))
    assert counts(index) == {"train": [10, 0]}
    with pytest.raises(InputError, match="move them into a folder called 'good'"):
        load_data(DataConfig(path=mvtec / "test/dent", good="good"))


@pytest.fixture
def visa(tmp_path):
    split_rows = ["object,split,label,image,mask"]
    for name in ("candle", "cashew"):
        photos(tmp_path / name / "Data/Images/Normal", 12, "{:04}.JPG")
        photos(tmp_path / name / "Data/Images/Anomaly", 4, "{:03}.JPG")
        masks(tmp_path / name / "Data/Masks/Anomaly", 4, (0, 0, 6, 4), "{:03}.png", level=3)
        rows = ["image,label,mask"]
        for number in range(12):
            image = f"{name}/Data/Images/Normal/{number:04}.JPG"
            rows.append(f"{image},normal,")
            split_rows.append(f"{name},{'train' if number < 10 else 'test'},normal,{image},")
        for number, kinds in enumerate(["melded", '"melded,wick"', "wick", "other"]):
            image = f"{name}/Data/Images/Anomaly/{number:03}.JPG"
            mask = f"{name}/Data/Masks/Anomaly/{number:03}.png"
            rows.append(f"{image},{kinds},{mask}")
            split_rows.append(f"{name},test,anomaly,{image},{mask}")
        (tmp_path / name / "image_anno.csv").write_text("\n".join(rows))
    (tmp_path / "split_csv").mkdir()
    (tmp_path / "split_csv/1cls.csv").write_text("\n".join(split_rows))
    return tmp_path


def test_visa_is_read_from_an_objects_folder_and_from_its_table_of_splits(visa):
    index = load_data(DataConfig(path=visa / "candle", good="normal"))
    assert counts(index) == {"train": [12, 4]} and not index.multi_label
    examples = index.select("all")
    assert peak_hits(index, examples, np.ones((16, 2)), (0.1, 0.1), None) == [True] * 4

    config = DataConfig(path=visa / "split_csv/1cls.csv", good="normal", pattern="candle/**")
    index = load_training_data(config, seed=0)
    assert counts(index) == {"train": [8, 0], "val": [2, 0], "test": [2, 4]}
    folder = visa / "candle/Data/Masks"
    assert peak_hits(index, index.splits["test"], np.ones((6, 2)), (0.1, 0.1), folder) == [True] * 4


@pytest.mark.parametrize("name", ["7_mask", "7-seg_2", "GT 7", "7.segmentation", "7_label", "7"])
def test_a_mask_is_paired_under_any_name_that_marks_it(name):
    assert photos_stem(name) == "7"
    assert photos_stem("7_left") == "7_left"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "only one class, 'good'. If those are sound parts, pass --good good"),
        ({"good": "god"}, "Did you mean.*good"),
        ({"good": "defective"}, "--good cannot be 'defective'"),
        ({"good": "dent"}, "photos of 0 different parts in the class 'dent'"),
        ({"good": "good", "masks": "nowhere"}, "--masks .*nowhere is no folder"),
    ],
)
def test_what_cannot_be_learnt_from_is_refused(mvtec, settings, message):
    with pytest.raises(InputError, match=message):
        load_training_data(DataConfig(path=mvtec, **settings), seed=0)


def test_parts_under_a_fixed_camera_are_no_copies_of_each_other(tmp_path):
    random, part = np.random.default_rng(0), np.random.default_rng(1).uniform(30, 220, (8, 8))
    for name, count in {"good": 8, "chipped": 2}.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(count):
            pixels = np.kron(part, np.ones((32, 32))) + random.normal(0, 2, (256, 256))
            pixels[100:104, 100:104] -= 25 * (name == "chipped")
            Image.fromarray(pixels.astype("uint8")).save(tmp_path / f"data/{name}/{number}.png")
    for good, sizes in {None: [10], "good": []}.items():
        config = Config(data=DataConfig(path=tmp_path / "data", good=good))
        groups = duplicate_groups(load_data(config.data).select("all"), Fingerprints(config))
        assert list(map(len, groups)) == sizes
