import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from estimator_cls.config import DataConfig
from estimator_cls.data import read_encoded
from estimator_cls.data.readers import read_listing
from estimator_cls.errors import InputError
from tests.data.kinds import encode, exif, picture, pillow_pixels
from tests.data.views import content, ids_by_split, labels, reasons

CLEAN = "path,label,split\nimg/a.png,007,train\nimg/b c.png,NA,val\nimg/\u00e9.png,caf\u00e9,test\n"
ROWS = [line.split(",") for line in CLEAN.splitlines()]
OBJECTS = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]
SAVED_AS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "declared separator": "sep=|\n" + CLEAN.replace(",", "|"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": "My photos, June; draft\n\n" + CLEAN,
    "padded title": "File,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,\n"),
    "stray spaces": CLEAN.replace(",", " , ").replace("\n", "\u00a0\n"),
    "quotes and spaces": "\n".join(" , ".join(f'"{cell}"' for cell in row) for row in ROWS),
    "backslashes": CLEAN.replace("img/", ".\\img\\"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "other names": CLEAN.replace("path,label,split", "File Name,Class,Set").replace("val", "Valid"),
    "other order": "\n".join(",".join(reversed(row)) for row in ROWS),
    "row numbers": "\n".join(",".join([str(n or ""), *row]) for n, row in enumerate(ROWS)),
    "no header": CLEAN.partition("\n")[2],
    "repeated header": CLEAN.replace("val\n", "val\npath,label,split\n"),
    "no extensions": CLEAN.replace(".png", ""),
    "json lines": "\n\n".join(map(json.dumps, OBJECTS)),
    "json with a comment": "// June\n" + "\n".join(map(json.dumps, OBJECTS)),
    "json array": json.dumps(OBJECTS, indent=1),
}


@pytest.fixture
def manifest(put, load):
    put("img/a.png", "img/b c.png", "img/\u00e9.png", "a.png", "b.png", "c.png")
    return lambda text, **settings: load(put("labels.csv", content=text), **settings)


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_gives_the_clean_result(manifest, form):
    clean = manifest(CLEAN)
    assert labels(clean) == {row[0]: (row[1],) for row in ROWS[1:]}
    assert ids_by_split(clean) == {row[2]: [row[0]] for row in ROWS[1:]}
    index = manifest(SAVED_AS[form])
    assert (content(index), index.skipped) == (content(clean), [])


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("path,label\na.png,cat; dog\nb.png,dog\nc.png,", {}),
        ("path,label\na.png,cat|dog\nb.png,dog\nc.png,", {}),
        ('path,labels\na.png,"cat, dog"\nb.png,dog\nc.png,', {}),
        ("path,label\na.png,\"['cat', 'dog']\"\nb.png,['dog']\nc.png,[]", {}),
        (
            "path,label\na.png,cat dog\nb.png,dog\nc.png,",
            {"manifest": {"label_delimiter": "space"}},
        ),
        ("path,label\na.png,cat\na.png,dog\nb.png,dog\nc.png,", {"multi_label": True}),
        ("id,path,cat,dog,note\n1,a.png,1E+00,1.0,hi\n2,b.png,0,TRUE,ho\n3,c.png,,0,", {}),
        (
            '{"path":"a.png","y":["cat","dog"]}\n{"path":"b.png","y":"dog"}\n{"path":"c.png","y":[]}',
            {},
        ),
    ],
)
def test_several_labels(manifest, text, settings):
    index = manifest(
        text, **settings | {"manifest": {"blank": "negative"} | settings.get("manifest", {})}
    )
    assert index.multi_label
    assert labels(index) == {"a.png": ("cat", "dog"), "b.png": ("dog",), "c.png": ()}


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16-be", "gbk"])
def test_text_that_is_not_utf8_stops_until_its_encoding_is_named(put, load, root, encoding):
    put("img/a.png", "img/b.png")
    names = ("\u0431\u0440\u0430\u043a", "\u043d\u043e\u0440\u043c\u0430")
    table = put("t.csv", content=f"id;class\na;{names[0]}\nb;{names[1]}".encode(encoding))
    for path in (table, root):
        with pytest.raises(InputError, match=r"t\.csv is not UTF-8.*data\.manifest\.encoding"):
            load(path)
        assert load(path, manifest={"encoding": encoding}).class_names == names


