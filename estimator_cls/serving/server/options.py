"""The server's settings. The defaults are TensorFlow Serving's where it has one."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from estimator_cls.runs.model_paths import find_servable
from estimator_cls.runs.remote import fetch_model
from estimator_cls.support.urls import Location, public_path

__all__ = ["MAX_REQUEST_BYTES", "Batching", "ModelSource", "ServerOptions"]

MAX_REQUEST_BYTES = 100 * 2**20


@dataclass(frozen=True)
class ModelSource:
    """A model to serve: its name, its folder of numbered versions, and which ones to load.

    Args:
        name: The name that clients ask for.
        base_path: The folder that holds the numbered versions, which may be in a bucket.
        latest: How many of the highest versions to serve. None means all.
        specific: The exact versions to serve, in place of `latest`.
        labels: The version that each label, such as "stable", points at.
        is_version: Whether `base_path` is itself the one version to serve.
    """

    name: str
    base_path: Location
    latest: int | None = 1
    specific: frozenset[int] | None = None
    labels: Mapping[str, int] = field(default_factory=dict)
    is_version: bool = False

    @classmethod
    def from_model(cls, name: str, path: str | Path) -> Self:
        """Make the source for a path as `--model` takes it.

        Args:
            name: The name that clients ask for.
            path: A run folder or an exporter's folder, which is watched for new versions, or
                one version or a TFLite or ONNX file, which is not.

        Returns:
            The source to give to `Server`.

        Raises:
            InputError: The path holds no exported model.
        """
        fetched = fetch_model(path, None)
        version = find_servable(fetched).absolute()
        if version.samefile(fetched):
            return cls(name, version.resolve(), is_version=True)
        return cls(name, public_path(version.parent))

    def select(self, versions: Iterable[int]) -> list[int]:
        """Choose which versions to serve.

        Args:
            versions: The version numbers that are on disk.

        Returns:
            Those to serve, highest first.
        """
        ordered = sorted(versions, reverse=True)
        if self.specific is not None:
            return [version for version in ordered if version in self.specific]
        return ordered[: self.latest]


@dataclass(frozen=True)
class Batching:
    """The settings for merging concurrent requests into batches.

    Args:
        max_batch_size: The most rows in one batch.
        batch_timeout_micros: How long a batch that is not full waits for more requests.
        max_enqueued_batches: How many batches may wait. None leaves the bound to
            `ServerOptions.max_pending_requests`.
        num_batch_threads: How many batches run at once. By default, one for each CPU.
        strict: Whether to refuse a request that cannot be merged, as TensorFlow Serving does.
            Otherwise it runs alone.
        max_execution_batch_size: If given, larger requests are run in pieces of this many rows,
            and `max_batch_size` is the most rows in a request.
    """

    max_batch_size: int = 1000
    batch_timeout_micros: int = 0
    max_enqueued_batches: int | None = 10
    num_batch_threads: int = field(default_factory=lambda: os.cpu_count() or 1)
    strict: bool = True
    max_execution_batch_size: int | None = None

    @property
    def rows_at_once(self) -> int:
        """The most rows that one run takes from several requests."""
        return min(self.max_execution_batch_size or self.max_batch_size, self.max_batch_size)

    @classmethod
    def automatic(cls) -> Self:
        """Make the settings that change no reply, and so can be on by default.

        Returns:
            Batches of up to 32 rows, with no request refused for its shape or size.
        """
        return cls(max_batch_size=32, max_enqueued_batches=None, strict=False)


@dataclass(frozen=True)
class ServerOptions:
    """The settings of a `Server`.

    Args:
        host: The address to listen on.
        grpc_port: The gRPC port. 0 picks a free one, and None turns gRPC off.
        rest_port: The REST port. 0 picks a free one, and None turns REST off.
        batching: How to merge requests. None runs each by itself.
        metrics_path: The URL path of the Prometheus metrics. None turns them off.
        cors: Whether pages on any origin may call the REST API.
        timeout_seconds: How long a REST request may wait, and the grace period when stopping.
        max_pending_requests: How many requests may be in progress before more are refused.
        poll_seconds: How often to look for versions. 0 looks only at the start.
        load_retries: How many more times to try a version that failed to load.
        load_retry_seconds: The pause between those tries.
        warmup: Whether to replay a version's warm-up file before serving it.
        allow_labels_for_unavailable_versions: Whether a new label may point at a version that
            is not loaded yet.
        page: Whether `/` shows a page on which to try the models.
        capture: A folder in which to keep the doubtful and unknown images and a random share.
        capture_gb: The most gigabytes that those may take. The oldest make room.
    """

    host: str = "127.0.0.1"
    grpc_port: int | None = 8500
    rest_port: int | None = 8501
    batching: Batching | None = field(default_factory=Batching.automatic)
    metrics_path: str | None = None
    cors: bool = False
    timeout_seconds: float = 30.0
    max_pending_requests: int = 256
    poll_seconds: float = 1.0
    load_retries: int = 5
    load_retry_seconds: float = 60.0
    warmup: bool = True
    allow_labels_for_unavailable_versions: bool = False
    page: bool = True
    capture: str | Path | None = None
    capture_gb: float = 1.0
