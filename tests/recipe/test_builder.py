import dataclasses

import numpy as np
import pytest
from PIL import Image

from estimator_cls.config import DataConfig, load_config
from estimator_cls.config.loading import flatten
from estimator_cls.data.loading import load_training_data
from estimator_cls.models.spec import Readout
from estimator_cls.recipe import stats
from estimator_cls.recipe.builder import RecipeBuilder
from estimator_cls.recipe.chosen import ChosenConfig
from estimator_cls.recipe.evidence import Evidence
from estimator_cls.recipe.recipe import total_steps
from estimator_cls.recipe.stats import DatasetStats, DeviceStats, dataset_stats, gpu_gflops

PHOTOS = DatasetStats(600, 150, (300, 400), simple=False)
TESTED = dataclasses.replace(PHOTOS, has_test=True)
ICONS = DatasetStats(50_000, 5000, (28, 20), simple=True)
THUMBNAILS = dataclasses.replace(ICONS, simple=False)
FROZEN = Evidence((168, 168), Readout((8, 10, 12), "extremes"), 0.1, 0.2, 0.08, False, "", "why")
PAYS = dataclasses.replace(FROZEN, readout=Readout((4, 6, 8), "grid"), tuning_pays=True)
CPU, GPU = DeviceStats(0, 2), DeviceStats(1, 8)


def planned(data=PHOTOS, device=CPU, *assignments):
    return RecipeBuilder(load_config(None, assignments), data, device).build()


@pytest.mark.parametrize(
    ("data", "device", "assignments", "expected"),
    [
        (PHOTOS, CPU, [], {"model.network": "dinov2_small", "model.image_size": (168, 168)}),
        (PHOTOS, CPU, ["train.preset=fast"], {"model.image_size": (112, 112)}),
        (PHOTOS, CPU, [], {"train.good_enough": 0.9, "train.precision": "float32"}),
        (PHOTOS, DeviceStats(0, 2, True), [], {"train.precision": "bfloat16"}),
        (PHOTOS, GPU, [], {"train.precision": "float16", "train.unfreeze_share": 1.0}),
        (PHOTOS, CPU, [], {"data.resize_mode": "stretch", "data.crop_fraction": 1}),
        (PHOTOS, CPU, [], {"data.augment.crop_probability": 0}),
        (PHOTOS, CPU, ["data.resize_mode=crop"], {"data.crop_fraction": 0.875}),
        (PHOTOS, CPU, ["data.crop_fraction=0.9"], {"data.resize_mode": "stretch"}),
        (PHOTOS, CPU, ["data.resize_mode=stretch"], {"data.augment.crop_probability": 0}),
        (PHOTOS, CPU, [], {"data.augment.zoom_out_probability": 1}),
        (PHOTOS, CPU, ["data.augment.crop_area=[0.7,1]"], {"data.augment.zoom_out_probability": 0}),
        (PHOTOS, CPU, ["data.augment.crop_area=[0.7,1]"], {"data.augment.crop_probability": 1}),
        (PHOTOS, CPU, ["train.epochs=2"], {"train.good_enough": None}),
        (PHOTOS, CPU, ["train.time_budget=9000"], {"train.good_enough": 1.0, "train.epochs": 5}),
        (PHOTOS, CPU, ["train.time_budget=60"], {"train.good_enough": 0.0}),
        (ICONS, CPU, [], {"model.network": "small_cnn", "model.image_size": (28, 20)}),
        (ICONS, CPU, [], {"data.augment.flip_horizontal": 0, "data.augment.crop_probability": 0}),
        (ICONS, CPU, ["data.augment.flip_horizontal=0.5"], {"data.augment.flip_horizontal": 0.5}),
        (THUMBNAILS, CPU, [], {"model.network": "dinov2_small", "model.image_size": (112, 112)}),
        (THUMBNAILS, CPU, ["train.preset=fast"], {"model.network": "small_cnn"}),
    ],
)
def test_choices(data, device, assignments, expected):
    settings = flatten(planned(data, device, *assignments).config)
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.parametrize("assignments", [[], ["train.trainable=head"], ["model.network=small_cnn"]])
def test_saved_choices_stay_on_another_machine(assignments):
    config = planned(PHOTOS, CPU, *assignments).config
    saved = load_config(overrides=flatten(config))
    assert RecipeBuilder(saved, ICONS, GPU).build().config.model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("capability", "epochs"), [(None, 1), ((6, 0), 1), ((7, 5), 1), ((8, 9), 3), ((9, 0), 5)]
)
def test_a_faster_card_gets_more_epochs_of_many_images(capability, epochs):
    many = dataclasses.replace(PHOTOS, train_count=60_000)
    card = DeviceStats(1, 8, gflops_per_gpu=gpu_gflops(capability))
    assert planned(many, card).config.train.epochs == epochs


