"""The pages that end a run: its report, and its comparison with the previous run."""

import logging

from estimator_cls import atomic
from estimator_cls.config import Config
from estimator_cls.data.index import DataIndex
from estimator_cls.data.layout import some
from estimator_cls.errors import InputError, RunError
from estimator_cls.insight.duplicates import Fingerprints
from estimator_cls.insight.findings import Findings, find_copies
from estimator_cls.insight.model_comparison import compare_models
from estimator_cls.insight.report_page import RunReport
from estimator_cls.runs.folder import RunFolder, Summary
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_export, find_model
from estimator_cls.training.stored_answers import read_split_answers

__all__ = ["finish_run", "write_run_report"]

_log = logging.getLogger(__name__)
# Fingerprinting more than this would hold up the end of a run, so it is left to `report`.
_QUICK_IMAGES, _QUICK_PIXELS = 2000, 2.5e8


def _quick_findings(config: Config, index: DataIndex) -> Findings:
    examples = index.select("all")
    if len(examples) <= 10 * _QUICK_IMAGES:
        fingerprints = Fingerprints(config)
        missing = fingerprints.missing(examples)
        # A box costs the decoding of its whole image.
        pixels = sum(e.megapixels * 1e6 if e.box else e.width * e.height for e in missing)
        if len(missing) <= _QUICK_IMAGES and pixels <= _QUICK_PIXELS:
            return find_copies(index, fingerprints)
    _log.info("`estimator-cls report` also looks for resized copies that leak between splits.")
    return Findings(index)


def _warn_of_leaks(findings: Findings) -> None:
    """Warn of the leaks that loading the data could not see, as their bytes differ."""
    trained = {example.digest for example in findings.index.splits["train"]}
    for split in ("val", "test"):
        leaked = [
            findings.examples[at].id
            for group in findings.leaks
            if findings.splits[group[0]] == "train"
            for at in group
            if findings.splits[at] == split and findings.examples[at].digest not in trained
        ]
        if leaked:
            _log.warning(
                "%d %s images are resized or re-encoded copies of training images, which flatters "
                "the score: %s. report.html shows them.",
                len(leaked),
                split,
                some(leaked, 3),
            )


def write_run_report(run: RunFolder, config: Config, index: DataIndex) -> None:
    """Write `report.html`, with no pass over the network. It never fails a finished run."""
    try:
        _warn_of_leaks(findings := _quick_findings(config, index))
        manifest = read_manifest(export := find_export(run.path))
        answers = read_split_answers(run, manifest, index)
        report = RunReport(run, config, export, manifest, answers, findings)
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
    if not (previous := config.train.previous_run):
        return Summary()
    try:
        models = find_model(previous), find_model(run.path)
        comparison = compare_models(*models, index, None, None, config.session)
    except (InputError, RunError) as error:
        _log.warning("This run was not compared with %s. %s", previous, error)
        return Summary()
    atomic.write_text(run.comparison_file, comparison.html())
    return Summary(comparison=comparison.to_dict())
