"""Choosing the network by measurement, among tiny networks that each see only some channels."""

import dataclasses
import itertools
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from estimator_cls import api
from estimator_cls.backbones.catalogue import NETWORKS
from estimator_cls.backbones.lookup import find_network
from estimator_cls.config.presets import PRESETS
from estimator_cls.features.extractor import Extractor
from estimator_cls.recipe import referee
from estimator_cls.recipe.contest import Contest
from estimator_cls.runs.folder import RunFolder
from tests import tiny_checkpoints
from tests.killing import Killed
from tests.tiny_dinov2 import write_tiny_dinov2

RED, GREEN, BLUE = [0], [1], [2]


@pytest.fixture(scope="module")
def lamps(tmp_path_factory):
    """Four classes, by whether the red and the green channel are lit. Blue says nothing."""
    folder, random = tmp_path_factory.mktemp("lamps"), np.random.default_rng(0)
    for (split, count), lit in itertools.product(
        {"train": 12, "val": 3, "test": 3}.items(), itertools.product((0, 1), repeat=2)
    ):
        (class_folder := folder / split / "{}{}".format(*lit)).mkdir(parents=True)
        for number in range(count):
            pixels = 60 + 130 * np.array([*lit, 0.5]) + random.normal(0, 20, (140, 140, 3))
            Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(
                class_folder / f"{number}.png"
            )
    return folder


@pytest.fixture
def listed(tmp_path, monkeypatch):
    """Put tiny networks in the place of listed ones, each with the channels that it sees."""

    def replace(**channels):
        for name, seen in channels.items():
            write = write_tiny_dinov2 if "dinov2" in name else tiny_checkpoints.convnext
            write(folder := tmp_path / name)
            tensors = load_file(folder / "model.safetensors")
            stem = next(tensor for tensor in tensors.values() if tensor.shape[1:2] == (3,))
            stem[:, [channel not in seen for channel in range(3)]] = 0
            save_file(tensors, folder / "model.safetensors")
            sizes = {"image_size": 56, "resize_method": "bicubic"}
            network = dataclasses.replace(find_network(str(folder)), name=name, **sizes)
            monkeypatch.setitem(NETWORKS, name, network)

    return replace


def chosen(folder):
    return RunFolder(folder).read_config().model


@pytest.mark.parametrize(
    ("first", "rival", "winner"),
    [(RED, RED + GREEN, "convnext_tiny"), (RED, BLUE, "dinov2_small")],
)
def test_a_rival_wins_only_by_its_held_out_answers(
    listed, fit, lamps, monkeypatch, first, rival, winner
):
    monkeypatch.setattr(referee, "_PROBED_IMAGES", 30)
    listed(dinov2_small=first, convnext_tiny=rival)
    folder = fit(data=lamps, settings={"model.network": None, "model.image_size": None})
    log = RunFolder(folder).log_file.read_text()
    assert chosen(folder).network == winner
    assert "convnext_tiny at 56 px (see its model card): " in log
    # One that loses on a few images never sees the others.
    assert ("Held-out answers for 48 images" in log) == (winner == "convnext_tiny")


@pytest.mark.parametrize(
    ("first", "settings"),
    [(RED + GREEN, {}), (RED, {"model.pooled_blocks": 3}), (RED, {"train.time_budget": 1e-6})],
    ids=["easy data", "a setting for one network", "no time"],
)
def test_no_rival_is_loaded_without_need(listed, fit, lamps, monkeypatch, first, settings):
    listed(dinov2_small=first, convnext_tiny=RED + GREEN)
    monkeypatch.setattr(type(NETWORKS["convnext_tiny"]), "download", pytest.fail)
    settings = {"model.network": None, "model.image_size": 56, **settings}
    assert chosen(fit(data=lamps, settings=settings)).network == "dinov2_small"


def test_a_rival_that_cannot_be_downloaded_is_named_and_left_out(listed, fit, lamps, tmp_path):
    listed(dinov2_small=RED, convnext_tiny=RED + GREEN)
    (tmp_path / "convnext_tiny/model.safetensors").unlink()
    folder = fit(data=lamps, settings={"model.network": None, "model.image_size": 56})
    assert chosen(folder).network == "dinov2_small"
    assert (
        "convnext_tiny is not tried, though it may do better"
        in RunFolder(folder).log_file.read_text()
    )


@pytest.mark.parametrize(("gflop_left", "count"), [(43_000, 1), (44_000, 2)])
def test_a_runner_up_sees_the_sample_only_if_the_winner_still_has_time(gflop_left, count):
    first = Mock(gflops=10, sample=range(600))
    ranked = [Mock(gflops=46), Mock(gflops=30), first]
    for trial in ranked:
        trial.on.return_value = trial
    judge = Mock(preset=PRESETS["accurate"], image_count=1250, gflop_spent=0)
    judge.has_time_for = lambda gflop: gflop <= gflop_left
    contest = Contest(judge, Mock(), None)
    contest._may_join = lambda *_: False
    # The runner-up's 440 images and the leader's 650 are 43,100 GFLOP.
    assert len(contest._finalists(ranked, first, probed=160)) == count


@pytest.mark.slow
def test_accurate_joins_two_networks_and_resumes_after_a_kill(
    listed, train, lamps, monkeypatch, tmp_path
):
    listed(dinov2_small=RED, convnext_tiny=BLUE, siglip2_base=BLUE, dinov2_base=GREEN)
    settings = {"model.network": None, "model.image_size": 56, "train.preset": "accurate"}
    passes, extract = [], Extractor._extract

    def counting(self, examples, *rest):
        passes.append((self.classifier.network.name, len(examples)))
        if len(passes) == 3:
            raise Killed
        extract(self, examples, *rest)

    monkeypatch.setattr(Extractor, "_extract", counting)
    with pytest.raises(Killed):
        train(data=lamps, settings=settings)
    result = train(data=lamps, settings=settings)
    assert {*chosen(result.model_dir).network.split("+")} == {"dinov2_small", "dinov2_base"}
    assert result.summary["test"]["accuracy"] == 1
    # Only the pass that was killed is made again, and the joined network makes none of its own.
    trained = [name for name, count in passes if count == 48]
    assert trained == ["dinov2_small", "convnext_tiny", *["siglip2_base"] * 2, "dinov2_base"]
    assert api.validate(result.model_dir).passed
    assert len(api.explain(result.model_dir, lamps / "test/11", tmp_path / "maps").maps) == 3
