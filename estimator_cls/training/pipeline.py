"""One training command, from labelled images to a published export.

With no flags, a frozen network looks at the images once, a head is solved on its features in closed
form, and the network is fine-tuned only if those features show that it would pay.
"""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from estimator_cls.config import Config
from estimator_cls.data.index import DataIndex
from estimator_cls.estimator.callbacks import SessionRunHook
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.runs.folder import RunFolder, Summary
from estimator_cls.training import completion, resume, status
from estimator_cls.training.choosing import RecipeChooser
from estimator_cls.training.claiming import claim_run

__all__ = ["train_run"]


def train_run(
    request: Config,
    hooks: Sequence[SessionRunHook],
    on_finished: Callable[[RunFolder, Config, DataIndex], Summary | None],
    trial_data: DataIndex | None = None,
) -> tuple[Path, Summary]:
    """Start or resume the run that `request` describes, and return its folder and its summary.

    Every task of a cluster takes this same path, and only the chief writes.

    Args:
        request: The settings that the user gave.
        hooks: The user's hooks, which run after the built-in ones.
        on_finished: Writes the report while the run is still locked. It may add to the summary.
        trial_data: The images of a candidate that `shrink` trains. Such a trial keeps the splits as
            they are, and leaves the test split unscored.
    """
    started_at, is_trial = time.monotonic(), trial_data is not None

    # Lock the folder. `claim.config` is the request, filled in by what a run there has saved.
    with claim_run(request) as claim:
        run = claim.run

        # List the images, open each once, and draw a validation split if the data has none.
        index = trial_data or claim.read_images()

        # A run that has started must get the same images, and may have finished already.
        index = resume.resumed_data(run, index)
        work = completion.work_left(run, claim.config, index, claim.changes, retests=not is_trial)
        if work.is_nothing:
            return run.path, status.finished_before(run, claim.changes)

        # This starts TensorFlow, which must know the devices before anything else imports it.
        chooser = RecipeChooser(run, claim.config, index, started_at)
        from estimator_cls.training.cross_validation import cross_validate
        from estimator_cls.training.fitting import fit_model
        from estimator_cls.training.publishing import Publisher

        with current_group().together():  # In a cluster, one task's failure stops them all.
            # Draft a recipe from the sizes of the data and the devices.
            draft = chooser.draft()

            with status.running(claim, index, work):
                # Run the frozen network over the images. Its features settle what the head reads,
                # whether another network is worth trying, and whether to fine-tune. They also
                # show which images are shots of one object, and so must lie in one split. The job
                # has the final recipe and splits.
                job = chooser.measure_and_decide(draft, keeps_splits=is_trial)
                status.begin(job, claim.changes, work)

                with Publisher(job) as publisher:
                    # Under `train_and_evaluate`, solve the head on those features, and fine-tune
                    # if the recipe says so. Each better checkpoint becomes a SavedModel, which
                    # appears as `export/best/<version>` only once it has been verified.
                    all_hooks = fit_model(job, hooks, publisher.exporters)

                    # Score the best export on the test images, and write into each export what
                    # is known against it. The gate reads those findings.
                    results = publisher.complete_exports(scores_test=not is_trial)

                if job.recipe.config.train.folds:
                    results["cross_validation"] = cross_validate(job)

            # Write summary.json and report.html, and show them to the hooks.
            return run.path, status.finish(job, results, on_finished, all_hooks)
