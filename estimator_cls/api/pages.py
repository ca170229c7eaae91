"""The functions that show a model or its data to a person: `audit`, `explain` and `report`."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from estimator_cls.api.arguments import Data, Settings, check_ending, layered
from estimator_cls.config import Config, load_config
from estimator_cls.config.loading import flatten
from estimator_cls.data.in_memory import Images, each_image
from estimator_cls.data.index import DataIndex, split_named
from estimator_cls.data.layout import some
from estimator_cls.data.loading import load_data
from estimator_cls.data.readers.archive import is_archive
from estimator_cls.data.sampling import spread
from estimator_cls.errors import InputError, counted, did_you_mean, require_positive
from estimator_cls.predictors.opening import started_run
from estimator_cls.runs.folder import Summary
from estimator_cls.runs.remote import editing_run, fetch_model
from estimator_cls.storage.staging import deliver_text, delivering
from estimator_cls.support import atomic, cache
from estimator_cls.support.outputs import reading, writing
from estimator_cls.support.results import Record, Result, framed, picture_html
from estimator_cls.support.urls import as_path, as_url, public_path

if TYPE_CHECKING:
    from estimator_cls.analysis.audit.findings import AuditFindings
    from estimator_cls.analysis.explain.heat_map_pages import HeatMap

__all__ = ["Audit", "HeatMaps", "ReportPage", "audit", "explain", "report"]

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

        for at, suggested, score in found.label_issues or ():
            yield row("label", at, suggested=suggested, score=score)
        yield from (row("outlier", at, score=score) for at, score in found.outliers or ())
        for kind, groups in {"copy": found.duplicates, "near shot": found.near_leaks}.items():
            for number, group in enumerate(groups or ()):
                yield from (row(kind, at, group=number) for at in group)

    def _repr_html_(self) -> str:
        return framed(self.html())


@dataclass(frozen=True, repr=False)
class HeatMaps(Result):
    """The folder that `explain` wrote, with each image's class, probability, peak and file."""

    path: Path
    maps: "Sequence[HeatMap]"

    def _headline(self) -> str:
        return f"{counted(len(self.maps), 'heat map')} in {self.path}"

    def _records(self) -> Iterator[Record]:
        return ({k: v for k, v in own._asdict().items() if k != "picture"} for own in self.maps)

    def _pictures(self, rows: int) -> list[str]:
        return [picture_html(own.picture, 160) for own in self.maps[:rows]]


@dataclass(frozen=True, repr=False)
class ReportPage(Result):
    """The report that was written. Its table has each class's figures."""

    path: Path
    html: str
    _summary: Summary

    def _headline(self) -> str:
        return str(self.path)

    def _records(self) -> Iterator[Record]:
        for split, classes in self._summary.get("per_class", {}).items():
            yield from ({"split": split, "class": name, **own} for name, own in classes.items())

    def _repr_html_(self) -> str:
        return framed(self.html)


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
        data: The labelled images, as for `train`.
        output: Any files to write: a .html page, the findings as .json, or a .csv table to correct.
        model: A run whose trained network gives the features. The default is a pretrained one.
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

    config = layered(config, settings, data)
    cache_dir = config.project.cache_dir
    if not (config.data.path or config.plugins.input):
        raise InputError("No data was given. Pass --data.")
    if model and (config.model.network or config.model.image_size):
        raise InputError("--model brings its own network. Drop --network and --image_size.")
    outputs = [output] if isinstance(output, str | Path) else output
    for own in outputs:
        check_ending(own, (".html", ".htm", ".json", ".csv"))
    endings = [Path(own).suffix.lower() for own in outputs]
    tables = [name for name, ending in zip(outputs, endings, strict=True) if ending == ".csv"]
    with writing(*outputs):
        audited = _chosen_split(index := load_audited(config), split)
        if tables:
            check_listable(audited)
            for table in tables:
                check_unedited(table, audited, config)
            if (path := config.data.path) and (
                as_url(path) or (path.is_file() and is_archive(path))
            ):
                _log.warning(
                    "The manifest will name files in the cache. To keep it, unpack the data."
                )
        if model:
            run = started_run(fetch_model(model, cache_dir, checkpoints=True), config.session)
            findings = audit_with_run(run, config, index, audited)
        else:
            findings = audit_data(config, index, audited)
    result = Audit(findings)
    for own, ending in zip(outputs, endings, strict=True):
        with delivering(own, cache_dir) as file:
            if ending == ".json":
                atomic.write_json(file, result.to_dict())
            elif ending == ".csv":
                check_unedited(own, audited, config)  # It may have been edited during the audit.
                write_manifest(file, findings, config)
            else:
                atomic.write_text(file, result.html())
    cache.trim(cache_dir, config.project.cache_size_gb * 2**30)
    return result


