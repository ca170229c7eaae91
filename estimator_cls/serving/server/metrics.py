"""Prometheus metrics: TensorFlow Serving's under its own names, and those of the answers."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from estimator_cls.serving.capture import confidences, decisions

__all__ = ["Metrics"]

_PREFIX = ":tensorflow:serving:"
_MICROSECOND_BUCKETS = [10 * 1.8**power for power in range(33)]
_ROW_BUCKETS = [2.0**power for power in range(11)]
_CONFIDENCE_BUCKETS = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0]


class Metrics:
    """One server's metrics. Latencies are in microseconds."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        # A Counter would have `_total` added to its name, and dashboards would not find it.
        self.request_count = Gauge(
            f"{_PREFIX}request_count",
            "Inference requests answered.",
            ["model_name", "status"],
            registry=self._registry,
        )
        self.request_latency = self._histogram(
            "request_latency", "Time to answer, for successes.", "model_name", "API", "entrypoint"
        )
        self.runtime_latency = self._histogram(
            "runtime_latency", "Time in the queue and the graph.", "model_name", "API", "runtime"
        )
        self.warmup_latency = self._histogram(
            "model_warmup_latency", "Time to replay a warm-up file.", "model_path", "status"
        )
        self.queuing_latency = self._histogram(
            "batching_session:queuing_latency", "Time waiting for a batch.", "thread_pool_name"
        )
        self.batch_size = self._histogram(
            "batching_session:batch_size", "Rows in each merged batch.", buckets=_ROW_BUCKETS
        )
        by_version, ours = ["model_name", "version"], self._registry
        self._classes = Counter(
            "estimator_cls_answers", "Images by class.", [*by_version, "class"], registry=ours
        )
        self._unknown = Counter(
            "estimator_cls_unknown", "Images that were unknown.", by_version, registry=ours
        )
        self._confidence = Histogram(
            "estimator_cls_confidence",
            "How sure each image's answer was.",
            by_version,
            buckets=_CONFIDENCE_BUCKETS,
            registry=ours,
        )

    def count_answers(
        self, model: str, version: int, classes: Sequence[str], outputs: Mapping[str, np.ndarray]
    ) -> None:
        """Count a classifier's answers to one request, if its outputs hold them."""
        given, sureness = decisions(outputs), confidences(outputs)
        if given is None or sureness is None:
            return
        for row, confidence in zip(given, sureness.tolist(), strict=True):
            self._confidence.labels(model, version).observe(confidence)
            for name in itertools.compress(classes, row):
                self._classes.labels(model, version, name).inc()
        self._unknown.labels(model, version).inc(int(np.sum(outputs.get("unknown", 0))))

    def render(self) -> bytes:
        """Write every metric in Prometheus's text format."""
        return generate_latest(self._registry)

    def _histogram(
        self, name: str, text: str, *labels: str, buckets: list[float] = _MICROSECOND_BUCKETS
    ) -> Histogram:
        return Histogram(_PREFIX + name, text, labels, buckets=buckets, registry=self._registry)
