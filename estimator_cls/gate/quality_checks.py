"""Checks on what is known of the export's quality: its findings, and its figures."""

import logging
from pathlib import Path

from estimator_cls.data.layout import some
from estimator_cls.errors import InputError, RunError
from estimator_cls.estimator.monitor import higher_is_better
from estimator_cls.gate.edge_file import EdgeFile
from estimator_cls.gate.export import Export
from estimator_cls.gate.options import ValidationOptions
from estimator_cls.gate.outcomes import Failed, Skipped, fail_if
from estimator_cls.metrics.assessment import figures_of, fresh_findings
from estimator_cls.metrics.registry import (
    METRICS,
    TARGET_METRICS,
    UNKNOWN_RATE,
    check_metric_name,
    metric_class,
)
from estimator_cls.predictors.labelled import score_examples
from estimator_cls.predictors.pairing import unseen_by
from estimator_cls.runs.findings import blocking, merged
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import FEWEST_OBJECTS, LABELS_FILE, Sample
from estimator_cls.runs.model_paths import StoredModel, find_model
from estimator_cls.runs.upgrade import tested_figures
from estimator_cls.tasks import task_of

__all__ = [
    "ROUNDING",
    "ModelUnderTest",
    "baseline_model",
    "check_metric_names",
    "class_names",
    "data",
    "findings",
    "gain_sign",
    "judged_figures",
    "min_images",
    "min_metric",
    "model_under_test",
    "sample_in_words",
]

_log = logging.getLogger(__name__)
ModelUnderTest = Export | EdgeFile
ROUNDING = 1e-6
_OUR_METRICS = (*METRICS, "loss", *TARGET_METRICS, UNKNOWN_RATE)


def model_under_test(path: Path, options: ValidationOptions) -> ModelUnderTest:
    """Wrap a converted file, or a SavedModel's version folder, for the checks."""
    return EdgeFile(path, options) if path.is_file() else Export(path, options)


def check_metric_names(export: ModelUnderTest) -> None:
    """Raise `InputError` for a `--min_metric` that names no metric, or no class of the export."""
    try:
        classes = export.class_names() or []
        recorded = export.recorded().metrics if export.options.data is None else {}
    except InputError:  # The checks will say which file is damaged.
        return
    known = [*_OUR_METRICS, *(name for name in recorded if metric_class(name) is None)]
    for name in export.options.min_metrics:
        check_metric_name(name, "--min_metric", known, classes)


def data(export: ModelUnderTest) -> str:
    """Score the export on the images that have shaped neither it nor the baseline."""
    options = export.options
    assert options.data is not None
    models = [_stored(export.path), *filter(None, [baseline_model(options)])]
    unseen = unseen_by(models, options.data.select(options.split))
    if not unseen.examples:
        raise Failed(
            f"no image remains: {unseen.note}",
            "Give --data with images that no model here was trained or validated on.",
        )
    try:
        if options.data.multi_label and not export.multi_label:
            raise Failed("the data has several labels per image, and the export predicts one")
        _log.info("Scoring %s on %d images", export.path, len(unseen.examples))
        names = class_names(export)
        scores = score_examples(export.predictor, unseen.examples, "Scoring")
    except Skipped as reason:  # A gate that was asked for must not pass by being skipped.
        raise Failed(f"cannot score the export: {reason}") from None
    except RunError as error:
        raise Failed(str(error)) from error
    export.scored = unseen.examples, scores
    export.figures = figures = figures_of(
        "data", [e.digest for e in unseen.examples], scores, names
    )
    name = task_of(export.multi_label).headline_metric
    result = f"{name} {figures.metrics[name]:.4f} on {figures.sample}"
    if UNKNOWN_RATE in figures.metrics:
        result += f", {figures.metrics[UNKNOWN_RATE]:.1%} of them unknown"
    rates = ", ".join(
        f"{rate} {figures.metrics[rate]:.4f}" for rate in TARGET_METRICS if rate in figures.metrics
    )
    return "; ".join(filter(None, [result, rates, _unscored(figures.sample), unseen.note]))


