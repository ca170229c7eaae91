"""Writes speed.py's results into the performance page's tables, and draws its plot.

python benchmarks/speed_report.py runs/speed.json docs/performance.md
"""

import json
import re
import sys
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from estimator_cls import atomic

Runs = dict[str, dict[str, float]]
COMPARED = {
    "timm": "timm ResNet-18, 5 epochs",
    "torch_frozen": "PyTorch script, frozen DINOv2",
    "default": "No flags",
    "resnet18": "`--network resnet18`",
    "resnet18_all": "`--network resnet18 --trainable all`",
    "resnet18_all_float32": "The same, float32",
    "relabelled": "No flags, again with changed labels",
}
PRESETS = {"fast": "`fast`", "default": "`balanced`", "accurate": "`accurate`"}
# Each point's label, and where it lies from the point, in points.
PLOTTED = {
    "timm": ("timm ResNet-18", (0, -16)),
    "torch_frozen": ("PyTorch script, frozen DINOv2", (62, 10)),
    "default": ("no flags", (14, -16)),
    "fast": ("fast", (0, -16)),
    "accurate": ("accurate", (0, -16)),
    "resnet18": ("resnet18", (0, 12)),
    "resnet18_all": ("resnet18, all layers", (0, 12)),
}
OURS, PEER = "#1f6fb2", "#c2571a"


def average(runs: Runs, key: str) -> float:
    return mean(run[key] for run in runs.values())


def accuracies(runs: Runs) -> str:
    return ", ".join(f"{100 * run['accuracy']:.1f}" for run in runs.values() if "accuracy" in run)


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def comparison(results: dict[str, Runs]) -> str:
    rows = [
        [
            label,
            accuracies(runs),
            ", ".join(f"{run['seconds']:.0f}" for run in runs.values()),
            f"{average(runs, 'seconds') / average(results['timm'], 'seconds'):.2f}",
            f"{max(run['peak_gb'] for run in runs.values()):.1f}",
        ]
        for name, label in COMPARED.items()
        if (runs := results.get(name))
    ]
    return table(["", "Test accuracy, %", "Seconds", "Of timm's time", "Peak GB"], rows)


def presets(results: dict[str, Runs]) -> str:
    rows = [
        [
            label,
            # The comparison has these two figures of the default.
            "as with no flags" if name == "default" else accuracies(runs),
            "" if name == "default" else f"{average(runs, 'seconds'):.0f}",
            f"{average(runs, 'latency_ms'):.0f}",
        ]
        for name, label in PRESETS.items()
        if (runs := results.get(name))
    ]
    return table(["Preset", "Test accuracy, %", "Training, s", "One image, ms"], rows)


def draw(results: dict[str, Runs], path: Path) -> None:
    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, (label, offset) in PLOTTED.items():
        if runs := results.get(name):
            colour = PEER if name in ("timm", "torch_frozen") else OURS
            seconds = [run["seconds"] for run in runs.values()]
            percent = [100 * run["accuracy"] for run in runs.values()]
            axes.scatter(seconds, percent, color=colour, edgecolor="white", s=45, zorder=3)
            at = (mean(seconds), max(percent) if offset[1] > 0 else min(percent))
            axes.annotate(label, at, offset, textcoords="offset points", ha="center", color=colour)
    axes.set_title("estimator-cls (blue) and PyTorch (orange), a point per seed", loc="left")
    axes.set(xlabel="Seconds, whole process", ylabel="Test accuracy, %", xlim=(0, None))
    axes.margins(y=0.15)
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)
    with atomic.replacing(path) as temporary:
        figure.savefig(temporary)


if __name__ == "__main__":
    measured, page = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    text = page.read_text("utf-8")
    for marker, content in {
        "comparison": comparison(measured),
        "presets": presets(measured),
    }.items():
        text = re.sub(rf"(?s)(<!-- {marker} -->\n).*?(<!-- end -->)", rf"\g<1>{content}\2", text)
    atomic.write_text(page, text)
    draw(measured, page.with_name("accuracy-against-time.png"))
