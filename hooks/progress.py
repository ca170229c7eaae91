"""Progress for people: a bar on a terminal, plain lines anywhere else."""

import datetime
import logging
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from estimator_cls.estimator.callbacks import (
    Metrics,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)
from estimator_cls.hooks.interval import Interval
from estimator_cls.metrics.registry import metric_class

__all__ = ["ProgressHook", "format_metrics"]

_log = logging.getLogger(__name__)
_BAR_SECS = 0.25


def format_metrics(metrics: Metrics, monitor: str = "") -> str:
    """Put metrics on one line, by name. Of single classes' figures, only `monitor` is shown."""
    shown = (name for name in metrics if name == monitor or metric_class(name) is None)
    return "  ".join(
        f"{name} {metrics[name]:.4f}" for name in sorted(shown) if name != "global_step"
    )


class ProgressHook(SessionRunHook):
    """Shows loss, speed and time left on stderr, and logs each evaluation.

    Without a terminal it prints a line every `every_secs`, and one at the end of a stage.
    """

    chief_only = True

    def __init__(
        self, unit: str = "examples", every_secs: float = 10.0, *, monitor: str = ""
    ) -> None:
        self._monitor = monitor
        self._unit = unit
        self._every_secs = every_secs
        self._bar: Progress | None = None

    def begin(self) -> None:
        """Prepare the bar, if stderr is a terminal."""
        self._interval = Interval()
        self._stage: str | None = None
        if sys.stderr.isatty():
            self._bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(bar_width=None),
                TextColumn("{task.fields[status]}", markup=False),
                console=Console(stderr=True, soft_wrap=True),
                transient=True,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("", status="")

    def before_run(self, run_context: SessionRunContext) -> None:
        """Start timing the step, and at a new stage its estimate of the time left."""
        if run_context.stage != self._stage:
            self._stage, self._interval = run_context.stage, Interval()
            self._first_step, self._entered_at = run_context.step, time.monotonic()
            self._shown_at = self._logged_at = self._entered_at
        self._interval.start_step()

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        """Show the progress, if it is time to."""
        self._interval.end_step(run_values)
        now = time.monotonic()
        step, end = run_context.step, run_context.stage_end
        if now - self._shown_at < (_BAR_SECS if self._bar else self._every_secs) and step != end:
            return
        self._shown_at = now
        means = self._interval.take()
        position = f"{self._stage} step {step}" + (f"/{end}" if end else "")
        status = f"loss {means['loss']:.4f}  {means['examples_per_second']:.1f} {self._unit}/s"
        if end and step < end:
            left = (now - self._entered_at) / (step - self._first_step) * (end - step)
            status += f"  {datetime.timedelta(seconds=round(left))} left"
        if now - self._logged_at >= self._every_secs or step == end:
            self._logged_at = now
            _log.debug("%s  %s", position, status)
        if not self._bar:
            print(f"{position}  {status}", file=sys.stderr, flush=True)
            return
        start = run_context.stage_start
        self._bar.update(
            self._task,
            description=position,
            status=status,
            completed=step - start,
            total=end and end - start,
        )
        self._bar.start()

    def after_evaluation(self, run_context: SessionRunContext, metrics: Metrics) -> None:
        """Log the metrics."""
        for name, values in {"validation": metrics, **run_context.other_evaluations}.items():
            _log.info(
                "Step %d %s: %s", run_context.step, name, format_metrics(values, self._monitor)
            )

    def before_checkpoint(self, run_context: SessionRunContext) -> None:
        """Pause the timing, and take the bar down at the end of a stage."""
        if self._stage:
            self._interval.pause()
        ending = run_context.stage_end_requested or run_context.step == run_context.stage_end
        if self._bar and ending:
            self._bar.stop()  # The next stage's input may show a bar of its own.

    def close(self) -> None:
        """Take the bar down."""
        if self._bar:
            self._bar.stop()
            self._bar = None