def test_what_only_looks_like_several_labels(manifest):
    index = manifest('path,label\na.png,"tench, Tinca tinca"\nb.png,hot dog\nc.png,dog')
    assert (index.class_names, index.multi_label) == (
        ("dog", "hot dog", "tench, Tinca tinca"),
        False,
    )
    index = manifest("path,dog,cat\na.png,1,0\nb.png,0,1")
    assert (index.class_names, index.multi_label) == (("dog", "cat"), False)
    assert manifest('{"path":"a.png","label":1.10}').class_names == ("1.10",)


@pytest.mark.parametrize("written", ["1,250.5", "1.250,5", "1\u00a0250,5", "1.2505E+03"])
def test_numbers_as_spreadsheets_write_them(put, written):
    path = put("m.csv", content=f"path;label;x1;y1;x2;y2\na.png;x;0;0;{written};9")
    assert read_listing(path, DataConfig(), None).entries[0].box == (0, 0, 1250.5, 9, True)


def test_rows_that_are_left_out_are_reported(manifest):
    index = manifest("path,label\na.png,x\nb.png,\n,y\nno.png,y\na.png,x", max_bad_fraction=0.5)
    assert reasons(index) == {
        "b.png": "no label",
        "labels.csv, line 4": "no path",
        "no.png": "file not found",
        "a.png": "listed twice: on lines 2 and 6",
    }


def test_named_columns_and_an_image_root(manifest, root):
    columns = {"path_column": "bild", "label_column": "art", "group_column": "ort"}
    text = "Bild,Art,Ort,label\na.png,1,north,x\n"
    index = manifest(text, manifest=columns, image_root=root / "img", class_names="ant,bee")
    (example,) = index.select("all")
    assert (example.id, example.label_names, example.group) == ("a.png", ("bee",), "north")
    assert read_encoded(example) == (root / "img/a.png").read_bytes()


@pytest.mark.parametrize(
    ("text", "settings", "words"),
    [
        ("", {}, "lists no images"),
        ("path,label\na.png,x,y", {}, "line 2: there are 3 cells"),
        ('path,label\na.png,"x\nb.png,y', {}, "line 2: a quotation mark"),
        (
            "path,label\na.png,x\n\na.png,y",
            {},
            "line 4: a.png is labelled 'y' here and 'x' on line 2",
        ),
        ("path,label,split\na.png,x,tarin", {}, "line 2: 'split' is 'tarin'"),
        ("path,cat,dog\na.png,1,0\nb.png,0,2\nc.png,0,1", {}, "line 3: 'dog' is '2', not 0 or 1"),
        ("path,colour,shape\na.png,red,round", {}, "data.manifest.label_column"),
        ("path,label,label\na.png,x,y", {}, "two columns named 'label'"),
        ("path,label\na.png,x", {"manifest": {"label_column": "lable"}}, "Did you mean label"),
        ("path,label\na.png,2", {"class_names": "ant,bee"}, "a.png has the label 2.*out of range"),
        ("path,label\na.png,cow", {"class_names": "ant,bee"}, "'cow', which is not in"),
        ("path,label\nno.png,x", {}, "--image_root"),
        ("path\na.png", {}, "label column"),
        ("path,confidence\na.png,1", {}, "label column"),
        ('path,label,x1,y1,x2,y2\na.png,x,0,0,"1,250",9', {}, "line 2: 'x2' is '1,250'"),
        ('{"path":"a.png","label":"x"}\n{"path":', {}, "line 2"),
        (b"\x01\0\0\x02" * 9, {}, "not UTF-8 text"),
    ],
)
def test_unclear_manifests_get_a_message(manifest, text, settings, words):
    with pytest.raises(InputError, match=words):
        manifest(text, **settings)


