"""Writes speed.py's results into the marked tables of some pages.

python benchmarks/speed_report.py runs/speed.json docs/performance.md README.md
"""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import mean

from estimator_cls.support import atomic

# By seed.
Runs = dict[str, dict[str, float]]
# By data set, and then by what was run.
Results = dict[str, dict[str, Runs]]
COMPARED = {
    "default": "estimator-cls, no flags",
    "timm": "timm ResNet-18, 5 epochs",
    "timm_careful": "timm ResNet-18, 112 px, 10 epochs, no flips",
    "timm_strong": "timm ConvNeXt-T, 5 epochs, no flips",
    "timm_strong_small": "timm ConvNeXt-T, 128 px, 5 epochs, no flips",
    "torch_frozen": "PyTorch script, frozen DINOv2",
    "resnet18": "`--network resnet18`",
    "fast": "`--preset fast`",
    "accurate": "`--preset accurate`",
}
HEADLINES = ("default", "timm_strong")


def values(runs: Runs, key: str) -> list[float]:
    return [run[key] for run in runs.values()]


def table(results: Results, rows: dict[str, tuple[str, Callable[[Runs], str]]]) -> str:
    """Make a column for each data set. A row has what was run, and how to show those runs."""
    lines = [["", *results], ["---"] * (1 + len(results))]
    for label, (name, shown) in rows.items():
        if any(cells := [shown(own[name]) if own.get(name) else "" for own in results.values()]):
            lines.append([label, *cells])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def accuracy_and_time(runs: Runs) -> str:
    return f"{mean(values(runs, 'accuracy')):.1%} in {mean(values(runs, 'seconds')):.0f} s"


def each(key: str, form: str, factor: float = 1) -> tuple[str, Callable[[Runs], str]]:
    return "default", lambda runs: ", ".join(f"{factor * v:{form}}" for v in values(runs, key))


if __name__ == "__main__":
    measured = json.loads(Path(sys.argv[1]).read_text())
    compared = {label: (name, accuracy_and_time) for name, label in COMPARED.items()}
    tables = {
        "comparison": compared,
        "headlines": {label: row for label, row in compared.items() if row[0] in HEADLINES},
        "seeds": {
            "Test accuracy, %": each("accuracy", ".1f", 100),
            "Calibration error": each("calibration_error", ".3f"),
            "Peak GB": each("peak_gb", ".1f"),
            "One image, ms": each("latency_ms", ".0f"),
        },
    }
    for page in map(Path, sys.argv[2:]):
        text = page.read_text("utf-8")
        for marker, rows in tables.items():
            pattern = rf"(?s)(<!-- {marker} -->\n).*?(<!-- end -->)"
            text = re.sub(pattern, rf"\g<1>{table(measured, rows)}\2", text)
        atomic.write_text(page, text)
