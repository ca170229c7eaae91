import csv
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from estimator_cls import api
from estimator_cls.config import Config

TINY = {
    "model.network": "small_cnn",
    "model.image_size": 16,
    "train.batch_size": 12,
    "train.max_steps": 40,
    "train.eval_every_steps": 20,
}


@pytest.fixture
def run_copy(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


@pytest.fixture(scope="session")
def ten_images(image_folder, tmp_path_factory):
    """Three of them in the wrong class's folder, so that no score is perfect."""
    root = tmp_path_factory.mktemp("ten")
    pairs = ["blue"] * 3 + ["green"] * 2 + ["red"] * 2 + ["red blue", "green blue", "blue red"]
    for number, pair in enumerate(pairs):
        colour, label = pair.split()[0], pair.split()[-1]
        (root / label).mkdir(exist_ok=True)
        with Image.open(image_folder / "train" / colour / f"{number // 2 * 2}.png") as image:
            # Mirrored, since the gate leaves out what a model was trained on.
            ImageOps.mirror(image).save(root / label / f"{number}.png")
    return root


def write_lights(root):
    """Write images with a class for each channel that is lit, and return their table."""
    root.mkdir()
    random = np.random.default_rng(0)
    lines = ["path,labels,split"]
    for number in range(60):
        lit = random.random(3) < 0.5
        pixels = 80 + 60 * lit + random.normal(0, 25, 3) + random.normal(0, 9, (16, 16, 3))
        Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(root / f"{number}.png")
        labels = ";".join(name for name, on in zip(("=r", "g", "b"), lit, strict=True) if on)
        lines.append(f"{number}.png,{labels or '[]'},{'val' if number % 3 == 0 else 'train'}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root / "labels.csv"


@pytest.fixture(scope="session")
def multi_label_run(built_once):
    """The result of a multi-label run that keeps moving averages and renames its outputs."""
    settings = TINY | {
        "train.moving_average_decay": 0.9,
        "export.exporters": "best,tflite",
        "export.input_name": "files",
        "export.probabilities_name": "scores",
    }

    def train(folder):
        table = write_lights(folder / "images")
        api.train(table, folder / "lights", config=Config(), settings=settings)

    run = built_once("multi_label_run", train) / "lights"
    return api.TrainResult(run, json.loads((run / "summary.json").read_text()))


@pytest.fixture
def read_csv():
    return lambda text: list(csv.DictReader(io.StringIO(text)))
