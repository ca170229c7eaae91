"""Chooses the threshold at which a recall or a precision will hold on new images."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from estimator_cls.config import DecisionConfig
from estimator_cls.data.layout import some
from estimator_cls.errors import InputError, counted, did_you_mean
from estimator_cls.runs.manifest import TargetInfo

__all__ = [
    "OperatingPoint",
    "RateTarget",
    "TradeOff",
    "choose_point",
    "rate_targets",
    "target_in_words",
    "trade_off",
]


class RateTarget(NamedTuple):
    """A recall or a precision to reach, where an image of any of `classes` is a positive."""

    kind: Literal["recall", "precision"]
    level: float
    classes: tuple[int, ...]
    confidence: float

    @property
    def fewest_images(self) -> int:
        """How many images it takes to promise the level, if not one of them is wrong."""
        return math.ceil(math.log(1 - self.confidence) / math.log(self.level))


class TradeOff(NamedTuple):
    """For each threshold, from the highest down, how many positives and negatives reach it."""

    thresholds: np.ndarray
    hits: np.ndarray
    false_alarms: np.ndarray


class OperatingPoint(NamedTuple):
    """The threshold that was chosen for a target, and how it did on the held-out images."""

    threshold: float
    positives: int
    negatives: int
    hits: int
    false_alarms: int
    # Whether those images show, with the target's confidence, that its level holds.
    promised: bool


def rate_targets(
    config: DecisionConfig, class_names: Sequence[str], multi_label: bool
) -> tuple[RateTarget, ...]:
    """Read the targets: one for each class if multi-label, and otherwise at most one."""

    def number(name: str, flag: str) -> int:
        if name not in class_names:
            raise InputError(
                f"{flag}: there is no class {name!r}.{did_you_mean(name, class_names)} The classes "
                f"are {some(class_names, 10)}. Repeat the flag to name several."
            )
        return class_names.index(name)

    positives = tuple(sorted({number(name, "--positive") for name in config.positive}))
    asked: dict[Literal["recall", "precision"], float | dict[str, float] | None] = {
        "recall": config.target_recall,
        "precision": config.target_precision,
    }
    targets = []
    for kind, level in asked.items():
        flag = f"--target_{kind}"
        if isinstance(level, dict) and not multi_label:
            raise InputError(
                f"{flag} takes a level for each class only on multi-label data. Give one number, "
                "and name the classes with --positive."
            )
        levels: dict[tuple[int, ...], float]
        if isinstance(level, dict):
            levels = {(number(name, flag),): own for name, own in level.items()}
        elif level and multi_label:
            levels = {(at,): level for at in positives or range(len(class_names))}
        elif level and not 0 < len(positives) < len(class_names):
            raise InputError(
                f"{flag} needs --positive with some, but not all, of {some(class_names, 10)}."
            )
        else:
            levels = {positives: level} if level else {}
        targets += [RateTarget(kind, own, at, config.confidence) for at, own in levels.items()]
    if len({target.classes for target in targets}) < len(targets):
        raise InputError("A class has one threshold. Drop --target_recall or --target_precision.")
    if positives and not targets:
        raise InputError("--positive needs --target_recall or --target_precision.")
    return tuple(targets)


def trade_off(probabilities: np.ndarray, truth: np.ndarray, classes: Sequence[int]) -> TradeOff:
    """Count what each threshold on the classes' summed probability flags. Arrays are [N, C]."""
    scores = probabilities[:, list(classes)].sum(axis=1, dtype=np.float32).astype(float)
    positive = (truth[:, list(classes)] > 0.5).any(axis=1)
    negated, ranks = np.unique(-scores, return_inverse=True)
    hits, false_alarms = (np.bincount(ranks, own).cumsum() for own in (positive, ~positive))
    # Midway to the next score, so that rounding moves no image across.
    thresholds = -(negated + np.append(negated[1:], 0)) / 2
    return TradeOff(thresholds, hits.astype(int), false_alarms.astype(int))


def choose_point(
    probabilities: np.ndarray, truth: np.ndarray, target: RateTarget
) -> OperatingPoint:
    """Find the cheapest threshold whose Clopper-Pearson lower bound reaches the target's level.

    If none does, it is the one that comes nearest. The answers must be held-out ones.
    """
    thresholds, hits, false_alarms = trade_off(probabilities, truth, target.classes)
    positives, negatives = int(hits[-1]), int(false_alarms[-1])
    if not positives or not np.isfinite(thresholds).all():
        return OperatingPoint(0.5, positives, negatives, 0, 0, False)
    wrong = positives - hits if target.kind == "recall" else false_alarms
    bounds = np.nan_to_num(special.betaincinv(hits, wrong + 1, 1 - target.confidence))
    enough = np.flatnonzero(bounds >= min(target.level, bounds.max()))
    costs = (false_alarms[enough], -hits[enough])
    at = enough[np.lexsort(costs[::-1] if target.kind == "recall" else costs)[0]]
    counts = positives, negatives, int(hits[at]), int(false_alarms[at])
    return OperatingPoint(float(thresholds[at]), *counts, bool(bounds[at] >= target.level))


def target_in_words(info: TargetInfo) -> str:
    """Say how a target's threshold did on held-out images, and what is lacking for a promise."""
    hits, alarms = info["hits"], info["false_alarms"]
    positives = counted(info["positives"], "held-out positive")
    words = (
        f"{info['kind']} {info['level']:g} of {some(info['classes'])}: a threshold of "
        f"{info['threshold']:.3g} catches {hits:,} of {positives}, "
        f"with {counted(alarms, 'false alarm')} in {counted(info['negatives'], 'negative')}."
    )
    if info["promised"]:
        return words
    if info["positives"] < info["fewest_images"]:
        return (
            f"{words} That is too few to promise the target with a confidence of "
            f"{info['confidence']:g}, which takes at least {info['fewest_images']:,} positives."
        )
    return f"{words} No threshold promises the target. Lower it, or add and correct images."
