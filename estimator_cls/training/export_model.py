"""One `export` call: a checkpoint or an export, to a SavedModel or a converted file."""

import contextlib
import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from estimator_cls.config import Config, DecisionConfig, ExportConfig
from estimator_cls.errors import InputError
from estimator_cls.formats.record import FileFormat, Format
from estimator_cls.formats.registry import (
    SAVED_MODEL,
    check_quantization,
    file_format_of,
    format_named,
    suffixes,
)
from estimator_cls.metrics.registry import TARGET_METRICS
from estimator_cls.plugins import plugin_errors
from estimator_cls.predictors.comparison import Comparison
from estimator_cls.predictors.opening import start_for
from estimator_cls.runs.edge_files import read_description
from estimator_cls.runs.findings import Finding
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import TargetInfo, read_manifest
from estimator_cls.runs.model_paths import StoredModel, find_checkpoint, find_model
from estimator_cls.runs.remote import is_best_exports
from estimator_cls.support import atomic
from estimator_cls.support.outputs import reading
from estimator_cls.support.results import Record, Result
from estimator_cls.support.urls import Location
from estimator_cls.training.labelled_data import run_config, training_data

if TYPE_CHECKING:
    from estimator_cls.models.saved_run import SavedRun

__all__ = ["ExportResult", "check_versions_folder", "chosen_format", "export_model"]

_log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class ExportResult(Result):
    """What `export` wrote: the file or the SavedModel's version folder, and the model's step."""

    path: Location
    step: int
    # How a converted file compares with the SavedModel. None for a SavedModel.
    comparison: Comparison | None
    # Each recall or precision target, and how its threshold did on held-out images.
    rate_targets: Sequence[TargetInfo] = ()
    findings: Sequence[Finding] = ()

    def _headline(self) -> str:
        return f"step {self.step} in {self.path}"

    def _records(self) -> list[Record]:
        if not self.comparison:
            return [{"path": str(self.path), "step": self.step}]
        return [asdict(self.comparison.original), asdict(self.comparison.converted)]


def export_model(
    model_dir: str | Path, format_name: str | None, output: Path | None, config: Config
) -> ExportResult:
    """Write the model at `model_dir` in a format, by default into its run's `export` folder."""
    path = Path(model_dir).expanduser().absolute()
    target = chosen_format(format_name, output)
    run = RunFolder.containing(path)
    merged = run_config(run, config) if run else config
    # What the run's own exporters were asked for must not quantise this file unasked.
    settings = merged.export.model_copy(update={"quantize": config.export.quantize})
    check_quantization(target, settings.quantize)
    reading("the data", merged.data.path, merged.data.eval_path)

    is_whole_run = run is not None and run.path == path
    trained_decision = run.read_config().decision if run else DecisionConfig()
    decision = trained_decision.changed_by(config.decision)
    moves_decision = decision.model_dump() != trained_decision.model_dump()
    # Only a checkpoint has the answers that a threshold comes from.
    needs_checkpoint = moves_decision or (
        is_whole_run and (target is SAVED_MODEL or not RunFolder(path).newest_export())
    )
    source = find_model(find_checkpoint(path)[1] if needs_checkpoint else path)
    if source.kind == "edge_file" or (source.kind == "saved_model" and target is SAVED_MODEL):
        raise InputError(
            f"{path} is already exported. Give a run folder or one of its checkpoints."
        )
    step = source.manifest().step
    if output is None:
        if run is None:
            raise InputError(f"{path} is in no run folder. Say where to write with --output.")
        precision = f"-{settings.quantize}" if settings.quantize else ""
        output = run.exports / f"step-{step}{precision}{target.suffix}"

    if isinstance(target, FileFormat):
        target.require_packages(writing=True)
        index = training_data(source, config)
    else:
        check_versions_folder(output)
    start_for(source, config.session)
    from estimator_cls.conversion.checked_file import convert_export
    from estimator_cls.models.saved_run import open_run
    from estimator_cls.training.export_setup import simulated_graph

    with tempfile.TemporaryDirectory(prefix="estimator-cls-") as folder, plugin_errors():
        export, saved = source.path, None
        if source.kind == "checkpoint":
            saved, metrics = _evaluated(source)
            if moves_decision:
                saved, fitted = saved.with_decision(decision, Path(folder))
                metrics = {k: v for k, v in metrics.items() if k not in TARGET_METRICS} | fitted
            base = output if target is SAVED_MODEL else Path(folder, "versions")
            export = _saved_model(saved, metrics, base, settings)
        manifest = read_manifest(export)
        rate_targets = manifest.info.get("rate_targets", ())
        if not isinstance(target, FileFormat):
            return ExportResult(export, step, None, rate_targets, manifest.findings)

        graph = None
        simulated = (
            merged.train.quant and target.takes_learnt_ranges and settings.quantize == "int8"
        )
        # An export on its own is converted as it is: the ranges are in the checkpoint.
        if simulated and (is_whole_run or saved):
            graph = simulated_graph(saved or open_run(source.path))
        content, comparison = convert_export(export, target, settings, index, graph, run)
    atomic.write_bytes(output, content)
    return ExportResult(output, step, comparison, rate_targets, read_description(output).findings)


def chosen_format(asked: str | None, output: Path | None) -> Format:
    """Take the format that is asked for, or else the one that the output's ending implies."""
    if output is None:
        return format_named(asked) if asked else SAVED_MODEL
    implied = file_format_of(output) or SAVED_MODEL
    chosen = format_named(asked) if asked else implied
    if chosen is not implied or (chosen.suffix and output.is_dir()):
        wanted = f"a file that ends in {chosen.suffix}" if chosen.suffix else "a folder"
        raise InputError(f"--output {output}: the format {chosen.name} needs {wanted}.")
    if not asked and chosen is SAVED_MODEL and output.suffix[1:].isalpha():
        _log.warning(
            "%s does not end in %s, so it is a folder for a SavedModel.", output.name, suffixes()
        )
    return chosen


def check_versions_folder(output: Path) -> None:
    """Refuse an output that cannot take a SavedModel as a new numbered version."""
    if output.is_file() or (output / "saved_model.pb").exists() or RunFolder(output).is_run:
        raise InputError(f"--output {output} must be a folder of numbered versions, or a new one.")
    output, run = output.absolute(), RunFolder.containing(output)
    if is_best_exports(output) or (
        run and (output == run.exports / "best" or output.is_relative_to(run.checkpoints.folder))
    ):
        raise InputError(f"{output} belongs to the run's training. Choose another --output.")


def _evaluated(checkpoint: StoredModel) -> tuple["SavedRun", Mapping[str, float]]:
    """Open a checkpoint that is sound, with the metrics of its evaluation, if it had one."""
    from estimator_cls.estimator.checkpoints.tensor_files import read_tensors
    from estimator_cls.models.saved_run import explaining_damage, open_run

    run, step = open_run(checkpoint.path), checkpoint.manifest().step
    metrics = {"global_step": float(step)}
    with contextlib.suppress(OSError, LookupError):
        state = run.folder.checkpoints.read_state(step)
        metrics = state.last_evaluation if state.evaluated_step == step else metrics
    with explaining_damage(run.checkpoint):
        read_tensors(run.checkpoint)
    return run, metrics


def _saved_model(
    run: "SavedRun", metrics: Mapping[str, float], base: Path, settings: ExportConfig
) -> Path:
    from estimator_cls.training.export_setup import checkpoint_exporter

    with contextlib.closing(checkpoint_exporter(run, settings)) as exporter:
        return exporter.export_checkpoint(run.estimator(), base, run.checkpoint, metrics)
