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

__all__ = ["SplitAnswers", "known_probabilities", "read_split_answers", "write_split_answers"]

_FORMAT_VERSION = 1


class SplitAnswers(NamedTuple):
    """Some examples of one split, and a row of `scores` for each."""

    examples: Sequence[Example]
    scores: Scores

    @classmethod
    def of(
        cls,
        examples: Sequence[Example],
        probabilities: np.ndarray,
        info: ModelInfo,
        novelty: np.ndarray | None = None,
    ) -> Self:
        """Score the probabilities of the model that `info` describes against the labels."""
        targets, rule = targets_of(examples, probabilities.shape[1]), DecisionRule.stored_in(info)
        ap_method = info.get("ap_method", "exact")
        return cls(examples, Scores(probabilities, targets, rule, ap_method, novelty=novelty))


def write_split_answers(run: RunFolder, step: int, splits: Mapping[str, SplitAnswers]) -> None:
    """Store the answers of the export of `step`."""
    arrays: dict[str, Any] = {"format_version": _FORMAT_VERSION, "step": step}
    for split, (examples, scores) in splits.items():
        arrays[f"{split}_digests"] = np.array([example.digest for example in examples], "S")
        arrays[f"{split}_probabilities"] = scores.probabilities.astype(np.float32)
        if scores.novelty is not None:
            arrays[f"{split}_novelty"] = scores.novelty
    with atomic.replacing(run.answers_file, durable=False) as temporary:
        np.savez(temporary, **arrays)


def _arrays(run: RunFolder, step: int) -> dict[str, np.ndarray]:
    """Read the stored arrays, if they are of that step. A damaged file holds none."""
    try:
        with np.load(run.answers_file) as file:
            arrays = dict(file)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return {}
    is_ours = arrays.get("format_version") == _FORMAT_VERSION and arrays.get("step") == step
    return arrays if is_ours else {}


def known_probabilities(run: RunFolder, step: int) -> dict[str, np.ndarray]:
    """Read what the export of `step` gave the test images, by their digests."""
    arrays = _arrays(run, step)
    pairs = zip(arrays.get("test_digests", ()), arrays.get("test_probabilities", ()), strict=True)
    return {digest.decode(): row for digest, row in pairs}


def read_split_answers(
    run: RunFolder, manifest: Manifest, index: DataIndex
) -> dict[str, SplitAnswers]:
    """Read, by split, an export's stored answers for the images that `index` still has.

    They go by content, so renamed and relabelled images count.
    """
    arrays, found = _arrays(run, manifest.step), {}
    for split, examples in index.splits.items():
        digests = arrays.get(f"{split}_digests", ())
        rows = {digest.decode(): row for row, digest in enumerate(digests)}
        if known := [example for example in examples if example.digest in rows]:
            chosen = [rows[example.digest] for example in known]
            probabilities = arrays[f"{split}_probabilities"][chosen]
            novelty = arrays[key][chosen] if (key := f"{split}_novelty") in arrays else None
            found[split] = SplitAnswers.of(known, probabilities, manifest.info, novelty)
    return found
