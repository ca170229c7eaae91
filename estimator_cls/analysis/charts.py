"""The geometry of the report's charts, which a template draws as SVG.

Importing matplotlib would take longer than all the rest of a report.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from estimator_cls.data.sampling import spread
from estimator_cls.metrics.calibration import Bin
from estimator_cls.metrics.intervals import wilson_interval
from estimator_cls.metrics.operating_points import TradeOff
from estimator_cls.metrics.registry import is_share, metric_title
from estimator_cls.runs.folder import HistoryRow
from estimator_cls.runs.frontier import Candidate, Frontier

__all__ = ["Chart", "frontier_charts", "learning_curves", "reliability_chart", "trade_off_chart"]

_MOST_POINTS = 300
_MOST_DOTS = 40
_SPLIT_NAMES = {"train": "training", "train_eval": "training, unaugmented", "val": "validation"}


class Axis(NamedTuple):
    """Takes values from `low` to `high` to pixels from `start` to `end`."""

    low: float
    high: float
    step: float
    start: float
    end: float
    percent: bool = False

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """List each tick's position and label."""
        count = math.floor((self.high - self.low) / self.step + 1e-6) + 1
        values = [round(self.low + at * self.step, 12) for at in range(count)]
        return [(self(v), f"{100 * v:g}%" if self.percent else f"{v:,.10g}") for v in values]


class Series(NamedTuple):
    """The line, dots and bars of one entry of a chart's legend, in pixels."""

    name: str
    style: str
    line: Sequence[tuple[float, float]] = ()
    # Each with its radius.
    dots: Sequence[tuple[float, float, float]] = ()
    # Vertical, as x and two ends.
    bars: Sequence[tuple[float, float, float]] = ()


@dataclass
class Chart:
    """A chart that is ready to be drawn."""

    title: str
    x_title: str
    x: Axis
    y: Axis
    series: list[Series] = field(default_factory=list)
    # Upright lines, as x, a label and a style.
    marks: list[tuple[float, str, str]] = field(default_factory=list)


def _round_step(span: float) -> float:
    """1, 2 or 5 times a power of ten, which cuts `span` into at most five parts."""
    unit = 10.0 ** math.floor(math.log10(span / 5))
    return next(factor * unit for factor in (1, 2, 5, 10) if span / (factor * unit) <= 5.001)


def _value_axis(values: Sequence[float], percent: bool) -> Axis:
    low, high = min(values) if percent else min(*values, 0), max(values)
    if percent:
        low, high = max(low - 0.02, 0), min(high + 0.02, 1)
    step = _round_step(high - low or 1.0)
    low = math.floor(low / step + 1e-9) * step
    return Axis(low, max(math.ceil(high / step - 1e-9) * step, low + step), step, 200, 20, percent)


def _curve(history: Sequence[HistoryRow], metric: str, best_step: int) -> Chart | None:
    points: dict[str, list[tuple[int, float]]] = {split: [] for split in _SPLIT_NAMES}
    for row in history:
        # Training's `loss` includes penalties, and so cannot be compared with validation's.
        value = row.get(f"classification_{metric}", row.get(metric))
        if row["split"] in points and value is not None:
            points[row["split"]].append((row["step"], value))
    values = [value for curve in points.values() for _, value in curve]
    if not values:
        return None
    last = max(best_step, *(row["step"] for row in history), 1)
    x = Axis(0, last, max(_round_step(last), 1), 50, 470)
    y = _value_axis(values, is_share(metric))
    chart = Chart(metric_title(metric), "step", x, y)
    for split, curve in points.items():
        if curve:
            kept = [*(curve[at] for at in spread(len(curve) - 1, _MOST_POINTS)), curve[-1]]
            line = [(x(step), y(value)) for step, value in kept]
            dotted = len(line) == 1 or (split != "train" and len(line) <= _MOST_DOTS)
            dots = [(*point, 2.5) for point in line if dotted]
            chart.series.append(Series(_SPLIT_NAMES[split], split, line, dots))
    chart.marks = [
        (x(before["step"]), f"{after['stage']} begins", "stage")
        for before, after in itertools.pairwise(history)
        if before["stage"] != after["stage"]
    ]
    chart.marks.append((x(best_step), f"best: step {best_step:,}", "best"))
    return chart


def learning_curves(history: Sequence[HistoryRow], monitor: str, best_step: int) -> list[Chart]:
    """Chart the monitored metric and the loss over the steps. One step gives no curve."""
    if len({row["step"] for row in history}) < 2:
        return []
    metrics = ("accuracy" if monitor == "loss" else monitor, "loss")
    charts = (_curve(history, metric, best_step) for metric in metrics)
    return [chart for chart in charts if chart]


