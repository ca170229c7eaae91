"""Images a second with one worker on one core, and with two workers on a core each.

python -m benchmarks.loopback_scaling

Each worker has 32 images a step. Two separate runs at once show what the cores themselves allow.
It also counts the bytes that cross the loopback interface.
"""

import argparse
import json
import math
import os
import tempfile
import time
from pathlib import Path

from estimator_cls import SessionRunContext, SessionRunHook, SessionRunValues
from tests.estimator.distributed import tiny
from tests.estimator.distributed.launcher import Launcher

WARM_UP = 5


def loopback_bytes() -> int:
    rows = (line.split() for line in Path("/proc/net/dev").read_text().splitlines())
    return next(int(row[1]) for row in rows if row[0] == "lo:")


class Meter(SessionRunHook):
    """Prints its figures at the last step, and ends the process before any export."""

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if run_context.step == WARM_UP:
            self.began = time.monotonic(), loopback_bytes()
        if run_context.step == run_context.stage_end:
            steps = run_context.step - WARM_UP
            figures = {
                "images_per_second": steps
                * run_values.examples
                / (time.monotonic() - self.began[0]),
                "bytes_per_step": (loopback_bytes() - self.began[1]) / steps,
                "parameters": sum(
                    math.prod(variable.shape)
                    for variable in run_context.variables()
                    if variable.trainable and "adam" not in variable.path
                ),
            }
            print(json.dumps(figures), flush=True)
            time.sleep(1)  # The other worker may still be fetching this step's sums.
            os._exit(0)


def measure(
    launcher: Launcher, work: Path, runs: int, workers: int, options: argparse.Namespace
) -> dict:
    """The first run's figures, with the images a second of all."""
    flags = [
        *("--data", work / "data", "--gpu", "none"),
        *("--network", options.network, "--image_size", 32, "--trainable", "all"),
        *("--batch_size", 32 * workers, "--max_steps", WARM_UP + options.steps),
        *("--eval_every_steps", 10**6, "--cache_dir", work / "cache"),
        "--set=model.pretrained=false",
        "--set=train.precision=float32",
        "--set=plugins.hooks=benchmarks.loopback_scaling:Meter",
    ]
    processes = []
    for run in range(runs):
        folder = f"--model_dir={work}/{runs}-{workers}-{run}"
        processes += launcher.start_cluster(
            {"worker": workers}, "estimator_cls.train", folder, *flags
        )
    for process, core in zip(processes, sorted(os.sched_getaffinity(0)), strict=False):
        os.sched_setaffinity(process.pid, {core})
    if any(process.wait() for process in processes):
        raise SystemExit("\n".join(process.output for process in processes))
    figures = [json.loads(chief.output.splitlines()[-1]) for chief in processes[::workers]]
    return figures[0] | {"images_per_second": sum(run["images_per_second"] for run in figures)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", default="small_cnn")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Launcher(Path(folder, "logs")) as launcher:
        tiny.write_images(Path(folder, "data"), train=256)
        one, apart, two = (
            measure(launcher, Path(folder), runs, workers, options)
            for runs, workers in ((1, 1), (2, 1), (1, 2))
        )
    for name, figures in {"1 worker": one, "2 separate runs": apart, "2 workers": two}.items():
        rate = figures["images_per_second"]
        print(f"{name}: {rate:.0f} images/s, {rate / one['images_per_second']:.2f} times one's")
    print(
        f"{two['parameters']:,} parameters, {two['parameters'] * 4e-6:.2f} MB of gradients; "
        f"each worker sends {two['bytes_per_step'] / 2e6:.2f} MB a step"
    )
