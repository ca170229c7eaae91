"""Gathers all that a run knows about one of its models, for that model's manifest."""

from collections.abc import Sequence

from estimator_cls.data.data_record import read_data_record, recorded_fingerprint
from estimator_cls.errors import InputError
from estimator_cls.metrics.assessment import figures_of, score_findings
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.metrics.scores import Scores
from estimator_cls.models.decisions import read_validation_answers
from estimator_cls.models.spec import ModelSpec
from estimator_cls.runs.edge_files import (
    Description,
    format_of_file,
    read_description,
    with_description,
)
from estimator_cls.runs.findings import Finding, merged
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import (
    Figures,
    Manifest,
    Origin,
    read_manifest,
)
from estimator_cls.runs.model_paths import edge_file_in, find_export
from estimator_cls.runs.provenance import record_manifest, shareable_recipe
from estimator_cls.support import atomic
from estimator_cls.support.urls import public_path
from estimator_cls.training.held_out import read_record
from estimator_cls.training.stored_answers import read_scores, read_usual_images

__all__ = ["assess_exports", "assessed"]


def assessed(
    run: RunFolder, model: ModelSpec, checkpoint: str | None, manifest: Manifest
) -> Manifest:
    """Complete the manifest of a `checkpoint`'s export with its origin and what is known of it.

    Its findings, figures and usual images come from the answers that the run stored at its end, if
    it is of that step, and else from the checkpoint's own validation answers.
    """
    record, names, info = read_record(run), model.class_names, manifest.info
    stored, figures = read_scores(run, manifest), None
    answers = {split: scores for split, (_, scores) in stored.items()}
    if stored:
        split = "test" if "test" in stored else "val"
        figures = figures_of(split, *stored[split], names)
    elif manifest.metrics:
        if record and record.validation:
            figures = Figures(sample=record.validation, metrics=manifest.metrics)
        if checkpoint and model.keeps_answers:
            logits, targets, objects = read_validation_answers(checkpoint)
            rule = DecisionRule.stored_in(info)
            answers["val"] = Scores(rule.probabilities(logits), targets, rule, objects=objects)
    evaluations = len({row["step"] for row in run.read_history() if row["split"] == "val"})
    findings = score_findings(answers, names, info, max(evaluations, 1))
    findings += record.findings if record else ()
    findings = merged(findings, _findings_of_best_step(run, manifest))
    additions = {"usual": read_usual_images(run, manifest), "origin": _origin(run, names)}
    return manifest.assessed(findings, figures).model_copy(update=additions)


def _origin(run: RunFolder, class_names: Sequence[str]) -> Origin | None:
    if not run.config_file.exists():  # A fold of a cross-validation saves none.
        return None
    data = read_data_record(run.examples_file)
    return Origin(
        run=public_path(run.path.absolute()).name,
        data_fingerprint=recorded_fingerprint(data, class_names) if data else None,
        images=len(data.ids) if data else 0,
        recipe=shareable_recipe(run.read_config()),
    )


def _findings_of_best_step(run: RunFolder, manifest: Manifest) -> list[Finding]:
    """Return the best step's findings, which an export of any other step inherits.

    Only the best is scored there, and a step that validates worse is not known to do better.
    """
    summary = run.read_summary()
    best = summary.get("best")
    if not best or best["step"] == manifest.step:
        return []
    return _inherited([Finding(**found) for found in summary.get("findings", ())], best["step"])


def _inherited(findings: Sequence[Finding], step: int) -> list[Finding]:
    codes = ("no_better_than_guessing", "target_contradicted", "validation_contradicted")
    opening = f"Only the run's best model, of step {step}, was tested."
    return [
        Finding.of(finding.code, f"{opening} {finding.message}", finding.remedy)
        for finding in findings
        if finding.code in codes
    ]


def _findings_of_conversion(file: Manifest, source: Manifest) -> list[Finding]:
    """Pick the findings that a converted file did not take from the export that it came from."""
    return [finding for finding in file.findings if finding not in source.findings]


def assess_exports(run: RunFolder, model: ModelSpec) -> Manifest:
    """Put what the run's end has shown into the newest version of each exporter.

    An export appears before the test split is scored, so that it can be served sooner. This
    returns the best export's new manifest.
    """
    before = read_manifest(find_export(run.path))
    best = assessed(run, model, None, before)
    for version in filter(None, (run.newest_export(path.name) for path in run.exports.iterdir())):
        file = edge_file_in(version)
        try:
            old = read_description(file) if file else read_manifest(version)
        except InputError:  # A plug-in's exporter writes what it likes.
            continue
        if old.step != best.step:
            outdated = _inherited(before.findings, best.step)
            kept = [finding for finding in old.findings if finding not in outdated]
            findings = merged(kept, _inherited(best.findings, best.step))
        elif old.model == best.model:
            findings = merged(best.findings, _findings_of_conversion(old, before) if file else ())
        else:  # The user has exported it with another target.
            continue
        new = old.assessed(findings, old.figures if file or old.step != best.step else best.figures)
        if old.step == best.step:
            new.usual = best.usual
        if new != old and file and isinstance(new, Description):
            atomic.write_bytes(file, with_description(file.read_bytes(), format_of_file(file), new))
        elif new != old:
            record_manifest(version, new)
    return best
