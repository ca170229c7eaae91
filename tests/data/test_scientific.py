"""Images of over 8 bits, with many bands, or with channels as pages."""

import io
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from estimator_cls import api
from estimator_cls.data import read_encoded
from estimator_cls.data.convert import ImageError, to_servable
from estimator_cls.data.images.preprocess import ImageSpec, preprocess
from estimator_cls.data.tfrecord.writing import write_records
from estimator_cls.serving import Client
from estimator_cls.serving.server import ModelSource, Server, ServerOptions
from estimator_cls.serving.validation import validate_export
from tests.data import kinds

RAMP = np.linspace(0, 1, 22 * 30).reshape(22, 30)


def tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def pixels(example):
    return kinds.pillow_pixels(read_encoded(example))


@pytest.mark.parametrize(
    ("kind", "low", "high", "expected"),
    [
        ("u2", 0, 1000, (0, 1023)),
        ("u2", 100, 16000, (0, 16383)),
        ("u2", 0, 65535, None),
        ("u2", 29000, 31000, (29000, 31000)),
        ("i2", -1000, 3000, (-1000, 3000)),
        ("u4", 0, 10**6, (0, 2**20 - 1)),
        ("f4", 0.1, 0.9, (0, 1)),
        ("f8", -25.5, 3.5, (-25.5, 3.5)),
    ],
)
def test_one_range_for_the_whole_set(put, load, kind, low, high, expected):
    for name, share in {"train/a/dim": 0.25, "train/b/full": 1}.items():
        values = low + (high - low) * share * np.round(RAMP * 4) / 4
        put(f"{name}.tif", content=tiff(values.astype(kind), compression="lzw"))
    put("test/a/wild.tif", content=tiff(np.full((9, 9), 30_000, kind)))
    index = load(strict=True)
    assert index.conversion.intensity_range == expected
    start, end = expected or (0, 65535)
    for example, share in zip(index.splits["train"], (0.25, 1), strict=True):
        brightest = (low + (high - low) * share - start) / (end - start) * 255
        assert pixels(example).max() == pytest.approx(brightest, abs=1)


