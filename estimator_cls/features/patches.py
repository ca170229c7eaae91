"""Fits a model that scores each patch of an image, from labels of whole images.

One class is the background, such as the good parts, and all patches are whitened by its spread. A
patch then speaks for another class in two ways: it lies along that class's direction, or it is far
from every centre of the background's patches. An image scores as its few highest patches do.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from estimator_cls.data.sampling import spread
from estimator_cls.features.centres import averaged_centres, distances_to
from estimator_cls.features.ridge import HeldOutFit, Labels, platt_scaling
from estimator_cls.metrics.neighbours import deal_folds
from estimator_cls.metrics.operating_points import alarm_threshold
from estimator_cls.models.patch_model import DISCOUNT, TOP_PATCHES, PatchModel

__all__ = [
    "PATCH_PENALTY",
    "PatchFit",
    "fit_inspector",
    "fit_patch_classes",
    "judge_patch_classes",
]

PATCH_PENALTY = 1e-3
_FOLDS = 5
# Whitening goes only half of the way, and some of the mean variance is added along every axis.
# In full, it would blow up the quiet axes, along which there is mostly noise.
_WHITENED_SHARE, _SHRINKAGE = 0.5, 0.5
_WHITENED_PATCHES, _FIRST_IMAGES, _ROUNDS = 20_000, 40, 5
# So many good images score at most so many logits above their median. More logits would round
# strong alarms to a tie at a probability of 1.
_USUAL_SHARE, _USUAL_LOGITS = 0.9, 1.5
# The logit of a patch for which nothing speaks.
_SILENT = -30.0

# Each image's patches, as [patches, width].
_Images = Sequence[np.ndarray]


class PatchFit(NamedTuple):
    """A model of all the images, and what each got from a model without its group."""

    model: PatchModel
    answers: HeldOutFit


def _image_scores(patch_scores: np.ndarray) -> np.ndarray:
    """Average the highest values along the first axis."""
    return np.asarray(np.sort(patch_scores, axis=0)[-TOP_PATCHES:].mean(axis=0))


def _top_patch(patches: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Average the patches that score highest."""
    return np.asarray(patches[np.argsort(scores)[-TOP_PATCHES:]].mean(axis=0))


