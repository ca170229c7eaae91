"""Every command's time and memory at ten times the images, the classes and a manifest's columns.

    python benchmarks/command_scale.py

Prints a Markdown table. The network is the default one, on images so small that whatever else
grows with the job shows. Each command runs under a cap on its memory, and the status is 1 if one
fails or takes over ten times as long as on the usual job. Needs Linux.
"""

import csv
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

SIDE, CAP_BYTES = 28, 6 * 2**30
# Images, classes and columns.
JOBS = [(600, 10, 20), (6000, 100, 200)]
COMMANDS = {
    "train": f"--data labels.csv --model_dir run --image_size {SIDE} --set train.tune=false",
    "evaluate": "--model run --split all",
    "predict": "--model run --data labels.csv --output predicted.csv",
    "validate": "--model run --data labels.csv",
    "compare": "run run/export/final",
    "audit": f"--data labels.csv --image_size {SIDE}",
    "report": "--model run",
    "explain": "--model run --data labels.csv",
    "export": "--model_dir run --format tflite --quantize dynamic --max_accuracy_drop 100",
    "preview": "--data labels.csv",
    "records": "--data labels.csv --output records",
}


def write_job(root: Path, images: int, classes: int, columns: int) -> None:
    generator = np.random.default_rng(0)
    coarse = generator.integers(0, 128, (classes, 4, 4, 3)).repeat(7, 1).repeat(7, 2)
    (root / "images").mkdir()
    with (root / "labels.csv").open("w") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", *(f"reading {at}" for at in range(columns - 2))])
        for number in range(images):
            own = generator.integers(0, 128, (7, 7, 3)).repeat(4, 0).repeat(4, 1)
            pixels = (coarse[number % classes] + own).astype(np.uint8)
            Image.fromarray(pixels).save(root / (name := f"images/{number}.png"))
            writer.writerow([name, f"class {number % classes}", *generator.random(columns - 2)])


def run(root: Path, name: str) -> tuple[float, float]:
    """Give a command's seconds, and its peak memory in GB."""
    command = [sys.executable, "-m", f"estimator_cls.{name}", *COMMANDS[name].split()]
    command += ["--cache_dir", "cache"]
    started = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=root, stdout=log, stderr=log) as process,
    ):
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{name} failed:\n{log.read()[-2000:]}")
    seconds = time.perf_counter() - started
    print(f"{name}: {seconds:.0f} s, {usage.ru_maxrss / 1e6:.1f} GB", file=sys.stderr)
    return seconds, usage.ru_maxrss * 1024 / 1e9


def main() -> int:
    results = []
    for job in JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            write_job(Path(scratch), *job)
            results.append({name: run(Path(scratch), name) for name in COMMANDS})
    print("| Images, classes, columns |", " | ".join(", ".join(map(str, j)) for j in JOBS), "|")
    print("|---|" + "---:|" * len(JOBS))
    for name in COMMANDS:
        cells = (f"{own[name][0]:.0f} s, {own[name][1]:.1f} GB" for own in results)
        print(f"| `{name}` |", " | ".join(cells), "|")
    return any(own[name][0] > 10 * results[0][name][0] for own in results for name in COMMANDS)


if __name__ == "__main__":
    sys.exit(main())
