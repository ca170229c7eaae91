"""A run's report with the parts that take time: the audit, and the export's checks."""

import logging

from estimator_cls.analysis.audit.data_audit import audit_data, audit_with_run, has_published_start
from estimator_cls.analysis.audit.findings import AuditFindings
from estimator_cls.analysis.report.page import USUAL_LIST_LENGTH, RunReport
from estimator_cls.config import Config
from estimator_cls.data.data_record import data_changes
from estimator_cls.data.index import DataIndex
from estimator_cls.data.layout import some
from estimator_cls.errors import InputError, RunError
from estimator_cls.gate.runner import validate_export
from estimator_cls.models.saved_run import SavedRun
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_export
from estimator_cls.support.urls import is_missing
from estimator_cls.training.data_source import load_index
from estimator_cls.training.publishing import score_splits
from estimator_cls.training.stored_answers import read_split_answers

__all__ = ["full_report"]

_log = logging.getLogger(__name__)


def _load_index(run: SavedRun, config: Config) -> DataIndex:
    path = config.data.path
    is_pattern = any(wildcard in str(path) for wildcard in "*?[")
    if path and not is_pattern and is_missing(path):
        raise InputError(f"The run's data, {path}, is not there. Give its new place as --data.")
    index = load_index(config, run.folder)
    names = run.model.class_names
    if index.class_names != names:
        raise InputError(
            f"{run.folder.path} was trained on the classes {some(names)}, and its data now "
            f"has {some(index.class_names)}. Give the data that it was trained on as --data."
        )
    return index


def _audit(run: SavedRun, config: Config, index: DataIndex) -> AuditFindings:
    """Audit on the published weights if the run began with them, and else on its own.

    A network that has learnt the labels would vouch for the wrong ones too.
    """
    if run.config.plugins.model_fn:  # It has no layers that we could read.
        usual = Config(project=config.project, data=config.data, session=config.session)
        return audit_data(usual, index, index)
    if has_published_start(run):
        try:
            return audit_data(config, index, index, run.folder)
        except (InputError, RunError) as error:  # The latter, if they cannot be downloaded.
            _log.warning("Auditing with the run's own weights. %s", error)
    return audit_with_run(run, config, index, index)


def full_report(run: SavedRun, config: Config, audit: bool, most: int | None) -> RunReport:
    """Make the report. `config` is the run's, with the data and the cache where they are now."""
    index, export = _load_index(run, config), find_export(run.folder.path)
    manifest = read_manifest(export)
    if changes := data_changes(run.folder.examples_file, index):
        _log.warning("The data has changed since training: %s.", changes)
    answers = read_split_answers(run.folder, manifest, index)
    kept = {split: len(stored.examples) for split, stored in answers.items()}
    held_out = {split: images for split, images in index.splits.items() if split != "train"}
    unscored = {
        split: images for split, images in held_out.items() if kept.get(split) != len(images)
    }
    answers |= score_splits(export, unscored)
    findings = _audit(run, config, index.as_given()) if audit else AuditFindings(index.as_given())
    _log.info("Checking the export.")
    checks = validate_export(export).checks
    facts = run.folder, config, index, export, manifest, answers, findings
    return RunReport(*facts, checks, changes, most or USUAL_LIST_LENGTH)
