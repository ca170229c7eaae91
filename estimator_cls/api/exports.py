"""The functions that make a model fit to ship: `export`, `shrink`, and the gate, `validate`."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from estimator_cls.api.arguments import Data, Settings, layered, without_gpu
from estimator_cls.config import Config
from estimator_cls.data.layout import some
from estimator_cls.errors import InputError, require_positive
from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.runs.frontier import Budget
from estimator_cls.runs.model_paths import find_checkpoint, find_model
from estimator_cls.runs.remote import editing_run, fetch_model
from estimator_cls.serving.answers import TOLERANCE
from estimator_cls.serving.op_lists import DEFAULT_SERVING_VERSION, read_op_list
from estimator_cls.shrinking.shrink_model import ShrinkResult, shrink_model
from estimator_cls.storage.staging import delivering
from estimator_cls.storage.store import Store
from estimator_cls.support import cache
from estimator_cls.support.terminal import logged_to_stderr
from estimator_cls.support.urls import as_url, public_path
from estimator_cls.training.export_model import ExportResult, export_model
from estimator_cls.training.labelled_data import with_copies_traced

if TYPE_CHECKING:
    from estimator_cls.gate.report import Report

__all__ = ["export", "shrink", "validate"]


def _delivering(
    output: str | Path | None, config: Config
) -> contextlib.AbstractContextManager[Path | None]:
    return delivering(output, config.project.cache_dir) if output else contextlib.nullcontext()


def export(
    model_dir: str | Path,
    output: str | Path | None = None,
    *,
    format: str | None = None,
    quantize: str | None = None,
    data: Data | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
) -> ExportResult:
    """Write a model as a SavedModel, TFLite or ONNX.

    Args:
        model_dir: A run folder (its best model), one of its checkpoints, or an export.
        output: The file, or a SavedModel's folder of versions. The default is in the run.
        format: "saved_model", "tflite" or "onnx". The default follows `output`'s ending.
        quantize: "float16", "dynamic" or "int8".
        data: Images to check a converted file on, in place of the run's own.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        What was written, and how a converted file compares with the SavedModel.

    Raises:
        InputError: The model, the format or the output cannot be used.
        RefusedError: The converted file loses too much, and was not written.
        RunError: The network cannot be converted.
    """
    config = layered(config, settings, data, {"export.quantize": quantize})
    with (
        editing_run(model_dir, config.project.cache_dir) as model,
        _delivering(output, config) as target,
    ):
        result = export_model(model, format, target, config)
    return dataclasses.replace(result, path=public_path(result.path))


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
        max_accuracy_drop: The most points of validation accuracy or mAP that it may lose.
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
    config = layered(config, settings, data, given)
    with (
        logged_to_stderr(),
        editing_run(model, config.project.cache_dir) as path,
        _delivering(output, config) as target,
    ):
        result = shrink_model(path, target, format, budget, config)
        add_frontier(find_checkpoint(path)[0], result.frontier)
    return dataclasses.replace(result, path=public_path(result.path))


def _fetch_baseline(
    baseline: str | Path, push_to: str | Path | None, cache_dir: Path | None
) -> Path:
    """Fetch the model in production, or give an empty folder before the first release.

    A bucket has no empty folders. So it is a first release only if nothing at all lies at the URL
    to which the gate is to push.
    """
    path, url = fetch_model(baseline, cache_dir), as_url(baseline)
    if not url:
        return path
    with contextlib.suppress(InputError):
        find_model(path)
        return path
    keys = [key for key in Store(url).listing() if not key.startswith((".", "uploading-"))]
    if keys or url != as_url(push_to):
        raise InputError(
            f"--baseline {url} holds no export{f', but {some(keys, 3)}' if keys else ''}. Give the "
            "folder whose numbered versions are in production. Before the first release, give the "
            "same empty place as --push_to."
        )
    empty = cache.entry(cache_dir, "baselines", "empty")
    empty.mkdir(exist_ok=True)
    return empty


def validate(
    model: str | Path,
    data: Data | None = None,
    *,
    split: str | None = None,
    min_metrics: Mapping[str, float] | None = None,
    min_images: int | None = None,
    baseline: str | Path | None = None,
    max_regression: float = 0.0,
    allow_new_classes: bool = False,
    paired: bool = False,
    max_doubt: float = 0.05,
    server: str | None = None,
    grpc_server: str | None = None,
    model_name: str = "model",
    serving_version: str = DEFAULT_SERVING_VERSION,
    tolerance: float = TOLERANCE,
    skip: Iterable[str] = (),
    waive: Iterable[str] = (),
    push_to: str | Path | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
) -> "Report":
    """Check that an export will load and answer rightly on the server, and publish it if asked.

    Args:
        model: A run folder (its best export), an export, or a TFLite or ONNX file.
        data: Labelled images to score it on.
        split: The split of `data` to score. The default is test, else val.
        min_metrics: The worst acceptable value by metric, on `data` or else as recorded.
        min_images: On how many objects the figures must rest. By default 30, if any are judged.
        baseline: The model in production. Worse metrics or other classes are refused.
        max_regression: How much worse than the baseline a metric may be.
        allow_new_classes: Let the export have more classes than the baseline.
        paired: Count a loss against the baseline only if a paired test shows it.
        max_doubt: With `paired`, the further loss that the test must rule out.
        server: A live server to compare with over REST, as http://host:8501.
        grpc_server: A live server to compare with over gRPC, as host:8500.
        model_name: The model's name on that server.
        serving_version: The TensorFlow Serving release to check against, or an op list's path.
        tolerance: How far two float answers may differ.
        skip: The names of checks to waive.
        waive: The codes of blocking findings to accept.
        push_to: A folder in which to publish a passing export as the next version.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        Each check's result. A faulty export raises no error, so look at `passed`.

    Raises:
        InputError: There is no export there, or an argument is wrong.
        RunError: The export passed, but could not be published.
    """
    read_op_list(serving_version)
    config = layered(config, settings, data)
    cache_dir = config.project.cache_dir
    start_tensorflow(without_gpu(config.session))
    from estimator_cls.data.loading import load_data
    from estimator_cls.features.shots import with_shots_found
    from estimator_cls.gate.options import ValidationOptions
    from estimator_cls.gate.runner import validate_export

    with _delivering(push_to, config) as target:
        path, index = fetch_model(model, cache_dir), None
        if config.data.path:
            found = find_model(path)
            index = load_data(config.data, cache_dir=cache_dir, model_classes=found.class_names())
            index = with_copies_traced(index, split, [found], config)
            index = with_shots_found(index, split, config)
        served = _fetch_baseline(baseline, push_to, cache_dir) if baseline else None
        options = ValidationOptions(
            serving_version=serving_version,
            tolerance=tolerance,
            data=index,
            split=split,
            min_metrics=min_metrics or {},
            baseline=served,
            max_regression=max_regression,
            server=server,
            grpc_server=grpc_server,
            model_name=model_name,
            push_to=target,
            skip=frozenset([skip] if isinstance(skip, str) else skip),
            waive=frozenset([waive] if isinstance(waive, str) else waive),
            min_images=min_images,
            allow_new_classes=allow_new_classes,
            paired=paired,
            max_doubt=max_doubt,
        )
        report = validate_export(path, options)
    report.model = public_path(report.model)
    report.pushed_to = report.pushed_to and public_path(report.pushed_to)
    return report