def test_missing_values_and_hot_pixels_set_no_range(put, load):
    values = np.tile(RAMP * 50 - 20, (3, 3)).astype("f4")
    values[0], values[1], values[2], values[3, 3] = np.nan, -9999, -3.4e38, 1e6
    put("a/1.tif", content=tiff(values, extratags=[(42113, "s", 0, "-9999")]))
    np.testing.assert_allclose((index := load()).conversion.intensity_range, (-20, 30), atol=0.3)
    assert not pixels(index.select("all")[0])[:3].any()


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_the_graph_scales_a_16_bit_png_as_training_does(put, load, channels):
    values = np.random.default_rng(0).integers(0, 5000, (22, 30, channels), np.uint16)
    if channels % 2 == 0:
        values[..., -1] *= 13
    raw = kinds.handmade_png(values, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    put("a/1.png", content=raw)
    (example,) = load(intensity_range="100,4095").select("all")
    spec = ImageSpec(22, 30, intensity_range=(100, 4095))
    np.testing.assert_allclose(preprocess(raw, spec), pixels(example), atol=0.6)
    assert np.ptp(pixels(example)) > 200
    plain = kinds.GRAPH_KINDS["png"]
    np.testing.assert_array_equal(preprocess(plain, spec), kinds.pillow_pixels(plain))


def test_a_client_that_knows_no_range_keeps_all_16_bits():
    raw = tiff((np.dstack([RAMP, RAMP**2, 1 - RAMP]) * 4095).astype("u2"), photometric="rgb")
    spec = ImageSpec(22, 30, intensity_range=(0, 4095))
    told = to_servable(raw, intensity_range=(0, 4095))
    np.testing.assert_array_equal(preprocess(to_servable(raw), spec), kinds.pillow_pixels(told))


LAYERS = np.arange(1, 6, dtype=np.uint8)[:, None, None] * np.full((22, 30), 40, np.uint8)
GREY = {"photometric": "minisblack"}


@pytest.mark.parametrize(
    ("raw", "unaided", "words"),
    [
        (tiff(LAYERS, imagej=True, metadata={"axes": "CYX"}), [40, 80, 120], "5 bands"),
        (tiff(LAYERS, planarconfig="separate", **GREY), [40, 80, 120], "5 bands"),
        (tiff(np.dstack(LAYERS), planarconfig="contig", **GREY), [40, 80, 120], "5 bands"),
        (tiff(LAYERS, metadata=None, **GREY), [40, 40, 40], "5 pages"),
    ],
    ids=["channels", "planes", "samples", "pages"],
)
def test_bands_and_pages(put, load, raw, unaided, words):
    put("a/1.tif", content=raw)
    (warning,) = (index := load()).layout.warnings
    assert words in warning and pixels(index.select("all")[0])[0, 0].tolist() == unaided
    advised = warning.rpartition("data.bands=")[2].rstrip(".")
    for bands in (advised, "5,1", "4"):
        expected = [40 * int(band) for band in bands.split(",")]
        index = load(bands=bands)
        shown = pixels(index.select("all")[0])[0, 0].tolist()
        assert shown == {1: expected * 3, 2: [*expected, 0], 3: expected}[len(expected)]
        assert not index.layout.warnings


def test_bands_that_nobody_chose_are_refused_by_name():
    raw = tiff(np.dstack(LAYERS), planarconfig="contig", **GREY)
    for bands in (None, (6,)):
        with pytest.raises(ImageError, match=r"it has 5 bands, and data\.bands"):
            to_servable(raw, bands=bands)


def test_a_turned_tiff_is_upright(put, load):
    put("a/1.tif", content=tiff((RAMP * 900).astype("u2"), extratags=[(274, "H", 1, 6)]))
    (example,) = load().select("all")
    assert (example.height, example.width) == (30, 22) == pixels(example).shape[:2]


def test_a_large_colour_profile_is_no_damage(put, load):
    png = kinds.GRAPH_KINDS["png"]
    raw = (
        png[:33]
        + kinds.png_chunk(b"iCCP", b"big\0\0" + zlib.compress(bytes(20 * 2**20)))
        + png[33:]
    )
    put("a/1.png", content=raw)
    (example,) = load().select("all")
    expected = np.asarray(Image.open(io.BytesIO(png)))
    np.testing.assert_array_equal(preprocess(read_encoded(example), ImageSpec(22, 30)), expected)


@pytest.mark.slow
def test_serving_agrees_with_training(put, load, root, tmp_path):
    noise = np.random.default_rng(0)
    files = []
    for number in range(24):
        values = noise.normal(-50, 3, (16, 16, 5)).astype("f4")
        values[..., 4] += 40 * (number % 2)
        content = tiff(values, planarconfig="contig", **GREY)
        files.append(put(f"{'ab'[number % 2]}/{number}.tif", content=content))
    settings = {"model.network": "small_cnn", "train.max_steps": 40, "data.bands": "5,2"}
    settings |= {"project.cache_dir": tmp_path / "cache", "export.exporters": "best"}
    run = api.train(root, tmp_path / "run", settings=settings)
    assert validate_export(run.best_export).passed

    # Alone, these would get another range than the one that the model has learnt.
    (root / "a").rename(tmp_path / "gone")
    assert (
        api.evaluate(run.best_export, root, settings={"project.cache_dir": tmp_path}).accuracy == 1
    )
    files = [tmp_path / "gone/0.tif", files[1]]
    local = api.predict(run.best_export, files)
    assert [row.class_name for row in local] == ["a", "b"]
    source = ModelSource.from_model("model", run.model_dir)
    with Server([source], ServerOptions(rest_port=0, grpc_port=0)) as server:
        served = [max(row["probabilities"]) for row in Client(server.rest_url).predict(files)]
        remote = api.predict(None, [file.read_bytes() for file in files], server=server.rest_url)
    np.testing.assert_allclose(served, [row.probability for row in local], atol=1e-6)
    np.testing.assert_allclose(served, [row.probability for row in remote], atol=1e-6)


def test_records_keep_all_the_bits(put, load, tmp_path):
    put("a/1.tif", content=tiff((RAMP * 4000).astype("u2")))
    write_records(load(), tmp_path / "records")
    assert load(tmp_path / "records").conversion == load().conversion == ((0, 4095), None)
