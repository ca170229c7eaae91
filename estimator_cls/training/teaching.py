"""A student's training images with its teacher's answers, which the run computes once and keeps.

The teacher sees each image as it is, and the student sees it augmented anew in every epoch. A
pass of the teacher costs more than a step of the student, so this leaves the time to the student.
"""

import dataclasses
import logging
import zipfile
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from estimator_cls.data.image_records import content_hash
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.layout import some
from estimator_cls.data.sampling import spread
from estimator_cls.data.sources import read_decodable
from estimator_cls.errors import InputError, check_format_version, counted
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.models.distillation import teacher_targets
from estimator_cls.predictors.exported import SavedModelPredictor
from estimator_cls.recipe.recipe import Recipe, total_steps
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.model_paths import find_export
from estimator_cls.support import atomic
from estimator_cls.support.meter import metered

__all__ = ["Taught", "taught_examples"]

_log = logging.getLogger(__name__)
_FORMAT_VERSION = 1
_BATCH = 16
# An unlabelled image costs a pass of the teacher, which fewer steps with it would not repay.
_FEWEST_VIEWS = 4


class Taught(NamedTuple):
    """The labelled and the unlabelled examples, and the teacher's targets for each."""

    examples: Sequence[Example]
    targets: np.ndarray | None


def taught_examples(
    recipe: Recipe, index: DataIndex, unlabelled: Sequence[Example], run: RunFolder
) -> Taught:
    """Add the teacher's answers to the training images. It also labels the `unlabelled` ones."""
    train, labelled = recipe.config.train, index.splits["train"]
    if not (train.teacher_weight or unlabelled):
        return Taught(labelled, None)
    if not (run.started and run.teacher_file.exists()):
        draws = total_steps(recipe.stages, train.max_steps) * recipe.stages[-1].batch_size
        extra = _worth_labelling(unlabelled, index, max(draws // _FEWEST_VIEWS, len(labelled)))
        arrays = _answers(recipe, [*labelled, *extra])
        group = current_group()
        if group.size > 1:  # Unlike CPUs would find other axes.
            arrays = group.gather_arrays(arrays)[0]
        digests, (targets, decided) = [example.digest for example in (*labelled, *extra)], arrays
        if group.is_chief:
            _write(run, digests, targets, decided)
    else:
        digests, targets, decided = _read_teacher_file(run)
    by_digest = {example.digest: example for example in unlabelled}
    if gone := [digest for digest in digests[len(labelled) :] if digest not in by_digest]:
        raise InputError(
            f"{train.unlabelled} no longer has {counted(len(gone), 'image')} that {run.path} has "
            "been learning from. Restore them, or choose another --model_dir."
        )
    examples = list(labelled)
    for digest, row in zip(digests[len(labelled) :], decided[len(labelled) :], strict=True):
        labels = tuple(np.flatnonzero(row).tolist())
        names = tuple(index.class_names[label] for label in labels)
        examples.append(dataclasses.replace(by_digest[digest], labels=labels, label_names=names))
    return Taught(examples, targets)


def _worth_labelling(unlabelled: Sequence[Example], index: DataIndex, most: int) -> list[Example]:
    """Drop duplicates and the data's own images, so that held-out images stay unseen."""
    known = set(map(content_hash, index.select("all")))
    new = list({e.digest: e for e in unlabelled if content_hash(e) not in known}.values())
    if len(new) < len(unlabelled):
        _log.info("%d unlabelled images are copies, or in --data.", len(unlabelled) - len(new))
    if len(new) > most:
        _log.info("The steps suffice for %d of the unlabelled images. Raise --epochs.", most)
    return [new[at] for at in spread(len(new), most)]


def _answers(recipe: Recipe, examples: Sequence[Example]) -> list[np.ndarray]:
    """Compute the teacher's targets and its 0/1 decisions, in the student's order of classes."""
    assert recipe.config.train.teacher
    with SavedModelPredictor.open(find_export(recipe.config.train.teacher)) as teacher:
        _log.info("The teacher answers %s.", counted(len(examples), "image"))
        batches = (examples[at : at + _BATCH] for at in range(0, len(examples), _BATCH))
        answers = [
            teacher.inspect([read_decodable(example, teacher.conversion) for example in batch])
            for batch in metered(batches, len(examples), "The teacher's answers")
        ]
    logits, embeddings = (
        np.concatenate([answer[name] for answer in answers]) for name in ("logits", "embedding")
    )
    if broken := np.flatnonzero(~np.isfinite(logits).all(axis=1)).tolist():
        ids = some(examples[at].id for at in broken)
        raise InputError(f"The teacher gives NaN or infinity for {ids}. Give another --teacher.")
    rule, order = teacher.rule, list(map(teacher.class_names.index, recipe.model.class_names))
    # Its threshold for a target errs on purpose, so a single label is the likeliest class.
    decided = dataclasses.replace(rule, positives=()).predicted(rule.probabilities(logits))
    targets = teacher_targets(logits[:, order] / rule.temperature, embeddings, rule.task)
    return [targets, decided[:, order]]


def _write(run: RunFolder, digests: list[str], targets: np.ndarray, decided: np.ndarray) -> None:
    with atomic.replacing(run.teacher_file) as file:
        marks = np.array(digests, "S")
        np.savez(
            file, format_version=_FORMAT_VERSION, digests=marks, targets=targets, decided=decided
        )


def _read_teacher_file(run: RunFolder) -> tuple[list[str], np.ndarray, np.ndarray]:
    try:
        with np.load(run.teacher_file) as file:
            check_format_version(run.teacher_file, int(file["format_version"]), _FORMAT_VERSION)
            return [digest.decode() for digest in file["digests"]], file["targets"], file["decided"]
    except (OSError, ValueError, EOFError, LookupError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{run.teacher_file} is damaged. Delete it, and the teacher answers again."
        ) from error
