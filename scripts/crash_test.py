"""Kills a training run at seeded random moments, and checks that nothing comes of it.

    python -m scripts.crash_test               50 kills
    python -m scripts.crash_test --kills 4     the short form

The model is tiny, but has BatchNorm, dropout, augmentation and moving averages.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from estimator_cls.estimator.versions import list_versions
from tests.estimator.distributed import tiny
from tests.estimator.distributed.launcher import Launcher, Process

EVAL_STEPS = 40
MOMENTS = ("checkpoint", "export", "training", "start")


def flags(work: Path, name: str, steps: int) -> list:
    settings = [
        "plugins.options.batch_norm=true",
        "model.dropout=0.2",
        "data.augment.flip_horizontal=0.5",
        "train.moving_average_decay=0.8",
        "train.learning_rate=0.01",
        "train.log_every_steps=1",
        "export.exporters=best,final,latest",
        "export.exports_to_keep=2",
    ]
    return tiny.flags(
        work / "data",
        work / name,
        *("--max_steps", steps, "--eval_every_steps", EVAL_STEPS, "--save_checkpoints_steps", 3),
        *("--cache_dir", work / "cache", *(f"--set={setting}" for setting in settings)),
    )


class Witness:
    """Watches a run folder as a server would, and keeps each version as it first sees it."""

    def __init__(self, run: Path, copies: Path) -> None:
        self.run, self.copies = run, copies
        self.versions: dict[Path, Path] = {}

    def step(self) -> int:
        for version in self.run.glob("export/*/[0-9]*"):
            if version not in self.versions:
                copy = self.copies / version.parent.name / version.name
                self.versions[version] = shutil.copytree(version, copy)
        return max(list_versions(self.run / "checkpoints"), default=0)

    def partials(self, moment: str) -> set[Path]:
        """The folders of checkpoints, or of exports, that are being written."""
        pattern = "export/*/.partial-*" if moment == "export" else "checkpoints/.partial-*/"
        with contextlib.suppress(OSError):
            # A checkpoint that is being deleted has such a name too, and has all its files.
            return {p for p in self.run.glob(pattern) if not (p / "state.json").exists()}
        return set()


def kill(process: Process, witness: Witness, moment: str, step: int, dice: random.Random) -> str:
    """Kill at such a moment after `step`, and say where it landed."""
    began, old = witness.step(), witness.partials("export") | witness.partials("checkpoint")
    delay = dice.random()
    if moment == "start":
        due = time.monotonic() + 4 * delay
        process.until(lambda: time.monotonic() > due or witness.step() > began)
    else:
        process.until(lambda: witness.step() >= step)
        if moment == "training":
            process.until(lambda: witness.step() > began)
        else:
            process.until(lambda: witness.partials(moment) - old or not witness.step(), pause=2e-4)
        time.sleep(delay * {"training": 0.05, "export": 1.0, "checkpoint": 0.001}[moment])
    process.send(signal.SIGKILL)
    if process.wait() != -signal.SIGKILL:
        sys.exit(f"A start ended with status {process.poll()} before its kill:\n{process.output}")
    if witness.step() < began or "damaged" in process.output:
        sys.exit(f"A start lost a checkpoint:\n{process.output}")
    inside = [kind for kind in ("export", "checkpoint") if witness.partials(kind) - old]
    return f"while writing its {inside[0]}" if inside else "elsewhere"


def problems(work: Path, witness: Witness, launcher: Launcher) -> list[str]:
    whole, killed = work / "whole", work / "killed"
    found = []
    expected, given = tiny.weights(whole), tiny.weights(killed)
    if (difference := tiny.largest_difference(expected, given)) != 0:
        found.append(f"The final weights differ by {difference:g}.")
    best = [json.loads((run / "summary.json").read_text())["best"] for run in (whole, killed)]
    if (best[0]["step"], best[0]["metrics"]) != (best[1]["step"], best[1]["metrics"]):
        found.append(f"The best exports differ: {best}.")
    rows = [
        [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        for run in (whole, killed)
    ]
    curves = [[(row["split"], row["step"], row["loss"]) for row in run] for run in rows]
    if curves[0] != curves[1]:
        found.append("metrics.jsonl differs.")
    if leftovers := list(killed.rglob(".partial-*")):
        found.append(f"{leftovers[0]} was left behind.")
    for version, copy in witness.versions.items():
        if (check := launcher.start("estimator_cls.validate", "--model", copy)).wait() != 0:
            found.append(f"{version} fails validate:\n{check.output}")
    print(
        f"{len(witness.versions)} versions validated; weights differ by {difference:g}; "
        f"best steps {best[0]['step']} and {best[1]['step']}."
    )
    return found


def main(kills: int, seed: int, work: Path) -> int:
    dice = random.Random(seed)
    # Waiting for an export takes a run up to one evaluation past its kill's step.
    span = EVAL_STEPS * max(kills // 3, 1)
    steps = span + 3 * EVAL_STEPS
    moments = [MOMENTS[number % len(MOMENTS)] for number in range(kills)]
    dice.shuffle(moments)
    plan = zip(moments, sorted(dice.randint(1, span) for _ in moments), strict=True)
    tiny.write_images(work / "data", train=30, val=15)
    witness, landed = Witness(work / "killed", work / "seen"), collections.Counter[str]()
    with Launcher(work / "logs", isolated=False) as launcher:
        for number, (moment, step) in enumerate(plan, 1):
            process = launcher.start("estimator_cls.train", *flags(work, "killed", steps))
            landed[place := kill(process, witness, moment, step, dice)] += 1
            print(f"Kill {number}: {place}, at checkpoint {witness.step()}", file=sys.stderr)
        for name in ("killed", "whole"):
            process = launcher.start("estimator_cls.train", *flags(work, name, steps))
            process.until(lambda process=process: not witness.step() or process.poll() is not None)
            if process.wait() != 0:
                sys.exit(f"The {name} run failed:\n{process.output}")
        witness.step()
        print(f"{kills} kills in {steps} steps: {dict(landed)}.")
        found = problems(work, witness, launcher)
    print("\n".join(found) or "Passed.")
    return 1 if found else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="A new folder to work in, which is not deleted.")
    options = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(options.kills, options.seed, (options.keep or Path(temporary)).absolute()))
