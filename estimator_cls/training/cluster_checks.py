"""Makes sure that the tasks of a cluster are about to do the same run."""

import dataclasses
import logging

from estimator_cls.config import Config, SessionConfig
from estimator_cls.config.loading import flatten, keys_in
from estimator_cls.config.scopes import Scope
from estimator_cls.data.data_record import data_fingerprint
from estimator_cls.data.index import DataIndex
from estimator_cls.errors import InputError
from estimator_cls.estimator.distributed.heartbeat import Heartbeat
from estimator_cls.estimator.distributed.worker_group import WorkerGroup
from estimator_cls.recipe.stats import DeviceStats, device_stats
from estimator_cls.runs.folder import RunFolder

__all__ = ["await_first_checkpoint", "check_same_run", "cluster_devices"]

_log = logging.getLogger(__name__)


def cluster_devices(group: WorkerGroup) -> DeviceStats:
    """Add up all trainers' devices, so that they choose the same recipe even if hosts differ."""
    hosts = [DeviceStats(**facts) for facts in group.gather(dataclasses.asdict(device_stats()))]
    return DeviceStats(
        sum(host.gpus for host in hosts),
        sum(host.cores for host in hosts),
        all(host.cpu_bfloat16 for host in hosts),
        min(host.gflops_per_gpu for host in hosts),
    )


def check_same_run(group: WorkerGroup, config: Config, index: DataIndex) -> None:
    """Refuse trainers that differ. They would wait for ever, or average unrelated gradients."""
    if group.size == 1:
        return
    per_host = keys_in(Scope.PER_HOST)
    settings = {key: str(value) for key, value in flatten(config).items() if key not in per_host}
    (chiefs, chiefs_data), *others = group.gather((settings, data_fingerprint(index)))
    for rank, (theirs, their_data) in enumerate(others, 1):
        name = group.task.describe(rank)
        if their_data != chiefs_data:
            raise InputError(
                f"The images or labels of {name} differ from the chief's. Give every task the "
                "same --data and --seed."
            )
        keys = sorted(key for key in {*chiefs, *theirs} if chiefs.get(key) != theirs.get(key))
        if keys:
            raise InputError(
                f"{keys[0]} is {chiefs.get(keys[0])} on the chief and {theirs.get(keys[0])} on "
                f"{name}. Give every task the same flags."
            )


def await_first_checkpoint(folder: RunFolder, session: SessionConfig) -> None:
    """Wait until the chief has saved a checkpoint, and with it the settings to resume under."""
    if not folder.started:
        _log.info("Waiting for the first checkpoint in %s.", folder.path)
        Heartbeat(folder.path, "chief", session).wait_for(lambda: folder.started)
