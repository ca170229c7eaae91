"""Checks on the export's scores, on the user's data and against the model in production."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from estimator_cls.data.index import split_named
from estimator_cls.errors import InputError, RunError, did_you_mean
from estimator_cls.estimator.monitor import higher_is_better
from estimator_cls.metrics.registry import headline_metric, score
from estimator_cls.predictors.labelled import score_examples, warn_if_learnt
from estimator_cls.predictors.status import ServingError
from estimator_cls.runs.manifest import LABELS_FILE
from estimator_cls.runs.model_paths import find_model
from estimator_cls.serving.validation.edge_file import EdgeFile
from estimator_cls.serving.validation.export import Export
from estimator_cls.serving.validation.options import ValidationOptions
from estimator_cls.serving.validation.outcomes import Failed, Skipped, fail_if, listed

__all__ = [
    "ModelUnderTest",
    "baseline_classes",
    "baseline_metrics",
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


def data(export: ModelUnderTest) -> str:
    """Check that the export can be scored on the data, and keep its metrics."""
    export.metrics, count = _measure(export)
    name = headline_metric(export.multi_label)
    return f"{name} {export.metrics[name]:.4f} on {count} images"


def min_metric(export: ModelUnderTest) -> str:
    """Check that each metric meets its `--min_metric` bound."""
    if not export.metrics:
        raise Failed("the export could not be scored on the data")
    results, problems = [], []
    for name, bound in export.options.min_metrics.items():
        if name not in export.metrics:
            raise InputError(
                f"--min_metric: there is no metric {name}.{did_you_mean(name, export.metrics)} "
                f"The metrics are {', '.join(sorted(export.metrics))}."
            )
        value = export.metrics[name]
        results.append(f"{name} {value:.4f} ({'floor' if _sign(name) > 0 else 'cap'} {bound:g})")
        if not _sign(name) * (value - bound) >= -_ROUNDING:  # Written so that NaN fails.
            problems.append(results[-1])
    fail_if(problems)
    return ", ".join(results)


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
    raise Failed(f"against {baseline.path}, the export {change}")


def baseline_metrics(export: ModelUnderTest) -> str:
    """Check that the export scores no worse than the baseline, within `--max_regression`."""
    options = export.options
    with _baseline(export) as baseline:
        if options.data is None:
            new, old = export.recorded_metrics(), baseline.recorded_metrics()
            source = "as recorded at export"
        elif not export.metrics:
            raise Failed("the export could not be scored on the data")
        else:
            try:
                baseline.load()
                new, old, source = export.metrics, _measure(baseline)[0], "on the data"
            except (Failed, ServingError, InputError) as error:
                raise Failed(f"cannot score the baseline {baseline.path}: {error}") from error
    shared = new.keys() & old.keys()
    preferred = headline_metric(export.multi_label)
    headline = preferred if preferred in shared else "loss"
    if headline not in shared:
        raise Failed("the two exports recorded no metric in common; pass --data")
    results, problems = [], []
    for name in sorted({headline, *options.min_metrics} & shared):
        results.append(f"{name} {new[name]:.4f} against the baseline's {old[name]:.4f}")
        if not _sign(name) * (new[name] - old[name]) >= -options.max_regression - _ROUNDING:
            problems.append(f"{results[-1]}, {source}")
    fail_if(problems)
    return f"{', '.join(results)}, {source}"


@contextmanager
def _baseline(export: ModelUnderTest) -> Iterator[ModelUnderTest]:
    folder = export.options.baseline
    assert folder is not None
    if folder.is_dir() and all(entry.name.startswith(".") for entry in folder.iterdir()):
        raise Skipped(f"{folder} is empty, so this is the first version")
    with closing(model_under_test(find_model(folder).path, export.options)) as baseline:
        yield baseline


def _sign(metric: str) -> int:
    return 1 if higher_is_better(metric) else -1


def _class_names(export: ModelUnderTest) -> list[str]:
    if (names := export.class_names()) is None:
        raise Failed(f"{export.path / LABELS_FILE} is missing")
    return names


def _measure(export: ModelUnderTest) -> tuple[dict[str, float], int]:
    index = export.options.data
    assert index is not None
    examples = index.select(export.options.split)
    try:
        if index.multi_label and not export.multi_label:
            raise Failed("the data has several labels per image, and the export predicts one")
        _log.info("Scoring %s on %d images", export.path, len(examples))
        _class_names(export)
        default = "test" if "test" in index.splits else "val"
        warn_if_learnt(export.predictor, split_named(export.options.split or default) or "all")
        return score(score_examples(export.predictor, examples, "Scoring")), len(examples)
    except Skipped as reason:  # A gate that was asked for must not pass by being skipped.
        raise Failed(f"cannot score the export: {reason}") from None
    except RunError as error:
        raise Failed(str(error)) from error
