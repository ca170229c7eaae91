"""A worker group of several processes, on `MultiWorkerMirroredStrategy` and its collective ops."""

import contextlib
import ctypes
import logging
import os
import platform
import threading
import time
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from estimator_cls.compat.collectives import abort_collectives, prepare_collectives, probe_peer
from estimator_cls.config import SessionConfig
from estimator_cls.errors import InputError, RunError
from estimator_cls.estimator.distributed.cluster import Task
from estimator_cls.estimator.distributed.heartbeat import lost_contact
from estimator_cls.estimator.distributed.worker_group import WorkerGroup

__all__ = ["CollectiveGroup"]

_log = logging.getLogger(__name__)
# Far above the keys that strategies count up from 1.
_GROUP_KEY = 2**30
# With its length, a message this long goes in one round.
_FIRST_ROUND_BYTES = 56
_POLL_SECS = 0.5
# A port that refuses this many times in a row has no process behind it.
_REFUSALS = 4
_EXIT_GRACE_SECS = 20
# By the name of the environment's variable: mallopt's number for it, and our value.
_MALLOC = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**30),
    "MALLOC_TOP_PAD_": (-2, 2**26),
    "MALLOC_MMAP_THRESHOLD_": (-3, 2**25),
}
_LINK_ERRORS = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)


def _keep_freed_memory() -> None:
    """Stop glibc from returning a worker's activations to the system after every step.

    Faulting them in again would take back a second worker's whole gain. A user's settings stand.
    """
    if platform.libc_ver()[0] == "glibc" and not _MALLOC.keys() & os.environ.keys():
        for parameter, value in _MALLOC.values():
            ctypes.CDLL(None).mallopt(parameter, value)


def _communication(nccl: bool) -> tf.distribute.experimental.CommunicationOptions:
    """Name the all-reduce. Left to itself, TensorFlow sends even GPUs' gradients over gRPC."""
    kinds = tf.distribute.experimental.CommunicationImplementation
    kind = kinds.NCCL if nccl else kinds.RING
    return tf.distribute.experimental.CommunicationOptions(implementation=kind)


def _strategy(task: Task, session: SessionConfig) -> tf.distribute.Strategy:
    gpus = len(tf.config.get_visible_devices("GPU"))
    prepare_collectives(1 if gpus else session.logical_cpus)
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(dict(task.trainers)),
        task_type=task.kind,
        task_id=task.index,
        num_accelerators={"GPU": gpus},
        rpc_layer="grpc",
    )
    options = _communication(session.nccl and gpus > 0)
    return tf.distribute.MultiWorkerMirroredStrategy(resolver, options)


