"""Takes a run folder for one training command: its lock, its log and its saved settings."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from estimator_cls.config import Config, load_config
from estimator_cls.config.plugins import plugin_references
from estimator_cls.data.index import DataIndex
from estimator_cls.data.loading import BadDataError
from estimator_cls.errors import InputError
from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.estimator.disk import explaining_disk_errors, locked
from estimator_cls.estimator.distributed.cluster import task_from_environment
from estimator_cls.estimator.distributed.heartbeat import beating
from estimator_cls.estimator.interrupts import terminating_as_interrupt
from estimator_cls.plugins import load_plugin, plugin_errors
from estimator_cls.runs.folder import RunFolder
from estimator_cls.support.outputs import reading, writing
from estimator_cls.support.urls import local, resolved
from estimator_cls.training import cluster_checks, resume, students
from estimator_cls.training.data_source import is_demo, load_index, run_name
from estimator_cls.training.run_log import run_log

__all__ = ["Claim", "claim_run"]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Claim:
    """A run folder that this command may train in."""

    run: RunFolder
    # The request, laid over the settings that the run has saved.
    config: Config
    # By its key, each setting that the request changes in a run that has started, in words.
    changes: Mapping[str, str]
    # Starts the log file, with all that has been said so far.
    log_to: Callable[[Path], None]

    def read_images(self) -> DataIndex:
        """Load the run's examples. If too many are unusable, list them in its folder."""
        try:
            return load_index(self.config, self.run)
        except BadDataError as error:
            if not task_from_environment().is_chief:
                raise
            error.index.write_skipped(self.run.skipped_file)
            message = f"{error}\nAll are listed in {self.run.skipped_file}."
            raise BadDataError(message, error.index) from error


@contextlib.contextmanager
def claim_run(request: Config) -> Iterator[Claim]:
    """Lock the run's folder, and load its plug-ins. Raise `InputError` if it holds another run."""
    run = RunFolder(local(request.project.model_dir or Path("runs") / run_name(request)))
    config = students.with_teachers_task(request, run)
    with writing(run.path):
        reading("the data", config.data.path, config.data.eval_path, config.train.unlabelled)
    previous = config.train.previous_run
    if previous and resolved(previous) == run.path.resolve():
        raise InputError(f"--previous {previous} is this run's own folder. Give a new --model_dir.")
    task = task_from_environment()
    with (
        terminating_as_interrupt(),
        run_log() as log_to,
        explaining_disk_errors(run.path),
        plugin_errors(),
        # Before the folder is looked at, so that what is found there stays true.
        locked(run.path) if task.is_chief else contextlib.nullcontext(),
        contextlib.ExitStack() as stack,
    ):
        resume.check_ours(run)
        if task.is_evaluator:
            # From the start: the chief's first checkpoint may be a long time coming.
            stack.enter_context(beating(run.path, "evaluator"))
            cluster_checks.await_first_checkpoint(run, config.session)
        config = load_config(overrides={"project.model_dir": run.path}, base=config)
        config, changes = resume.resumed_config(run, config)
        config = _as_demo(config)
        _load_plugins(config)
        yield Claim(run, config, changes, log_to)


def _load_plugins(config: Config) -> None:
    references = plugin_references(config.plugins)
    if references:
        start_tensorflow(config.session, cluster=True)  # Before a plug-in can import it.
    for reference in references:
        load_plugin(reference)


def _as_demo(config: Config) -> Config:
    if not is_demo(config):
        return config
    _log.info("This is the demo, on scikit-learn's digits. Pass --data to train on your images.")
    users_network = config.plugins.architecture or config.plugins.model_fn
    if config.model.network or users_network or config.train.warm_start.path:
        return config
    return load_config(overrides={"model.network": "small_cnn"}, base=config)
