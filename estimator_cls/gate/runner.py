"""Runs the checks on one export, and publishes it if it passes."""

import os
import re
import shutil
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from estimator_cls.errors import InputError, RunError, did_you_mean
from estimator_cls.estimator.versions import latest_version, publish_version
from estimator_cls.formats.registry import file_format_of
from estimator_cls.gate.checks import CHECKS, EDGE_CHECKS, Check
from estimator_cls.gate.options import ValidationOptions
from estimator_cls.gate.outcomes import Failed, Skipped
from estimator_cls.gate.quality_checks import (
    ModelUnderTest,
    check_metric_names,
    model_under_test,
)
from estimator_cls.gate.report import CheckResult, Report
from estimator_cls.metrics.registry import is_share
from estimator_cls.predictors.status import ServingError
from estimator_cls.runs.edge_files import format_of_file
from estimator_cls.runs.findings import BLOCKING_CODES
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.model_paths import find_export, find_model
from estimator_cls.serving.op_lists import read_op_list

__all__ = ["CHECK_NAMES", "validate_export"]

CHECK_NAMES = tuple(check.name for check in CHECKS)
# The others depend on these, so waiving one would let anything pass.
_ESSENTIAL = {"serve_tag", "load", "data"}


def validate_export(model: str | Path, options: ValidationOptions | None = None) -> Report:
    """Check that an export will load and answer correctly, and publish it if asked to.

    Args:
        model: A run folder (its best export), an exporter's folder (its newest version), one
            version, or a converted file.
        options: Further checks to run, and where to publish. By default, none and nowhere.

    Returns:
        The result of each check. A faulty export gives a report with failures, and no error.

    Raises:
        InputError: `model` holds no export, or an option is wrong.
        RunError: The export passed, but could not be copied to `options.push_to`.
    """
    options = options or ValidationOptions()
    path = Path(os.path.abspath(_find(Path(model).expanduser())))
    _check_options(options, path)
    report = Report(path, read_op_list(options.serving_version).tensorflow)
    with closing(model_under_test(path, options)) as export:
        check_metric_names(export)
        for check in EDGE_CHECKS if path.is_file() else CHECKS:
            if check.option is None or getattr(options, check.option):
                started = time.perf_counter()
                result = _run(check, export)
                seconds = round(time.perf_counter() - started, 3)
                report.checks.append(replace(result, seconds=seconds))
        report.metrics = export.figures.metrics if export.figures else {}
        report.findings = list(export.findings)
    if options.push_to and report.passed:
        report.pushed_to = publish_version(options.push_to, lambda folder: _copy(path, folder))
    return report


def _run(check: Check, export: ModelUnderTest) -> CheckResult:
    if check.name in export.options.skip:
        return CheckResult(check.name, "skipped", "waived with --skip")
    try:
        return CheckResult(check.name, "passed", check.run(export))
    except Skipped as reason:
        return CheckResult(check.name, "skipped", str(reason))
    except (Failed, ServingError, InputError) as error:
        remedy = getattr(error, "remedy", "") or check.remedy
        return CheckResult(check.name, "failed", " ".join(str(error).split("\n")), remedy)


def _find(model: Path) -> Path:
    try:
        found = find_model(model)
    except InputError:
        # A SavedModel under a name that the server skips is a fault for `layout` to report.
        misplaced = sorted(model.glob("*/saved_model.pb")) if model.is_dir() else []
        visible = [path.parent for path in misplaced if not path.parent.name.startswith(".")]
        if len(visible) != 1:
            raise
        return visible[0]
    if found.kind == "edge_file":
        format_of_file(found.path)  # A missing runtime is bad usage, and no fault of the file.
        return found.path
    return find_export(model)


def _check_options(options: ValidationOptions, path: Path) -> None:
    for name in sorted(options.skip):
        if name not in CHECK_NAMES:
            raise InputError(f"--skip: there is no check {name}.{did_you_mean(name, CHECK_NAMES)}")
        if name == "findings":
            raise InputError("--skip: waive each finding by its code, with --waive CODE.")
        if name in _ESSENTIAL:
            raise InputError(f"--skip: {name} cannot be waived, as other checks depend on it.")
    for code in sorted(options.waive - {*BLOCKING_CODES}):
        raise InputError(
            f"--waive: no blocking finding is called {code}.{did_you_mean(code, BLOCKING_CODES)} "
            f"The codes are {', '.join(BLOCKING_CODES)}."
        )
    if options.paired and not (options.baseline and options.data):
        raise InputError("--paired needs --baseline, and --data to score both models on.")
    data = options.data
    if data is not None and not data.select(options.split):
        raise InputError("--data has no images in that split. Choose another with --split.")
    for name, bound in options.min_metrics.items():
        if is_share(name) and bound >= 2:  # A percentage.
            raise InputError(f"--min_metric {name}={bound:g}: write it from 0 to 1, such as 0.9.")
    if path.is_file() and (options.server or options.grpc_server):
        raise InputError(f"The server runs SavedModels, so it cannot be compared with {path}.")
    if options.server and not options.server.startswith(("http://", "https://")):
        raise InputError(f"--server {options.server}: write it as http://host:8501.")
    if options.grpc_server and not re.fullmatch(r"[^/\s]+:[0-9]+", options.grpc_server):
        raise InputError(f"--grpc_server {options.grpc_server}: write it as host:8500.")
    if options.baseline:
        if not options.baseline.is_dir() and not file_format_of(options.baseline):
            raise InputError(
                f"--baseline {options.baseline} is not a folder. Give the model in production, or "
                "an empty folder before the first release."
            )
        if not options.baseline.is_dir() or any(options.baseline.glob("[!.]*")):
            _find(options.baseline)  # A wrong path is bad usage, not the export's fault.
    if target := options.push_to:
        if RunFolder(target).is_run:
            raise InputError(f"--push_to {target} is a run folder. Give the server's own folder.")
        if target.is_file() or (target / "saved_model.pb").exists():
            raise InputError(f"--push_to {target} must be a folder of numbered versions.")
        served = latest_version(target)
        if path.is_file() and served and (served / "saved_model.pb").exists():
            raise InputError(
                f"--push_to {target} holds SavedModels, and its server could not load {path.name}. "
                "Choose another folder."
            )
        if target.resolve().is_relative_to(path.resolve()):
            raise InputError(f"--push_to {target} lies inside the export. Choose another folder.")


def _copy(source: Path, folder: Path) -> None:
    if source.is_file():
        shutil.copyfile(source, folder / format_of_file(source).file_name)
        return
    try:
        shutil.copytree(source, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    except shutil.Error as error:
        raise RunError(
            f"Could not copy {source}, so nothing was published: {error.args[0][0][2]}. "
            "Check the free space, and that a trainer has not replaced the export."
        ) from error
