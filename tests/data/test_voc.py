import pytest

from estimator_cls.config import DataConfig
from estimator_cls.data import streaming
from estimator_cls.errors import InputError
from tests.data.views import ids_by_split, labels, reasons

BOX = "<bndbox><xmin>1</xmin><ymin>3</ymin><xmax>10</xmax><ymax>8</ymax></bndbox>"


def annotation(*objects):
    parts = "".join(
        f"<object><name>{name}</name><difficult>{difficult}</difficult>{BOX}"
        "<part><name>head</name></part></object>"
        for name, difficult in objects
    )
    return f"<annotation>{parts}</annotation>"


@pytest.fixture
def voc(put, root):
    objects = {
        "1": [("cat", 0), ("dog", 0), ("cat", 0)],
        "2": [("cat", 0), ("dog", 1)],
        "3": [("dog", 1)],
        "4": [("dog", 0)],
    }
    for stem, own in objects.items():
        put(f"VOC2007/JPEGImages/{stem}.jpg")
        put(f"VOC2007/Annotations/{stem}.xml", content=annotation(*own))
    for name, text in {
        "trainval": "1\n2\n",
        "val": "2\r\n",
        "test": "3",
        "cat_train": "1 1",
    }.items():
        put(f"VOC2007/ImageSets/Main/{name}.txt", content=text)
    return root / "VOC2007"


def test_image_sets_and_difficult_objects(voc, load):
    index = load(voc)
    first, second, third, fourth = (f"JPEGImages/{number}.jpg" for number in "1234")
    assert index.multi_label
    assert ids_by_split(index) == {"train": [first], "val": [second], "test": [third]}
    assert labels(index) == {first: ("cat", "dog"), second: ("cat",), third: ()}
    assert reasons(index) == {fourth: "in no image set"}
    assert labels(load(voc, voc_difficult=True))[third] == ("dog",)
    assert labels(load(voc.parent))[f"VOC2007/{first}"] == ("cat", "dog")


def test_each_object_as_an_example(voc, load):
    index = load(voc, boxes=True)
    assert not index.multi_label
    assert [(e.labels, e.box) for e in index.splits["train"]] == [
        ((n,), (0, 2, 10, 8)) for n in (0, 1, 0)
    ]


def test_faults(voc, put, load):
    put("VOC2007/Annotations/3.xml", content="<annotation>")
    assert "damaged annotation: 3.xml" in reasons(load(voc, max_bad_fraction=1))["JPEGImages/3.jpg"]
    put("VOC2007/ImageSets/Main/train.txt", content="2")
    with pytest.raises(InputError, match="lists 2 for both train and val"):
        load(voc)


def test_a_damaged_annotation_keeps_its_place_and_its_split(voc, put):
    put("VOC2007/Annotations/2.xml", content="<annotation>")

    def listed(split):
        with streaming.listed(DataConfig(path=voc), split, None) as (_, images):
            return [image.id[-5] for image in images]

    assert (listed("all"), listed("train")) == (["1", "2", "3"], ["1"])
