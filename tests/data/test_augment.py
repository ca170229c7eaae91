from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from estimator_cls.config.augment import AugmentConfig
from estimator_cls.data.images.augment import augment_image, mix_batch
from estimator_cls.data.images.spec import ImageSpec
from tests.data.kinds import HEIGHT, WIDTH, picture

PIXELS = np.asarray(picture())
OFF = {"crop_probability": 0, "zoom_out_probability": 0, "flip_horizontal": 0}
SAME_SIZE = ImageSpec(HEIGHT, WIDTH)
CHANGES = ["flip_horizontal", "flip_vertical"]
CHANGES += [f"{name}_probability" for name in ("crop", "central_crop", "shift", "color", "erase")]


def draws(count=40, pixels=PIXELS, spec=SAME_SIZE, **settings):
    config = AugmentConfig(**{**OFF, **settings})
    return [augment_image(pixels, spec, config, Random(seed)) for seed in range(count)]


@pytest.mark.parametrize("setting", [*CHANGES, "randaugment_probability", "zoom_out_probability"])
@pytest.mark.parametrize("chance", [0, 0.3, 1])
def test_each_change_happens_with_its_probability(setting, chance):
    changed = [not np.array_equal(image, PIXELS) for image in draws(300, **{setting: chance})]
    assert np.mean(changed) == pytest.approx(chance, abs=0.08 if chance else 0)


def test_flips_and_shifts_move_whole_pixels():
    np.testing.assert_array_equal(draws(1, flip_horizontal=1)[0], PIXELS[:, ::-1])
    np.testing.assert_array_equal(draws(1, flip_vertical=1)[0], PIXELS[::-1])
    padded = np.pad(PIXELS, [(2, 2), (3, 3), (0, 0)], mode="edge")
    shifts = {padded[y : y + HEIGHT, x : x + WIDTH].tobytes() for y in range(5) for x in range(7)}
    assert {image.tobytes() for image in draws(400, shift_probability=1)} == shifts


def test_random_crops_keep_to_their_area_and_aspect():
    rows, columns = np.mgrid[:200, :250]
    ruler = np.dstack([rows, columns, rows]).astype(np.uint8)
    bounds = {"crop_probability": 1, "crop_area": (0.2, 0.4), "crop_aspect": (0.8, 1.25)}
    crops = draws(200, ruler, ImageSpec(100, 150), **bounds)
    heights, widths = (
        np.array([np.ptp(crop[..., axis]) + 1.0 for crop in crops]) for axis in (0, 1)
    )
    areas, aspects = heights * widths / (200 * 250), widths / heights / 1.5
    assert (areas.min(), areas.max()) == pytest.approx((0.2, 0.4), rel=0.04)
    assert (aspects.min(), aspects.max()) == pytest.approx((0.8, 1.25), rel=0.04)


@pytest.mark.parametrize("size", [(64, 64), (40, 120)])
def test_zooming_out_keeps_every_corner(size):
    colours = np.array([[250, 0, 0], [0, 250, 0], [0, 0, 250], [250, 250, 0]])
    pixels = np.zeros((*size, 3), np.uint8)
    near, far = slice(1, 5), slice(-5, -1)
    pixels[near, near], pixels[near, far], pixels[far, near], pixels[far, far] = colours
    for image in draws(100, pixels, ImageSpec(*size), zoom_out_probability=1):
        assert (np.abs(image[:, :, None] - colours).max(axis=3) < 30).any(axis=(0, 1)).all()


def test_padding_keeps_the_aspect_ratio():
    white = np.full((10, 40, 3), 255, np.uint8)
    (image,) = draws(1, white, ImageSpec(8, 8), pad_probability=1)
    assert image[:, :, 0].mean(axis=1).tolist() == [0, 0, 0, 255, 255, 0, 0, 0]


def test_the_resize_method_is_drawn_from_the_list():
    methods = {"resize_method_probability": 1, "resize_methods": ("nearest", "area", "lanczos")}
    assert len({image.tobytes() for image in draws(spec=ImageSpec(8, 8), **methods)}) == 3


def test_erasing_covers_its_share():
    for image in draws(erase_probability=1, erase_area=(0.25, 0.25)):
        assert (image != PIXELS).any(axis=2).mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("setting", ["mixup_probability", "cutmix_probability"])
def test_mixed_targets_follow_the_pixels(setting):
    shares = set()
    for seed in range(30):
        targets = np.eye(3, dtype=np.float32)
        images = np.tile(targets[:, None, None, :], (1, 9, 14, 1))
        weights = np.array([1, 2, 4], np.float32)
        mix_batch(images, targets, weights, AugmentConfig(**{setting: 1}), Random(seed))
        np.testing.assert_allclose(images.mean(axis=(1, 2)), targets, atol=1e-5)
        np.testing.assert_allclose(weights, targets @ [1, 2, 4], atol=1e-5)
        shares.add(float(targets[0, 0]))
    assert len(shares) > 10


SIDES = st.integers(1, 70)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(SIDES, SIDES, SIDES, SIDES, st.sampled_from(["crop", "pad", "stretch"]), st.floats(0.1, 1))
def test_any_shape_comes_out_at_the_models_size(rows, columns, height, width, mode, fraction):
    spec = ImageSpec(height, width, fraction, mode, grayscale=True)
    everything = dict.fromkeys([*CHANGES, "pad_probability", "randaugment_probability"], 0.5)
    pixels = np.asarray(picture(0, rows, columns))
    for image in draws(6, pixels, spec, erase_area=(0.01, 1), **everything):
        assert image.shape == (height, width, 3)
        assert (image == image[..., :1]).all()
