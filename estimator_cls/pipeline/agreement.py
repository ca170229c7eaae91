"""Makes sure that the tasks of a cluster are about to do the same run."""

import dataclasses
import logging

from estimator_cls.config import Config
from estimator_cls.config.loading import flatten
from estimator_cls.data.index import DataIndex
from estimator_cls.errors import InputError
from estimator_cls.estimator.pulse import Pulse
from estimator_cls.estimator.team import Team
from estimator_cls.pipeline.data_record import data_fingerprint
from estimator_cls.pipeline.facts import DeviceFacts, device_facts
from estimator_cls.pipeline.run_folder import RunFolder

__all__ = ["await_first_checkpoint", "check_same_run", "team_facts"]

_log = logging.getLogger(__name__)
# Each host may have its own.
_LOCAL = ("project.", "session.", "data.path", "data.eval_path", "data.threads", "data.memory_")


def team_facts(team: Team) -> DeviceFacts:
    """All trainers' devices together, so that they choose one recipe on unlike hosts too."""
    hosts = [DeviceFacts(**facts) for facts in team.gather(dataclasses.asdict(device_facts()))]
    return DeviceFacts(
        sum(host.gpus for host in hosts),
        sum(host.cores for host in hosts),
        all(host.cpu_bfloat16 for host in hosts),
    )


def check_same_run(team: Team, config: Config, index: DataIndex) -> None:
    """Trainers that differ would wait for each other for ever, or average unrelated gradients."""
    if team.size == 1:
        return
    settings = {
        key: str(value)
        for key, value in flatten(config).items()
        if not key.startswith(_LOCAL) or key in ("session.sync_batch_norm", "session.nccl")
    }
    (chiefs, chiefs_data), *others = team.gather([settings, data_fingerprint(index)])
    for rank, (theirs, their_data) in enumerate(others, 1):
        name = team.task.describe(rank)
        if their_data != chiefs_data:
            raise InputError(
                f"The images or labels of {name} differ from the chief's. Give every task the "
                "same --data and --seed."
            )
        if keys := sorted(k for k in {*chiefs, *theirs} if chiefs.get(k) != theirs.get(k)):
            raise InputError(
                f"{keys[0]} is {chiefs.get(keys[0])} on the chief and {theirs.get(keys[0])} on "
                f"{name}. Give every task the same flags."
            )


def await_first_checkpoint(folder: RunFolder, config: Config) -> None:
    """With it come the chief's settings, which the evaluator then takes as any resume does."""
    if not folder.started:
        _log.info("Waiting for the first checkpoint in %s.", folder.path)
        Pulse(folder.path, "chief", config.session).wait_for(lambda: folder.started)
