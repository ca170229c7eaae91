"""Prometheus metrics, under TensorFlow Serving's names."""

from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest

__all__ = ["Metrics"]

_PREFIX = ":tensorflow:serving:"
_MICROSECOND_BUCKETS = [10 * 1.8**power for power in range(33)]
_ROW_BUCKETS = [2.0**power for power in range(11)]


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

    def render(self) -> bytes:
        """Write every metric in Prometheus's text format."""
        return generate_latest(self._registry)

    def _histogram(
        self, name: str, text: str, *labels: str, buckets: list[float] = _MICROSECOND_BUCKETS
    ) -> Histogram:
        return Histogram(_PREFIX + name, text, labels, buckets=buckets, registry=self._registry)
