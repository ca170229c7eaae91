"""One training command, from its config to its summary."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from estimator_cls import cache
from estimator_cls.config import Config, load_config
from estimator_cls.config.plugins import plugin_references
from estimator_cls.data.classes import some
from estimator_cls.data.index import DataIndex
from estimator_cls.data.loading import BadDataError
from estimator_cls.estimator.cluster import task_from_environment
from estimator_cls.estimator.devices import start_tensorflow
from estimator_cls.estimator.disk import explaining_disk_errors
from estimator_cls.estimator.hook import SessionRunHook
from estimator_cls.estimator.interrupts import terminating_as_interrupt
from estimator_cls.estimator.lock import locked
from estimator_cls.estimator.pulse import beating
from estimator_cls.estimator.team import current_team
from estimator_cls.models.networks import save_network
from estimator_cls.pipeline.agreement import await_first_checkpoint, check_same_run, team_facts
from estimator_cls.pipeline.facts import data_facts
from estimator_cls.pipeline.recipe import Recipe, needs_convolutions
from estimator_cls.pipeline.run_data import is_demo, load_index, run_name
from estimator_cls.pipeline.run_folder import RunFolder
from estimator_cls.pipeline.run_log import RunLog
from estimator_cls.pipeline.schedule import planned_steps, stage_schedules
from estimator_cls.plugins import load_plugin, plugin_errors

__all__ = ["run"]

_log = logging.getLogger(__name__)
_HOW_TO_RESUME = "Stopping. The same command resumes from the last checkpoint."


def run(config: Config, hooks: Sequence[SessionRunHook]) -> tuple[Path, dict[str, Any]]:
    """The run folder and its summary."""
    started_at = time.monotonic()
    folder = RunFolder(config.project.model_dir or Path("runs") / run_name(config))
    folder.check_ours(config.data.path)
    task = task_from_environment()
    with (
        terminating_as_interrupt(),
        RunLog() as log,
        explaining_disk_errors(folder.path),
        plugin_errors(),
        # From the start: the chief's first checkpoint may be a long time coming.
        beating(folder.path, "evaluator") if task.is_evaluator else contextlib.nullcontext(),
    ):
        if task.is_evaluator:
            await_first_checkpoint(folder, config)
        config = load_config(overrides={"project.model_dir": folder.path}, base=config)
        config = _as_demo(folder.resumed(config))
        if references := plugin_references(config.plugins):
            start_tensorflow(config.session, cluster=True)  # Before a plug-in can import it.
            for reference in references:
                load_plugin(reference)
        index = folder.resumed_data(_load_index(config, folder, task.is_chief))
        if folder.started and folder.finished(planned_steps(config, len(index.splits["train"]))):
            summary = folder.read_summary()
            _log.info(
                "%s already finished at step %d, so nothing was changed. A larger --max_steps "
                "continues it, and another --model_dir starts a new run.",
                folder.path,
                summary["steps"],
            )
            if folder.changes:
                _log.warning("These were not applied: %s.", "; ".join(folder.changes.values()))
            return folder.path, summary

        facts = data_facts(index)
        if not references:
            convolutions = needs_convolutions(config, facts)
            start_tensorflow(config.session, convolutions=convolutions, cluster=True)
        with (team := current_team()).together():
            recipe = Recipe(config, facts, team_facts(team), folder.started)
            check_same_run(team, recipe.config, index)
            if not task.is_chief:
                return folder.path, _assist(recipe, index, folder, hooks, started_at)
            with locked(folder.path):
                _announce(recipe, index, folder)
                folder.begin(recipe.config, index)
                save_network(recipe.network, folder.path)
                log.write_to(folder.path / "output.log")
                summary = _train(recipe, index, folder, hooks, started_at)
            return folder.path, team.from_chief(summary)


def _as_demo(config: Config) -> Config:
    if not is_demo(config):
        return config
    _log.info("This is the demo, on scikit-learn's digits. Pass --data to train on your images.")
    if config.model.network or config.plugins.architecture or config.train.warm_start.path:
        return config
    return load_config(overrides={"model.network": "small_cnn"}, base=config)


def _load_index(config: Config, folder: RunFolder, is_chief: bool) -> DataIndex:
    try:
        return load_index(config)
    except BadDataError as error:
        if not is_chief:
            raise
        error.index.write_skipped(listing := folder.path / "skipped.csv")
        raise BadDataError(f"{error}\nAll are listed in {listing}.", error.index) from error


def _announce(recipe: Recipe, index: DataIndex, folder: RunFolder) -> None:
    config = recipe.config
    counts = ", ".join(f"{len(examples):,} {name}" for name, examples in index.splits.items())
    names = index.class_names
    _log.info("Data: %s images in %d classes: %s.", counts, len(names), some(names, 10))
    if folder.started:
        _log.info("Resuming %s from step %d.", folder.path, folder.checkpoints.steps()[-1])
        if config.train.warm_start.path:
            _log.info("That checkpoint wins over the warm start.")
        if folder.changes:
            _log.info("With new settings: %s.", "; ".join(folder.changes.values()))
    elif recipe.reasons:
        _log.info("The %s preset chose:\n  %s", config.train.preset, "\n  ".join(recipe.reasons))
    schedules, train = stage_schedules(config, len(index.splits["train"])), config.train
    if train.max_steps and (schedules[0].steps or 0) >= train.max_steps:
        schedules = schedules[:1]
    stages = [
        f"{stage.name} (batch {stage.batch_size}, "
        + (f"{stage.steps} steps)" if stage.steps else f"up to step {config.train.max_steps})")
        for stage in schedules
    ]
    joint = ", then if needed " if config.train.good_enough is not None else ", then "
    _log.info("Training %s: %s.", recipe.network.name, joint.join(stages))
    chosen = {
        "the WILDCAT head": config.model.head == "wildcat",
        f"the optimizer {train.optimizer.name}": train.optimizer.name,
        f"the {train.schedule.name} schedule": train.schedule.name,
        "moving averages": train.moving_average_decay,
        "an auxiliary head": config.model.auxiliary_layer,
        f"int8 simulated from step {train.quant_delay}": train.quant,
    }
    if extras := [words for words, wanted in chosen.items() if wanted]:
        _log.info("With %s.", ", ".join(extras))
    if train.quant and train.quant_delay >= planned_steps(config, len(index.splits["train"])):
        _log.warning(
            "The run ends before that, so no step learns from it. Lower train.quant_delay."
        )
    if (team := current_team()).size > 1:
        _log.info("%d trainers share each batch.", team.size)
    if team.task.has_evaluator:
        _log.info("The evaluator task evaluates and exports.")


def _assist(
    recipe: Recipe,
    index: DataIndex,
    folder: RunFolder,
    hooks: Sequence[SessionRunHook],
    started_at: float,
) -> dict[str, Any]:
    """The run, as a worker or the evaluator sees it."""
    from estimator_cls.pipeline.results import collect_results
    from estimator_cls.pipeline.training import run_training

    team = current_team()
    _log.info("This is %s %d; the chief reports the progress.", team.task.kind, team.task.index)
    try:
        run_training(recipe, index, folder.path, hooks, started_at)
    except KeyboardInterrupt as interrupt:
        _log.info("%s", str(interrupt) or _HOW_TO_RESUME)
        raise
    if not team.task.is_evaluator:
        return dict(team.from_chief(None))
    # The chief scores the test split.
    untested = dataclasses.replace(index, splits={**index.splits, "test": ()})
    return folder.summary("finished", index, **collect_results(folder.path, untested))


def _train(
    recipe: Recipe,
    index: DataIndex,
    folder: RunFolder,
    hooks: Sequence[SessionRunHook],
    started_at: float,
) -> dict[str, Any]:
    from estimator_cls.pipeline.reporting import write_run_report
    from estimator_cls.pipeline.results import collect_results
    from estimator_cls.pipeline.training import run_training

    config = recipe.config
    try:
        with plugin_errors():
            run_training(recipe, index, folder.path, hooks, started_at)
        results = collect_results(folder.path, index)
    except KeyboardInterrupt as interrupt:
        with contextlib.suppress(OSError):
            folder.write_summary("interrupted", index)
        _log.info("%s", str(interrupt) or _HOW_TO_RESUME)
        raise
    except Exception as error:
        with contextlib.suppress(OSError):  # The disk may be what failed.
            folder.write_summary("failed", index, error=str(error))
        raise
    cache.trim(config.project.cache_dir, config.project.cache_size_gb * 2**30)
    summary = folder.write_summary("finished", index, stop_reason=folder.stop_reason(), **results)
    if config.train.quant and (best := summary["best"]["step"]) <= config.train.quant_delay:
        _log.warning("The best step, %d, is within train.quant_delay: it trained in float.", best)
    write_run_report(folder.path, config, index)
    _log.info("Finished in %.1f s.", time.monotonic() - started_at)
    return summary
