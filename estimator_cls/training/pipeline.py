"""One training command, from its config to its summary."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from estimator_cls.config import Config, load_config
from estimator_cls.config.loading import flatten
from estimator_cls.config.plugins import plugin_references
from estimator_cls.data.index import DataIndex
from estimator_cls.data.layout import some
from estimator_cls.data.loading import BadDataError
from estimator_cls.data.splits import related_groups
from estimator_cls.errors import InputError
from estimator_cls.estimator.callbacks import SessionRunHook
from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.estimator.disk import explaining_disk_errors, locked
from estimator_cls.estimator.distributed.cluster import task_from_environment
from estimator_cls.estimator.distributed.heartbeat import beating
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.estimator.interrupts import terminating_as_interrupt
from estimator_cls.models.spec import RidgeStage
from estimator_cls.plugins import load_plugin, plugin_errors
from estimator_cls.recipe.plan import Plan, total_steps
from estimator_cls.recipe.plan_builder import PlanBuilder, needs_convolutions
from estimator_cls.recipe.stats import dataset_stats
from estimator_cls.runs.findings import blocking
from estimator_cls.runs.folder import RunFolder, Summary
from estimator_cls.runs.remote import fetch_model
from estimator_cls.storage.staging import fetch
from estimator_cls.support import atomic, cache
from estimator_cls.support.outputs import reading, writing
from estimator_cls.support.urls import as_url
from estimator_cls.training import cluster_checks, completion, resume, students
from estimator_cls.training.data_record import data_fingerprint
from estimator_cls.training.data_source import is_demo, load_index, run_name
from estimator_cls.training.run_log import run_log

if TYPE_CHECKING:
    import keras

__all__ = ["train_run"]

_log = logging.getLogger(__name__)
# Gets a run that has just finished, while that run still has its lock and its log.
# It may return more for the summary.
_OnFinished = Callable[[RunFolder, Config, DataIndex], Summary | None]
# The network's blocks, if they were loaded in order to measure.
_Blocks: TypeAlias = Sequence["keras.Layer"]


def train_run(
    config: Config,
    hooks: Sequence[SessionRunHook],
    on_finished: _OnFinished,
    trial_data: DataIndex | None = None,
) -> tuple[Path, Summary]:
    """Start or resume the run that `config` describes, and return its folder and its summary.

    A run that is one trial among several is given `trial_data`, and leaves its test split unscored.
    """
    started_at = time.monotonic()
    run = RunFolder(config.project.model_dir or Path("runs") / run_name(config))
    config = students.with_teachers_task(_with_local_models(config), run)
    with writing(run.path):
        reading("the data", config.data.path, config.data.eval_path, config.train.unlabelled)
    if (previous := config.train.previous_run) and previous.resolve() == run.path.resolve():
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
        config = _as_demo(_with_local_models(config))
        if references := plugin_references(config.plugins):
            start_tensorflow(config.session, cluster=True)  # Before a plug-in can import it.
            for reference in references:
                load_plugin(reference)
        index = resume.resumed_data(run, trial_data or _load_index(config, run, task.is_chief))
        lacks = completion.lacking(run, config) if resume.has_ended(run) else []
        is_finished = not lacks and resume.is_finished(
            run, config, len(index.splits["train"]), changes
        )
        if is_finished and (trial_data or not completion.has_new_test_images(run, index)):
            return run.path, _finished_before(run, changes)
        if is_finished:
            _log.info("%s has finished, but its test images have changed. Scoring those.", run.path)

        if config.train.teacher and not run.started:
            students.check_teacher(config.train.teacher, index)
        unlabelled = students.unlabelled_images(config, index)
        stats = dataclasses.replace(dataset_stats(index), unlabelled_count=len(unlabelled))
        if not references:
            convolutions = needs_convolutions(config, stats)
            start_tensorflow(config.session, convolutions=convolutions, cluster=True)
        from estimator_cls.training.estimator_specs import run_estimator

        with (group := current_group()).together():
            devices = cluster_checks.cluster_devices(group)
            plan = PlanBuilder(config, stats, devices, run).build()
            cluster_checks.check_same_run(group, plan.config, index)

            if config.train.folds:
                _check_folds(index, config.train.folds)

            def decided() -> tuple[Plan, DataIndex, _Blocks]:
                from estimator_cls.recipe.measuring import measure
                from estimator_cls.training.near_shots import with_fair_splits

                if task.is_evaluator:  # It follows what the chief has recorded.
                    return plan, index, ()
                with _before_first_checkpoint(plan, run):
                    measured = measure(plan, index) if plan.trial_sizes else None
                    evidence = measured.evidence if measured else None
                    builder = functools.partial(
                        PlanBuilder, config, device=devices, run=run, evidence=evidence
                    )
                    chosen = builder(stats).build() if measured else plan
                    if trial_data:
                        return chosen, index, measured.blocks if measured else ()
                    fair, blocks = with_fair_splits(chosen, index, run, measured)
                if data_fingerprint(fair) != data_fingerprint(index) or fair.left_out:
                    counts = dataset_stats(fair)
                    counts = dataclasses.replace(counts, unlabelled_count=len(unlabelled))
                    chosen = builder(counts).build()
                return chosen, fair, blocks

            if not task.is_chief:
                _log.info("This is %s %d; the chief reports the progress.", task.kind, task.index)
                plan, index, blocks = decided()
                results = run_estimator(plan, index, run, hooks, started_at, blocks, unlabelled)
                if task.is_evaluator:
                    return run.path, run.new_summary(index.splits, results)
                return run.path, group.from_chief(Summary())
            counts = ", ".join(f"{len(own):,} {name}" for name, own in index.splits.items())
            names = index.class_names
            _log.info("Data: %s images in %d classes: %s.", counts, len(names), some(names, 10))
            # First, because it marks the folder as ours.
            _write_summary(run, index, {"status": "running"})
            log_to(run.log_file)
            completion.reopen(run, lacks, retests=is_finished)
            with _noting_failure(run, index):
                plan, index, blocks = decided()
                if changes or not (lacks or is_finished):
                    _announce(plan, run, changes)
                for finding in blocking(index.findings):
                    _log.warning("The gate will refuse this run's model. %s", finding)
                resume.begin_run(run, plan, index)
                results = run_estimator(
                    plan, index, run, hooks, started_at, blocks, unlabelled, not trial_data
                )
                if plan.config.train.folds:
                    from estimator_cls.training.cross_validation import cross_validate

                    results["cross_validation"] = cross_validate(plan, index, run, blocks)
            summary = _finish(plan, index, run, results)
            if more := on_finished(run, plan.config, index):
                summary = _write_summary(run, index, {**summary, **more})
            completion.write_checksums(run, plan.config)
            for warning in summary.get("warnings", ()):
                _log.warning("%s", warning)
            _log.info("Finished in %.1f s.", time.monotonic() - started_at)
            return run.path, group.from_chief(summary)


@contextlib.contextmanager
def _before_first_checkpoint(plan: Plan, run: RunFolder) -> Iterator[None]:
    from estimator_cls.training.estimator_specs import explaining_failures

    task = current_group().task
    # The evaluator waits for the first checkpoint only while it hears from the chief.
    awaited = task.is_chief and task.has_evaluator
    if awaited:
        run.checkpoints.folder.mkdir(exist_ok=True)
    with (
        beating(run.path, "chief", last=False) if awaited else contextlib.nullcontext(),
        explaining_failures(plan.config.train, run),
    ):
        yield


def _check_folds(index: DataIndex, folds: int) -> None:
    if current_group().size > 1 or current_group().task.has_evaluator:
        raise InputError("--folds runs in one process. Drop it, or unset TF_CONFIG.")
    groups = len(related_groups([*index.splits["train"], *index.splits["val"]]))
    if groups < 2 * folds:
        raise InputError(
            f"--folds {folds} needs {2 * folds} different images or groups, and there are "
            f"{groups}. Ask for fewer folds."
        )


def _with_local_models(config: Config) -> Config:
    """Fetch the runs and weights that the settings name in a bucket, and name the copies."""
    settings, cache_dir, copies = flatten(config), config.project.cache_dir, {}
    for key in ("train.teacher", "train.previous_run", "train.warm_start.path", "model.weights"):
        if as_url(path := settings[key]):
            is_run = key in ("train.teacher", "train.previous_run")
            copies[key] = (fetch_model if is_run else fetch)(path, cache_dir)
    return load_config(overrides=copies, base=config) if copies else config


def _as_demo(config: Config) -> Config:
    if not is_demo(config):
        return config
    _log.info("This is the demo, on scikit-learn's digits. Pass --data to train on your images.")
    own = config.plugins.architecture or config.plugins.model_fn
    if config.model.network or own or config.train.warm_start.path:
        return config
    return load_config(overrides={"model.network": "small_cnn"}, base=config)


def _load_index(config: Config, run: RunFolder, is_chief: bool) -> DataIndex:
    try:
        return load_index(config, run)
    except BadDataError as error:
        if not is_chief:
            raise
        error.index.write_skipped(run.skipped_file)
        message = f"{error}\nAll are listed in {run.skipped_file}."
        raise BadDataError(message, error.index) from error


def _finished_before(run: RunFolder, changes: Mapping[str, str]) -> Summary:
    summary = run.read_summary()
    _log.info(
        "%s already finished at step %d, so nothing was changed. A larger --max_steps continues "
        "it, and another --model_dir starts a new run.",
        run.path,
        summary["steps"],
    )
    if changes:
        _log.warning("These were not applied: %s.", "; ".join(changes.values()))
    for warning in summary.get("warnings", ()):
        _log.warning("%s", warning)
    return summary


def _announce(plan: Plan, run: RunFolder, changes: Mapping[str, str]) -> None:
    train, model = plan.config.train, plan.model
    if run.started:
        _log.info("Resuming %s from step %d.", run.path, run.checkpoints.steps()[-1])
        if train.warm_start.path:
            _log.info("That checkpoint wins over the warm start.")
        if changes:
            _log.info("With new settings: %s.", "; ".join(changes.values()))
    elif plan.reasons:
        _log.info("The %s preset chose:\n  %s", train.preset, "\n  ".join(plan.reasons))
    only_first = train.max_steps and (plan.stages[0].steps or 0) >= train.max_steps
    only_first = only_first or (train.tune is False and not run.started)
    stages = [
        "head (in closed form)"
        if isinstance(stage, RidgeStage)
        else f"{stage.name} (batch {stage.batch_size}, "
        + (f"{stage.steps} steps)" if stage.steps else f"up to step {train.max_steps})")
        for stage in (plan.stages[:1] if only_first else plan.stages)
    ]
    joint = ", then if needed " if train.good_enough is not None and not train.tune else ", then "
    _log.info("Training %s: %s.", model.network.name, joint.join(stages))
    chosen = {
        "the WILDCAT head": model.settings.head == "wildcat",
        f"the optimizer {train.optimizer.name}": train.optimizer.name,
        f"the {train.schedule.name} schedule": train.schedule.name,
        f"the teacher {train.teacher}": train.teacher,
        "moving averages": model.keeps_averages,
        "an auxiliary head": model.settings.auxiliary_layer,
        f"int8 simulated from step {train.quant_delay}": train.quant,
    }
    if extras := [words for words, wanted in chosen.items() if wanted]:
        _log.info("With %s.", ", ".join(extras))
    if train.quant and train.quant_delay >= total_steps(plan.stages, train.max_steps):
        _log.warning(
            "The run ends before that, so no step learns from it. Lower train.quant_delay."
        )
    if (group := current_group()).size > 1:
        _log.info("%d trainers share each batch.", group.size)
    if group.task.has_evaluator:
        _log.info("The evaluator task evaluates and exports.")


def _write_summary(run: RunFolder, index: DataIndex, results: Summary) -> Summary:
    atomic.write_json(run.summary_file, summary := run.new_summary(index.splits, results))
    return summary


@contextlib.contextmanager
def _noting_failure(run: RunFolder, index: DataIndex) -> Iterator[None]:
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


def _finish(plan: Plan, index: DataIndex, run: RunFolder, results: Summary) -> Summary:
    project, train = plan.config.project, plan.config.train
    cache.trim(project.cache_dir, project.cache_size_gb * 2**30)
    results["stop_reason"] = run.checkpoints.read_state(run.checkpoints.steps()[-1]).stop_reason
    if train.quant and (best := run.best_step()) <= train.quant_delay:
        _log.warning("The best step, %d, is within train.quant_delay: it trained in float.", best)
    return _write_summary(run, index, results)
