import shutil

import pytest
from PIL import Image

from estimator_cls import api
from estimator_cls.config import Config
from tests.analysis.scenes import FORMULA, MARKUP, SUNFLOWER, TINTS, scene


@pytest.fixture(scope="session")
def flawed_data(tmp_path_factory):
    """Three tints under awkward names, with one fault of each kind that an audit knows."""
    root = tmp_path_factory.mktemp("data") / "flawed"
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
    return root


@pytest.fixture(scope="session")
def flawed_run(flawed_data, tmp_path_factory):
    """A finished run on `flawed_data`. Tests must not change it."""
    settings = {
        "model.network": "small_cnn",
        "model.image_size": 16,
        "train.batch_size": 16,
        "train.max_steps": 40,
        "train.eval_every_steps": 20,
        "export.exporters": "best",
    }
    folder = tmp_path_factory.mktemp("runs") / "flawed"
    return api.train(flawed_data, folder, config=Config(), settings=settings).model_dir
