"""Times us and the peers in turn, as whole processes with cold caches, then scores `test/`.

    python benchmarks/speed.py --data flowers trash --peer_python .venv-peers/bin/python

Each `--data` has class folders under train/, test/ and any val/. Results go to `--results`, where a
later call finds them and runs only what is missing. speed_report.py writes them up.

`relabelled` times a second run, into a new folder, after ten labels have changed. `first_ever` also
downloads the weights.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from estimator_cls.runs.model_paths import find_export
from estimator_cls.support import atomic

HERE = Path(__file__).absolute().parent
PEERS = {
    "timm": ("timm_finetune.py", "usual"),
    "timm_careful": ("timm_finetune.py", "careful"),
    "timm_strong": ("timm_finetune.py", "strong"),
    "timm_strong_small": ("timm_finetune.py", "strong_small"),
    "torch_frozen": ("torch_frozen.py",),
}
OURS = {
    "default": [],
    "relabelled": [],
    "first_ever": [],
    "baseline": [],
    "resnet18": ["--network", "resnet18"],
    "fast": ["--preset", "fast"],
    "accurate": ["--preset", "accurate"],
}
USUAL = ["default", "timm", "timm_careful", "timm_strong"]
Figures = dict[str, float]


def timed(command: list[str | Path], log: Path, folder: Path | None = None) -> Figures:
    started = time.perf_counter()
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=folder)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed:\n{log.read_text()}")
    return {"seconds": time.perf_counter() - started, "peak_gb": usage.ru_maxrss * 1024 / 1e9}


def printed(command: list[str | Path]) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def with_token_test(data: Path, folder: Path) -> Path:
    """Link to the images, with one test image a class.

    The run then chooses as it does on the whole set, and spends next to no time on `test/`.
    """
    tested = [min(own.iterdir()) for own in (data / "test").iterdir()]
    for file in (*data.glob("train/*/*"), *data.glob("val/*/*"), *tested):
        (link := folder / file.relative_to(data)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file.absolute())
    return folder


def change_ten_labels(images: Path) -> None:
    first, second, *_ = sorted((images / "train").iterdir())
    for link in sorted(first.iterdir())[:10]:
        link.rename(second / f"moved_{link.name}")


def run_peer(name: str, seed: int, data: Path, flags: argparse.Namespace, work: Path) -> Figures:
    file, *recipe = PEERS[name]
    script, model = [flags.peer_python, HERE / "peers" / file], work / "model"
    result = timed([*script, "train", data, model, str(seed), *recipe], work / "log")
    if flags.untested:
        return result
    return result | {"accuracy": float(printed([*script, "test", data, model, *recipe]))}


def run_ours(name: str, seed: int, data: Path, flags: argparse.Namespace, work: Path) -> Figures:
    images, run, log = with_token_test(data, work / "data"), work / "run", work / "log"
    checkout = flags.baseline if name == "baseline" else HERE.parent
    command = [sys.executable, "-m", "estimator_cls.train", "--data", images]
    command += ["--cache_dir", work / "cache", "--seed", str(seed), *OURS[name]]
    if name == "first_ever":
        command = ["env", f"HF_HOME={work / 'hub'}", *command]
    earlier = {}
    if name == "relabelled":
        first = timed([*command, "--model_dir", work / "first"], log, checkout)
        earlier = {f"first_{key}": value for key, value in first.items()}
        change_ten_labels(images)
    result = timed([*command, "--model_dir", run], log, checkout) | earlier
    print(log.read_text(), file=sys.stderr)
    if flags.untested:
        return result
    score = [sys.executable, "-I", HERE / "score_export.py", find_export(run), data / "test"]
    return result | json.loads(printed(score))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, nargs="+", required=True)
    parser.add_argument("--peer_python")
    parser.add_argument("--baseline", type=Path, help="Another checkout, to run without flags.")
    parser.add_argument("--results", type=Path, default=Path("runs/speed.json"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=[*PEERS, *OURS], default=USUAL)
    parser.add_argument("--untested", action="store_true", help="Only time the runs.")
    flags = parser.parse_args()
    if set(flags.only) & set(PEERS) and not flags.peer_python:
        parser.error("the peers need --peer_python")
    if "baseline" in flags.only and not flags.baseline:
        parser.error("baseline needs --baseline")
    results = json.loads(flags.results.read_text()) if flags.results.exists() else {}
    for seed, data, name in itertools.product(flags.seeds, flags.data, flags.only):
        runs = results.setdefault(data.name, {}).setdefault(name, {})
        if str(seed) in runs:
            continue
        with tempfile.TemporaryDirectory() as folder:
            run = run_peer if name in PEERS else run_ours
            runs[str(seed)] = run(name, seed, data, flags, Path(folder))
        atomic.write_json(flags.results, results)
        print(data.name, name, seed, runs[str(seed)], flush=True)


if __name__ == "__main__":
    main()
