"""The pages that end a run: its report, and its comparison with the previous run."""

import logging

from estimator_cls.analysis.audit.findings import AuditFindings, find_copies
from estimator_cls.analysis.compare.comparison import compare_models
from estimator_cls.analysis.report.page import RunReport
from estimator_cls.config import Config
from estimator_cls.data.index import DataIndex
from estimator_cls.errors import InputError, RunError
from estimator_cls.features.copies import Fingerprints
from estimator_cls.metrics.neighbours import MOST_IMAGES
from estimator_cls.runs.folder import RunFolder, Summary
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_export, find_model
from estimator_cls.support import atomic
from estimator_cls.training.stored_answers import read_split_answers

__all__ = ["finish_run", "write_run_report"]

_log = logging.getLogger(__name__)


def _quick_findings(config: Config, index: DataIndex) -> AuditFindings:
    """Find the copies, if the run's start has made the fingerprints that this takes."""
    if len(index.select("all")) > MOST_IMAGES:
        return AuditFindings(index)
    return find_copies(index, Fingerprints(config))


def write_run_report(run: RunFolder, config: Config, index: DataIndex) -> None:
    """Write `report.html`, with no pass over the network. It never fails a finished run."""
    try:
        findings = _quick_findings(config, index.as_given())
        export = find_export(run.path)
        manifest = read_manifest(export)
        answers = read_split_answers(run, manifest, index)
        report = RunReport(run, config, index, export, manifest, answers, findings)
        atomic.write_text(run.report_file, report.html())
    except Exception as error:  # The exports are what the run was for, and they are sound.
        _log.warning(
            "report.html was not written (%s: %s). `estimator-cls report --model %s` tries again.",
            type(error).__name__,
            error,
            run.path,
        )


def finish_run(run: RunFolder, config: Config, index: DataIndex) -> Summary:
    """Write the report, and compare with `train.previous_run`. Return what the summary gains."""
    write_run_report(run, config, index)
    previous = config.train.previous_run
    if not previous:
        return Summary()
    try:
        models = find_model(previous), find_model(run.path)
        comparison = compare_models(*models, index, None, None, config)
    except (InputError, RunError) as error:
        _log.warning("This run was not compared with %s. %s", previous, error)
        return Summary()
    atomic.write_text(run.comparison_file, comparison.html())
    return Summary(comparison=comparison.to_dict())
