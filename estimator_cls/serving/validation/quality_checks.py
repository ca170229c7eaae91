"""Checks on the export's scores, on the user's data and against the model in production."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from estimator_cls.errors import InputError, RunError, counted
from estimator_cls.estimator.monitor import higher_is_better
from estimator_cls.metrics.paired import paired_difference
from estimator_cls.metrics.registry import (
    METRICS,
    TARGET_METRICS,
    UNKNOWN_RATE,
    all_metrics,
    check_metric_name,
    headline_metric,
    metric_class,
)
from estimator_cls.predictors.labelled import score_examples
from estimator_cls.predictors.pairing import Paired, paired_with, unseen_by
from estimator_cls.predictors.status import ServingError
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import LABELS_FILE
from estimator_cls.runs.model_paths import StoredModel, find_model
from estimator_cls.serving.validation.edge_file import EdgeFile
from estimator_cls.serving.validation.export import Export
from estimator_cls.serving.validation.options import ValidationOptions
from estimator_cls.serving.validation.outcomes import Failed, Skipped, fail_if, listed

__all__ = [
    "ModelUnderTest",
    "baseline_classes",
    "baseline_metrics",
    "check_metric_names",
    "data",
    "min_metric",
    "model_under_test",
]

_log = logging.getLogger(__name__)
ModelUnderTest = Export | EdgeFile
_ROUNDING = 1e-6


def model_under_test(path: Path, options: ValidationOptions) -> ModelUnderTest:
    """Wrap a TFLite or ONNX file, or a SavedModel's version folder, for the checks."""
    return EdgeFile(path, options) if path.is_file() else Export(path, options)


def check_metric_names(export: ModelUnderTest) -> None:
    """Raise `InputError` for a `--min_metric` that names no metric, or no class of the export."""
    try:
        classes = export.class_names() or []
        recorded = export.recorded_metrics() if export.options.data is None else {}
    except InputError:  # The checks will say which file is damaged.
        return
    known = [*METRICS, "loss", *TARGET_METRICS, UNKNOWN_RATE]
    known += [name for name in recorded if metric_class(name) is None]
    for name in export.options.min_metrics:
        check_metric_name(name, "--min_metric", known, classes)


def data(export: ModelUnderTest) -> str:
    """Score the export on the images that neither it nor the baseline was trained on."""
    options = export.options
    assert options.data is not None
    models = [_stored(export.path), *filter(None, [_baseline_model(options)])]
    unseen = unseen_by(models, options.data.select(options.split))
    if unseen.left_out and len(unseen.examples) < max(options.min_images, 1):
        raise Failed(
            f"only {counted(len(unseen.examples), 'image remains', 'images remain')}, and "
            f"--min_images is {options.min_images}: {unseen.note}",
            "Give --data with images that no model here was trained on, or lower --min_images.",
        )
    try:
        if options.data.multi_label and not export.multi_label:
            raise Failed("the data has several labels per image, and the export predicts one")
        _log.info("Scoring %s on %d images", export.path, len(unseen.examples))
        names = _class_names(export)
        scores = score_examples(export.predictor, unseen.examples, "Scoring")
    except Skipped as reason:  # A gate that was asked for must not pass by being skipped.
        raise Failed(f"cannot score the export: {reason}") from None
    except RunError as error:
        raise Failed(str(error)) from error
    export.scored, export.metrics = (unseen.examples, scores), all_metrics(scores, names)
    name = headline_metric(export.multi_label)
    result = f"{name} {export.metrics[name]:.4f} on {len(unseen.examples)} images"
    if UNKNOWN_RATE in export.metrics:
        result += f", {export.metrics[UNKNOWN_RATE]:.1%} of them unknown"
    return "; ".join(filter(None, [result, unseen.note]))


def min_metric(export: ModelUnderTest) -> str:
    """Check that each metric meets its `--min_metric` bound, on the data or else as recorded."""
    recorded = export.options.data is None
    metrics = export.recorded_metrics() if recorded else export.metrics
    if not (metrics or recorded):
        raise Failed("the export could not be scored on the data")
    results, problems = [], []
    for name, bound in export.options.min_metrics.items():
        if name not in metrics and recorded:
            raise Failed(f"the export has not recorded {name}", "Give --data to measure it on.")
        if name not in metrics:
            raise Failed(
                f"{name} cannot be measured: the scored images lack its class, or the export that "
                "output",
                "Give --data that has the class, or drop that --min_metric.",
            )
        value = metrics[name]
        results.append(f"{name} {value:.4f} ({'floor' if _sign(name) > 0 else 'cap'} {bound:g})")
        if not _sign(name) * (value - bound) >= -_ROUNDING:  # Written so that NaN fails.
            problems.append(results[-1])
    source = ", as recorded at export" if recorded else ""
    fail_if(problem + source for problem in problems)
    return ", ".join(results) + source


