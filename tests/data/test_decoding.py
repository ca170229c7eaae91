import io
import os
import random
import struct

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tensorflow.python.grappler import tf_optimizer

from estimator_cls.config import DataConfig
from estimator_cls.data.convert import ImageError, to_servable
from estimator_cls.data.images.graph.decode import decode
from estimator_cls.data.images.graph.exif import orientation_of
from estimator_cls.data.images.graph.webp import decode_webp
from estimator_cls.data.images.preprocess import ImageSpec, preprocess, preprocess_batch
from estimator_cls.data.images.probe import probe_bytes
from tests.data import kinds
from tests.data.kinds import ALL_KINDS, CONVERTED_KINDS, GRAPH_KINDS, encode, picture

pytestmark = pytest.mark.filterwarnings(
    "ignore:::PIL.TiffImagePlugin"
)  # On the EXIF that is damaged here.

BYTES = [tf.TensorSpec([], tf.string)]
decoded = tf.function(lambda raw: decode(raw, 1.0, None), BYTES, autograph=False)
orientation = tf.function(orientation_of, BYTES, autograph=False)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_every_kind_gives_pillows_upright_pixels(kind):
    expected = kinds.pillow_pixels(ALL_KINDS[kind])
    pixels = decoded(to_servable(ALL_KINDS[kind])).numpy()
    assert pixels.shape == expected.shape
    assert np.abs(pixels - expected).max() <= 1
    probe = probe_bytes(ALL_KINDS[kind], 1.0)
    assert (probe.height, probe.width) == expected.shape[:2]


def test_the_optimiser_leaves_the_decoders_as_they_are():
    """Inlining and optimising them would cost a second in each signature and each dataset."""
    with tf.Graph().as_default() as graph:
        pixels = decode(tf.compat.v1.placeholder(tf.string, []), 1.0, None)
        graph.add_to_collection("train_op", pixels)  # Grappler's name for what it must keep.
        traced = tf.compat.v1.train.export_meta_graph()
    optimised = tf_optimizer.OptimizeGraph(tf.compat.v1.ConfigProto(), traced)

    def sizes(graph_def):
        return {item.signature.name: len(item.node_def) for item in graph_def.library.function}

    assert len(optimised.node) < 50
    assert sum(sizes(optimised).values()) > 500
    assert sizes(optimised) == sizes(traced.graph_def)


def test_a_black_drawing_on_a_clear_background_is_black_on_white():
    pixels = decoded(GRAPH_KINDS["png black drawing"]).numpy()
    assert (pixels[0, 0].tolist(), pixels[5, 5].tolist()) == ([255] * 3, [0] * 3)


def test_no_webp_animation_reaches_tensorflows_decoder(monkeypatch):
    """In TensorFlow 2.20 one would end the server's process."""
    given, real = [], tf.raw_ops.DecodeWebP
    monkeypatch.setattr(
        tf.raw_ops, "DecodeWebP", lambda contents: given.append(contents) or real(contents=contents)
    )
    decode_webp(tf.constant(GRAPH_KINDS["webp animated"]), 1.0)
    (still,) = given
    assert b"ANMF" not in still.numpy()
    assert not still.numpy()[20] & 0x02


def test_the_client_leaves_alone_what_the_graph_decodes():
    assert all(to_servable(raw) is raw for raw in GRAPH_KINDS.values())
    with pytest.raises(ImageError, match="not an image"):
        to_servable(b"<html>")


@pytest.mark.parametrize(
    "raw", [*CONVERTED_KINDS.values(), b"", b"x", b"RIFF1234WAVEfmt ", b"BMW", b"GIT"], ids=len
)
def test_the_graphs_refusal_names_the_formats(raw):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"JPEG, PNG, GIF, WebP and .* BMP"):
        decoded(raw)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in ("JPEG", "PNG", "GIF", "BMP", "WEBP")),
        ("WEBP", {"lossless": True}),
        ("WEBP", {"exif": kinds.exif(1)}),
    ],
)
def test_the_pixel_limit_is_exact(format, options):
    assert decoded(encode(Image.new("L", (2000, 500)), format, **options)).shape == (500, 2000, 3)
    large = encode(Image.new("L", (2000, 501)), format, **options)
    with pytest.raises(tf.errors.InvalidArgumentError, match="over 1 megapixels"):
        decoded(large)
    assert "over 1 megapixels" in probe_bytes(large, 1.0).fault


