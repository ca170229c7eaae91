"""Fits a job's model: its recipe becomes an `Estimator` and specs for `train_and_evaluate`."""

import contextlib
import functools
import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from estimator_cls import hooks
from estimator_cls.config import TrainConfig
from estimator_cls.data.images.failures import naming_bad_images
from estimator_cls.data.sheet import preview_pairs, write_tensorboard_pairs
from estimator_cls.errors import InputError, RunError
from estimator_cls.estimator.callbacks import Exporter, Metrics, SessionRunContext, SessionRunHook
from estimator_cls.estimator.contract import EvalSpec, RunConfig, Stage, TrainSpec
from estimator_cls.estimator.devices.startup import distribution_strategy
from estimator_cls.estimator.disk import disk_problem
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.estimator.estimator import Estimator, train_and_evaluate
from estimator_cls.models.model_fn import model_fn
from estimator_cls.models.spec import HeadStage, RidgeStage
from estimator_cls.plugins import build_plugin, plugin_errors
from estimator_cls.recipe.recipe import Recipe
from estimator_cls.runs.folder import RunFolder
from estimator_cls.training.head_fit import soften_head, solve_head, standardise_head
from estimator_cls.training.input_fns import InputFns
from estimator_cls.training.job import Job

__all__ = ["explaining_failures", "fit_model"]

_log = logging.getLogger(__name__)
_SHOWN_PAIRS = 8


class _HeadOnlyHook(SessionRunHook):
    """Ends the run with the `head` stage. Given more steps later, it goes on into `tune`."""

    def after_evaluation(self, run_context: SessionRunContext, metrics: Metrics) -> None:
        ending = run_context.stage_end_requested or run_context.step == run_context.stage_end
        if ending and run_context.stage == "head":
            run_context.request_stop()


def _estimator(recipe: Recipe, run: RunFolder) -> Estimator:
    train, strategy = recipe.config.train, distribution_strategy(recipe.config.session)
    if strategy and recipe.tunes and not current_group().task.is_evaluator:
        _check_shares(train.batch_size, strategy.num_replicas_in_sync)
    run_config = RunConfig(
        tf_random_seed=train.seed,
        save_checkpoints_steps=train.save_checkpoints_steps,
        save_checkpoints_secs=None if train.save_checkpoints_steps else train.save_checkpoints_secs,
        keep_checkpoint_max=train.keep_checkpoint_max,
        keep_checkpoint_every_n_hours=train.keep_checkpoint_every_n_hours,
        train_distribute=strategy,
    )
    # For users' exporters, which are handed the estimator.
    offered = {"config": recipe.config, "class_names": recipe.model.class_names}
    params = {"model": recipe.model, "fresh": not run.started, **offered}
    return Estimator(model_fn, run.path, run_config, params)


def _check_shares(batch: int, replicas: int) -> None:
    if batch >= replicas:
        return
    idle = f"--batch_size {batch} leaves some of the {replicas} devices without an image"
    on_cpu = not tf.config.list_logical_devices("GPU")
    if on_cpu and os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0":
        raise InputError(f"{idle}, which oneDNN's kernels cannot take. Raise it to {replicas}.")
    _log.warning("%s.", idle)


def _hooks(recipe: Recipe, started_at: float) -> list[SessionRunHook]:
    train, metric, plugins = recipe.config.train, recipe.monitor, recipe.model.plugins
    chosen = [
        hooks.NanGuardHook(),
        hooks.ProgressHook("images", monitor=metric),
        hooks.MetricsFileHook(train.log_every_steps),
        hooks.TensorBoardHook(train.summary_every_steps or train.log_every_steps),
        hooks.EarlyStoppingHook(metric, train.monitor_mode, train.min_delta, train.patience),
    ]
    if train.tune is False and len(recipe.stages) > 1:
        chosen.append(_HeadOnlyHook())
    elif train.tune is None and train.good_enough is not None and len(recipe.stages) > 1:
        chosen.append(hooks.GoodEnoughHook("head", metric, train.good_enough, train.monitor_mode))
    if train.tune_probe:
        chosen.append(hooks.ProbeHook("tune", train.tune_probe))
    if train.time_budget:
        left = train.time_budget - (time.monotonic() - started_at)
        chosen.append(hooks.TimeLimitHook(left, whole_stages=["head"]))
    for name in plugins.hooks:
        chosen.append(build_plugin(name, SessionRunHook, plugins, config=recipe.config))
    return chosen


