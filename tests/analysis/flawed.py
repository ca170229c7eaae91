import shutil

import pytest
from PIL import Image

from estimator_cls import api
from estimator_cls.config import Config
from tests.analysis.scenes import FORMULA, MARKUP, SUNFLOWER, TINTS, scene


@pytest.fixture(scope="session")
def flawed_data(built_once):
    """Three tints under awkward names, with one fault of each kind that an audit knows."""
    return built_once("flawed_data", lambda folder: write_flawed(folder / "flawed")) / "flawed"


def write_flawed(root):
    seeds = iter(range(1000))
    for split, count in {"train": 14, "val": 4, "test": 4}.items():
        for name, tint in TINTS.items():
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                scene(next(seeds), tint).save(root / split / name / f"{number}.png")
    scene(next(seeds), TINTS[MARKUP]).save(root / "train" / SUNFLOWER / "wrong.png")
    scene(next(seeds), TINTS[SUNFLOWER]).save(root / "test" / MARKUP / '"><b id=file>.png')
    with Image.open(root / "train" / FORMULA / "0.png") as image:
        image.resize((64, 48)).save(root / "val" / FORMULA / "leak.jpg", quality=70)
    shutil.copy(root / "train" / MARKUP / "1.png", root / "train" / FORMULA / "conflict.png")
    (root / "train" / SUNFLOWER / "<i>broken.png").write_bytes(b"not a picture")


@pytest.fixture(scope="session")
def flawed_run(flawed_data, built_once):
    """A finished run on `flawed_data`. Tests must not change it."""
    settings = {
        "model.network": "small_cnn",
        "model.image_size": 16,
        "train.batch_size": 16,
        "train.max_steps": 40,
        "train.eval_every_steps": 20,
        "export.exporters": "best",
    }

    def train(folder):
        api.train(flawed_data, folder / "flawed", config=Config(), settings=settings)

    return built_once("flawed_run", train) / "flawed"
