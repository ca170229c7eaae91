"""What the head learns from frozen features without a gradient: its scale, novelty, and a solve."""

import dataclasses
from typing import cast

import numpy as np
from easydict import EasyDict

from estimator_cls.data.sampling import spread, targets_of
from estimator_cls.data.splits import object_numbers
from estimator_cls.estimator.contract import FitResult
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.features.bank import FeatureBank
from estimator_cls.features.ridge import Labels, Ridge, RidgeFit
from estimator_cls.metrics.neighbours import near_groups
from estimator_cls.models import parts
from estimator_cls.models.classifier import Classifier
from estimator_cls.models.heads import LinearHead, ReadoutHead
from estimator_cls.models.novelty_variables import FITTED_IMAGES
from estimator_cls.models.train_mode import auxiliary_layer
from estimator_cls.recipe.evidence import labels_of
from estimator_cls.runs.folder import RunFolder
from estimator_cls.training.job import Job

__all__ = ["soften_head", "solve_head", "standardise_head"]

_STATISTICS_BYTES = 64 * 2**20


def solve_head(job: Job, params: EasyDict) -> FitResult:
    """Solve the head by ridge regression. This is the `fit` of a `RidgeStage`.

    If the head learns from the validation images too, the stage is evaluated on the answer that
    each of them gets from the fit without it.
    """
    model, splits = job.recipe.model, job.index.splits
    classifier = _classifier(job, params)
    bank = job.bank(classifier)
    learnt = ("train", "val") if model.learns_validation else ("train",)
    features = np.concatenate([bank.features(split) for split in learnt])
    bank.rows("val")  # In one pass, of which the novelty reads a part.
    examples = [example for split in learnt for example in splits[split]]
    labels = labels_of(examples, len(model.class_names), model.task, job.recipe.config.data)
    # A run that began before near shots were recorded has them in no group yet.
    groups = near_groups(classifier.head.embedding(features), labels.targets, labels.groups)
    labels = dataclasses.replace(labels, groups=groups)
    fit = _solve(classifier.head, features, labels, params.stage.penalties[0])
    _fit_novelty(job, bank)
    parts.get_averages(model, params.fresh)  # The fit's checkpoint must have them.

    logits, count = fit.held_out.astype(np.float32), len(splits["train"])
    objects = object_numbers([*splits["train"], *splits["val"]]).astype(np.float32)
    fair = slice(0 if _was_tuned_on_training_images(job) else count)
    decisions = parts.get_decisions(model)
    decisions.keep_training_answers(logits[fair], labels.targets[fair], objects[fair])
    validation_labels = {"targets": labels.targets[count:], "objects": objects[count:]}
    held_out = {"logits": logits[count:]}, validation_labels
    return FitResult(
        fit.loss,
        len(examples),
        metrics={"penalty": fit.penalty},
        held_out=held_out if model.learns_validation else None,
    )


def standardise_head(job: Job, params: EasyDict) -> None:
    """Fit the head's scale and the novelty before the gradient steps of a `HeadStage`."""
    classifier = _classifier(job, params)
    bank = job.bank(classifier)
    for split in ("train", "val"):
        bank.rows(split)  # In one pass each, of which the samples below read a part.
    _fit_novelty(job, bank)
    count = len(job.index.splits["train"])
    stride = count * classifier.bytes_at(classifier.full_depth) // _STATISTICS_BYTES + 1
    classifier.head.standardise(bank.features("train", np.arange(0, count, stride)))


def soften_head(job: Job, params: EasyDict) -> None:
    """Soften the solved head before a `TuneStage` that asks for it."""
    cast(ReadoutHead, job.classifier(params.fresh).head).soften()


def _classifier(job: Job, params: EasyDict) -> Classifier:
    classifier = job.classifier(params.fresh)
    if job.recipe.tunes:  # Finds a wrong name now, rather than after the head's stage.
        auxiliary_layer(classifier, job.recipe.model.settings.auxiliary_layer)
    return classifier


def _solve(head: LinearHead, features: np.ndarray, labels: Labels, penalty: float) -> RidgeFit:
    """Assign the head's variables. This overwrites `features`, which may be large."""
    head.standardise(features)
    features -= head.centre.numpy()
    features *= head.scale.numpy()
    fit = Ridge(features @ features.T, labels).fit(penalty)
    head.kernel.assign(features.T @ fit.dual.astype(np.float32))
    head.bias.assign(fit.bias.astype(np.float32))
    group = current_group()
    if group.size > 1:  # Unlike CPUs would round differently.
        chiefs = group.gather_arrays([variable.numpy() for variable in head.weights])[0]
        for variable, value in zip(head.weights, chiefs, strict=True):
            variable.assign(value)
    return fit


def _fit_novelty(job: Job, bank: FeatureBank) -> None:
    novelty = parts.get_novelty(job.recipe.model)
    if not novelty:
        return
    train, val = job.index.splits["train"], job.index.splits["val"]
    if _was_tuned_on_training_images(job):
        chosen = len(train) + spread(len(val), FITTED_IMAGES)
    else:
        chosen = spread(len(train) + len(val), FITTED_IMAGES)
    in_train, in_val = chosen[chosen < len(train)], chosen[chosen >= len(train)] - len(train)
    embeddings = [bank.embeddings("train", in_train), bank.embeddings("val", in_val)]
    examples = [*(train[at] for at in in_train), *(val[at] for at in in_val)]
    novelty.fit(np.concatenate(embeddings), targets_of(examples, len(job.index.class_names)))


def _was_tuned_on_training_images(job: Job) -> bool:
    """Whether an earlier run tuned the blocks on these images, which flatters their features."""
    start = job.recipe.model.warm_start.path
    return bool(start and RunFolder.containing(start))