def _blank_model(background: _Images, classes: int) -> PatchModel:
    """Fit the whitening, under which a background patch has a length of about 1."""
    dice, each = np.random.default_rng(0), -(-_WHITENED_PATCHES // len(background))
    sample = np.concatenate([image[dice.permutation(len(image))[:each]] for image in background])
    centre = sample.mean(axis=0)
    sample -= centre
    variances, axes = np.linalg.eigh((sample.T @ sample).astype(float) / len(sample))
    variances = variances.clip(1e-10)
    gains = (variances + _SHRINKAGE * variances.mean()) ** -_WHITENED_SHARE
    whitening = (axes * np.sqrt(gains / (variances @ gains))).astype(np.float32)
    kernel = np.zeros((len(centre), classes), np.float32)
    return PatchModel(centre, whitening, kernel, np.zeros(classes, np.float32))


def _logistic_direction(positives: np.ndarray, negatives: np.ndarray, penalty: float) -> np.ndarray:
    """Fit a logistic regression in which both sides weigh the same, and return its weights."""
    from scipy import optimize, special  # Slow to import, and only a fit needs them.

    points, counts = np.concatenate([positives, negatives]), [len(positives), len(negatives)]
    signs, weights = np.repeat([1, -1], counts), np.repeat(0.5 / np.array(counts), counts)

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        direction = values[1:]
        margins = signs * (points @ direction + values[0])
        slopes = -signs * weights * special.expit(-margins)
        loss = weights @ np.logaddexp(0, -margins) + penalty * direction @ direction / 2
        return loss, np.r_[slopes.sum(), slopes @ points + penalty * direction]

    start = np.zeros(points.shape[1] + 1)
    found = optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B").x
    return np.asarray(found[1:], np.float32)


def _class_direction(
    model: PatchModel, positives: _Images, negatives: _Images, penalty: float
) -> np.ndarray:
    """Find the unit direction along which the positives' top patches stand out.

    Nobody has said which patches show the class, so the most unusual ones are tried first. Each
    round then fits the patches that the last one ranked highest, and keeps the negatives' for good.
    """

    def most_unusual(images: _Images) -> np.ndarray:
        chosen = spread(len(images), _FIRST_IMAGES).tolist()
        whitened = (model.whitened(images[at]) for at in chosen)
        return np.mean([_top_patch(each, np.square(each).sum(axis=1)) for each in whitened], axis=0)

    def top_patches(images: _Images, direction: np.ndarray) -> np.ndarray:
        unwhitened = model.whitening @ direction
        return model.whitened(np.array([_top_patch(each, each @ unwhitened) for each in images]))

    direction, mistaken = most_unusual(positives) - most_unusual(negatives), []
    for _ in range(_ROUNDS):
        mistaken.append(top_patches(negatives, direction))
        found = top_patches(positives, direction)
        direction = _logistic_direction(found, np.concatenate(mistaken), penalty)
    return np.asarray(direction / (np.linalg.norm(direction) or 1))


def _with_directions(
    images: _Images, targets: np.ndarray, learnt: np.ndarray, background: int, penalty: float
) -> PatchModel:
    """Fit the whitening, and a direction for each other class that has a `learnt` image."""

    def those(chosen: np.ndarray) -> _Images:
        return [images[at] for at in np.flatnonzero(chosen & learnt).tolist()]

    members = targets.T > 0.5
    ordinary = those(members[background]) or images  # One object may be all of a class.
    model = _blank_model(ordinary, len(members))
    for number, is_member in enumerate(members):
        positives, negatives = those(is_member), those(~is_member)
        if number != background and positives and negatives:
            model.kernel[:, number] = _class_direction(model, positives, negatives, penalty)
    return model


def _folds(labels: Labels) -> np.ndarray:
    """Deal the groups into folds. A class's only group gets its own, so the others learn it."""
    folds = deal_folds(labels.groups, labels.targets, _FOLDS)
    return np.where(labels.judged, folds, _FOLDS)


class _Calibration(NamedTuple):
    """The held-out answers against one background, and what turns scores into those logits."""

    background: int
    gain: float
    bias: np.ndarray
    answers: HeldOutFit


def _calibrated(images: _Images, labels: Labels, background: int, penalty: float) -> _Calibration:
    targets, folds, scores = labels.targets, _folds(labels), np.zeros(labels.targets.shape)
    for fold in np.unique(folds):
        model = _with_directions(images, targets, folds != fold, background, penalty)
        for at in np.flatnonzero(folds == fold).tolist():
            scores[at] = _image_scores(model.along_kernel(images[at]))

    # Each class's scores get 0 midway between its own images and the others, and one scale.
    inside, outside = (
        (scores * side).sum(axis=0) / side.sum(axis=0).clip(1) for side in (targets, 1 - targets)
    )
    middles, unit = (inside + outside) / 2, 4 * float(scores.std(axis=0).max()) or 1.0
    answers, judged = (scores - middles) / unit, labels.judged
    gain, offsets = platt_scaling(
        answers[judged], targets[judged], labels.weights[judged], labels.task
    )
    offsets -= offsets[background]
    held_out = HeldOutFit.of(gain * answers + offsets, labels)
    return _Calibration(background, gain / unit, offsets - gain * middles / unit, held_out)


def _best_calibration(images: _Images, labels: Labels, penalty: float) -> _Calibration:
    """Take the largest class as the background, or the next if that fits better."""
    counts = labels.targets.sum(axis=0)
    largest = np.argsort(-counts, kind="stable")[:2].tolist()
    backgrounds = [number for number in largest if 2 * counts[number] >= counts.max()]
    tried = (_calibrated(images, labels, number, penalty) for number in backgrounds)
    return min(tried, key=lambda calibration: calibration.answers.loss)


def judge_patch_classes(images: _Images, labels: Labels, penalty: float) -> HeldOutFit:
    """Give the held-out answers of `fit_patch_classes`, without fitting its model."""
    return _best_calibration(images, labels, penalty).answers


def fit_patch_classes(images: _Images, labels: Labels, penalty: float) -> PatchFit:
    """Fit a calibrated direction for each class but the background."""
    background, gain, bias, answers = _best_calibration(images, labels, penalty)
    every_image = np.ones(len(images), bool)
    model = _with_directions(images, labels.targets, every_image, background, penalty)
    return PatchFit(dataclasses.replace(model, kernel=model.kernel * gain, bias=bias), answers)


def fit_inspector(
    images: _Images,
    labels: Labels,
    penalty: float,
    *,
    centre_count: int,
    false_alarm_rate: float,
    learns_defects: bool,
) -> PatchFit:
    """Fit good parts, which are class 0, against every kind of defect, seen or not.

    Both kinds of evidence are measured by the spread of the held-out good images' scores, and a
    patch takes the higher. The logit is 0 where those images give the `false_alarm_rate`.
    """
    is_good, folds = labels.targets[:, 0] > 0.5, _folds(labels)

    def fitted(learnt: np.ndarray) -> PatchModel:
        model = _with_directions(
            images, labels.targets, learnt & (is_good | learns_defects), 0, penalty
        )
        good = np.flatnonzero(learnt & is_good)
        whitened = (model.whitened(images[at]) for at in good.tolist())
        centres = averaged_centres(whitened, labels.groups[good], centre_count)
        return dataclasses.replace(model, good_centres=centres)

    # For each image, as [patches, 2]: the distance from a centre, and the score along the kernel.
    evidence = [np.empty(0)] * len(images)
    for fold in np.unique(folds):
        model = fitted(folds != fold)
        assert model.good_centres is not None
        for at in np.flatnonzero(folds == fold).tolist():
            distances = distances_to(model.whitened(images[at]), model.good_centres)
            evidence[at] = np.column_stack([distances, model.along_kernel(images[at])[:, 1]])

    means = np.array([each[:, 0].mean() for each in evidence])
    usual_distance = float(means[is_good].max())
    for each, mean in zip(evidence, means, strict=True):
        each[:, 0] -= DISCOUNT * min(mean, usual_distance)
    good_scores = np.array([_image_scores(evidence[at]) for at in np.flatnonzero(is_good).tolist()])
    # From quantiles, as one odd photo among the good ones would swamp a mean and a deviation.
    middles, highs = np.quantile(good_scores, [0.5, _USUAL_SHARE], axis=0)
    gains = _USUAL_LOGITS / (highs - middles).clip(1e-3)
    biases = -gains * middles
    if not learns_defects:
        biases[1] = _SILENT
    logits = np.array([_image_scores((each * gains + biases).max(axis=1)) for each in evidence])
    edge = alarm_threshold(logits[is_good], false_alarm_rate)
    model = fitted(np.ones(len(images), bool))
    model = dataclasses.replace(
        model,
        kernel=model.kernel * gains[1],
        bias=np.array([0, biases[1] - edge]),
        distance_gain=gains[0],
        distance_bias=biases[0] - edge,
        usual_distance=usual_distance,
    )
    both = np.column_stack([np.zeros(len(logits)), logits - edge])
    return PatchFit(model, HeldOutFit.of(both, labels))
