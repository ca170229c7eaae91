"""Choosing the input's size and the head on patches, by rule and by measurement."""

from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from estimator_cls.config import load_config
from estimator_cls.config.presets import PRESETS
from estimator_cls.features.ridge import HeldOutFit
from estimator_cls.recipe.builder import RecipeBuilder
from estimator_cls.recipe.closer_look import CloserLook
from estimator_cls.recipe.stats import DatasetStats, DeviceStats
from estimator_cls.runs.folder import RunFolder
from estimator_cls.training.held_out import read_record
from tests.plates import write_plates


def inspector(size, good=30, defects=0, **settings):
    names, counts = ("good", "defective"), (good, defects)
    data = DatasetStats(good, good // 4, size, False, class_names=names, class_counts=counts)
    request = load_config(overrides={"data.good": "good", **settings})
    return RecipeBuilder(request, data, DeviceStats(0, 2)).build()


@pytest.mark.parametrize(
    ("photos", "size", "tile"),
    [
        ((128, 128), (168, 168), None),
        ((1260, 500), (546, 224), None),
        ((3000, 4000), (1302, 1736), (294, 322)),
    ],
)
def test_good_parts_are_seen_in_their_own_shape_with_a_patch_for_32_pixels(photos, size, tile):
    recipe = inspector(photos)
    assert (recipe.model.image_size, recipe.model.settings.tile_size) == (size, tile)
    assert recipe.findings == ()


def test_a_size_that_the_time_does_not_allow_is_named_with_the_time_that_would():
    recipe = inspector((3000, 4000), good=400)
    (finding,) = recipe.findings
    assert recipe.model.image_size[0] < 1302 and "did not allow 1302x1736" in finding.message
    seconds = finding.remedy.partition("--time_budget ")[2].partition(",")[0]
    allowed = inspector((3000, 4000), good=400, **{"train.time_budget": seconds})
    assert allowed.model.image_size == (1302, 1736) and allowed.findings == ()


def test_a_run_that_cannot_have_the_head_on_patches_says_what_it_loses():
    assert inspector((128, 128), defects=5).model.settings.head == "patches"
    recipe = inspector((128, 128), defects=5, **{"train.epochs": 3})
    (reason,) = (each for each in recipe.reasons if each.startswith("model.head = linear"))
    assert "new kinds of defect" in reason and "train.epochs" in reason


@pytest.mark.parametrize(("lead", "goes_on"), [(0.3, False), (0.7, True)])
def test_a_challenger_sees_all_images_only_if_it_is_on_course_to_win(lead, goes_on):
    """The `lead` is in standard errors, on a quarter of the images."""
    best, trial = Mock(), Mock()
    best.model.image_size, noise = (8, 8), np.resize([1.0, -1.0], 100)
    losses = {best: 2 + noise + lead / 10, trial: np.full(100, 2.0)}
    fits = {key: HeldOutFit(noise, each, np.arange(100), 0, 0, 0) for key, each in losses.items()}
    look = CloserLook(Mock(preset=PRESETS["balanced"]), Mock(), load_config(), Mock(), best)
    assert look._wins(trial, fits, share_seen=0.25) == goes_on
    assert not look._wins(trial, fits)


@pytest.fixture(scope="module")
def dithered(built_once):
    """Grey plates, half with a checked spot of the same mean, which any shrinking wipes out."""

    def write(folder):
        random = np.random.default_rng(0)
        for number in range(48):
            shading = Image.fromarray(random.uniform(110, 146, (3, 3))).resize((560, 280))
            pixels = random.normal(np.array(shading), 4)
            y, x = 14 * random.integers(18), 14 * random.integers(38)
            checks = 100 * (np.indices((28, 28)).sum(axis=0) % 2 * 2 - 1)
            pixels[y : y + 28, x : x + 28] += checks * (number % 2)
            (class_folder := folder / ("plain", "checked")[number % 2]).mkdir(exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(
                class_folder / f"{number}.png"
            )

    return built_once("dithered", write)


@pytest.mark.slow
def test_a_run_looks_closer_until_it_sees_the_difference(fit, dithered, tiny_dinov2):
    run = RunFolder(fit(data=dithered, settings={"model.network": tiny_dinov2}))
    model = run.read_config().model
    assert (model.head, model.image_size) == ("patches", (280, 560))
    assert run.read_history()[-1]["accuracy"] == 1


def test_without_the_time_it_says_so_and_does_not_blame_the_labels(fit, dithered, tiny_dinov2):
    settings = {"model.network": tiny_dinov2, "train.time_budget": 1e-3}
    run = RunFolder(fit(data=dithered, settings=settings))
    assert "input_too_small" in [finding.code for finding in read_record(run).findings]
    assert run.read_config().model.image_size == (168, 168)


@pytest.mark.slow
def test_a_run_without_errors_keeps_its_size(fit, tiny_dinov2, tmp_path):
    data = write_plates(tmp_path / "data", (400, 400), {"train": (15, 15)}, side=180)
    run = RunFolder(fit(data=data, settings={"model.network": tiny_dinov2}))
    assert run.read_config().model.image_size == (168, 168)
    assert "patches of" not in run.log_file.read_text()


@pytest.mark.slow
def test_with_many_defects_the_patches_win_a_tie_as_they_know_new_kinds(fit, tiny_dinov2, tmp_path):
    data = write_plates(tmp_path / "data", (84, 84), {"train": (40, 40)}, side=28)
    settings = {"model.network": tiny_dinov2, "data.good": "good"}
    config = RunFolder(fit(data=data, settings=settings)).read_config()
    assert config.model.good_centres and config.decision.false_alarm_rate == 0.05
