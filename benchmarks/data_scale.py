"""Listing time, scan time, second start and peak training memory as the number of images grows.

    python benchmarks/data_scale.py

Prints a Markdown table. Exits with status 1 if scanning grows faster than linearly, a second
start decodes any image, or training takes 3 GB or more. Needs Linux or macOS.
"""

import argparse
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES, SIDE, BATCH_SIZE = 10, 28, 256
MEMORY_LIMIT_GB = 3.0
TIMING_NOISE = 1.25

LOAD = """
import logging, pathlib, sys, time
from estimator_cls.config import DataConfig
from estimator_cls.data import load_training_data
logging.basicConfig(level=logging.INFO)
start = time.perf_counter()
load_training_data(DataConfig(path=sys.argv[1]), seed=0, cache_dir=pathlib.Path(sys.argv[2]))
print(time.perf_counter() - start)
"""


@dataclass
class Start:
    seconds: float
    decoded: int


@dataclass
class Result:
    images: int
    first: Start
    second: Start
    described: float
    peak_gb: float


def write_images(root: Path, count: int) -> None:
    generator = np.random.default_rng(0)
    patterns = generator.integers(0, 192, (CLASSES, SIDE, SIDE, 3), dtype=np.uint8)
    for label, pattern in enumerate(patterns):
        (root / str(label)).mkdir(parents=True)
        for number in range(label, count, CLASSES):
            noisy = pattern + generator.integers(0, 64, pattern.shape, dtype=np.uint8)
            Image.fromarray(noisy).save(root / str(label) / f"{number}.png", compress_level=1)


def start(data: Path, cache: Path) -> Start:
    """List, scan and split in a new process."""
    command = [sys.executable, "-c", LOAD, str(data), str(cache)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    checked = re.search(r"Checking ([\d,]+) images", done.stderr)
    return Start(float(done.stdout), int(checked[1].replace(",", "")) if checked else 0)


def describe_seconds(data: Path, cache: Path, count: int) -> float:
    """With a table that gives bare ids, so that every image has to be searched for."""
    rows = "".join(f"{number},kind {number % 7}\n" for number in range(count))
    (table := data / "labels.csv").write_text(f"id,label\n{rows}")
    command = [sys.executable, "-m", "estimator_cls.describe", "--data", data, "--cache_dir", cache]
    started = time.perf_counter()
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    table.unlink()
    if f"{count:,} images in 7 classes" not in printed:
        sys.exit(f"describe misread the table:\n{printed}")
    return time.perf_counter() - started


def peak_training_gb(data: Path, cache: Path, run: Path, count: int) -> float:
    """One whole epoch, so that every training image is decoded and kept."""
    steps = math.ceil(0.8 * count / BATCH_SIZE)
    flags = {"data": data, "cache_dir": cache, "model_dir": run, "gpu": "none"}
    flags |= {"network": "small_cnn", "image_size": SIDE, "batch_size": BATCH_SIZE}
    flags |= {"max_steps": steps, "eval_every_steps": steps}
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    command = [sys.executable, "-m", "estimator_cls.train", *arguments]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("Training failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure(count: int) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        data, cache, run = (Path(scratch, name) for name in ("images", "cache", "run"))
        print(f"Writing {count:,} images.", file=sys.stderr)
        write_images(data, count)
        described = describe_seconds(data, Path(scratch, "own cache"), count)
        first, second = start(data, cache), start(data, cache)
        return Result(count, first, second, described, peak_training_gb(data, cache, run, count))


def failures(results: list[Result]) -> list[str]:
    allowed = TIMING_NOISE * results[0].first.seconds / results[0].images
    to_describe = TIMING_NOISE * results[0].described / results[0].images
    return [
        f"{result.images:,} images: {fault}"
        for result in results
        for fault, happened in {
            "the first start missed images": result.first.decoded != result.images,
            "the scan grew faster than linearly": result.first.seconds / result.images > allowed,
            "listing grew faster than linearly": result.described / result.images > to_describe,
            "the second start decoded images": result.second.decoded > 0,
            "training took too much memory": result.peak_gb >= MEMORY_LIMIT_GB,
        }.items()
        if happened
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    results = [measure(count) for count in sorted(parser.parse_args().sizes)]
    print("| Images | `describe` | First start | Per image | Second start | Decoded again | Peak |")
    print("|---:" * 7 + "|")
    for result in results:
        first, second = result.first, result.second
        print(
            f"| {result.images:,} | {result.described:.1f} s | {first.seconds:.1f} s "
            f"| {1000 * first.seconds / result.images:.2f} ms | {second.seconds:.1f} s "
            f"| {second.decoded:,} | {result.peak_gb:.2f} GB |"
        )
    for failure in (found := failures(results)):
        print(f"Failed at {failure}.", file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
