"""One `shrink` call, from its checked arguments to the file that it writes."""

import contextlib
import logging
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from estimator_cls.backbones.lookup import find_network
from estimator_cls.config import Config
from estimator_cls.errors import InputError, RunError
from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.estimator.disk import locked
from estimator_cls.estimator.interrupts import terminating_as_interrupt
from estimator_cls.estimator.versions import publish_version
from estimator_cls.formats.record import FileFormat
from estimator_cls.formats.registry import DEFAULT_FILE_FORMAT, SAVED_MODEL, suffixes
from estimator_cls.metrics.assessment import tested
from estimator_cls.metrics.registry import measure
from estimator_cls.plugins import plugin_errors
from estimator_cls.predictors.comparison import size_bytes
from estimator_cls.predictors.labelled import score_examples
from estimator_cls.predictors.opening import open_predictor
from estimator_cls.runs.edge_files import Description, format_of_file, with_description
from estimator_cls.runs.findings import blocking
from estimator_cls.runs.frontier import Budget, Frontier
from estimator_cls.runs.manifest import Manifest
from estimator_cls.runs.model_paths import StoredModel, find_checkpoint, find_export, find_model
from estimator_cls.runs.provenance import record_manifest
from estimator_cls.support import atomic
from estimator_cls.support.outputs import reading
from estimator_cls.support.results import Record, Result
from estimator_cls.support.urls import Location
from estimator_cls.training.export_model import check_versions_folder, chosen_format
from estimator_cls.training.labelled_data import run_config, training_data
from estimator_cls.training.students import unlabelled_images

__all__ = ["NothingFitsError", "ShrinkResult", "shrink_model"]

_log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class ShrinkResult(Result):
    """What `shrink` wrote, and all that it measured."""

    # The file, or the SavedModel's version folder.
    path: Location
    frontier: Frontier
    # The chosen model's accuracy or mAP on the test split with its 95% interval, if there is one.
    test_score: float | None = None
    test_interval: tuple[float, float] | None = None
    # The same score of the full model, as its run recorded it.
    full_test_score: float | None = None

    def _headline(self) -> str:
        model = self.frontier.chosen or self.frontier.full
        return f"{model.name}: {model.size_mb:.1f} MB and {model.latency_ms:.1f} ms, in {self.path}"

    def _records(self) -> Iterator[Record]:
        frontier, shown = self.frontier, {"name", "size_mb", "latency_ms", "score", "interval"}
        for candidate in (frontier.full, *frontier.candidates):
            verdict = "" if candidate is frontier.full else frontier.verdict(candidate)
            yield candidate.model_dump(include=shown) | {"result": verdict}


class NothingFitsError(RunError):
    """No candidate keeps the limits, so nothing was written. `frontier` has what was measured."""

    def __init__(self, message: str, frontier: Frontier) -> None:
        super().__init__(message)
        self.frontier = frontier