def test_each_reason_is_told_only_for_a_choice():
    reasons = planned(PHOTOS, CPU, "model.network=resnet18").reasons
    assert "model.image_size = 224x224: the size that it was trained at" in reasons
    assert not any(reason.startswith("model.network") for reason in reasons)


@pytest.mark.parametrize(
    ("assignments", "stages", "total"),
    [
        ([], [("head", 512, 480, 80), ("tune", 32, 95, 19)], 575),
        (["train.max_steps=60"], [("head", 512, 60, 10), ("tune", 32, None, 19)], 60),
        (["train.trainable=head", "train.epochs=6"], [("head", 32, 114, 19)], 114),
        (
            ["train.trainable=all", "train.epochs=2", "train.batch_size=50"],
            [("tune", 50, 24, 12)],
            24,
        ),
    ],
)
def test_stages(assignments, stages, total):
    recipe = planned(PHOTOS, CPU, *assignments)
    assert [(s.name, s.batch_size, s.steps, s.eval_every_steps) for s in recipe.stages] == stages
    assert total_steps(recipe.stages, recipe.config.train.max_steps) == total


@pytest.mark.parametrize("simple", [True, False])
def test_raw_pixels_tell_simple_images_from_others(tmp_path, simple, monkeypatch):
    monkeypatch.setattr(stats, "_ENOUGH_FROM_SCRATCH", 40)
    random = np.random.default_rng(0)
    for number in range(80):
        pixels = random.integers(0, 200, (20, 24, 3), dtype=np.uint8)
        pixels[:8] += np.uint8(50 * (simple and number % 2))
        (folder := tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    facts = dataset_stats(load_training_data(DataConfig(path=tmp_path), seed=0))
    assert (facts.simple, facts.size) == (simple, (20, 24))


@pytest.mark.parametrize(
    ("data", "assignments", "sides"),
    [
        (PHOTOS, [], [168]),
        (PHOTOS, ["train.trainable=head"], [168]),
        (dataclasses.replace(PHOTOS, size=(32, 32)), [], [112, 168]),
        (dataclasses.replace(PHOTOS, size=(32, 32)), ["model.image_size=140"], [140]),
        (PHOTOS, ["model.network=resnet18"], [224]),
        (PHOTOS, ["model.network=vgg_16"], []),
        (PHOTOS, ["train.trainable=all"], []),
        (PHOTOS, ["train.head_steps=50"], []),
    ],
)
def test_what_is_measured(data, assignments, sides):
    assert [side for side, _ in planned(data, CPU, *assignments).trial_sizes] == sides


@pytest.mark.parametrize(
    ("data", "device", "evidence", "expected"),
    [
        (PHOTOS, CPU, FROZEN, {"train.tune": False, "train.head_steps": 1}),
        (PHOTOS, CPU, FROZEN, {"train.learn_from_val": None, "export.best_margin": 0.01}),
        (TESTED, CPU, FROZEN, {"train.learn_from_val": True, "train.ridge_penalty": 0.1}),
        (TESTED, CPU, PAYS, {"train.tune": True, "train.learn_from_val": None}),
        (TESTED, CPU, PAYS, {"train.unfreeze_share": 0.44, "data.augment.flip_horizontal": 0}),
        (TESTED, GPU, FROZEN, {"train.tune": True, "train.unfreeze_share": 1}),
        (dataclasses.replace(TESTED, train_count=9000), CPU, FROZEN, {"train.head_steps": 480}),
    ],
)
def test_what_follows_from_evidence(data, device, evidence, expected):
    recipe = RecipeBuilder(load_config(), data, device, None, evidence).build()
    settings = flatten(recipe.config)
    assert {key: settings[key] for key in expected} == expected
    assert (recipe.model.readout, recipe.trial_sizes) == (evidence.readout, ())
    # A new run from the saved config is the same run, and measures nothing.
    again = RecipeBuilder(load_config(overrides=settings), data, CPU).build()
    assert (again.model, again.stages, again.trial_sizes) == (recipe.model, recipe.stages, ())


@pytest.mark.parametrize(("network", "factor"), [("dinov2_small", 0.15), ("siglip2_base", 0.075)])
def test_a_wider_transformer_is_tuned_more_gently(network, factor):
    request = load_config(overrides={"model.network": network})
    evidence = dataclasses.replace(PAYS, image_size=(112, 112))
    recipe = RecipeBuilder(request, TESTED, CPU, None, evidence).build()
    assert recipe.config.train.backbone_rate_factor == factor


def test_a_short_run_leaves_steps_for_the_optimizer_that_it_names():
    recipe = planned(PHOTOS, CPU, "train.max_steps=10", "train.optimizer.name=sgd")
    assert [(stage.name, stage.steps) for stage in recipe.stages] == [("head", 5), ("tune", None)]


def test_a_plan_leaves_nothing_to_choose_and_the_users_config_alone():
    recipe = RecipeBuilder(config := load_config(), PHOTOS, CPU).build()
    assert flatten(config) == flatten(load_config()) and not flatten(config, only_set=True)
    assert (recipe.model.tuned_prefixes, recipe.model.tuned_share) == ((), 0.25)
    assert "auto" not in repr((recipe.model, recipe.stages))
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.stages[0].steps = 1


def test_a_request_cannot_pass_for_a_plans_settings():
    assert isinstance(planned().config, ChosenConfig)
    with pytest.raises(ValueError, match=r"train.batch_size"):
        ChosenConfig.from_filled(load_config(None, ["train.seed=1"]))


@pytest.mark.parametrize(
    ("data", "evidence", "stated"),
    [
        (PHOTOS, None, {}),
        (TESTED, PAYS, {}),
        (ICONS, None, {}),
        (PHOTOS, None, {"plugins.architecture": "mine.py:build"}),
    ],
)
def test_stating_a_setting_at_its_default_changes_nothing(data, evidence, stated):
    def plan_for(settings):
        recipe = RecipeBuilder(load_config(overrides=settings), data, CPU, None, evidence).build()
        return flatten(recipe.config), recipe.stages, recipe.trial_sizes, recipe.reasons

    unstated = plan_for(stated)
    for key, default in flatten(load_config()).items():
        assert plan_for({key: default} | stated) == unstated, key


@pytest.mark.parametrize(
    ("images", "device", "preset", "epochs", "views", "rate"),
    [
        (600, CPU, "balanced", 3, 2, 0.15),
        (480, CPU, "balanced", 4, 3, 0.125),
        (100, CPU, "balanced", 15, 4, 0.1),
        (600, DeviceStats(0, 16), "accurate", 8, 4, 0.1),
        (600, GPU, "balanced", 5, 2, 0.1),
    ],
)
def test_tuning_that_pays_gets_enough_steps_and_no_unread_view(
    images, device, preset, epochs, views, rate
):
    data = dataclasses.replace(PHOTOS, train_count=images)
    request = load_config(None, [f"train.preset={preset}"])
    train = RecipeBuilder(request, data, device, evidence=PAYS).build().config.train
    assert (train.epochs, train.cached_views, train.backbone_rate_factor) == (epochs, views, rate)