class CollectiveGroup(WorkerGroup):
    """Several trainers. The chief watches every worker, and each worker watches the chief."""

    strategy: tf.distribute.Strategy

    def __init__(self, task: Task, session: SessionConfig) -> None:
        super().__init__(task, session)
        self.rank, self.size = task.members.index((task.kind, task.index)), len(task.members)
        self._watched = range(1, self.size) if self.rank == 0 else range(1)
        self._watching = self._joined = False
        self._failure: str | None = None
        _keep_freed_memory()
        try:
            self.strategy = _strategy(task, session)
        except RuntimeError as error:
            raise InputError(
                "TensorFlow is already running, so this process cannot join TF_CONFIG's cluster. "
                "Start training before anything else uses TensorFlow."
            ) from error
        except tf.errors.OpError as error:
            raise RunError(
                f"Cannot listen as {task.describe(self.rank)}: {error.message}. "
                "Check that the port is free."
            ) from error

    def _all_gather(self, content: bytes, length: int) -> list[bytes]:
        """Exchange `content`, padded to `length`, among all members.

        `length` is a power of two, because TensorFlow never frees its record of a shape.
        """
        words = np.frombuffer(content.ljust(length, b"\0"), np.int64)
        with tf.device(f"/job:{self.task.kind}/task:{self.task.index}/device:CPU:0"):
            rows = tf.raw_ops.CollectiveGatherV2(
                input=tf.constant(words[None]),
                group_size=self.size,
                group_key=_GROUP_KEY,
                instance_key=_GROUP_KEY + length.bit_length(),
                ordering_token=[],
            )
        return [row.tobytes() for row in rows.numpy()]

    def gather_bytes(self, content: bytes) -> list[bytes]:
        """Return every member's `content`, by rank."""
        # TensorFlow orders the rows by device name, so each says whose it is.
        head = (len(content) * self.size + self.rank).to_bytes(8, "little")
        rows = self._all_gather(head + content[:_FIRST_ROUND_BYTES], 8 + _FIRST_ROUND_BYTES)
        heads = [divmod(int.from_bytes(row[:8], "little"), self.size) for row in rows]
        bodies = [row[8:] for row in rows]
        longest = max(length for length, _ in heads)
        if longest > _FIRST_ROUND_BYTES:
            bodies = self._all_gather(content, max(1 << (longest - 1).bit_length(), 128))
        by_rank = {rank: body[:n] for (n, rank), body in zip(heads, bodies, strict=True)}
        return [by_rank[rank] for rank in range(self.size)]

    def _probe(self, rank: int) -> Exception | None:
        kind, index = self.task.members[rank]
        seconds = min(self.session.peer_timeout_secs, 5)
        return probe_peer(f"/job:{kind}/replica:0/task:{index}", seconds)

    def _await_peers(self) -> None:
        deadline = time.monotonic() + self.session.join_timeout_secs
        for rank in self._watched:
            if self._probe(rank):
                _log.info("Waiting for %s.", self.task.describe(rank))
            while self._probe(rank):
                if time.monotonic() > deadline:
                    raise RunError(
                        f"There was no answer from {self.task.describe(rank)} within "
                        f"{self.session.join_timeout_secs:g} s. Start every task of TF_CONFIG, or "
                        "raise session.join_timeout_secs."
                    )
                time.sleep(_POLL_SECS)

    def _lost_peer(self, done: threading.Event) -> int | None:
        while not done.wait(_POLL_SECS):
            for rank in self._watched:
                deadline, refusals = time.monotonic() + self.session.peer_timeout_secs, 0
                while error := self._probe(rank):
                    refusals += not isinstance(error, tf.errors.DeadlineExceededError)
                    if done.wait(_POLL_SECS):
                        return None
                    if refusals >= _REFUSALS or time.monotonic() > deadline:
                        return rank
        return None

    def _watch(self, done: threading.Event) -> None:
        rank = self._lost_peer(done)
        if rank is None:
            return
        self._failure = lost_contact(self.task.describe(rank))
        abort_collectives(self._failure)
        if not done.wait(_EXIT_GRACE_SECS):  # Stuck in a call that cannot be aborted.
            os.write(2, f"Error: {self._failure}\n".encode())
            os._exit(1)

    def _check_devices(self) -> None:
        counts = self.gather(len(self.strategy.extended.worker_devices))
        if len(set(counts)) > 1:
            listed = ", ".join(f"{self.task.describe(at)} has {n}" for at, n in enumerate(counts))
            raise InputError(f"Every trainer needs the same number of devices, but {listed}.")

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Wait for the peers, then watch them, and turn the loss of one into a `RunError`."""
        if self._watching:
            with self._explaining_loss():
                yield
            return
        self._await_peers()
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(done,), daemon=True)
        self._watching = True
        watcher.start()
        try:
            with self._explaining_loss():
                if not self._joined:
                    self._check_devices()
                    self._joined = True
                yield
                self.meet()  # So that nobody takes an ordinary exit for a death.
        finally:
            self._watching = False
            done.set()
            watcher.join()

    @contextlib.contextmanager
    def _explaining_loss(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            if not (
                self._failure or isinstance(error, _LINK_ERRORS) or "ollective" in error.message
            ):
                raise
            if isinstance(error, tf.errors.ResourceExhaustedError):
                raise
            gone = (self.task.describe(rank) for rank in self._watched if self._probe(rank))
            raise RunError(self._failure or lost_contact(next(gone, "another trainer"))) from error
