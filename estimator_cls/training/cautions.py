"""What a user must be told before serving a run's model."""

import math
from collections.abc import Iterator, Mapping, Sequence

from estimator_cls.data.index import DataIndex
from estimator_cls.data.layout import some
from estimator_cls.metrics.operating_points import target_in_words
from estimator_cls.metrics.registry import decision_metrics, measure
from estimator_cls.metrics.scores import Scores
from estimator_cls.runs.manifest import ModelInfo
from estimator_cls.training.stored_answers import SplitAnswers

__all__ = ["DO_NOT_SERVE", "cautions"]

DO_NOT_SERVE = "Do not serve it"
_SPLIT_NAMES = {"test": "test", "val": "validation"}


def _no_better_than_chance(scores: Scores, class_names: Sequence[str]) -> str:
    """Say what blind rule comes within one standard error of the model, if any does."""
    shares, rates = scores.targets.mean(axis=0), decision_metrics(scores)
    if scores.rule.multi_label:
        name, chance, rule = "mAP", shares[shares > 0].mean() if shares.any() else 1, "guessing"
        value = measure(scores, ["map"])["map"]
    elif {"positive_recall", "false_alarm_rate"} <= rates.keys():
        name, value, chance = "recall", rates["positive_recall"], rates["false_alarm_rate"]
        rule = "raising as many alarms at random"
    else:
        name, value, chance = "accuracy", scores.right.mean(), shares.max()
        rule = f"always answering the commonest class, {class_names[shares.argmax()]!r}"
    if chance == 1 == value or not value <= chance + math.sqrt(
        chance * (1 - chance) / len(scores.right)
    ):
        return ""
    return f"no better than {rule}: its {name} is {value:.1%}, against {chance:.1%}"


def cautions(
    index: DataIndex, answers: Mapping[str, SplitAnswers], info: ModelInfo
) -> Iterator[str]:
    """Yield a sentence or two for each reason to doubt the model or its figures."""
    split = next(name for name in _SPLIT_NAMES if name in answers)
    if words := _no_better_than_chance(answers[split].scores, index.class_names):
        yield (
            f"On the {_SPLIT_NAMES[split]} images the model is {words}. {DO_NOT_SERVE}: look for "
            "wrong labels with `estimator-cls audit`, add images, or train for longer."
        )
    for split, word in _SPLIT_NAMES.items():
        present = {name for example in index.splits.get(split, ()) for name in example.label_names}
        if split in index.splits and (absent := sorted(set(index.class_names) - present)):
            yield f"No {word} image is of {some(absent)}, so its figures leave that out."
    for target in info.get("rate_targets", ()):
        if not target["promised"]:
            yield f"The target {target_in_words(target)}"