def test_a_folder_with_manifests(put, load, choices, root):
    put(
        "one/images/a.png",
        "two/x/a.png",
        "two/y/b.png",
        "three/train_images/a.png",
        "three/more/b.png",
    )
    put("one/labels.csv", content="path,label\nimages/a.png,cat")
    put("two/notes.csv", content="path,label\nx/a.png,cat")
    put("three/train.csv", content="path,label\ntrain_images/a.png,cat")
    put("three/valid.csv", content="path,label\nmore/b.png,cat")
    assert labels(load(root / "one")) == {"images/a.png": ("cat",)}
    assert ("x", "y") in choices(root / "two")
    assert ids_by_split(load(root / "three")) == {
        "train": ["train_images/a.png"],
        "val": ["more/b.png"],
    }


@pytest.mark.parametrize("corners", ["10,8,14,12", '0.25,"0,4",0.35,0.6'])
def test_boxes_are_cut_from_the_upright_image(put, manifest, corners):
    raw = encode(picture(height=40, width=20), exif=exif(6))
    put("turned.png", content=raw)
    text = f"path,label,xmin,ymin,xmax,ymax\nturned.png,x,{corners}\nturned.png,y,-9,0,-1,1"
    digests = set()
    for factor, (left, right) in {1: (10, 14), 2: (8, 16), 99: (0, 40)}.items():
        index = manifest(text, box_width_factor=factor, max_bad_fraction=0.5)
        (example,) = index.select("all")
        assert (example.width, example.height) == (right - left, 4)
        expected = pillow_pixels(raw)[8:12, left:right]
        np.testing.assert_array_equal(pillow_pixels(read_encoded(example)), expected)
        assert reasons(index) == {"turned.png#2": "the box is empty or outside the image"}
        digests.add(example.digest)
    assert len(digests) == 3
    assert labels(manifest(text, boxes=False)) == {"turned.png": ("x", "y")}


PIECES = [*',;\t|"\n\r []{}:\\\0#', "path", "label", "labels", "split", "a.png", "train", "0", "1"]
PIECES += [
    "path,label\n",
    "path,cat,dog\n",
    "path,label,x1,y1,x2,y2\n",
    '{"path":',
    '"label":',
    "\\ud800",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)
ENCODED = st.builds(str.encode, TEXTS, st.sampled_from(["utf-8", "utf-16", "utf-16-le"]))


@settings(
    derandomize=True,
    deadline=None,
    max_examples=1000,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.binary(max_size=60) | ENCODED | st.builds(bytes.__add__, ENCODED, st.binary(max_size=9)))
def test_any_bytes_give_a_listing_or_a_clear_error(tmp_path, raw):
    # In a folder that is named like one of lists, the reader would search the one above it too.
    (path := tmp_path / "set/labels.csv").parent.mkdir(exist_ok=True)
    path.write_bytes(raw)
    try:
        listing = read_listing(path, DataConfig(), None)
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert listing.entries or listing.skipped


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.png,cat\nb.png,#N/A", "spreadsheet's error"),
        ("path,label\na.png,1\nb.png,1.0", "same number"),
        (
            "path,species,checked,blurry\n" + "a.png,cat,1,0\nb.png,dog,0,1\nc.png,dog,1,1\n" * 2,
            "not clear which column holds the labels",
        ),
    ],
)
def test_spreadsheet_artefacts_do_not_become_classes(manifest, text, message):
    with pytest.raises(InputError, match=message):
        manifest(text)


def test_absolute_paths_from_another_machine(manifest):
    index = manifest("path,label\nC:\\Users\\me\\img\\a.png,x\n/home/me/img/b c.png,y")
    assert labels(index) == {"img/a.png": ("x",), "img/b c.png": ("y",)}
