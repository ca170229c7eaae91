"""`shrink`: find the most accurate model within a budget."""

import dataclasses
from pathlib import Path

from estimator_cls.api.arguments import Data, Settings, build_config, optional_output
from estimator_cls.config import Config
from estimator_cls.errors import InputError, require_positive
from estimator_cls.runs.frontier import Budget
from estimator_cls.runs.model_paths import find_checkpoint
from estimator_cls.runs.remote import editing_run
from estimator_cls.shrinking.shrink_model import ShrinkResult, shrink_model
from estimator_cls.support.terminal import logged_to_stderr
from estimator_cls.support.urls import public_path

__all__ = ["shrink"]


def shrink(
    model: str | Path,
    output: str | Path | None = None,
    *,
    max_size_mb: float | None = None,
    max_latency_ms: float | None = None,
    max_accuracy_drop: float | None = None,
    unlabelled: str | Path | None = None,
    time_budget: float | None = None,
    format: str | None = None,
    data: Data | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
) -> ShrinkResult:
    """Find the most accurate model that fits a budget of size or latency, and write it.

    Args:
        model: A run folder (its best model), or one of its exports.
        output: A .tflite, a .onnx, or a SavedModel's folder of versions. The default is
            `<run>/export/small.tflite`.
        max_size_mb: The largest file, in millions of bytes.
        max_latency_ms: The longest time for one image that is already resized, on this CPU.
        max_accuracy_drop: The most points of validation accuracy or mAP that it may lose. By
            default there is no limit.
        unlabelled: More images for a student to learn from.
        time_budget: Seconds that the search may take.
        format: "saved_model", "tflite" or "onnx". The default follows `output`'s ending.
        data: The run's images, if they have moved.
        config: As for `train`.
        settings: As for `train`. Those of `train` and `data.augment` are the student's.

    Returns:
        What was written, every candidate's figures, and the chosen one's test score.

    Raises:
        InputError: There is no budget, or the model or the output cannot be used.
        NothingFitsError: No candidate keeps the limits, and nothing was written.
        KeyboardInterrupt: A signal stopped the search. The same call resumes it.
    """
    from estimator_cls.analysis.report.frontier_section import add_frontier

    require_positive(max_size_mb=max_size_mb, max_latency_ms=max_latency_ms)
    if not (max_size_mb or max_latency_ms):
        raise InputError("State a budget: --max_size_mb, --max_latency_ms, or both.")
    if max_accuracy_drop is not None and not max_accuracy_drop >= 0:
        raise InputError(f"max_accuracy_drop is {max_accuracy_drop!r}. Give 0 or more points.")
    budget = Budget(
        max_size_mb=max_size_mb, max_latency_ms=max_latency_ms, max_accuracy_drop=max_accuracy_drop
    )
    given = {"train.unlabelled": unlabelled, "train.time_budget": time_budget}
    config = build_config(config, settings, data, given)
    with (
        logged_to_stderr(),
        editing_run(model, config.project.cache_dir) as path,
        optional_output(output, config) as target,
    ):
        result = shrink_model(path, target, format, budget, config)
        add_frontier(find_checkpoint(path)[0], result.frontier)
    return dataclasses.replace(result, path=public_path(result.path))