def shrink_model(
    model: str | Path, output: Path | None, format_name: str | None, budget: Budget, config: Config
) -> ShrinkResult:
    """Find the most accurate model within a budget that can be made from a run, and write it."""
    started = time.monotonic()
    target = chosen_format(format_name, output) if format_name or output else DEFAULT_FILE_FORMAT
    export = find_export(model).absolute()
    run, checkpoint = find_checkpoint(export)
    if run.read_config().model.good_centres:
        raise InputError(
            f"{run.path} flags defects that it has never seen, and no validation image can show "
            "how many of those a smaller model would miss. Use `estimator-cls export --quantize`, "
            "or train with a smaller --image_size and compare the two on defects."
        )
    output = output or run.exports / f"small{target.suffix}"
    if output.resolve().is_relative_to(run.shrink_folder.resolve()):
        raise InputError(f"{output} is in the search's own folder. Choose another --output.")
    if isinstance(target, FileFormat):
        target.require_packages(writing=True)
    else:
        check_versions_folder(output)
    student = find_network(config.model.network) if config.model.network else None
    merged = run_config(run, config)
    reading("the data", merged.data.path, merged.data.eval_path)
    index = training_data(StoredModel("checkpoint", Path(checkpoint), run), config)
    unlabelled_images(config, index)  # A wrong folder fails now, and not after the refits.

    start_tensorflow(config.session)
    from estimator_cls.models.saved_run import open_run
    from estimator_cls.shrinking.candidates import CandidateBuilder
    from estimator_cls.shrinking.designs import Designs
    from estimator_cls.shrinking.search import Search

    with (
        terminating_as_interrupt(),
        plugin_errors(),
        locked(run.shrink_folder, "searching in"),
        contextlib.closing(CandidateBuilder(run, export, index, target, config)) as builder,
    ):
        atomic.remove_leftovers(run.shrink_folder)
        designs, metric = Designs(open_run(checkpoint), export), index.task.headline_metric
        full = builder.build_saved_model(designs.original).candidate
        frontier = Frontier(
            step=find_model(export).manifest().step,
            file_format=target.name,
            budget=budget,
            metric=metric,
            images=len(builder.val),
            full=full.model_copy(update={"name": "The run's SavedModel"}),
        )
        _log.info(
            "The run's model takes %.1f MB and %.1f ms. Looking for the best within %s.",
            *(full.size_mb, full.latency_ms, budget),
        )
        seconds = config.train.time_budget
        search = Search(frontier, designs, builder, seconds and started + seconds)
        try:
            best = search.run(student)
        except KeyboardInterrupt:
            _log.info("Stopping. The same command goes on from here.")
            raise
        if not (best and best.path):
            raise NothingFitsError(_nothing_fits(frontier, search.cut_short), frontier)
        if search.cut_short:
            _log.warning("The time ran out before the search did. The same command goes on.")
        frontier.chosen, source = best.candidate, best.path
        manifest, scores = find_model(source).manifest(), None
        if test := index.splits.get("test"):
            with open_predictor(find_model(source), config.session) as predictor:
                scores = score_examples(predictor, test, "Scoring the test split")
            manifest = tested(manifest, [e.digest for e in test], scores, index.class_names)
        output = _write(source, manifest, output)
        best.candidate.size_mb = size_bytes(output) / 1e6  # With its test figures.
        frontier.write(run.frontier_file)

    for finding in blocking(manifest.findings):
        _log.warning("The gate will refuse this model. %s", finding)
    if scores is None:
        return ShrinkResult(output, frontier)
    summary = run.read_summary()
    best_entry = summary.get("best")
    same_model = best_entry and best_entry["step"] == frontier.step
    recorded = (summary.get("test") or {}).get(metric) if same_model else None
    value = measure(scores, [metric])[metric]
    return ShrinkResult(output, frontier, value, scores.headline_interval(), recorded)


def _write(source: Path, manifest: Manifest, output: Path) -> Path:
    """Copy a file, or a SavedModel as a new version, with this manifest. Return where it is."""
    if isinstance(manifest, Description):
        content = with_description(source.read_bytes(), format_of_file(source), manifest)
        atomic.write_bytes(output, content)
        return output

    def copy(folder: Path) -> None:
        shutil.copytree(source, folder, dirs_exist_ok=True)
        record_manifest(folder, manifest)

    return publish_version(output, copy)


def _nothing_fits(frontier: Frontier, cut_short: bool) -> str:
    budget, found = frontier.budget, frontier.candidates or [frontier.full]
    within_budget = [
        candidate for candidate in found if candidate.score is not None and budget.fits(candidate)
    ]
    if within_budget:
        nearest = min(within_budget, key=frontier.points_lost)
        lost = f"{frontier.points_lost(nearest):.1f} points"
        problem = f"Nothing within {budget} loses {budget.max_accuracy_drop or 0:g} points or less"
        remedy = f"It loses {lost}: raise --max_accuracy_drop or the budget, or add --unlabelled."
    else:
        nearest = min(
            found, key=lambda candidate: budget.share(candidate.size_mb, candidate.latency_ms)
        )
        problem, remedy = f"Nothing fits in {budget}", "Raise the budget to that."
        if frontier.file_format == SAVED_MODEL.name:
            remedy += f" A {suffixes()} --output is a quarter of the size, and faster."
    reached = f"{nearest.size_mb:.2f} MB and {nearest.latency_ms:.1f} ms"
    if nearest.score is not None:
        reached += f", at {nearest.score:.1%} {frontier.metric_title.replace('Acc', 'acc')}"
    if cut_short:
        remedy = "The time ran out first: raise --time_budget, and the search goes on from here."
    return f"{problem}, so nothing was written. The nearest is {nearest.name}: {reached}. {remedy}"
