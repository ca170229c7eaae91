"""Progress for people: a bar on a terminal or in a notebook, plain lines anywhere else."""

import logging
import sys
import time

from estimator_cls.estimator.callbacks import (
    Metrics,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)
from estimator_cls.hooks.interval import Interval
from estimator_cls.metrics.registry import metric_class
from estimator_cls.support.meter import BAR_SECS, Bar, new_bar, time_left

__all__ = ["ProgressHook", "format_metrics"]

_log = logging.getLogger(__name__)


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
        self._bar: Bar | None = None

    def begin(self) -> None:
        """Prepare the bar, where one can be shown."""
        self._interval = Interval()
        self._stage: str | None = None
        self._bar = new_bar()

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
        if run_context.is_fit:
            examples, seconds = f"{run_values.examples:,} {self._unit}", now - self._entered_at
            _log.info("Fitted %s on %s in %.1f s.", self._stage, examples, seconds)
            return
        step, end = run_context.step, run_context.stage_end
        if now - self._shown_at < (BAR_SECS if self._bar else self._every_secs) and step != end:
            return
        self._shown_at = now
        means = self._interval.take()
        position = f"{self._stage} step {step}" + (f"/{end}" if end else "")
        status = f"loss {means['loss']:.4f}  {means['examples_per_second']:.1f} {self._unit}/s"
        if end and step < end:
            first = self._first_step
            status += f"  {time_left(now - self._entered_at, step - first, end - first)}"
        if now - self._logged_at >= self._every_secs or step == end:
            self._logged_at = now
            _log.debug("%s  %s", position, status)
        if not self._bar:
            print(f"{position}  {status}", file=sys.stderr, flush=True)
            return
        start = run_context.stage_start
        self._bar.show(position, step - start, end and end - start, status)

    def after_evaluation(self, run_context: SessionRunContext, metrics: Metrics) -> None:
        """Log the metrics."""
        model = f"Fitted {run_context.stage}," if run_context.is_fit else f"Step {run_context.step}"
        for name, values in {"validation": metrics, **run_context.other_evaluations}.items():
            _log.info("%s %s: %s", model, name, format_metrics(values, self._monitor))

    def before_checkpoint(self, run_context: SessionRunContext) -> None:
        """Pause the timing, and take the bar down at the end of a stage."""
        if self._stage:
            self._interval.pause()
        ending = run_context.stage_end_requested or run_context.step == run_context.stage_end
        if self._bar and ending:
            self._bar.hide()  # The next stage's input may show a bar of its own.

    def close(self) -> None:
        """Take the bar down."""
        if self._bar:
            self._bar.hide()
            self._bar = None
