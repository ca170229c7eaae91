"""`audit`: find what to fix in a data set."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from estimator_cls.api.arguments import Data, Settings, build_config, check_ending
from estimator_cls.config import Config
from estimator_cls.data.index import DataIndex, split_named
from estimator_cls.data.readers.archive import is_archive
from estimator_cls.errors import InputError
from estimator_cls.predictors.opening import started_run
from estimator_cls.runs.remote import fetch_model, with_models_fetched
from estimator_cls.storage.staging import delivering
from estimator_cls.support import atomic, cache
from estimator_cls.support.outputs import writing
from estimator_cls.support.results import Record, Result, framed
from estimator_cls.support.urls import Url
from estimator_cls.training.labelled_data import runs_data

if TYPE_CHECKING:
    from estimator_cls.analysis.audit.findings import AuditFindings

__all__ = ["Audit", "audit"]

_log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Audit(Result):
    """What an audit has found. Its table has a row for each image that needs a look."""

    _findings: "AuditFindings"

    @property
    def counts(self) -> dict[str, int]:
        """The number of images, and of each kind of finding, by its title."""
        return {"Images": len(self._findings.examples), **self._findings.counts()}

    def to_dict(self) -> dict[str, Any]:
        """Give the findings by the images' ids, as an `--output` that ends in .json has them."""
        return self._findings.to_json()

    def html(self) -> str:
        """Render the page that shows the images."""
        from estimator_cls.analysis.pages import render

        return render("audit", findings=self._findings)

    def _headline(self) -> str:
        return ", ".join(f"{title.lower()}: {n:,}" for title, n in self.counts.items() if n)

    def _records(self) -> Iterator[Record]:
        found = self._findings

        def row(kind: str, at: int, **more: object) -> Record:
            example = found.examples[at]
            facts = {"id": example.id, "split": found.splits[at], "labels": example.label_names}
            return {
                "finding": kind,
                **facts,
                "suggested": None,
                "score": None,
                "group": None,
            } | more

        for at, suggested, score, _ in found.label_issues or ():
            yield row("label", at, suggested=suggested, score=score)
        yield from (row("outlier", at, score=score) for at, score in found.outliers or ())
        for kind, groups in {"copy": found.duplicates, "near shot": found.near_leaks}.items():
            for number, group in enumerate(groups or ()):
                yield from (row(kind, at, group=number) for at in group)

    def _repr_html_(self) -> str:
        return framed(self.html())


def audit(
    data: Data | None = None,
    output: str | Path | Sequence[str | Path] = (),
    *,
    model: str | Path | None = None,
    split: str = "all",
    config: Config | None = None,
    settings: Settings | None = None,
) -> Audit:
    """Find likely label errors, copies, leaks between splits, outliers and tiny classes.

    Args:
        data: The labelled images, as for `train`. The default is those of `model`.
        output: Any files to write: a .html page, the findings as .json, or a .csv table to correct.
        model: A run whose trained network gives the features, and whose images are the default
            data. Without it, a pretrained network gives them.
        split: The split to audit, or "all".
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The findings.

    Raises:
        InputError: The data, the model or an output cannot be used.
    """
    from estimator_cls.analysis.audit.corrections import (
        check_listable,
        check_unedited,
        write_manifest,
    )
    from estimator_cls.analysis.audit.data_audit import audit_data, audit_with_run, load_audited

    config = build_config(config, settings, data)
    cache_dir = config.project.cache_dir
    has_data = config.data.path or config.plugins.input
    if not (has_data or model):
        raise InputError("No data was given. Pass --data, or a run as --model.")
    if model and (config.model.network or config.model.image_size):
        raise InputError("--model brings its own network. Drop --network and --image_size.")
    outputs = [output] if isinstance(output, str | Path) else output
    for name in outputs:
        check_ending(name, (".html", ".htm", ".json", ".csv"))
    endings = [Path(name).suffix.lower() for name in outputs]
    tables = [name for name, ending in zip(outputs, endings, strict=True) if ending == ".csv"]
    with writing(*outputs):
        model = model and fetch_model(model, cache_dir, checkpoints=True)
        if has_data or not model:
            index = load_audited(config)
        else:
            index, config = runs_data(model, config)
        audited = _chosen_split(index, split)
        if tables:
            check_listable(audited)
            for table in tables:
                check_unedited(table, audited, config)
            path = config.data.path
            if path and (isinstance(path, Url) or (path.is_file() and is_archive(path))):
                _log.warning(
                    "The manifest will name files in the cache. To keep it, unpack the data."
                )
        if model:
            run = started_run(model, config.session)
            findings = audit_with_run(run, config, index, audited)
        else:
            findings = audit_data(with_models_fetched(config), index, audited)
    result = Audit(findings)
    for name, ending in zip(outputs, endings, strict=True):
        with delivering(name, cache_dir) as file:
            if ending == ".json":
                atomic.write_json(file, result.to_dict())
            elif ending == ".csv":
                check_unedited(name, audited, config)  # It may have been edited during the audit.
                write_manifest(file, findings, config)
            else:
                atomic.write_text(file, result.html())
    cache.trim(cache_dir, config.project.cache_size_gb * 2**30)
    return result


def _chosen_split(index: DataIndex, split: str) -> DataIndex:
    examples, name = index.select(split), split_named(split)
    return dataclasses.replace(index, splits={name: examples}) if name else index
