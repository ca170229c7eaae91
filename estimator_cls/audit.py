"""`estimator-cls audit`: what to fix in the data."""

import dataclasses
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from estimator_cls import atomic, cache
from estimator_cls.cli import Command
from estimator_cls.data.index import DataIndex, split_named
from estimator_cls.data.layout import some
from estimator_cls.errors import InputError

if TYPE_CHECKING:
    from estimator_cls.insight.findings import Findings

__all__ = ["main"]

_log = logging.getLogger("estimator_cls.audit")
_SHOWN_ISSUES = 5

_command = Command(
    "audit", "Find likely label errors, copies, leaks between splits, outliers and tiny classes."
)
_command.data_flags()
_command.flag(
    "output",
    tuple,
    ["audit.html"],
    "A .html page, the findings as .json, or a .csv manifest to correct; may be repeated.",
)
_command.flag("split", str, "all", "train, val, test or all.")
_command.flag("model", str, None, "A run whose trained network gives the features.")
for _name, _key, _help in (
    ("eval_data", "data.eval_path", "Validation images kept apart from --data."),
    ("network", "model.network", "The pretrained network for the features. Default: dinov2_small."),
    ("image_size", "model.image_size", "The network's input. Default: what train would choose."),
    ("preset", "train.preset", "fast, balanced or accurate, as for train."),
):
    _command.config_flag(_name, _key, _help)
_command.gpu_flag()


def _outputs() -> list[Path]:

    outputs = [Path(name).expanduser() for name in _command.flags.output]
    for output in outputs:
        if output.suffix.lower() not in (".json", ".html", ".htm", ".csv") or output.is_dir():
            raise InputError(f"--output must name a .html, .json or .csv file, not {output}.")
    return outputs


def _chosen_split(index: DataIndex, split: str) -> DataIndex:
    examples = index.select(split)
    name = split_named(split)
    return dataclasses.replace(index, splits={name: examples}) if name else index


def _write(findings: "Findings", output: Path) -> None:
    from estimator_cls.insight.corrections import manifest_text
    from estimator_cls.insight.pages import render

    if output.suffix.lower() == ".json":
        atomic.write_json(output, findings.to_json())
    elif output.suffix.lower() == ".csv":
        atomic.write_text(output, manifest_text(findings))
    else:
        atomic.write_text(output, render("audit", findings=findings))


def _print(findings: "Findings") -> None:
    for title, count in {"Images": len(findings.examples), **findings.counts()}.items():
        print(f"{title + ':':22}{count:,}")
    if findings.label_issues:
        print("The likeliest label errors (doubt, image: label -> suggestion):")
    for at, suggested, score in (findings.label_issues or [])[:_SHOWN_ISSUES]:
        example = findings.examples[at]
        given, better = (some(names) or "none" for names in (example.label_names, suggested))
        print(f"  {score:.2f}  {example.id!r}: {given} -> {better}")


@_command.entry_point
def main() -> None:
    """Audit the data, and write the findings."""
    from estimator_cls.data.readers.archive import is_archive
    from estimator_cls.insight.corrections import check_listable
    from estimator_cls.insight.data_audit import audit_data, audit_with_run, load_audited
    from estimator_cls.predictors.opening import started_run

    config, model = _command.load_config(), _command.flags.model
    if not (config.data.path or config.plugins.input):
        raise InputError("No data was given. Pass --data.")
    if model and (config.model.network or config.model.image_size):
        raise InputError("--model brings its own network. Drop --network and --image_size.")
    outputs, index = _outputs(), load_audited(config)
    audited = _chosen_split(index, _command.flags.split)
    if any(output.suffix.lower() == ".csv" for output in outputs):
        check_listable(audited)
        if config.data.path and config.data.path.is_file() and is_archive(config.data.path):
            _log.warning("The manifest will name files in the cache. To keep it, unpack the data.")
    if model:
        findings = audit_with_run(started_run(model, config.session), config, index, audited)
    else:
        findings = audit_data(config, index, audited)
    _print(findings)
    for output in outputs:
        _write(findings, output)
        print(f"Wrote {output}")
    cache.trim(config.project.cache_dir, config.project.cache_size_gb * 2**30)


if __name__ == "__main__":
    sys.exit(main())
