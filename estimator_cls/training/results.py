"""What a finished run achieved, read from its exports."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from estimator_cls.data.index import DataIndex, Example
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.metrics.registry import score
from estimator_cls.metrics.scores import Scores
from estimator_cls.models.decisions import read_validation_logits
from estimator_cls.models.spec import ModelSpec
from estimator_cls.predictors.exported import SavedModelPredictor
from estimator_cls.predictors.labelled import score_examples
from estimator_cls.runs.folder import Calibration, ExportEntry, RunFolder, Summary
from estimator_cls.runs.manifest import Manifest, read_manifest
from estimator_cls.runs.model_paths import find_export
from estimator_cls.serving.verification import Verifier
from estimator_cls.support.urls import public_path
from estimator_cls.training.assessing import assess_exports
from estimator_cls.training.stored_answers import SplitAnswers, write_split_answers

__all__ = ["collect_results", "score_splits"]

_PIXELS_PER_BATCH = 8 * 224 * 224
_SOLVED_STEP = 1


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
    place = public_path(export.absolute())
    return {"step": manifest.step, "metrics": manifest.metrics, "export": str(place)}


def _per_class(scores: Scores, names: Sequence[str]) -> dict[str, dict[str, float | None]]:
    keys = ("examples", "precision", "recall", "f1")
    columns = (scores.targets.sum(axis=0).tolist(), *scores.precision_recall_f1.tolist())
    return {
        name: {key: None if math.isnan(v) else v for key, v in zip(keys, values, strict=True)}
        for name, *values in zip(names, *columns, strict=True)
    }


def _kept_answers(
    run: RunFolder, manifest: Manifest, val: Sequence[Example], held_out: np.ndarray | None
) -> SplitAnswers | None:
    """Give the validation answers of the export's step, unless the export must score them again.

    A checkpoint keeps only a sample of very many. That has to do for a model that has learnt from
    the images, if their `held_out` logits are not at hand either.
    """
    learnt, positions = manifest.info.get("learnt_validation"), np.arange(len(val))
    if held_out is not None and manifest.step == _SOLVED_STEP:
        logits = held_out
    elif manifest.step in run.checkpoints.steps():
        positions, logits = read_validation_logits(run.checkpoints.prefix(manifest.step))
    else:
        return None
    if (
        not len(positions)
        or positions[-1] >= len(val)
        or (len(positions) < len(val) and not learnt)
    ):
        return None
    probabilities = DecisionRule.stored_in(manifest.info).probabilities(logits)
    return SplitAnswers.of([val[at] for at in positions.tolist()], probabilities, manifest.info)


def collect_results(
    run: RunFolder,
    model: ModelSpec,
    index: DataIndex,
    verifier: Verifier,
    held_out: np.ndarray | None,
    scores_test: bool = True,
) -> Summary:
    """Gather the exports' figures. The chief stores the answers, and completes the manifests.

    `held_out` has the validation images' logits, if the head was solved on those too.
    """
    best, final, val = find_export(run.path), run.newest_export("final"), index.splits["val"]
    manifest, is_chief = read_manifest(best), current_group().is_chief
    kept = _kept_answers(run, manifest, val, held_out)
    unscored = {
        "val": [] if kept else val,
        "test": index.splits.get("test", ()) if is_chief and scores_test else (),
    }
    answers = {"val": kept} if kept else {}
    answers |= score_splits(best, {name: own for name, own in unscored.items() if own}, verifier)
    if is_chief:
        write_split_answers(run, manifest, answers)
        manifest = assess_exports(run, model)
    errors = {split: own.scores.calibration_errors() for split, own in answers.items()}
    results = Summary(
        status="finished",
        best=_entry(best),
        final=_entry(final) if final else None,
        test=score(answers["test"].scores) if "test" in answers else None,
        per_class={
            split: _per_class(own.scores, index.class_names) for split, own in answers.items()
        },
        findings=[dataclasses.asdict(finding) for finding in manifest.findings],
        warnings=[str(finding) for finding in manifest.findings],
        calibration=cast(Calibration, {"temperature": manifest.info["temperature"], **errors}),
    )
    if "test" in answers and index.multi_label:
        precisions = answers["test"].scores.average_precisions.tolist()
        by_class = zip(index.class_names, precisions, strict=True)
        results["test_ap"] = {name: ap for name, ap in by_class if not math.isnan(ap)}
    return results