def reliability_chart(before: Sequence[Bin], after: Sequence[Bin], shots: float = 1.0) -> Chart:
    """Chart confidence against accuracy, before and after calibration, with `shots` per object."""
    x, y = Axis(0, 1, 0.2, 50, 470, True), Axis(0, 1, 0.2, 290, 20, True)
    chart = Chart("Share that came true", "confidence", x, y)
    largest = max(one.total for one in (*before, *after))

    def dots(bins: Sequence[Bin]) -> list[tuple[float, float, float]]:
        return [
            (x(b.confidence), y(b.right / b.total), round(3 + 7 * math.sqrt(b.total / largest), 1))
            for b in bins
        ]

    intervals = [(b.confidence, *wilson_interval(b.right, b.total, shots)) for b in after]
    bars = [(x(confidence), y(low), y(high)) for confidence, low, high in intervals]
    chart.series = [
        Series("ideal", "ideal", [(x(0), y(0)), (x(1), y(1))]),
        *[Series("before calibration", "before", dots=dots(before))] * bool(before),
        Series("as exported", "val", dots=dots(after), bars=bars),
    ]
    return chart


def trade_off_chart(curves: Mapping[str, TradeOff], threshold: float, by_precision: bool) -> Chart:
    """Chart recall against false alarms or precision, with a dot where `threshold` lies.

    `curves` has one or two sets of images by their names, each with positives and negatives.
    """
    x, y = Axis(0, 1, 0.2, 50, 470, True), Axis(0, 1, 0.2, 290, 20, True)
    across = "precision" if by_precision else "false alarms among the negatives"
    chart = Chart("Positives caught", across, x, y)
    for (name, curve), style in zip(curves.items(), ("val", "train_eval"), strict=False):
        thresholds, hits, alarms = curve
        costs = hits / (hits + alarms) if by_precision else alarms / alarms[-1]
        points = [(x(a), y(b)) for a, b in np.column_stack([costs, hits / hits[-1]]).tolist()]
        line = [*(points[at] for at in spread(len(points) - 1, _MOST_POINTS)), points[-1]]
        chosen = points[min(int(np.sum(thresholds > threshold)), len(points) - 1)]
        chart.series.append(Series(name, style, line, [(*chosen, 5)]))
    return chart


def frontier_charts(frontier: Frontier) -> list[Chart]:
    """Chart the candidates' scores against their latency, and against their size."""
    budget = frontier.budget
    return [
        _frontier_chart(
            frontier, "latency, ms", lambda candidate: candidate.latency_ms, budget.max_latency_ms
        ),
        _frontier_chart(
            frontier, "size, MB", lambda candidate: candidate.size_mb, budget.max_size_mb
        ),
    ]


def _frontier_chart(
    frontier: Frontier, title: str, cost: Callable[[Candidate], float], limit: float | None
) -> Chart:
    scored = sorted(
        (candidate for candidate in (frontier.full, *frontier.candidates) if candidate.interval),
        key=cost,
    )
    y = _value_axis([end for candidate in scored for end in candidate.interval or ()], percent=True)
    costs = _value_axis([cost(candidate) for candidate in scored], percent=False)
    x = costs._replace(start=50, end=470)
    chart = Chart(frontier.metric_title, title, x, y)

    def series(name: str, style: str, members: Sequence[Candidate]) -> Series:
        dots = [(x(cost(candidate)), y(candidate.score or 0), 4.0) for candidate in members]
        ends = [
            (x(cost(candidate)), *candidate.interval) for candidate in members if candidate.interval
        ]
        return Series(
            name, style, dots=dots, bars=[(at, y(low), y(high)) for at, low, high in ends]
        )

    best_so_far = itertools.accumulate((candidate.score or 0 for candidate in scored), max)
    edge = [
        candidate
        for candidate, best in zip(scored, best_so_far, strict=True)
        if candidate.score == best
    ]
    others = [
        candidate for candidate in scored if candidate not in (frontier.full, frontier.chosen)
    ]
    chart.series = [
        Series(
            "frontier",
            "ideal",
            [(x(cost(candidate)), y(candidate.score or 0)) for candidate in edge],
        ),
        series("full model", "train_eval", [frontier.full]),
        *([series("candidates", "val", others)] if others else []),
        series(
            "chosen", "best", [candidate for candidate in scored if candidate == frontier.chosen]
        ),
    ]
    if limit and limit <= x.high:
        chart.marks.append((x(limit), "budget", "stage"))
    return chart