def _explained(
    error: tf.errors.OpError | MemoryError, train: TrainConfig, folder: Path
) -> RunError:
    if problem := disk_problem(error, folder):
        return problem
    message = getattr(error, "message", "MemoryError")
    if re.search(r"\bOOM\b|[Oo]ut of memory|failed to allocate|MemoryError", message):
        return RunError(
            f"Out of memory with --batch_size {train.batch_size} and train.accumulation_steps="
            f"{train.accumulation_steps}. Lower the first and raise the second: half the batch "
            "with twice the accumulation takes the same steps in less memory. A smaller "
            "--image_size needs less too."
        )
    lines = [line for line in message.splitlines() if line.strip()]
    return RunError(f"TensorFlow failed: {' '.join(lines[-3:])[:600]}")


def _stage(job: Job, position: int) -> Stage:
    stage = job.recipe.stages[position]
    if isinstance(stage, RidgeStage):
        return Stage(stage.name, params={"stage": stage}, fit=functools.partial(solve_head, job))
    initialize, start_from_best = None, False
    if isinstance(stage, HeadStage):
        initialize = functools.partial(standardise_head, job)
    elif stage.softens_head:
        initialize = functools.partial(soften_head, job)
    else:
        start_from_best = position > 0
    return Stage(
        stage.name,
        stage.steps,
        params={"stage": stage},
        accumulation_steps=stage.accumulation_steps,
        eval_every_steps=stage.eval_every_steps,
        start_from_best=start_from_best,
        initialize=initialize,
    )


def fit_model(
    job: Job, users_hooks: Sequence[SessionRunHook], exporters: Sequence[Exporter]
) -> list[SessionRunHook]:
    """Take the job's run to its last checkpoint, exporting on the way. Return all its hooks."""
    recipe, run, train = job.recipe, job.run, job.recipe.config.train
    if current_group().is_chief and not run.tensorboard.exists():
        data, image = recipe.config.data, recipe.model.image
        pairs = preview_pairs(job.index, image, data, _SHOWN_PAIRS, train.seed, _SHOWN_PAIRS)
        write_tensorboard_pairs(pairs, run.tensorboard)
    inputs = InputFns(job)
    stages = [_stage(job, position) for position in range(len(recipe.stages))]
    all_hooks = [*_hooks(recipe, job.started_at), *users_hooks]
    train_spec = TrainSpec(inputs.train, train.max_steps, all_hooks, stages=stages)
    eval_spec = EvalSpec(
        inputs.val,
        train.eval_max_batches,
        exporters=exporters,
        start_delay_secs=train.eval_start_delay_secs,
        throttle_secs=train.eval_throttle_secs,
        other_inputs={"train_eval": inputs.train_eval} if train.eval_train_examples else {},
    )
    images = [*job.index.select("all"), *job.unlabelled]
    with (
        plugin_errors(),
        explaining_failures(train, run),
        naming_bad_images(images, recipe.model.image),
    ):
        train_and_evaluate(_estimator(recipe, run), train_spec, eval_spec)
    return all_hooks


@contextlib.contextmanager
def explaining_failures(train: TrainConfig, run: RunFolder) -> Iterator[None]:
    """Turn TensorFlow's errors into a `RunError`, and say how to go on after an interruption."""
    try:
        yield
    except (tf.errors.OpError, MemoryError) as error:
        raise _explained(error, train, run.path) from error
    except KeyboardInterrupt as interrupt:
        unsaved = "Stopping. The same command resumes from the last checkpoint."
        _log.info("%s", str(interrupt) or unsaved)
        raise
