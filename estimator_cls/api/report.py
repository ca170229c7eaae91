"""`report`: write a run's report again, in full."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from estimator_cls.api.arguments import Data, Settings, build_config, check_ending
from estimator_cls.config import Config, load_config
from estimator_cls.config.loading import flatten
from estimator_cls.errors import InputError, require_positive
from estimator_cls.predictors.opening import started_run
from estimator_cls.runs.folder import Summary
from estimator_cls.runs.remote import editing_run, with_models_fetched
from estimator_cls.storage.staging import deliver_text
from estimator_cls.support.outputs import reading, writing
from estimator_cls.support.results import Record, Result, framed
from estimator_cls.support.urls import Location, as_location, public_path

__all__ = ["ReportPage", "report"]


@dataclass(frozen=True, repr=False)
class ReportPage(Result):
    """The report that was written. Its table has each class's figures."""

    path: Location
    html: str
    _summary: Summary

    def _headline(self) -> str:
        return str(self.path)

    def _records(self) -> Iterator[Record]:
        for split, classes in self._summary.get("per_class", {}).items():
            for name, figures in classes.items():
                yield {"split": split, "class": name, **figures}

    def _repr_html_(self) -> str:
        return framed(self.html)


def report(
    model: str | Path,
    output: str | Path | None = None,
    *,
    audit: bool = True,
    most: int | None = None,
    data: Data | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
) -> ReportPage:
    """Write a run's report again, with an audit of its data and the checks of `validate`.

    Args:
        model: The run folder. Its best export is reported.
        output: A .html file. The default is the run's report.html.
        audit: Audit the data, which takes a pass over all of it.
        most: How many items each list shows. The default is 12.
        data: The run's images, if they have moved.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The page, and where it was written.

    Raises:
        InputError: The run or its data cannot be read.
    """
    require_positive(most=most)
    stated = build_config(config, settings, data)
    if output:
        check_ending(output, (".html", ".htm"))
    if not model:
        raise InputError("No run was given. Pass its folder as --model.")
    with writing(output), editing_run(model, stated.project.cache_dir) as path:
        run = started_run(path, stated.session)
        config = load_config(overrides=flatten(stated, only_set=True), base=run.config)
        config = config.model_copy(update={"session": stated.session})
        reading("the data", config.data.path, config.data.eval_path)
        if audit:  # It may run on the weights that the run began with.
            config = with_models_fetched(config, keys=["model.weights"])
        from estimator_cls.analysis.report.full_report import full_report

        page = full_report(run, config, audit, most).html()
        file = output or run.folder.report_file
        deliver_text(file, page, stated.project.cache_dir)
        return ReportPage(public_path(as_location(file)), page, run.folder.read_summary())
