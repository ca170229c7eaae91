"""Keeps several shots of one object on one side of the split, or warns that they are on both."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from estimator_cls.data.image_records import read_sides
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.layout import some
from estimator_cls.data.sampling import spread
from estimator_cls.data.splits import hold_out
from estimator_cls.errors import InputError, counted
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.metrics.neighbours import MOST_IMAGES, label_kinds, near_pairs
from estimator_cls.models.classifier import Classifier
from estimator_cls.models.features.extractor import Pass
from estimator_cls.training.data_source import previous_run
from estimator_cls.training.input_fns import InputFns
from estimator_cls.training.measuring import Measured
from estimator_cls.training.plan import Plan

__all__ = ["with_shots_together"]

_log = logging.getLogger(__name__)
# Each test image costs a pass that training does not need, so a sample stands for them.
_TEST_IMAGES = 48
# For more images, the widest features cost more than tracing a graph for the chosen ones.
_WIDE_ROWS = 1000


def _embeddings(
    plan: Plan, index: DataIndex, tested: Sequence[Example], measured: Measured
) -> np.ndarray:
    classifier, inputs = Classifier(plan.model, blocks=measured.blocks), InputFns(plan, index)
    precision, val = plan.stages[-1].precision, index.splits["val"]
    if inputs.validation_precision == precision and len(val) <= _WIDE_ROWS:
        measured.extract(val, "Validation features")
    if tested:
        measured.extract(tested, "Test sample")
    counts = {split: len(index.splits[split]) for split in ("train", "val")}
    parts = [inputs.embeddings(classifier, split, np.arange(n)) for split, n in counts.items()]
    if tested:
        wanted = Pass(classifier.full_depth, 0, precision)
        rows = inputs.extractor(classifier).rows(tested, wanted, "Test sample")
        parts.append(classifier.head.embedding(rows[np.arange(len(tested))]))
    return np.concatenate(parts)


def _regrouped(plan: Plan, index: DataIndex, links: np.ndarray) -> DataIndex:
    config, pool = plan.config, [*index.splits["train"], *index.splits["val"]]
    sides = read_sides(previous, pool) if (previous := previous_run(config)) else None
    try:
        train, val = hold_out(pool, config.data.val_fraction, config.train.seed, sides, links)
    except InputError:  # Each class is one object.
        return index
    if not (moved := len({e.id for e in index.splits["val"]} - {e.id for e in val})):
        return index
    _log.info(
        "Keeping shots of one object together moves %s to training. The validation split now "
        "has %d.",
        counted(moved, "validation image"),
        len(val),
    )
    return dataclasses.replace(index, splits={**index.splits, "train": train, "val": val})


def with_shots_together(plan: Plan, index: DataIndex, measured: Measured) -> DataIndex:
    """Draw our validation split again if it parts near shots, and warn of any that stay apart.

    It returns `index` itself if nothing changes.
    """
    pool, test = [*index.splits["train"], *index.splits["val"]], index.splits.get("test", ())
    if len(pool) > MOST_IMAGES:
        return index
    tested = [test[at] for at in spread(len(test), _TEST_IMAGES)]
    examples = [*pool, *tested]
    kinds = label_kinds(example.labels for example in examples)
    found = near_pairs(_embeddings(plan, index, tested, measured), kinds).tolist()
    # Unlike CPUs may round their way to different pairs.
    pairs = np.array(current_group().from_chief(found), int).reshape(-1, 2)
    if index.val_drawn:
        index = _regrouped(plan, index, pairs[pairs[:, 1] < len(pool)])

    trained = {example.digest for example in index.splits["train"]}
    # Identical files were warned of when the data was loaded.
    leaked = {
        examples[other].digest
        for one, other in (*pairs, *pairs[:, ::-1])
        if examples[one].digest in trained and examples[other].digest not in trained
    }
    sample = "sampled test" if len(tested) < len(test) else "test"
    for word, own in (("validation", index.splits["val"]), (sample, tested)):
        if ids := [example.id for example in own if example.digest in leaked]:
            _log.warning(
                "%d of %d %s images are unusually like a training image: %s. If they show the same "
                "object or batch, the score is flattered. `estimator-cls audit` shows them.",
                len(ids),
                len(own),
                word,
                some(ids, 3),
            )
    return index
