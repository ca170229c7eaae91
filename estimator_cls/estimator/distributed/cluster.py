"""`TF_CONFIG`: which tasks make up a job, and which of them this process is."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn

from estimator_cls.errors import InputError, did_you_mean

__all__ = ["Task", "task_from_environment"]

_TRAINERS = ("chief", "worker")
_KINDS = (*_TRAINERS, "evaluator")
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclass(frozen=True)
class Task:
    """This process's place in a job. The default is a process that trains alone."""

    kind: str = "chief"
    index: int = 0
    # The trainers' addresses by kind, the chief's first.
    trainers: Mapping[str, list[str]] = field(default_factory=dict)
    has_evaluator: bool = False

    @property
    def members(self) -> list[tuple[str, int]]:
        """Each trainer's kind and index, in the order of their ranks."""
        listed = [(kind, at) for kind, hosts in self.trainers.items() for at in range(len(hosts))]
        return listed or [("chief", 0)]

    @property
    def is_evaluator(self) -> bool:
        """Whether this process evaluates and does not train."""
        return self.kind == "evaluator"

    @property
    def is_chief(self) -> bool:
        """Whether this process writes the run. Without a `chief`, the first worker does."""
        return (self.kind, self.index) == self.members[0]

    def describe(self, rank: int) -> str:
        """Name the trainer of a rank, for messages."""
        kind, index = self.members[rank]
        name = "the chief" if kind == "chief" else f"worker {index}"
        return f"{name} ({self.trainers[kind][index]})" if self.trainers else name


def _refuse(problem: str) -> NoReturn:
    raise InputError(f"TF_CONFIG {problem} Unset it to train alone, or follow this: {_EXAMPLE}")


def _check_cluster(cluster: object) -> dict[str, list[str]]:
    if not isinstance(cluster, dict) or not all(isinstance(v, list) for v in cluster.values()):
        _refuse("needs a cluster with a list of addresses for each type of task.")
    cluster = {kind: hosts for kind, hosts in cluster.items() if hosts}
    for kind, hosts in cluster.items():
        if kind == "ps":
            _refuse("lists parameter servers, which training by all-reduce has no use for.")
        if kind not in _KINDS:
            hint = " Did you mean chief?" if kind == "master" else did_you_mean(kind, _KINDS)
            _refuse(f"has the task type {kind!r}; the types are {', '.join(_KINDS)}.{hint}")
        if kind != "worker" and len(hosts) > 1:
            _refuse(f"lists {len(hosts)} tasks of type {kind}, and a job has at most one.")
    addresses = [host for kind in _TRAINERS for host in cluster.get(kind, ())]
    if not addresses:
        _refuse("lists no chief and no worker.")
    for address in addresses:
        parts = re.fullmatch(r"[^\s/]+:([0-9]{1,5})", address) if isinstance(address, str) else None
        if not parts or not 0 < int(parts[1]) < 2**16:
            _refuse(f"has the address {address!r}, which is not host:port.")
        if addresses.count(address) > 1:
            _refuse(f"gives {address} to two tasks.")
    return cluster


def task_from_environment() -> Task:
    """Read `TF_CONFIG`. Raise `InputError` if it describes no usable job."""
    try:
        given = json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}")
    except ValueError as error:
        _refuse(f"is not JSON: {error}.")
    if not isinstance(given, dict):
        _refuse("is not a JSON object.")
    if not given.get("cluster") and not given.get("task"):
        return Task()
    cluster = _check_cluster(given.get("cluster"))
    task = given["task"] if isinstance(given.get("task"), dict) else {}
    # A job template substitutes the index as text.
    kind, index = str(task.get("type")), str(task.get("index", 0))
    if kind == "evaluator" and kind not in cluster:
        _refuse('must list "evaluator" in every task\'s cluster, so that the trainers expect it.')
    if not index.isdecimal() or int(index) >= len(cluster.get(kind, ())):
        counts = ", ".join(f"{len(hosts)} of type {name}" for name, hosts in cluster.items())
        _refuse(f"makes this task number {index} of type {kind}, but its cluster has {counts}.")
    trainers = {name: cluster[name] for name in _TRAINERS if name in cluster}
    return Task(kind, int(index), trainers, "evaluator" in cluster)
