"""The best export's answers on the held-out images, which a run keeps for its report."""

import zipfile
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from estimator_cls import atomic
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.sampling import targets_of
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.metrics.scores import Scores
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import Manifest, ModelInfo

__all__ = ["SplitAnswers", "read_split_answers", "write_split_answers"]

_FORMAT_VERSION = 1


class SplitAnswers(NamedTuple):
    """Some examples of one split, and a row of `scores` for each."""

    examples: Sequence[Example]
    scores: Scores

    @classmethod
    def of(cls, examples: Sequence[Example], probabilities: np.ndarray, info: ModelInfo) -> Self:
        """Score the probabilities of the model that `info` describes against the labels."""
        targets, rule = targets_of(examples, probabilities.shape[1]), DecisionRule.stored_in(info)
        return cls(examples, Scores(probabilities, targets, rule, info.get("ap_method", "exact")))


def write_split_answers(run: RunFolder, step: int, splits: Mapping[str, SplitAnswers]) -> None:
    """Store the answers of the export of `step`."""
    arrays: dict[str, Any] = {"format_version": _FORMAT_VERSION, "step": step}
    for split, (examples, scores) in splits.items():
        arrays[f"{split}_digests"] = np.array([example.digest for example in examples], "S")
        arrays[f"{split}_probabilities"] = scores.probabilities.astype(np.float32)
    with atomic.replacing(run.answers_file, durable=False) as temporary:
        np.savez(temporary, **arrays)


def read_split_answers(
    run: RunFolder, manifest: Manifest, index: DataIndex
) -> dict[str, SplitAnswers]:
    """Read, by split, an export's stored answers for the images that `index` still has.

    They go by content, so renamed and relabelled images count. A damaged file holds none.
    """
    try:
        with np.load(run.answers_file) as file:
            arrays = dict(file)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return {}
    if arrays.get("format_version") != _FORMAT_VERSION or arrays.get("step") != manifest.step:
        return {}
    found = {}
    for split, examples in index.splits.items():
        digests = arrays.get(f"{split}_digests", ())
        rows = {digest.decode(): row for row, digest in enumerate(digests)}
        if known := [example for example in examples if example.digest in rows]:
            probabilities = arrays[f"{split}_probabilities"][[rows[e.digest] for e in known]]
            found[split] = SplitAnswers.of(known, probabilities, manifest.info)
    return found