def test_a_huge_image_is_refused_from_its_header_alone():
    png = GRAPH_KINDS["png"]
    header = kinds.png_chunk(b"IHDR", struct.pack(">II", 60_000, 60_000) + png[24:29])
    with pytest.raises(tf.errors.InvalidArgumentError, match="over 256 megapixels"):
        preprocess(png[:8] + header + png[33:], ImageSpec(8, 8))
    assert "over 256 megapixels" in probe_bytes(png[:8] + header + png[33:], 256).fault


@pytest.mark.parametrize("kind", [kind for kind in GRAPH_KINDS if "jpeg exif " not in kind])
def test_what_the_scan_passes_the_graph_decodes(kind):
    """Otherwise one damaged file would end a run hours in."""
    dice, sound = random.Random(kind), GRAPH_KINDS[kind]
    for trial in range(int(os.environ.get("FUZZ_TRIALS", 80))):
        raw, at = bytearray(sound), dice.randrange(len(sound))
        if trial % 4 == 3:
            filler = dice.choice([b"\0", b"\xff", dice.randbytes(1)])
            length = dice.choice([2, 16, len(raw) - at])
            raw[at : at + dice.choice([0, length])] = filler * length
        elif trial % 3 == 0:
            del raw[-dice.choice([1, 2, 5, 13, len(raw) // 2]) :]
        else:
            raw[dice.randrange(len(raw) if trial % 2 else min(len(raw), 200))] ^= dice.randrange(
                1, 256
            )
        if not probe_bytes(bytes(raw), 1.0).fault:
            assert decoded(to_servable(bytes(raw))).shape[2] == 3


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_without_an_end_is_read_if_it_has_all_its_pixels(progressive):
    jpeg = encode(noise(200, 200), "JPEG", progressive=progressive)
    # A thumbnail's end is not the photo's, and whatever follows the photo's end is no fault.
    jpeg = kinds.with_segment(jpeg, 0xE2, GRAPH_KINDS["jpeg"])
    assert (
        not probe_bytes(jpeg + bytes(99), 1.0).fault and decoded(jpeg + bytes(99)).shape[0] == 200
    )
    cut = [jpeg[: len(jpeg) // 2].ljust(4 * len(jpeg), b"\0"), jpeg[:-200]]
    unended = [jpeg[:-2], jpeg[:-2] + bytes(40), jpeg[:-2] + b"a maker's trailer" * 9]
    for raw in cut + unended * progressive:
        assert "damaged" in probe_bytes(raw, 1.0).fault
        with pytest.raises(tf.errors.InvalidArgumentError):
            decoded(raw)
    for raw in unended * (not progressive):
        assert not probe_bytes(raw, 1.0).fault
        np.testing.assert_array_equal(decoded(raw), decoded(jpeg))


def test_a_gif_that_only_pillow_decodes_is_skipped():
    gif = encode(noise(40, 40), "GIF")
    data = gif.index(b",\0\0\0\0\x28\0\x28\0") + 11
    second_block = data + 1 + gif[data]
    ends_early = gif[:second_block] + b"\0" + gif[second_block:]
    no_code_size = gif[: data - 1] + b"\0" + gif[data:]
    for raw in (ends_early, no_code_size):
        assert "damaged" in probe_bytes(raw, 1.0).fault
        with pytest.raises(tf.errors.InvalidArgumentError):
            decoded(raw)


@pytest.mark.parametrize("format", ["PNG", "BMP"])
@pytest.mark.parametrize("turn", [1, -1])
def test_the_limit_on_a_side_is_exact(format, turn):
    fits, long = (encode(Image.new("L", (side, 1)[::turn]), format) for side in (65_535, 65_536))
    assert not probe_bytes(fits, 1.0).fault and max(decoded(fits).shape) == 65_535
    assert "side is over 65,535" in probe_bytes(long, 1.0).fault
    with pytest.raises(tf.errors.InvalidArgumentError, match="65,535 pixels on a side"):
        decoded(long)


STARTS = [b"", b"\xff\xd8", b"\xff\xd8\xff\xe1\x00\x60Exif\0\0", b"\x89PNGeXIf", b"RIFFEXIF1234"]
TIFFS = [b"", b"II*\0", b"MM\0*", kinds.exif(6)[6:16], kinds.exif(6, ">")[6:32]]


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.sampled_from(STARTS), st.sampled_from(TIFFS), st.binary(max_size=80))
def test_any_bytes_have_an_orientation(start, tiff, rest):
    assert 1 <= orientation(start + tiff + rest).numpy() <= 8


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.sampled_from(TIFFS), st.binary(max_size=80))
def test_damaged_exif_costs_no_image(tiff, rest):
    raw = kinds.with_segment(GRAPH_KINDS["jpeg"], 0xE1, b"Exif\0\0" + tiff + rest)
    assert sorted(decoded(raw).shape) == [3, kinds.HEIGHT, kinds.WIDTH]
    assert not probe_bytes(raw, 1.0).fault


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(40, 216, (height, width, 3), np.uint8))


@pytest.mark.parametrize("method", ["bilinear", "bicubic", "lanczos", "area"])
def test_stretching_is_pillows_antialiased_resize(method):
    image = noise(60, 96)
    pixels = preprocess(encode(image), ImageSpec(20, 24, 1.0, "stretch", method))
    expected = image.resize((24, 20), Image.Resampling[method.upper().replace("AREA", "BOX")])
    assert np.abs(pixels - np.asarray(expected)).max() < 1.5


def test_cropping_keeps_the_middle_and_padding_keeps_it_all():
    image = noise(60, 90)
    cropped = preprocess(encode(image), ImageSpec(16, 16, crop_fraction=0.8))
    expected = np.asarray(image.resize((30, 20), Image.Resampling.BILINEAR))
    assert np.abs(cropped - expected[2:18, 7:23]).max() < 1.5
    padded = preprocess(encode(image), ImageSpec(30, 30, resize_mode="pad"))
    assert np.abs(padded - np.pad(expected, [(5, 5), (0, 0), (0, 0)])).max() < 1.5


def test_grey_and_extreme_shapes():
    spec = ImageSpec(8, 8, grayscale=True)
    files = [encode(Image.new("RGB", size, (200, 100, 0))) for size in [(1, 1), (900, 1), (1, 900)]]
    np.testing.assert_allclose(
        preprocess_batch(files, spec), np.full((3, 8, 8, 3), 118.5), atol=0.01
    )
    assert preprocess_batch([], spec).shape == (0, 8, 8, 3)


def test_a_large_jpeg_is_decoded_smaller_with_much_the_same_result():
    raw = encode(picture(height=400, width=800), "JPEG", quality=95)
    reduced = tf.function(lambda data, side: decode(data, 1.0, side), autograph=False)
    assert [reduced(tf.constant(raw), side).shape[0] for side in (201, 100, 50)] == [400, 100, 50]
    full = Image.open(io.BytesIO(raw)).resize((8, 8), Image.Resampling.BILINEAR, (200, 0, 600, 400))
    assert np.abs(preprocess(raw, ImageSpec(8, 8)) - np.asarray(full)).max() < 3


def test_settings_win_over_the_networks_defaults():
    def spec(**settings):
        config = DataConfig(**{"resize_mode": "crop"} | settings)
        return ImageSpec.from_config(config, (8, 12), crop_fraction=0.9, resize_method="bicubic")

    assert spec() == ImageSpec(8, 12, 0.9, "crop", "bicubic")
    assert spec(crop_fraction=0.5, resize_method="area") == ImageSpec(8, 12, 0.5, "crop", "area")
    assert spec(resize_mode="pad").crop_fraction == 1
