"""Runs requests on a few worker threads, merging those that wait together."""

import functools
import os
import threading
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from estimator_cls.predictors.served_model import ServedModel
from estimator_cls.predictors.status import ServingError, StatusCode, invalid
from estimator_cls.serving.answers import Tensors
from estimator_cls.serving.server.metrics import Metrics
from estimator_cls.serving.server.options import Batching
from estimator_cls.support.batches import run_isolating_failures

__all__ = ["Batcher"]


@dataclass
class _Task:
    inputs: Tensors
    rows: int
    queued_at: float = field(default_factory=time.monotonic)
    result: Future[Tensors] = field(default_factory=Future)


@dataclass
class _Batch:
    model: ServedModel
    signature: str
    outputs: tuple[str, ...]
    key: Hashable | None  # Requests with equal keys can be merged; None stays alone.
    tasks: list[_Task]

    @property
    def rows(self) -> int:
        return sum(task.rows for task in self.tasks)


class Batcher:
    """A queue of requests, and the worker threads that run them in merged batches.

    With `batching=None` each request runs by itself, on the same bounded set of threads.
    """

    def __init__(self, batching: Batching | None, metrics: Metrics) -> None:
        self._batching = batching
        self._metrics = metrics
        self._queue: list[_Batch] = []
        self._changed = threading.Condition()
        self._closing = False
        count = batching.num_batch_threads if batching else 4 * (os.cpu_count() or 1)
        self._workers = [
            threading.Thread(target=self._work, name="batcher", daemon=True) for _ in range(count)
        ]
        for worker in self._workers:
            worker.start()

    def submit(
        self, model: ServedModel, signature: str, inputs: Tensors, outputs: Sequence[str] = ()
    ) -> Future[Tensors]:
        """Queue a request. Cancelling its future takes it out, if it has not started."""
        task = _Task(inputs, self.mergeable_rows(model, signature, inputs))
        layout = sorted((name, array.dtype.str, array.shape[1:]) for name, array in inputs.items())
        key = (model, signature, tuple(outputs), tuple(layout)) if task.rows else None
        with self._changed:
            if batch := self._batch_with_room(key, task.rows):
                batch.tasks.append(task)
            elif self._batching and len(self._queue) == self._batching.max_enqueued_batches:
                raise ServingError(
                    StatusCode.UNAVAILABLE,
                    "The batch scheduling queue to which this task was submitted is full",
                )
            else:
                self._queue.append(_Batch(model, signature, tuple(outputs), key, [task]))
            self._changed.notify_all()
        return task.result

    def close(self) -> None:
        """Finish what is queued, then end the threads."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        for worker in self._workers:
            worker.join()

    def mergeable_rows(self, model: ServedModel, signature: str, inputs: Tensors) -> int:
        """Count the request's rows, or return 0 if it has to run alone."""
        if self._batching is None:
            return 0
        sizes = {len(array) if array.ndim else None for array in inputs.values()}
        rows = next(iter(sizes), None)
        if rows is None or None in sizes:
            problem = "Batching session Run() input tensors must have at least one dimension"
        elif len(sizes) > 1:
            problem = "Batching session Run() input tensors must have equal 0th-dimension size"
        elif rows > self._batching.max_batch_size:
            problem = (
                f"Task size {rows} is larger than maximum input batch size "
                f"{self._batching.max_batch_size}"
            )
        else:
            return rows if self._batching.strict or _declares_batches(model, signature) else 0
        if self._batching.strict:
            raise invalid(problem)
        return 0

    def _batch_with_room(self, key: Hashable | None, rows: int) -> _Batch | None:
        if key is None or self._batching is None:
            return None
        room = self._batching.rows_at_once - rows
        return next((b for b in self._queue if b.key == key and b.rows <= room), None)

    def _work(self) -> None:
        while batch := self._next_batch():
            tasks = [task for task in batch.tasks if task.result.set_running_or_notify_cancel()]
            for task in tasks:
                micros = (time.monotonic() - task.queued_at) * 1e6
                self._metrics.queuing_latency.labels("batch_threads").observe(micros)
            if tasks:
                self._run(batch, tasks)
            del batch  # Or an idle thread would keep an unloaded model in memory.

    def _next_batch(self) -> _Batch | None:
        with self._changed:
            while self._queue or not self._closing:
                waits = [self._seconds_until_due(batch) for batch in self._queue]
                if 0 in waits:
                    return self._queue.pop(waits.index(0))
                self._changed.wait(min(waits, default=None))
        return None

    def _seconds_until_due(self, batch: _Batch) -> float:
        batching = self._batching
        if self._closing or batching is None or not 0 < batch.rows < batching.rows_at_once:
            return 0
        due = batch.tasks[0].queued_at + batching.batch_timeout_micros / 1e6
        return max(due - time.monotonic(), 0)

    def _run(self, batch: _Batch, tasks: list[_Task]) -> None:
        # One bad image fails a merged run, and the other requests must not suffer for it.
        run = functools.partial(self._answers, batch)
        for part, outcome in run_isolating_failures(run, tasks, lambda error: True):
            if isinstance(outcome, Exception):
                part[0].result.set_exception(outcome)
                continue
            for task, result in zip(part, outcome, strict=True):
                task.result.set_result(result)

    def _answers(self, batch: _Batch, tasks: Sequence[_Task]) -> list[Tensors]:
        inputs = tasks[0].inputs
        if len(tasks) > 1:
            inputs = {name: np.concatenate([t.inputs[name] for t in tasks]) for name in inputs}
        outputs = batch.model.run(batch.signature, inputs, batch.outputs)
        ends = np.cumsum([task.rows for task in tasks])
        if batch.key is not None:
            self._metrics.batch_size.observe(ends[-1])
        strict = batch.key is not None and self._batching is not None and self._batching.strict
        if len(tasks) == 1 and not strict:
            return [outputs]
        if any(array.shape[:1] != (ends[-1],) for array in outputs.values()):
            raise ServingError(
                StatusCode.FAILED_PRECONDITION,
                "Batched output tensor's 0th dimension does not equal the sum of the 0th "
                "dimension sizes of the input tensors",
            )
        return [
            {name: array[end - task.rows : end] for name, array in outputs.items()}
            for task, end in zip(tasks, ends, strict=True)
        ]


def _declares_batches(model: ServedModel, signature: str) -> bool:
    """Whether every input and output leaves its first dimension open."""
    definition = model.signature(signature)
    return all(
        [dim.size for dim in tensor.tensor_shape.dim[:1]] == [-1]
        for tensor in (*definition.inputs.values(), *definition.outputs.values())
    )
