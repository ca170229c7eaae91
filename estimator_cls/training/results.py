"""What a finished run achieved, read from its exports."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.sampling import spread
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.exporters.verification import Verifier
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.metrics.registry import score
from estimator_cls.metrics.scores import Scores
from estimator_cls.models.decisions import read_validation_logits
from estimator_cls.predictors.exported import SavedModelPredictor
from estimator_cls.predictors.labelled import score_examples
from estimator_cls.runs.folder import Calibration, ExportEntry, RunFolder, Summary
from estimator_cls.runs.manifest import Manifest, read_manifest
from estimator_cls.runs.model_paths import find_export
from estimator_cls.training.cautions import cautions
from estimator_cls.training.stored_answers import SplitAnswers, write_split_answers

__all__ = ["collect_results", "score_splits"]

_PIXELS_PER_BATCH = 8 * 224 * 224
# The most validation images that a run's end scores again, as it must on a cluster.
_RESCORED = 1000


def score_splits(
    export: Path, splits: Mapping[str, Sequence[Example]], verifier: Verifier | None = None
) -> dict[str, SplitAnswers]:
    """Score an export from the files' own bytes, in graph mode: what the server will answer.

    A `verifier` lends its session, in which the graph is compiled already.
    """
    if not splits:
        return {}
    with (
        contextlib.nullcontext(SavedModelPredictor(verifier.loaded(export), read_manifest(export)))
        if verifier
        else SavedModelPredictor.open(export)
    ) as predictor:
        size = min(max(_PIXELS_PER_BATCH // math.prod(predictor.info["image_size"]), 1), 256)
        return {
            name: SplitAnswers(
                own, score_examples(predictor, own, f"Scoring the {name} split", size)
            )
            for name, own in splits.items()
        }


def _entry(export: Path) -> ExportEntry:
    manifest = read_manifest(export)
    return {"step": manifest.step, "metrics": manifest.metrics, "export": str(export.absolute())}


def _per_class(scores: Scores, names: Sequence[str]) -> dict[str, dict[str, float | None]]:
    keys = ("examples", "precision", "recall", "f1")
    columns = (scores.targets.sum(axis=0).tolist(), *scores.precision_recall_f1.tolist())
    return {
        name: {key: None if math.isnan(v) else v for key, v in zip(keys, values, strict=True)}
        for name, *values in zip(names, *columns, strict=True)
    }


def _kept_answers(
    run: RunFolder, manifest: Manifest, val: Sequence[Example]
) -> SplitAnswers | None:
    """Read the validation answers from the export's checkpoint, if it has kept them."""
    if manifest.step not in run.checkpoints.steps():
        return None
    positions, logits = read_validation_logits(run.checkpoints.prefix(manifest.step))
    if not len(positions) or positions[-1] >= len(val):
        return None
    probabilities = DecisionRule.stored_in(manifest.info).probabilities(logits)
    return SplitAnswers.of([val[at] for at in positions], probabilities, manifest.info)


def collect_results(
    run: RunFolder, index: DataIndex, verifier: Verifier, scores_test: bool = True
) -> Summary:
    """Gather the best and final exports' figures. The chief stores the answers for the report."""
    best, final, val = find_export(run.path), run.newest_export("final"), index.splits["val"]
    manifest, is_chief = read_manifest(best), current_group().is_chief
    kept = _kept_answers(run, manifest, val)
    unscored = {
        "val": [] if kept else [val[at] for at in spread(len(val), _RESCORED)],
        "test": index.splits.get("test", ()) if is_chief and scores_test else (),
    }
    answers = {"val": kept} if kept else {}
    answers |= score_splits(best, {name: own for name, own in unscored.items() if own}, verifier)
    errors = {split: own.scores.calibration_errors() for split, own in answers.items()}
    results = Summary(
        status="finished",
        best=_entry(best),
        final=_entry(final) if final else None,
        test=score(answers["test"].scores) if "test" in answers else None,
        per_class={
            split: _per_class(own.scores, index.class_names) for split, own in answers.items()
        },
        warnings=list(cautions(index, answers, manifest.info)),
        calibration=cast(Calibration, {"temperature": manifest.info["temperature"], **errors}),
    )
    if "test" in answers and index.multi_label:
        precisions = answers["test"].scores.average_precisions.tolist()
        by_class = zip(index.class_names, precisions, strict=True)
        results["test_ap"] = {name: ap for name, ap in by_class if not math.isnan(ap)}
    if is_chief:
        write_split_answers(run, manifest.step, answers)
    return results
