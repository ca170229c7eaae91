"""Learning curves, in `metrics.jsonl` and in TensorBoard."""

import abc
import json
import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from estimator_cls.estimator.callbacks import (
    Metrics,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)
from estimator_cls.hooks.interval import Interval
from estimator_cls.runs.folder import RunFolder
from estimator_cls.support import atomic

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = ["MetricsFileHook", "TensorBoardHook"]

_FORMAT_VERSION = 1


class _ScalarsHook(SessionRunHook, abc.ABC):
    chief_only = True

    def __init__(self, every_steps: int = 10) -> None:
        if every_steps < 1:
            raise ValueError("every_steps must be at least 1.")
        self._every_steps = every_steps
        self._interval = Interval()

    @abc.abstractmethod
    def _write(self, split: str, context: SessionRunContext, values: Metrics) -> None:
        """Record the values of `split`, such as "train" or "val", at the context's step."""

    def before_run(self, run_context: SessionRunContext) -> None:
        self._interval.start_step()

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        self._interval.end_step(run_values)
        if run_context.step % self._every_steps == 0 or run_context.step == run_context.stage_end:
            self._write("train", run_context, self._interval.take())

    def after_evaluation(self, run_context: SessionRunContext, metrics: Metrics) -> None:
        for split, values in {"val": metrics, **run_context.other_evaluations}.items():
            self._write(split, run_context, {k: v for k, v in values.items() if k != "global_step"})

    def before_checkpoint(self, run_context: SessionRunContext) -> None:
        self._interval.pause()


class MetricsFileHook(_ScalarsHook):
    """Appends a JSON object to `<model_dir>/metrics.jsonl` per `every_steps` and per evaluation."""

    def after_restore(self, run_context: SessionRunContext) -> None:
        """Drop the rows after the checkpoint, whose steps will be taken again."""
        run = RunFolder(run_context.model_dir)
        self._path, last = run.metrics_file, {"train": run_context.step}
        if self._path.exists():
            evaluated = run_context.evaluated_step
            kept = [r for r in run.read_history() if r["step"] <= last.get(r["split"], evaluated)]
            atomic.write_text(self._path, "".join(json.dumps(row) + "\n" for row in kept))

    def _write(self, split: str, context: SessionRunContext, values: Metrics) -> None:
        row = {
            "format_version": _FORMAT_VERSION,
            "step": context.step,
            "stage": context.stage,
            "split": split,
            "time": round(time.time(), 3),
            **{name: value if math.isfinite(value) else None for name, value in values.items()},
        }
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")


class TensorBoardHook(_ScalarsHook):
    """Writes the same values as `train/NAME` and `val/NAME` under `<model_dir>/tensorboard`."""

    _writer: "tf.summary.SummaryWriter" = None

    def after_restore(self, run_context: SessionRunContext) -> None:
        """Open the event file, and mark the restart in it."""
        import tensorflow as tf

        from estimator_cls.compat.tf_internals import write_event

        self._summary = tf.summary
        self._saved_step = run_context.step
        self._held: list[tuple[int, str, Mapping[str, float]]] = []
        self._writer = tf.summary.create_file_writer(
            str(RunFolder(run_context.model_dir).tensorboard)
        )
        # Tells TensorBoard to forget the steps that a killed run wrote after its checkpoint.
        restart = tf.compat.v1.Event(
            wall_time=time.time(),
            step=run_context.step + 1,
            session_log=tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START),
        )
        write_event(self._writer, restart)

    def _write(self, split: str, context: SessionRunContext, values: Metrics) -> None:
        if context.step > self._saved_step:
            self._draw(context.step, split, values)
        else:  # No restart would forget this step, so it waits until it cannot come again.
            self._held.append((context.step, split, values))

    def _draw(self, step: int, split: str, values: Metrics) -> None:
        with self._writer.as_default(step=step):
            for name, value in values.items():
                self._summary.scalar(f"{split}/{name}", value)

    def after_checkpoint(self, run_context: SessionRunContext) -> None:
        """Write the values that were waiting for this checkpoint."""
        self._saved_step = run_context.step
        if self._held:
            while self._held:
                self._draw(*self._held.pop(0))
            self._writer.flush()

    def before_checkpoint(self, run_context: SessionRunContext) -> None:
        """Flush the event file."""
        super().before_checkpoint(run_context)
        self._writer.flush()

    def close(self) -> None:
        """Close the event file."""
        if self._writer:
            self._writer.close()
            self._writer = None
