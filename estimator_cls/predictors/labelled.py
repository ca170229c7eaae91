"""A classifier's answers on labelled examples, beside the right ones."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from estimator_cls.data.images.spec import MOST_REQUEST_IMAGES
from estimator_cls.data.index import DataIndex, Example, split_named
from estimator_cls.data.layout import some
from estimator_cls.data.mask_files import peak_hits
from estimator_cls.data.sources import read_decodable
from estimator_cls.data.splits import object_numbers
from estimator_cls.errors import InputError, RunError, did_you_mean
from estimator_cls.metrics.registry import PEAK_ON_MASK
from estimator_cls.metrics.scores import Scores
from estimator_cls.predictors.interface import Answers, Predictor
from estimator_cls.predictors.status import invalid, is_rejection
from estimator_cls.runs.manifest import ModelInfo
from estimator_cls.support.batches import run_isolating_failures, two_at_a_time
from estimator_cls.support.meter import metered
from estimator_cls.support.urls import Location
from estimator_cls.tasks import Task

__all__ = ["mask_metrics", "score_examples", "scored_split", "targets_by_name", "warn_if_learnt"]

_log = logging.getLogger(__name__)


def scored_split(index: DataIndex, asked: str | None) -> str:
    """Name the split to score: the one asked for, else test, else val, else all with a warning."""
    index.select(asked)  # Refuses a split that is not there.
    if asked:
        return split_named(asked) or "all"
    held_out = [name for name in ("test", "val") if name in index.splits]
    if not held_out:
        _log.warning(
            "%s has no validation or test split, so all of it is scored. If the model was trained "
            "on these images, the scores flatter it.",
            index.name,
        )
    return held_out[0] if held_out else "all"


def warn_if_learnt(predictor: Predictor, split: str) -> None:
    """Warn if a split's scores may come from validation images that the model was fitted on."""
    if predictor.info.get("learnt_validation") and split in ("val", "all"):
        _log.warning(
            "This model has learnt from its run's validation images, so scores on those flatter "
            "it. Score the test split; the run's summary.json has held-out validation figures."
        )


def targets_by_name(
    examples: Sequence[Example], class_names: Sequence[str], task: Task
) -> np.ndarray:
    """Make 0/1 targets in the model's class order, which need not be the data's."""
    columns = {name: column for column, name in enumerate(class_names)}
    present = {name for example in examples for name in example.label_names}
    if unknown := sorted(present - set(columns)):
        raise InputError(
            f"The data has classes that the model lacks: {some(unknown)}."
            f"{did_you_mean(unknown[0], columns)} The model's are {some(class_names, 10)}. "
            "Rename or remove them; data.class_names names labels that are numbers."
        )
    if not present:
        raise InputError("The data has no labelled images in that split. Choose another --split.")
    targets = np.zeros((len(examples), len(class_names)), bool)
    for row, example in enumerate(examples):
        if not task.multi_label and len(example.label_names) != 1:
            raise InputError(
                f"{example.id} has {len(example.label_names)} labels, and the model predicts one "
                "per image. Give data with one label each."
            )
        targets[row, [columns[name] for name in example.label_names]] = True
    return targets


def mask_metrics(
    index: DataIndex,
    examples: Sequence[Example],
    scores: Scores,
    info: ModelInfo,
    masks: Location | None,
) -> dict[str, float]:
    """Measure how often a model's peak lies within a patch of the mask, if there are both."""
    if scores.peaks is None:
        return {}
    height, width = info["image_size"]
    patch = info["patch_size"] / width, info["patch_size"] / height
    hits = peak_hits(index, examples, scores.peaks, patch, masks)
    if hits:
        _log.info("The peak is within a patch of the mask in %d of %d.", sum(hits), len(hits))
    elif masks:
        _log.warning("No mask in %s is named after one of the scored photos.", masks)
    return {PEAK_ON_MASK: float(np.mean(hits))} if hits else {}


def score_examples(
    predictor: Predictor,
    examples: Sequence[Example],
    title: str,
    batch_size: int = 32,
    *,
    known: Mapping[str, np.ndarray] | None = None,
) -> Scores:
    """Run a model on every example, with progress shown under `title`. It must answer them all.

    Examples whose probabilities are `known` by their digest are not run. There is then no novelty
    and no peak.
    """
    targets = targets_by_name(examples, predictor.class_names, predictor.rule.task)

    def run(batch: Sequence[Example]) -> Answers:
        return predictor.run([read_decodable(example, predictor.conversion) for example in batch])

    def answer(batch: Sequence[Example]) -> Iterator[Answers]:
        for part, outcome in run_isolating_failures(run, batch, is_rejection):
            if isinstance(outcome, Exception):
                raise invalid(f"The model rejects {part[0].id}: {outcome}")
            yield outcome

    known, batch_size = known or {}, min(batch_size, MOST_REQUEST_IMAGES)
    new = [example for example in examples if example.digest not in known]
    batches = (new[at : at + batch_size] for at in range(0, len(new), batch_size))
    each = two_at_a_time if predictor.gains_from_threads else map
    answered = each(lambda batch: list(answer(batch)), metered(batches, len(new), title))
    parts = [part for batch in answered for part in batch]
    rows = (row for part in parts for row in part["probabilities"])
    probabilities = np.array(
        [known[e.digest] if e.digest in known else next(rows) for e in examples]
    )
    has_novelty = predictor.has_novelty and len(new) == len(examples)
    novelty = np.concatenate([part["novelty"] for part in parts]) if has_novelty else None
    has_peaks = predictor.has_peak and len(new) == len(examples)
    peaks = np.concatenate([part["peak"] for part in parts]) if has_peaks else None
    if broken := np.flatnonzero(~np.isfinite(probabilities).all(axis=1)).tolist():
        raise RunError(
            f"The model gives NaN or infinity for {some(examples[row].id for row in broken)}. "
            "Use an earlier checkpoint, or train with a lower learning rate."
        )
    ap_method = predictor.info.get("ap_method", "exact")
    objects = object_numbers(examples)
    return Scores(
        probabilities,
        targets,
        predictor.rule,
        ap_method,
        novelty=novelty,
        peaks=peaks,
        objects=objects,
    )
