"""Times us and the peers in turn, as whole processes with cold caches, then scores `test/`.

    python benchmarks/speed.py --data flowers --peer_python .venv-peers/bin/python

`--data` has class folders under train/, val/ and test/. Results go to `--results`, where a
later call finds them and runs only what is missing. speed_report.py draws them.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from estimator_cls import atomic
from estimator_cls.runs.model_paths import find_export

HERE = Path(__file__).parent
PEERS = {"timm": "timm_finetune.py", "torch_frozen": "torch_frozen.py"}
ALL_LAYERS = ["--network", "resnet18", "--trainable", "all"]
OURS = {
    "default": [],
    "relabelled": [],
    "resnet18": ["--network", "resnet18"],
    "resnet18_all": ALL_LAYERS,
    "resnet18_all_float32": [*ALL_LAYERS, "--set", "train.precision=float32"],
    "fast": ["--preset", "fast"],
    "accurate": ["--preset", "accurate"],
}
RELABELLED_SHARE = 0.05


def timed(command: list[str | Path], log: Path) -> dict[str, float]:
    started = time.perf_counter()
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed:\n{log.read_text()}")
    return {"seconds": time.perf_counter() - started, "peak_gb": usage.ru_maxrss * 1024 / 1e9}


def printed(command: list[str | Path]) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def without_test(data: Path, folder: Path, relabelled_share: float = 0) -> Path:
    """Links to the training and validation images, so that nothing scores `test/` on the clock."""
    dice = random.Random(0)
    classes = sorted(path.name for path in (data / "train").iterdir())
    for split in ("train", "val"):
        for file in sorted((data / split).glob("*/*")):
            moved = split == "train" and dice.random() < relabelled_share
            link = (
                folder / split / (dice.choice(classes) if moved else file.parent.name) / file.name
            )
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.absolute())
    return folder


def run_peer(name: str, seed: int, data: Path, python: str, work: Path) -> dict[str, float]:
    script, model = HERE / "peers" / PEERS[name], work / f"{name}.model"
    result = timed([python, script, "train", data, model, str(seed)], work / "log")
    return result | {"accuracy": float(printed([python, script, "test", data, model]))}


def run_ours(name: str, seed: int, data: Path, work: Path) -> dict[str, float]:
    again = name == "relabelled"  # The one run with a warm cache: that of "default".
    cache = work / f"{'default' if again else name}-cache"
    if again and not cache.exists():
        raise SystemExit("relabelled must follow default in the same call.")
    images = without_test(data, work / f"{name}-data", RELABELLED_SHARE if again else 0)
    run = work / name
    command = [sys.executable, "-m", "estimator_cls.train", "--data", images, "--model_dir", run]
    result = timed([*command, "--cache_dir", cache, "--seed", str(seed), *OURS[name]], work / "log")
    result["steps"] = json.loads((run / "summary.json").read_text())["steps"]
    result["extractions"] = (run / "output.log").read_text().count(" computed in ")
    if again:
        return result
    score = [sys.executable, "-I", HERE / "score_export.py", find_export(run), data / "test"]
    return result | json.loads(printed(score))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--peer_python")
    parser.add_argument("--results", type=Path, default=Path("runs/speed.json"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=[*PEERS, *OURS], default=[*PEERS, *OURS])
    flags = parser.parse_args()
    if set(flags.only) & set(PEERS) and not flags.peer_python:
        parser.error("the peers need --peer_python")
    results = json.loads(flags.results.read_text()) if flags.results.exists() else {}
    for seed in flags.seeds:
        with tempfile.TemporaryDirectory() as folder:
            for name in flags.only:
                if str(seed) in results.setdefault(name, {}):
                    continue
                if name in PEERS:
                    result = run_peer(name, seed, flags.data, flags.peer_python, Path(folder))
                else:
                    result = run_ours(name, seed, flags.data, Path(folder))
                results[name][str(seed)] = result
                atomic.write_json(flags.results, results)
                print(name, seed, result, flush=True)


if __name__ == "__main__":
    main()