def findings(export: ModelUnderTest) -> str:
    """Check that no finding blocks the export: of its run, or from the images just scored."""
    try:
        manifest = export.recorded()
    except InputError as error:  # Waiving the check `manifest` must not waive the findings too.
        raise Failed(f"its findings cannot be read: {error}", "Export the model again.") from None
    export.findings = manifest.findings
    if export.scored:
        fresh = fresh_findings("data", export.scored[1], class_names(export), manifest.info)
        export.findings = merged(manifest.findings, fresh)
    waived = export.options.waive
    if refused := [finding for finding in blocking(export.findings) if finding.code not in waived]:
        remedies = " ".join(dict.fromkeys(finding.remedy for finding in refused))
        codes = ",".join(dict.fromkeys(finding.code for finding in refused))
        raise Failed(
            " ".join(f"[{finding.code}] {finding.message}" for finding in refused),
            f"{remedies} To accept the model as it is, pass --waive {codes}.",
        )
    notes = (
        f"[{finding.code}{', waived' * finding.blocks}] {finding.message}"
        for finding in export.findings
    )
    return " ".join(notes) or "none"


def judged_figures(export: ModelUnderTest) -> tuple[dict[str, float], Sample | None]:
    """Give the metrics on `--data`, or else the recorded ones, and the images if they are known."""
    if export.options.data is not None:
        if not export.figures:
            raise Failed("the export could not be scored on the data", "Mend the check `data`.")
        return export.figures.metrics, export.figures.sample
    manifest, run = export.recorded(), RunFolder.containing(export.path)
    figures = manifest.figures
    if not figures and run and isinstance(export, Export):
        figures = tested_figures(run.read_summary(), manifest)
    if not figures:
        return manifest.metrics, None
    # A plug-in's metrics are computed only while training.
    plugged_in = {
        name: value
        for name, value in manifest.metrics.items()
        if name not in _OUR_METRICS and metric_class(name) is None
    }
    return plugged_in | figures.metrics, figures.sample


def _unscored(sample: Sample) -> str:
    return f"no image is of {some(sample.unscored_classes)}" if sample.unscored_classes else ""


def sample_in_words(sample: Sample | None) -> str:
    """Say which images some figures come from, and what they cannot show."""
    if sample is None:
        return "as recorded at export"
    chose = ", which chose the step and the thresholds" if sample.split == "val" else ""
    return "; ".join(filter(None, [f"on {sample}{chose}", _unscored(sample)]))


def min_images(export: ModelUnderTest) -> str:
    """Check that the figures which are judged rest on enough different objects."""
    stated, sample = export.options.min_images, judged_figures(export)[1]
    if sample is None and stated:
        raise Failed("the export has not recorded its number of images", "Give --data.")
    if sample is None:
        raise Skipped("the export has not recorded its number of images")
    fewest = FEWEST_OBJECTS if stated is None else stated
    if sample.objects < fewest:
        raise Failed(f"the figures rest on just {sample}, and --min_images is {fewest}")
    return f"{sample} (floor {fewest})"


def min_metric(export: ModelUnderTest) -> str:
    """Check that each metric meets its `--min_metric` bound, on the data or else as recorded."""
    metrics, sample = judged_figures(export)
    results, problems = [], []
    for name, bound in export.options.min_metrics.items():
        if name not in metrics and export.options.data is None:
            raise Failed(f"the export has not recorded {name}", "Give --data to measure it on.")
        if name not in metrics:
            raise Failed(
                f"{name} cannot be measured: the scored images lack its class, or the export that "
                "output",
                "Give --data that has the class, or drop that --min_metric.",
            )
        value, sign = metrics[name], gain_sign(name)
        results.append(f"{name} {value:.4f} ({'floor' if sign > 0 else 'cap'} {bound:g})")
        if not sign * (value - bound) >= -ROUNDING:  # Written so that NaN fails.
            problems.append(results[-1])
    source = f", {sample_in_words(sample)}" if export.options.data is None else ""
    fail_if(problem + source for problem in problems)
    return ", ".join(results) + source


def _stored(path: Path) -> StoredModel:
    """Describe the model under test without `find_model`, which would refuse a misplaced one."""
    run = RunFolder.containing(path)
    return StoredModel("edge_file" if path.is_file() else "saved_model", path, run)


def baseline_model(options: ValidationOptions) -> StoredModel | None:
    """Find the model in production. There is none if its folder is empty."""
    folder = options.baseline
    if not folder or (folder.is_dir() and all(e.name.startswith(".") for e in folder.iterdir())):
        return None
    return find_model(folder)


def gain_sign(metric: str) -> int:
    """Return 1 if a higher value of the metric is better, and else -1."""
    return 1 if higher_is_better(metric) else -1


def class_names(export: ModelUnderTest) -> list[str]:
    """Read the export's classes, or fail the check that needs them."""
    names = export.class_names()
    if names is None:
        raise Failed(f"{export.path / LABELS_FILE} is missing")
    return names
