"""What the server serves, and how. The defaults are TensorFlow Serving's where it has one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from estimator_cls.runs.model_paths import find_export

__all__ = ["MAX_REQUEST_BYTES", "Batching", "ModelSource", "ServerOptions"]

MAX_REQUEST_BYTES = 100 * 2**20


@dataclass(frozen=True)
class ModelSource:
    """A named folder of numbered versions, and which of them to serve."""

    name: str
    base_path: Path
    latest: int | None = 1  # How many of the highest versions; None means all.
    specific: frozenset[int] | None = None  # Takes the place of `latest`.
    labels: Mapping[str, int] = field(default_factory=dict)
    is_version: bool = False  # `base_path` is itself the one version to serve.

    @classmethod
    def from_model(cls, name: str, path: str | Path) -> Self:
        """A run folder or an exporter's folder is watched for new versions; one version is not."""
        version = find_export(path).absolute()
        if version.samefile(Path(path).expanduser()):
            return cls(name, version.resolve(), is_version=True)
        return cls(name, version.parent)

    def select(self, versions: Iterable[int]) -> list[int]:
        """The versions to serve among those present, highest first."""
        ordered = sorted(versions, reverse=True)
        if self.specific is not None:
            return [version for version in ordered if version in self.specific]
        return ordered[: self.latest]


@dataclass(frozen=True)
class Batching:
    """How concurrent requests are merged."""

    max_batch_size: int = 1000
    batch_timeout_micros: int = 0
    max_enqueued_batches: int | None = 10  # None leaves the bound to `max_pending_requests`.
    num_batch_threads: int = field(default_factory=lambda: os.cpu_count() or 1)
    # Refuse a request that cannot be merged, as TensorFlow Serving does; otherwise run it alone.
    strict: bool = True

    @classmethod
    def automatic(cls) -> Self:
        """Batching that changes no reply, and so can be on by default."""
        return cls(max_batch_size=32, max_enqueued_batches=None, strict=False)


@dataclass(frozen=True)
class ServerOptions:
    """A port of 0 picks a free one, and None turns that protocol off."""

    host: str = "127.0.0.1"
    grpc_port: int | None = 8500
    rest_port: int | None = 8501
    batching: Batching | None = field(default_factory=Batching.automatic)
    metrics_path: str | None = None
    cors: bool = False
    timeout_seconds: float = 30.0
    max_pending_requests: int = 256
    poll_seconds: float = 1.0  # 0 looks for versions only at the start.
    load_retries: int = 5
    load_retry_seconds: float = 60.0
    warmup: bool = True
    allow_labels_for_unavailable_versions: bool = False
