"""The best export's answers on the held-out images, which a run keeps for its report."""

import zipfile
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from estimator_cls.data.images.appearance import appearances_of
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.sampling import spread, targets_of
from estimator_cls.data.splits import object_numbers
from estimator_cls.metrics import drift
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.metrics.scores import Scores
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import Manifest, ModelInfo, UsualImages
from estimator_cls.support import atomic

__all__ = [
    "SplitAnswers",
    "known_probabilities",
    "read_scores",
    "read_split_answers",
    "read_usual_images",
    "write_split_answers",
]

_FORMAT_VERSION = 2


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
        peaks: np.ndarray | None = None,
    ) -> Self:
        """Score the probabilities of the model that `info` describes against the labels."""
        targets, objects = targets_of(examples, probabilities.shape[1]), object_numbers(examples)
        scores = _scores(info, probabilities, targets, objects, novelty)
        scores.peaks = peaks
        return cls(examples, scores)


def _scores(
    info: ModelInfo,
    probabilities: np.ndarray,
    targets: np.ndarray,
    objects: np.ndarray,
    novelty: np.ndarray | None,
) -> Scores:
    rule, ap_method = DecisionRule.stored_in(info), info.get("ap_method", "exact")
    return Scores(probabilities, targets, rule, ap_method, novelty=novelty, objects=objects)


def _judged_split(splits: Collection[str]) -> str:
    """Name the split that stands for the usual images."""
    return "test" if "test" in splits else "val"


def write_split_answers(
    run: RunFolder, manifest: Manifest, splits: Mapping[str, SplitAnswers]
) -> None:
    """Store the answers of the export that has this manifest, and how its images look."""
    arrays: dict[str, Any] = {"format_version": _FORMAT_VERSION, "step": manifest.step}
    arrays["unknown_rate"] = manifest.info.get("unknown_rate", 0)
    for split, (examples, scores) in splits.items():
        arrays[f"{split}_digests"] = np.array([example.digest for example in examples], "S")
        arrays[f"{split}_probabilities"] = scores.probabilities.astype(np.float32)
        arrays[f"{split}_targets"], arrays[f"{split}_objects"] = scores.targets, scores.objects
        if scores.novelty is not None:
            arrays[f"{split}_novelty"] = scores.novelty
        if scores.peaks is not None:
            arrays[f"{split}_peaks"] = scores.peaks
    examples, scores = splits[_judged_split(splits)]
    firsts = np.unique(scores.objects, return_index=True)[1]
    measured = [examples[at] for at in firsts[spread(len(firsts), drift.MEASURED_IMAGES)]]
    arrays["looks"], layouts = appearances_of(measured, manifest.info["image_size"])
    arrays["scene_distance"] = drift.scene_distance(layouts)
    with atomic.replacing(run.answers_file, durable=False) as temporary:
        np.savez(temporary, **arrays)


def _arrays(run: RunFolder, step: int) -> dict[str, np.ndarray]:
    """Read the stored arrays, if they are of that step. A damaged file holds none."""
    try:
        with np.load(run.answers_file) as file:
            arrays = dict(file)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return {}
    is_known = arrays.get("format_version") in (1, _FORMAT_VERSION)
    return arrays if is_known and arrays.get("step") == step else {}


def read_scores(run: RunFolder, manifest: Manifest) -> dict[str, tuple[list[str], Scores]]:
    """Read each split's digests and scores, under the thresholds of an export of the same step.

    This needs no data. A file of format 1 has no labels, and so gives nothing.
    """
    arrays, info, found = _arrays(run, manifest.step), manifest.info, {}
    same_novelty = arrays.get("unknown_rate") == info.get("unknown_rate")
    for split in ("val", "test"):
        if f"{split}_targets" in arrays:
            columns = (
                arrays[f"{split}_{name}"] for name in ("probabilities", "targets", "objects")
            )
            probabilities, targets, objects = columns
            novelty = arrays.get(f"{split}_novelty") if same_novelty else None
            digests = [digest.decode() for digest in arrays[f"{split}_digests"]]
            found[split] = digests, _scores(info, probabilities, targets, objects, novelty)
    return found


def read_usual_images(run: RunFolder, manifest: Manifest) -> UsualImages | None:
    """Sum up the stored answers and looks, for an export of the same step."""
    arrays, stored = _arrays(run, manifest.step), read_scores(run, manifest)
    if "looks" not in arrays:
        return None
    split, distance = _judged_split(stored), float(arrays["scene_distance"])
    rate = manifest.info.get("unknown_rate")
    return drift.usual_images(split, stored[split][1], arrays["looks"], distance, rate)


def known_probabilities(run: RunFolder, step: int) -> dict[str, np.ndarray]:
    """Read what the export of `step` gave the test images, by their digests."""
    arrays = _arrays(run, step)
    digests, rows = (arrays.get(f"test_{name}", ()) for name in ("digests", "probabilities"))
    return {digest.decode(): row for digest, row in zip(digests, rows, strict=True)}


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
            keys = f"{split}_novelty", f"{split}_peaks"
            novelty, peaks = (arrays[key][chosen] if key in arrays else None for key in keys)
            found[split] = SplitAnswers.of(known, probabilities, manifest.info, novelty, peaks)
    return found
