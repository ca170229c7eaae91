"""Writes what a release stores, with tiny networks, and describes its public surface.

Run it with the release's checkout as the current folder, so that its code is what gets imported:

    PYTHONPATH=. python /path/to/main/tests/release/write_fixtures.py 1
"""

import json
import os
import runpy
import shutil
import signal
import sys
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from estimator_cls import SessionRunHook, api, records
from estimator_cls.config import Config, load_config, save_config

HERE = Path(__file__).parent
# Stored files name it, so the tests replace it with the folder that they unpack into.
ROOT = Path("/tmp/estimator-cls-release")
TWO_STAGES = {
    "model.weights": ROOT / "weights",
    "model.image_size": 28,
    "train.head_steps": 12,
    "train.max_steps": 20,
    "train.eval_every_steps": 4,
    "train.batch_size": 6,
    "train.precision": "float32",
}
NETWORK = """import keras

def build(input_shape):
    images = keras.Input(input_shape)
    x = keras.layers.BatchNormalization(momentum=0.5)(keras.layers.Conv2D(4, 3, 2)(images))
    return keras.Model(images, keras.layers.ReLU()(x))
"""


class Interrupt(SessionRunHook):
    def __init__(self, step):
        self.step = step

    def after_run(self, run_context, run_values):
        if run_context.step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


def write_images():
    random, rows = np.random.default_rng(0), ["path,labels,split"]
    for split, count in {"train": 6, "val": 4, "test": 2}.items():
        for channel, name in enumerate(("red", "green", "blue")):
            (ROOT / "images" / split / name).mkdir(parents=True)
            for number in range(count):
                colour = random.normal(110, 25, 3) + 50 * np.eye(3)[channel]
                pixels = (colour + random.normal(0, 20, (12, 16, 3))).clip(0, 255)
                path = f"images/{split}/{name}/{number}.png"
                Image.fromarray(pixels.astype("uint8")).save(ROOT / path)
                rows.append(f"{path},{name}{';bright' * int(colour.mean() > 127)},{split}")
    (ROOT / "tags.csv").write_text("\n".join(rows))


def train(name, data, settings, hooks=()):
    settings = {"project.cache_dir": ROOT / "cache", **settings}
    return api.train(ROOT / data, ROOT / name, config=Config(), settings=settings, hooks=hooks)


def write_runs():
    tiny = runpy.run_path(str(HERE.parent / "tiny_dinov2.py"))
    tiny["write_tiny_dinov2"](ROOT / "weights", width=16)
    train("finished", "images", TWO_STAGES | {"export.exporters": "best,final,tflite"})
    # One between two evaluations, and one whose evaluation is due and has yet to be made.
    for name, step in {"in_head": 6, "in_tune": 16}.items():
        try:
            train(name, "images", TWO_STAGES, [Interrupt(step)])
        except KeyboardInterrupt:
            print("Interrupted", name)
    (ROOT / "network.py").write_text(NETWORK)
    own = {"plugins.architecture": f"{ROOT}/network.py:build", "model.image_size": 8}
    tuning = {"train.max_steps": 30, "train.moving_average_decay": 0.9, "train.learning_rate": 0.05}
    train("multi_label", "tags.csv", own | tuning | {"export.exporters": "best"})


def main(version):
    shutil.rmtree(ROOT, ignore_errors=True)
    write_images()
    write_runs()
    records.main([f"--data={ROOT}/images", f"--output={ROOT}/records"])
    save_config(load_config(overrides=TWO_STAGES), ROOT / "config.yaml")
    answers = {}
    for model in (
        *("finished", "finished/export/final", "finished/export/tflite", "finished/checkpoints/20"),
        *("in_head/checkpoints", "in_tune", "multi_label", "multi_label/checkpoints/30"),
    ):
        rows = api.predict(ROOT / model, ROOT / "images/test", config=Config())
        answers[model] = [row.arrays["probabilities"].tolist() for row in rows]
    scores = {
        run: json.loads(api.evaluate(ROOT / run, split="val", config=Config()).to_json())
        for run in ("finished", "multi_label")
    }
    (ROOT / "expected.json").write_text(json.dumps({"answers": answers, "scores": scores}))
    # Event files are named after the host, and no command reads them.
    for unread in ("cache", "*/tensorboard", "*/model_files/plugins/__pycache__", "__pycache__"):
        for folder in ROOT.glob(unread):
            shutil.rmtree(folder)
    with tarfile.open(HERE / f"version_{version}.tar.xz", "w:xz", preset=9) as archive:
        archive.add(ROOT, ".")
    surface = runpy.run_path(str(HERE / "surface.py"))["public_surface"]()
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in surface.items())
    (HERE / f"surface_{version}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1])
