import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

from estimator_cls import api, monitor
from estimator_cls.config import Config
from estimator_cls.errors import InputError
from estimator_cls.runs.manifest import read_manifest, write_manifest
from estimator_cls.runs.model_paths import find_export
from estimator_cls.serving.capture import Capture
from tests.analysis.scenes import TINTS, scene

TINTED = (1.2, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0.7, 0)

pytestmark = pytest.mark.slow


def write(folder, pictures):
    folder.mkdir(parents=True)
    for number, picture in enumerate(pictures):
        picture.save(folder / f"{number}.png")
    return folder


def scenes(seed, count=60):
    tints = list(TINTS.values())
    return [scene(seed + number, tints[number % 3]) for number in range(count)]


@pytest.fixture(scope="module")
def run(built_once, tiny_dinov2):
    def train(folder):
        for seed, split in enumerate(("train", "val", "test"), 1):
            for number, name in enumerate("abc"):
                write(folder / "data" / split / name, scenes(1000 * seed, 90)[number::3])
        settings = {"export.exporters": "best", "model.image_size": 28}
        api.train(
            folder / "data", folder / "run", network=tiny_dinov2, config=Config(), settings=settings
        )

    return built_once("monitored_run", train) / "run"


def shifted(model, folder, **options):
    found = api.monitor(model, folder, config=Config(), **options)
    return {shift["measure"] for shift in found.to_dict()["shifts"]}


def test_each_kind_of_shift_is_named_by_an_export_alone(run, tmp_path):
    export, usual = shutil.copytree(find_export(run), tmp_path / "1"), scenes(0)
    dice = np.random.default_rng(0)
    foreign = [
        Image.fromarray(dice.integers(256, size=(9, 9, 3), dtype="uint8")) for _ in range(20)
    ]
    batches = {
        "sharpness": [picture.filter(ImageFilter.GaussianBlur(2)) for picture in usual],
        "highlights_red_to_blue": [picture.convert("RGB", TINTED) for picture in usual],
        "novelty": [*usual[20:], *foreign],
        "classes": scenes(0, 150)[::3],
    }
    assert shifted(export, write(tmp_path / "usual", usual)) == set()
    for measure, pictures in batches.items():
        assert measure in shifted(export, write(tmp_path / measure, pictures))
    assert "classes" not in shifted(export, tmp_path / "classes", ignore="classes")
    assert shifted(export, tmp_path / "classes", reference=tmp_path / "classes") == set()


def test_a_run_of_frames_counts_once(run, tmp_path):
    dice, still = np.random.default_rng(0), np.asarray(scenes(500)[0], float)
    frames = [(still + dice.normal(0, 2, still.shape)).clip(0, 255) for _ in range(100)]
    pictures = [*scenes(0, 30), *(Image.fromarray(frame.astype("uint8")) for frame in frames)]
    found = api.monitor(run, write(tmp_path / "frames", pictures), config=Config())
    assert (found.shifted, found.photos) == (False, 130) and 28 <= found.scenes <= 31


def test_only_a_captured_folders_random_photos_are_judged(run, tmp_path):
    blurred = [picture.filter(ImageFilter.GaussianBlur(2)) for picture in scenes(100)]
    keeper = Capture(tmp_path / "captured", 1)
    for name, pictures in {"usual": scenes(0, 45), "blurred": blurred}.items():
        files = [file.read_bytes() for file in write(tmp_path / name, pictures).iterdir()]
        doubtful = {"scores": np.full((len(files), 3), 1 / 3), "ids": np.zeros(len(files), int)}
        keeper.offer(files, doubtful, "model", lambda: 1)
        keeper._dice.random = lambda: 9.0
    keeper.close()
    found = api.monitor(run, tmp_path / "captured", config=Config())
    assert (found.shifted, found.photos) == (False, 45)


def test_the_command_shows_examples_and_exits_with_1(run, tmp_path, capsys):
    folder = write(tmp_path / "<b>", [picture.convert("RGB", TINTED) for picture in scenes(0)])
    page, found = tmp_path / "page.html", tmp_path / "found.json"
    flags = [f"--model={run}", f"--data={folder}", f"--output={page}", f"--json={found}"]
    assert monitor.main(flags) == 1
    assert "have shifted: 60 photos" in capsys.readouterr().out
    assert "<img" in page.read_text() and "<b>" not in page.read_text()
    assert json.loads(found.read_text())["images_shifted"]
    assert monitor.main([*flags, "--ignore=colour"]) == 2


def test_an_export_without_a_record_is_compared_with_its_runs_images(run, tmp_path):
    export = find_export(shutil.copytree(run, tmp_path / "run"))
    write_manifest(export, read_manifest(export).model_copy(update={"usual": None}))
    folder = write(tmp_path / "new", [picture.convert("RGB", TINTED) for picture in scenes(0)])
    assert "highlights_red_to_blue" in shifted(export, folder)
    with pytest.raises(InputError, match="--reference"):
        shifted(shutil.copytree(export, tmp_path / "1"), folder)
