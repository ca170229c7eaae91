"""Times a run on this machine's GPU, and prints one record to send to the project.

    python benchmarks/gpu.py > gpu.json

It draws its own pictures, and the record holds no path and no host name. It needs no other file,
but downloads the default network. `--set` takes settings as `train` does.
"""

import argparse
import json
import platform
import statistics
import tempfile
import time
from pathlib import Path

from estimator_cls import SessionRunContext, SessionRunHook, SessionRunValues, api
from estimator_cls.config import load_config
from estimator_cls.config.loading import flatten
from estimator_cls.recipe.stats import device_stats
from estimator_cls.runs.folder import RunFolder

SHOWN_SETTINGS = (
    "model.network",
    "model.image_size",
    "train.precision",
    "train.batch_size",
    "train.unfreeze_share",
    "session.xla",
)


class Stopwatch(SessionRunHook):
    """Notes when the head's fit begins, and how long each step of fine-tuning takes."""

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.seconds_to_head = 0.0
        # Of each tuning step: the seconds inside it, and since the end of the step before.
        self.steps: list[tuple[float, float]] = []

    def before_run(self, run_context: SessionRunContext) -> None:
        self.step_began = time.perf_counter()
        if not self.seconds_to_head:
            self.seconds_to_head, self.step_ended = self.step_began - self.began, self.step_began

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        now = time.perf_counter()
        if run_context.stage == "tune":
            self.steps.append((now - self.step_began, now - self.step_ended))
        self.step_ended = now


def machine() -> dict[str, object]:
    import tensorflow as tf

    devices = device_stats()
    cards = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return {
        "gpus": list(cards),
        "cores": devices.cores,
        "planned_gflops": devices.gflops,
        "platform": platform.platform(),
        "tensorflow": tf.__version__,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="0")
    parser.add_argument("--count", type=int, default=400, help="The pictures of each class.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        photos = api.sample_photos(Path(folder, "photos"), count=flags.count)
        settings = [f"session.gpu={flags.gpu}", "session.require_gpu=true", "train.tune=true"]
        config = load_config(None, [*settings, f"project.cache_dir={folder}/cache", *flags.set])
        watch = Stopwatch()
        result = api.train(photos, Path(folder, "run"), config=config, hooks=[watch])
        seconds = time.perf_counter() - watch.began
        chosen = flatten(RunFolder(result.model_dir).read_config())
    # The medians leave out the first step, which compiles, and those after an evaluation.
    inside, whole = map(statistics.median, zip(*watch.steps, strict=True))
    record = {
        **machine(),
        "settings": {key: chosen[key] for key in SHOWN_SETTINGS},
        "pictures_of_each_class": flags.count,
        "seconds": round(seconds, 1),
        "seconds_to_head": round(watch.seconds_to_head, 1),
        "first_step_seconds": round(watch.steps[0][0], 1),
        "step_ms": round(1000 * inside, 1),
        "wait_for_input_ms": round(1000 * (whole - inside), 1),
        "tuned_images_per_second": round(chosen["train.batch_size"] / whole, 1),
        "validation_accuracy": result.summary["best"]["metrics"]["accuracy"],
    }
    print(json.dumps(record, indent=2))


if __name__ == "__main__":
    main()
