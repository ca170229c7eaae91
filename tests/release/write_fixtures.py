"""Writes what a release stores, with tiny networks, and describes its public surface.

Run it with the release's checkout as the current folder, so that its code is what gets imported:

    PYTHONPATH=. python /path/to/main/tests/release/write_fixtures.py COMMIT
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
from estimator_cls.config import Config

HERE = Path(__file__).parent
# Stored files name it, so the tests replace it with the folder that they unpack into.
ROOT = Path("/tmp/estimator-cls-release")
# Nothing here turns the measured recipe off, so the head is solved on the validation images too.
MEASURED = {
    "model.network": str(ROOT / "weights"),
    "model.image_size": 28,
    "train.precision": "float32",
    "train.tune": False,
    "export.exporters": "best",
}
TARGET = {"decision.target_recall": 0.7, "decision.positive": "red"}
STUDENT = {"model.network": str(ROOT / "weights"), "model.image_size": 14, "train.max_steps": 10}


class Interrupt(SessionRunHook):
    def __init__(self, step):
        self.step = step

    def after_run(self, run_context, run_values):
        if run_context.step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


def write_images():
    random = np.random.default_rng(0)
    for split, count in {"train": 6, "val": 4, "test": 2}.items():
        for channel, name in enumerate(("red", "green", "blue")):
            (ROOT / "images" / split / name).mkdir(parents=True)
            for number in range(count):
                colour = random.normal(110, 25, 3) + 50 * np.eye(3)[channel]
                pixels = (colour + random.normal(0, 20, (12, 16, 3))).clip(0, 255)
                path = f"images/{split}/{name}/{number}.png"
                Image.fromarray(pixels.astype("uint8")).save(ROOT / path)


def train(name, data, settings, hooks=()):
    settings = {"project.cache_dir": ROOT / "cache", **settings}
    return api.train(ROOT / data, ROOT / name, config=Config(), settings=settings, hooks=hooks)


def write_runs():
    tiny = runpy.run_path(str(HERE.parent / "tiny_dinov2.py"))
    tiny["write_tiny_dinov2"](ROOT / "weights", width=16)
    train("finished", "images", MEASURED | {"export.exporters": "best,tflite"})
    train("target", "images", MEASURED | TARGET)
    student = STUDENT | {"train.teacher": ROOT / "finished", "export.exporters": "best"}
    train("student", "images", student)
    # Between two evaluations of fine-tuning, which follows a solved head.
    tuning = {"train.tune": True, "train.epochs": 4, "train.batch_size": 6}
    train("tuned", "images", MEASURED | TARGET | tuning)
    try:
        train("interrupted", "images", MEASURED | TARGET | tuning, [Interrupt(6)])
    except KeyboardInterrupt:
        print("Interrupted")


def main(commit):
    shutil.rmtree(ROOT, ignore_errors=True)
    write_images()
    write_runs()
    records.main([f"--data={ROOT}/images", f"--output={ROOT}/records"])
    answers = {}
    for model in (
        *("finished", "finished/export/tflite", "finished/checkpoints/1", "target", "student"),
        *("tuned", "interrupted/checkpoints"),
    ):
        rows = api.predict(ROOT / model, ROOT / "images/test", config=Config())
        answers[model] = [row.arrays["probabilities"].tolist() for row in rows]
    scores = {
        run: json.loads(api.evaluate(ROOT / run, config=Config()).to_json())
        for run in ("finished", "target", "student")
    }
    (ROOT / "expected.json").write_text(json.dumps({"answers": answers, "scores": scores}))
    # Event files are named after the host, and no command reads them.
    for unread in ("cache", "tuned", "*/tensorboard"):
        for folder in ROOT.glob(unread):
            shutil.rmtree(folder)
    with tarfile.open(HERE / f"{commit}.tar.xz", "w:xz", preset=9) as archive:
        archive.add(ROOT, ".")
    surface = runpy.run_path(str(HERE / "surface.py"))["documented_surface"](Path.cwd())
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in surface.items())
    (HERE / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1])