def baseline_classes(export: ModelUnderTest) -> str:
    """Check that the export has the baseline's classes, in the same order."""
    with _baseline(export) as baseline:
        if export.class_names() is None and baseline.class_names() is None:
            raise Skipped("neither export has a label file")
        new, old = _class_names(export), _class_names(baseline)
    if new == old:
        return f"the same {len(new)} classes as {baseline.path}"
    changes = [
        f"{verb} {listed(map(repr, sorted(names)))}"
        for verb, names in (("adds", set(new) - set(old)), ("drops", set(old) - set(new)))
        if names
    ]
    change = " and ".join(changes) or "reorders the classes"
    if export.options.allow_new_classes and set(old) < set(new):
        moved = "; class_ids of old classes change" if new[: len(old)] != old else ""
        return f"against {baseline.path}, the export {change}{moved}"
    raise Failed(f"against {baseline.path}, the export {change}")


def baseline_metrics(export: ModelUnderTest) -> str:
    """Check that the export scores no worse than the baseline, within `--max_regression`."""
    options, pair = export.options, None
    with _baseline(export) as baseline:
        if options.data is not None:
            pair, source = _paired(export, baseline), "on the data"
            new, old = (all_metrics(own, pair.class_names) for own in (pair.new, pair.old))
            if len(pair.class_names) < len(_class_names(export)):
                source = (
                    f"on {len(pair.examples)} images of the {len(pair.class_names)} shared classes"
                )
        elif options.allow_new_classes and export.class_names() != baseline.class_names():
            raise Failed(
                "the recorded figures are of different classes",
                "Give --data, to compare the two on the classes that they share.",
            )
        else:
            new, old = export.recorded_metrics(), baseline.recorded_metrics()
            source = "as recorded at export"
    shared = new.keys() & old.keys()
    preferred = headline_metric(export.multi_label)
    headline = preferred if preferred in shared else "loss"
    if headline not in shared:
        raise Failed("the two exports recorded no metric in common; pass --data")
    results, problems = [], []
    # How many images are called unknown is a setting, and no merit.
    for name in sorted({headline, *options.min_metrics} & shared - {UNKNOWN_RATE}):
        results.append(f"{name} {new[name]:.4f} against the baseline's {old[name]:.4f}")
        least = most = _sign(name) * (new[name] - old[name])
        if pair and options.paired:
            found = paired_difference(pair.old, pair.new, name, pair.class_names)
            results[-1] += f" ({found.verdict}: {found.low:+.4f} to {found.high:+.4f})"
            least, most = found.gains
        if not most >= -options.max_regression - _ROUNDING:
            problems.append(f"{results[-1]}, {source}")
        elif name == headline and least < -options.max_regression - options.max_doubt - _ROUNDING:
            raise Failed(
                f"{results[-1]}, {source}: so few images cannot rule out a loss of {-least:.4f}",
                f"Give more unseen --data, or raise --max_doubt from {options.max_doubt:g}.",
            )
    fail_if(problems)
    return f"{', '.join(results)}, {source}"


def _paired(export: ModelUnderTest, baseline: ModelUnderTest) -> Paired:
    if export.scored is None:
        raise Failed("the export could not be scored on the data", "Mend the check `data` first.")
    examples, scores = export.scored
    try:
        baseline.load()
        _class_names(baseline)
        return paired_with(baseline.predictor, scores, _class_names(export), examples)
    except (Failed, Skipped, ServingError, InputError, RunError) as error:
        raise Failed(
            f"cannot score the baseline {baseline.path}: {error}",
            "Give a --baseline that loads, and --data with some of its classes.",
        ) from error


def _stored(path: Path) -> StoredModel:
    """Describe the model under test without `find_model`, which would refuse a misplaced one."""
    run = RunFolder.containing(path)
    return StoredModel("edge_file" if path.is_file() else "saved_model", path, run)


def _baseline_model(options: ValidationOptions) -> StoredModel | None:
    folder = options.baseline
    if not folder or (folder.is_dir() and all(e.name.startswith(".") for e in folder.iterdir())):
        return None
    return find_model(folder)


@contextmanager
def _baseline(export: ModelUnderTest) -> Iterator[ModelUnderTest]:
    if (model := _baseline_model(export.options)) is None:
        raise Skipped(f"{export.options.baseline} is empty, so this is the first version")
    with closing(model_under_test(model.path, export.options)) as baseline:
        yield baseline


def _sign(metric: str) -> int:
    return 1 if higher_is_better(metric) else -1


def _class_names(export: ModelUnderTest) -> list[str]:
    if (names := export.class_names()) is None:
        raise Failed(f"{export.path / LABELS_FILE} is missing")
    return names
