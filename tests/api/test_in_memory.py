"""The Python API on what a notebook holds: PIL images, arrays, DataFrames and data sets."""

import importlib
import inspect
import io
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from estimator_cls import __main__, api
from estimator_cls.config import Config
from estimator_cls.errors import InputError
from estimator_cls.serving import Client
from estimator_cls.serving.server import ServerOptions
from estimator_cls.training import export_model

TINY = {"model.network": "small_cnn", "model.image_size": 16, "export.exporters": "best"}
TINY |= {"train.batch_size": 12, "train.max_steps": 6}


@pytest.fixture(scope="module")
def model(trained_run):
    with api.load(trained_run, config=Config()) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def frame(image_folder):
    files = sorted(image_folder.glob("*/*/*"))
    rows = [(str(file), file.parent.name, file.parent.parent.name) for file in files]
    return pd.DataFrame(rows, columns=["file", "label", "split"])


def forms(file):
    image = Image.open(io.BytesIO(file.read_bytes()))
    array = np.asarray(image)
    (exif := Image.Exif())[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(turned := io.BytesIO(), "PNG", exif=exif)
    return [
        *(file, str(file), file.read_bytes(), image, Image.open(turned), image.convert("RGBA")),
        *(array, array[None], array / 255, array.astype("float32"), array.astype("int64")),
        *(array.astype("uint16") * 257, iter([image]), pd.Series([str(file)])),
        pd.DataFrame({"note": ["a"], "where": [str(file)]}),
        pd.DataFrame({"name": ["x.jpg"], "pixels": [image]}),
        datasets.Dataset.from_dict({"image": [str(file)]}).cast_column("image", datasets.Image()),
    ]


def test_every_form_of_a_picture_gets_the_same_answer(model, trained_run, image_folder):
    files = [image_folder / "test/green" / name for name in ("0.png", "1.jpg")]
    with (
        api.serve(trained_run, ServerOptions(grpc_port=None, rest_port=0)) as server,
        api.load(server.rest_url) as remote,
        Client(server.rest_url) as client,
    ):
        for file in files:
            (expected,) = api.predict(trained_run, file, config=Config())
            wanted = pytest.approx(expected.novelty, rel=1e-4)
            for form in forms(file):
                (row,) = model.predict(form)
                assert (row.class_name, row.novelty) == ("green", wanted), type(form)
            assert [remote.predict(form)[0].novelty for form in forms(file)] == [wanted] * 17
            assert [client.predict(form)[0]["novelty"] for form in forms(file)] == [wanted] * 17


@pytest.mark.parametrize(
    "given, words",
    [
        (np.zeros((3, 20, 20), "uint8"), "channels come first"),
        (np.zeros((10, 20, 20), "uint8"), "several grey images"),
        (np.zeros((0, 20, 3), "uint8"), "layout is ambiguous"),
        (np.linspace(-2, 2, 300).reshape(10, 10, 3), "from -2 to 2, whose range is ambiguous"),
        (np.full((9, 9), 100.5), "range is ambiguous"),
        (np.full((9, 9), 200, "uint16"), "range is ambiguous"),
        (np.full((9, 9), np.nan), "range is ambiguous"),
        (pd.DataFrame({"a": ["x.jpg"], "b": ["y.jpg"]}), "which of the columns 'a', 'b'"),
        ([None], "Image 0 is a NoneType"),
        (7, "is no image"),
        (None, "is a NoneType"),
    ],
)
def test_what_is_ambiguous_is_an_error_that_says_so(model, given, words):
    with pytest.raises(InputError, match=words):
        model.predict(given)


def test_a_model_is_loaded_once_and_shared(model, frame, image_folder, monkeypatch):
    for function in (api.load, api.predict):
        monkeypatch.setattr(inspect.getmodule(function), "open_predictor", None)
    with ThreadPoolExecutor(4) as pool:
        said = [rows[0].class_name for rows in pool.map(model.predict, frame.file)]
    assert said == list(frame.label) == list(api.predict(model, frame).to_pandas().class_name)
    assert len(model.predict(image_folder / "val")) == 9 and model.predict([]) == []


def test_answers_line_up_with_a_frame_that_has_gaps(model, frame):
    part = frame[frame.split == "val"].rename(columns={"file": "image"})
    part.loc[part.index[[0, 4]], "image"] = None
    rows = model.predict(part)
    table = part.join(rows.to_pandas())
    assert list(table.error.notna()) == list(table.image.isna())
    assert list(table.class_name.dropna()) == list(table.label[table.image.notna()])
    assert list(rows[2:4].to_pandas().index) == list(part.index[2:4])
    assert rows[1:3]._repr_html_().count("<img") == 2


@pytest.mark.parametrize(("name", "warns"), [("m.onxx", True), ("m.v2", False), ("m", False)])
def test_an_unknown_ending_is_said_to_make_a_folder(tmp_path, monkeypatch, name, warns):
    said = []
    monkeypatch.setattr(export_model._log, "warning", lambda *words: said.append(words))
    assert export_model.chosen_format(None, tmp_path / name).name == "saved_model"
    assert bool(said) == warns


@pytest.mark.slow
def test_a_frame_and_a_folder_give_the_same_model(frame, image_folder, tmp_path, weights):
    sources = {"folder": image_folder, "frame": frame.sample(frac=1, random_state=0)}
    for name, data in sources.items():
        api.train(data, tmp_path / name, config=Config(), settings=TINY)
    for name, value in weights(tmp_path / "folder").items():
        np.testing.assert_array_equal(weights(tmp_path / "frame")[name], value)
    assert api.evaluate(tmp_path / "frame", config=Config()).examples == 9


def test_arrays_and_data_sets_are_read_as_their_folder_is(frame, image_folder):
    expected, parts = api.describe(image_folder).classes, dict(list(frame.groupby("split")))
    names = ["red", "green", "blue"]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))

    def data_set(part):
        columns = {"image": list(part.file), "label": [names.index(name) for name in part.label]}
        return datasets.Dataset.from_dict(columns, features)

    def arrays(part):
        return np.stack([np.asarray(Image.open(file)) for file in part.file]), part.label

    assert api.describe({k: arrays(part) for k, part in parts.items()}).classes == expected
    sets = datasets.DatasetDict({k: data_set(part) for k, part in parts.items()})
    assert api.describe(sets).classes == expected
    images = arrays(parts["val"])[0]
    assert list(api.describe((images, ["a, b"] * 4 + ["c d"] * 5)).classes) == ["a, b", "c d"]
    assert api.describe((images, np.tri(9, 3))).multi_label
    with pytest.raises(InputError, match="9 images and 2 labels"):
        api.describe((images, [0, 1]))
    with pytest.raises(InputError, match="without labels"):
        api.describe(images)


