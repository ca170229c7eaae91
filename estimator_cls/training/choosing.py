"""Chooses a run's recipe: a draft from counts, and then a decision from the images' features."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING

from estimator_cls.backbones.network import Size
from estimator_cls.config import Config, load_config
from estimator_cls.config.plugins import plugin_references
from estimator_cls.data.data_record import data_fingerprint
from estimator_cls.data.index import DataIndex
from estimator_cls.data.splits import related_groups
from estimator_cls.errors import InputError
from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.estimator.distributed.heartbeat import beating
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.features.copies import Fingerprints
from estimator_cls.metrics.neighbours import MOST_IMAGES
from estimator_cls.recipe.builder import RecipeBuilder, needs_convolutions
from estimator_cls.recipe.evidence import Evidence
from estimator_cls.recipe.recipe import Recipe
from estimator_cls.recipe.stats import DatasetStats, dataset_stats
from estimator_cls.runs.folder import RunFolder
from estimator_cls.support.urls import local
from estimator_cls.training import cluster_checks, students

if TYPE_CHECKING:
    from estimator_cls.recipe.measuring import Trial
    from estimator_cls.training.job import Job

__all__ = ["RecipeChooser"]


class RecipeChooser:
    """Turns a run's request into a `Job`. Making one starts TensorFlow.

    Every trainer of a cluster takes part in each call, and all get the same recipe.
    """

    def __init__(self, run: RunFolder, config: Config, index: DataIndex, started_at: float) -> None:
        self._run, self._config, self._index, self._started_at = run, config, index, started_at
        if config.train.teacher and not run.started:
            students.check_teacher(local(config.train.teacher), index)
        self._unlabelled = students.unlabelled_images(config, index)
        self._stats = self._stats_of(index)
        if not plugin_references(config.plugins):  # Loading them has started it.
            convolutions = needs_convolutions(config, self._stats)
            images = index.select("all")
            searched = images if len(images) <= MOST_IMAGES else []
            # The import takes seconds on one core, and the search for copies will want these.
            with Fingerprints(config).computing_meanwhile(searched):
                start_tensorflow(config.session, convolutions=convolutions, cluster=True)

    def draft(self) -> Recipe:
        """Make every choice that needs no pass over the images, and refuse what cannot be run."""
        self._devices = cluster_checks.cluster_devices(current_group())
        draft = self._build(self._stats)
        cluster_checks.check_same_run(current_group(), draft.config, self._index)
        if self._config.train.folds:
            _check_folds(self._index, self._config.train.folds)
        return draft

    def measure_and_decide(self, draft: Recipe, keeps_splits: bool = False) -> "Job":
        """Make the choices that need the images, and make the splits fair unless they are kept."""
        from estimator_cls.training.job import Job
        from estimator_cls.training.near_shots import with_fair_splits

        job = Job(self._run, draft, self._index, self._started_at, unlabelled=self._unlabelled)
        if current_group().task.is_evaluator:  # It follows what the chief has recorded.
            return job
        evidence = None
        with self._before_first_checkpoint(draft):
            if draft.trial_sizes:
                trial = self._best_trial(draft)
                evidence, job.extractor = trial.evidence, trial.extractor()
                job.recipe = self._build(self._stats, evidence)
            if not keeps_splits:
                job = with_fair_splits(job)
        if job.index.left_out or data_fingerprint(job.index) != data_fingerprint(self._index):
            seen_size = job.recipe.model.image_size
            job.recipe = self._build(self._stats_of(job.index), evidence)
            if job.recipe.model.image_size != seen_size:
                job.extractor = None
        return job

    def _best_trial(self, draft: Recipe) -> "Trial":
        """Measure the draft, and then try other networks, another head and larger inputs."""
        from estimator_cls.recipe.closer_look import CloserLook
        from estimator_cls.recipe.contest import Contest
        from estimator_cls.recipe.measuring import PooledTrial, first_trial
        from estimator_cls.recipe.referee import Referee

        request = self._config
        best = first = first_trial(draft, self._index)
        referee = Referee(draft, self._index, self._devices.gflops, first)
        if isinstance(first, PooledTrial):
            best = Contest(referee, self._draft_for, request.model.image_size).winner(first)
        best = CloserLook(referee, self._draft_for, request, self._stats, best).winner(first)
        if best is not first or best.evidence.network:
            del first
            gc.collect()  # Keras's layers lie in cycles, so the losers' weights would linger.
        return best

    def _draft_for(self, network: str, size: Size | None, head: str = "linear") -> Recipe:
        stated = {"model.network": network, "model.head": head}
        sized = {"model.image_size": size} if size else {}
        request = load_config(overrides=stated | sized, base=self._config)
        return RecipeBuilder(request, self._stats, self._devices, self._run).build()

    def _stats_of(self, index: DataIndex) -> DatasetStats:
        return dataclasses.replace(dataset_stats(index), unlabelled_count=len(self._unlabelled))

    def _build(self, stats: DatasetStats, evidence: Evidence | None = None) -> Recipe:
        return RecipeBuilder(self._config, stats, self._devices, self._run, evidence).build()

    @contextlib.contextmanager
    def _before_first_checkpoint(self, draft: Recipe) -> Iterator[None]:
        from estimator_cls.training.fitting import explaining_failures

        task, run = current_group().task, self._run
        # The evaluator waits for the first checkpoint only while it hears from the chief.
        is_awaited = task.is_chief and task.has_evaluator
        if is_awaited:
            run.checkpoints.folder.mkdir(exist_ok=True)
        with (
            beating(run.path, "chief", last=False) if is_awaited else contextlib.nullcontext(),
            explaining_failures(draft.config.train, run),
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
