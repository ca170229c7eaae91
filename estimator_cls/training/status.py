"""Says how a run stands, in its log and in `summary.json`. Only a cluster's chief does."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from estimator_cls.config import Config
from estimator_cls.data.index import DataIndex
from estimator_cls.data.layout import some
from estimator_cls.estimator.callbacks import SessionRunHook
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.models.spec import RidgeStage, StageSchedule
from estimator_cls.plugins import plugin_errors
from estimator_cls.recipe.recipe import Recipe, total_steps
from estimator_cls.runs.findings import blocking
from estimator_cls.runs.folder import RunFolder, Summary
from estimator_cls.support import atomic, cache
from estimator_cls.training import completion, resume
from estimator_cls.training.claiming import Claim

if TYPE_CHECKING:
    from estimator_cls.training.job import Job

__all__ = ["begin", "finish", "finished_before", "running"]

_log = logging.getLogger(__name__)


def finished_before(run: RunFolder, changes: Mapping[str, str]) -> Summary:
    """Say that the run has nothing left to do, repeat its warnings, and return its summary."""
    summary = run.read_summary()
    _log.info(
        "%s already finished at step %d, so nothing was changed. A larger --max_steps continues "
        "it, and another --model_dir starts a new run.",
        run.path,
        summary["steps"],
    )
    if changes:
        _log.warning("These were not applied: %s.", "; ".join(changes.values()))
    _warn(summary)
    return summary


@contextlib.contextmanager
def running(claim: Claim, index: DataIndex, work: completion.WorkLeft) -> Iterator[None]:
    """Mark the run as running, and as interrupted or failed if the block raises."""
    run, task = claim.run, current_group().task
    if not task.is_chief:
        _log.info("This is %s %d; the chief reports the progress.", task.kind, task.index)
        yield
        return
    counts = ", ".join(f"{len(examples):,} {split}" for split, examples in index.splits.items())
    names = index.class_names
    _log.info("Data: %s images in %d classes: %s.", counts, len(names), some(names, 10))
    # First, because it marks the folder as ours.
    _write_summary(run, index, {"status": "running"})
    claim.log_to(run.log_file)
    completion.reopen(run, work)
    try:
        yield
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):
            _write_summary(run, index, {"status": "interrupted"})
        raise
    except Exception as error:
        with contextlib.suppress(OSError):  # The disk may be what failed.
            _write_summary(run, index, {"status": "failed", "error": str(error)})
        raise


def begin(job: "Job", changes: Mapping[str, str], work: completion.WorkLeft) -> None:
    """Announce the recipe, and save all that a later command needs to go on with it."""
    if not current_group().task.is_chief:
        return
    if changes or not (work.damaged_files or work.new_test_images):
        _announce_choices(job.recipe, job.run, changes)
        _announce_training(job.recipe, job.run)
    for finding in blocking(job.index.findings):
        _log.warning("The gate will refuse this run's model. %s", finding)
    resume.begin_run(job.run, job.recipe, job.index)


def finish(
    job: "Job",
    results: Summary,
    on_finished: Callable[[RunFolder, Config, DataIndex], Summary | None],
    hooks: Sequence[SessionRunHook],
) -> Summary:
    """Write the summary, the report and the checksums. Every task gets the summary back."""
    run, config, index, group = job.run, job.recipe.config, job.index, current_group()
    if group.task.is_evaluator:
        return run.new_summary(index.splits, results)
    if not group.task.is_chief:
        return group.from_chief(Summary())
    cache.trim(config.project.cache_dir, config.project.cache_size_gb * 2**30)
    results["stop_reason"] = run.checkpoints.read_state(run.checkpoints.steps()[-1]).stop_reason
    if config.train.quant and run.best_step() <= config.train.quant_delay:
        message = "The best step, %d, is within train.quant_delay: it trained in float."
        _log.warning(message, run.best_step())
    summary = _write_summary(run, index, results)
    additions = on_finished(run, config, index)
    if additions:
        summary = _write_summary(run, index, {**summary, **additions})
    completion.write_checksums(run, config)
    _warn(summary)
    _log.info("Finished in %.1f s.", time.monotonic() - job.started_at)
    summary = group.from_chief(summary)
    with plugin_errors():
        for hook in hooks:
            hook.after_report(summary, run.report_file)
    return summary


def _write_summary(run: RunFolder, index: DataIndex, results: Summary) -> Summary:
    summary = run.new_summary(index.splits, results)
    atomic.write_json(run.summary_file, summary)
    return summary


def _warn(summary: Summary) -> None:
    for warning in summary.get("warnings", ()):
        _log.warning("%s", warning)


def _announce_choices(recipe: Recipe, run: RunFolder, changes: Mapping[str, str]) -> None:
    train = recipe.config.train
    if run.started:
        _log.info("Resuming %s from step %d.", run.path, run.checkpoints.steps()[-1])
        if train.warm_start.path:
            _log.info("That checkpoint wins over the warm start.")
        if changes:
            _log.info("With new settings: %s.", "; ".join(changes.values()))
    elif recipe.reasons:
        _log.info("The %s preset chose:\n  %s", train.preset, "\n  ".join(recipe.reasons))


def _stage_in_words(stage: StageSchedule, recipe: Recipe) -> str:
    if isinstance(stage, RidgeStage):
        on_patches = recipe.model.settings.head == "patches"
        return "head (on patches)" if on_patches else "head (in closed form)"
    max_steps = recipe.config.train.max_steps
    length = f"{stage.steps} steps" if stage.steps else f"up to step {max_steps}"
    return f"{stage.name} (batch {stage.batch_size}, {length})"


def _announce_training(recipe: Recipe, run: RunFolder) -> None:
    train, model, group = recipe.config.train, recipe.model, current_group()
    has_no_steps_left = train.max_steps and (recipe.stages[0].steps or 0) >= train.max_steps
    ends_with_head = has_no_steps_left or (train.tune is False and not run.started)
    stages = recipe.stages[:1] if ends_with_head else recipe.stages
    joint = ", then if needed " if train.good_enough is not None and not train.tune else ", then "
    in_words = joint.join(_stage_in_words(stage, recipe) for stage in stages)
    _log.info("Training %s: %s.", model.network.name, in_words)
    options = {
        "the WILDCAT head": model.settings.head == "wildcat",
        f"the optimizer {train.optimizer.name}": train.optimizer.name,
        f"the {train.schedule.name} schedule": train.schedule.name,
        f"the teacher {train.teacher}": train.teacher,
        "moving averages": model.keeps_averages,
        "an auxiliary head": model.settings.auxiliary_layer,
        f"int8 simulated from step {train.quant_delay}": train.quant,
    }
    chosen = [words for words, is_chosen in options.items() if is_chosen]
    if chosen:
        _log.info("With %s.", ", ".join(chosen))
    if train.quant and train.quant_delay >= total_steps(recipe.stages, train.max_steps):
        _log.warning(
            "The run ends before that, so no step learns from it. Lower train.quant_delay."
        )
    if group.size > 1:
        _log.info("%d trainers share each batch.", group.size)
    if group.task.has_evaluator:
        _log.info("The evaluator task evaluates and exports.")
