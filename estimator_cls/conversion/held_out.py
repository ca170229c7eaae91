"""Fair validation answers for an export that has learnt from its validation images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from estimator_cls.data.data_record import recorded_order
from estimator_cls.data.image_records import content_hash, seen_by
from estimator_cls.data.index import Example
from estimator_cls.data.sampling import spread, targets_of
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.models.decisions import read_validation_answers
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import StoredModel

__all__ = ["held_out_probabilities", "with_held_out_answers"]


def held_out_probabilities(
    export: Path, run: RunFolder | None, val: Sequence[Example]
) -> dict[str, np.ndarray]:
    """Read each validation image's probabilities under the fit that left it out, by its digest.

    An export is sure of the images that it has learnt from, so its own answers would hide any
    damage. The result is empty if it has not learnt from `val`, or if its checkpoint is gone. Of
    very many images, a checkpoint keeps an even sample.
    """
    manifest = read_manifest(export)
    if not (manifest.info.get("learnt_validation") and run):
        return {}
    if manifest.step not in run.checkpoints.steps():
        return {}
    logits, targets, _ = read_validation_answers(run.checkpoints.prefix(manifest.step))
    val = recorded_order(run.examples_file, "val", val)
    sample = [val[at] for at in spread(len(val), len(logits))]
    same_classes = all(label < logits.shape[1] for image in sample for label in image.labels)
    if not same_classes or not np.array_equal(targets, targets_of(sample, logits.shape[1])):
        return {}
    # The rows are matched by position, and other images may have the same labels in that order.
    seen = seen_by(StoredModel("saved_model", export, run), sample)
    if seen and not set(map(content_hash, sample)) <= seen.trained | seen.validated:
        return {}
    probabilities = DecisionRule.stored_in(manifest.info).probabilities(logits)
    return {example.digest: row for example, row in zip(sample, probabilities, strict=True)}


def with_held_out_answers(
    val: Sequence[Example], held_out: dict[str, np.ndarray]
) -> Sequence[Example]:
    """Keep the images that `held_out_probabilities` answers for, or all if it is empty."""
    return [example for example in val if example.digest in held_out] if held_out else val