def _chosen_split(index: DataIndex, split: str) -> DataIndex:
    examples, name = index.select(split), split_named(split)
    return dataclasses.replace(index, splits={name: examples}) if name else index


def explain(
    model: str | Path,
    data: Images | None = None,
    output: str | Path = "heat_maps",
    *,
    class_name: str | None = None,
    split: str = "all",
    count: int | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
) -> HeatMaps:
    """Draw a heat map over each image, of where the model found a class.

    Args:
        model: A run folder, or a checkpoint or an export in one.
        data: One or many images, as `Model.predict` takes them.
        output: The folder to write the pictures and their page into.
        class_name: The class to draw. The default is each image's top one.
        split: The split to draw, or "all".
        count: Draw only this many, evenly spread.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The folder, and a row for each image.

    Raises:
        InputError: The data, the model, the class or the folder cannot be used.
    """
    require_positive(count=count)
    if isinstance(data, str | Path | None):
        config = layered(config, settings, data)
    else:
        images = list(each_image(data))
        config = layered(config, settings, images, labels=[None] * len(images))
    cache_dir = config.project.cache_dir
    with delivering(output, cache_dir) as folder:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"--output must be a folder, and {folder} is a file.")
        examples = load_data(config.data, cache_dir=cache_dir, keep_unlabelled=True).select(split)
        examples = [examples[at] for at in spread(len(examples), count or len(examples))]
        run = started_run(model and fetch_model(model, cache_dir, checkpoints=True), config.session)
        names = run.model.class_names
        if class_name is not None and class_name not in names:
            raise InputError(
                f"--class: the model has no class {class_name!r}.{did_you_mean(class_name, names)} "
                f"Its classes: {some(names, 10)}."
            )
        from estimator_cls.analysis.explain.heat_map_pages import write_heat_maps

        wanted = None if class_name is None else names.index(class_name)
        return HeatMaps(public_path(folder), write_heat_maps(run, examples, wanted, folder))


def report(
    model: str | Path,
    output: str | Path | None = None,
    *,
    audit: bool = True,
    data: Data | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
) -> ReportPage:
    """Write a run's report again, with an audit of its data and the checks of `validate`.

    Args:
        model: The run folder. Its best export is reported.
        output: A .html file. The default is the run's report.html.
        audit: Whether to audit the data, which takes a pass over all of it.
        data: The run's images, if they have moved.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The page, and where it was written.

    Raises:
        InputError: The run or its data cannot be read.
    """
    stated = layered(config, settings, data)
    if output:
        check_ending(output, (".html", ".htm"))
    if not model:
        raise InputError("No run was given. Pass its folder as --model.")
    with writing(output), editing_run(model, stated.project.cache_dir) as path:
        run = started_run(path, stated.session)
        config = load_config(overrides=flatten(stated, only_set=True), base=run.config)
        config = config.model_copy(update={"session": stated.session})
        reading("the data", config.data.path, config.data.eval_path)
        from estimator_cls.analysis.report.full_report import full_report

        page = full_report(run, config, audit).html()
        deliver_text(file := output or run.folder.report_file, page, stated.project.cache_dir)
        return ReportPage(public_path(as_path(file)), page, run.folder.read_summary())