@pytest.mark.slow
def test_results_print_briefly_and_show_as_tables(model, trained_run, image_folder, tmp_path):
    hostile = tmp_path / "<b>.png"
    hostile.write_bytes((image_folder / "test/red/0.png").read_bytes())
    rows = model.predict([hostile, b"no image"])
    page = rows._repr_html_()
    assert "&lt;b&gt;.png" in page and page.count("<img") == 1 and repr(rows).startswith("<Pre")
    results = {
        "class_name": rows,
        "class": model,
        "recall": api.evaluate(trained_run, config=Config()),
        "train": api.describe(image_folder),
        "status": api.validate(trained_run, config=Config()),
        "peak": api.explain(trained_run, Image.open(hostile), tmp_path / "maps", config=Config()),
        "new_recall": api.compare(trained_run, trained_run, config=Config()),
        "f1": api.train(image_folder, trained_run, config=Config()),
        "licence": api.networks(),
    }
    for column, result in results.items():
        assert column in result.to_pandas() and "\n" not in repr(result) and len(repr(result)) < 300
        assert "<table" in result._repr_html_() or "<iframe" in result._repr_html_()


@pytest.mark.parametrize("command", __main__._COMMANDS)
def test_each_command_calls_its_function(command):
    assert command in api.__all__
    assert f"api.{command}(" in inspect.getsource(
        importlib.import_module(f"estimator_cls.{command}")
    )
