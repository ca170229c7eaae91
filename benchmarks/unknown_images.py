"""Shows each model the test images of every data set, and counts those that it calls unknown.

    python benchmarks/unknown_images.py runs/flowers runs/trash runs/signs runs/solar

Each run was trained on data with a test/ folder. It also times each with and without the outputs.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from estimator_cls import api
from estimator_cls.config import SessionConfig
from estimator_cls.predictors.opening import open_predictor
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.model_paths import find_model

TIMED = 100


def added_latency(run: Path, image: bytes) -> float:
    """Call the two exports in turn, so that a drifting machine slows both alike."""
    with tempfile.TemporaryDirectory() as folder:
        plain = api.export(run, folder, settings={"decision.unknown_rate": 0}).path
        with (
            open_predictor(find_model(run), SessionConfig()) as first,
            open_predictor(find_model(plain), SessionConfig()) as second,
        ):
            ratios = []
            for _ in range(TIMED):
                started = time.perf_counter()
                first.run([image])
                between = time.perf_counter()
                second.run([image])
                ratios.append((between - started) / (time.perf_counter() - between))
    return statistics.median(ratios) - 1


if __name__ == "__main__":
    runs = [Path(name) for name in sys.argv[1:]]
    tests = [Path(RunFolder(run).read_config().data.path or "", "test") for run in runs]
    print(f"| Model | {' | '.join(test.parent.name for test in tests)} | Added latency |")
    for run, own in zip(runs, tests, strict=True):
        shares = [statistics.mean(bool(r.unknown) for r in api.predict(run, t)) for t in tests]
        latency = added_latency(run, min(own.glob("*/*")).read_bytes())
        cells = " | ".join(f"{share:.1%}" for share in shares)
        print(f"| {own.parent.name} | {cells} | {latency:+.1%} |", flush=True)
