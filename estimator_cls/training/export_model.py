"""One `export` call: a checkpoint or an export, to a SavedModel, TFLite or ONNX."""

import contextlib
import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from estimator_cls.config import Config, DecisionConfig, ExportConfig
from estimator_cls.errors import InputError, did_you_mean
from estimator_cls.metrics.registry import TARGET_METRICS
from estimator_cls.plugins import plugin_errors
from estimator_cls.predictors.comparison import Comparison
from estimator_cls.predictors.opening import start_for
from estimator_cls.runs.edge_files import FORMATS, format_of, read_description, require_packages
from estimator_cls.runs.findings import Finding
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import TargetInfo, read_manifest
from estimator_cls.runs.model_paths import StoredModel, find_checkpoint, find_model
from estimator_cls.runs.remote import is_best_exports
from estimator_cls.support import atomic
from estimator_cls.support.outputs import reading
from estimator_cls.support.results import Record, Result
from estimator_cls.training.labelled_data import run_config, training_data

if TYPE_CHECKING:
    from estimator_cls.models.saved_run import SavedRun

__all__ = ["SAVED_MODEL", "ExportResult", "check_versions_folder", "chosen_format", "export_model"]

_log = logging.getLogger(__name__)
SAVED_MODEL = "saved_model"


@dataclass(frozen=True, repr=False)
class ExportResult(Result):
    """What `export` wrote: the file or the SavedModel's version folder, and the model's step."""

    path: Path
    step: int
    # How a TFLite or ONNX file compares with the SavedModel. None for a SavedModel.
    comparison: Comparison | None
    # Each recall or precision target, and how its threshold did on held-out images.
    rate_targets: Sequence[TargetInfo] = ()
    findings: Sequence[Finding] = ()

    def _headline(self) -> str:
        return f"step {self.step} in {self.path}"

    def _records(self) -> list[Record]:
        if not (both := self.comparison):
            return [{"path": str(self.path), "step": self.step}]
        return [asdict(both.original), asdict(both.converted)]


def export_model(
    model_dir: str | Path, file_format: str | None, output: Path | None, config: Config
) -> ExportResult:
    """Write the model at `model_dir` in a format, by default into its run's `export` folder."""
    path = Path(model_dir).expanduser().absolute()
    file_format = chosen_format(file_format, output)
    run = RunFolder.containing(path)
    merged = run_config(run, config) if run else config
    # What the run's own exporters were asked for must not quantise this file unasked.
    settings = merged.export.model_copy(update={"quantize": config.export.quantize})
    if file_format == SAVED_MODEL and settings.quantize:
        raise InputError("A SavedModel is not quantised. Use --format tflite or --format onnx.")
    reading("the data", merged.data.path, merged.data.eval_path)

    whole_run = run is not None and run.path == path
    own = run.read_config().decision if run else DecisionConfig()
    decision = own.changed_by(config.decision)
    moved = decision.model_dump() != own.model_dump()
    rebuilt = whole_run and (file_format == SAVED_MODEL or not RunFolder(path).newest_export())
    rebuilt = rebuilt or moved  # Only a checkpoint has the answers that a threshold comes from.
    source = find_model(find_checkpoint(path)[1] if rebuilt else path)
    if source.kind == "edge_file" or source.kind == file_format:
        raise InputError(
            f"{path} is already exported. Give a run folder or one of its checkpoints."
        )
    step = source.manifest().step
    if output is None:
        if run is None:
            raise InputError(f"{path} is in no run folder. Say where to write with --output.")
        ending = "" if file_format == SAVED_MODEL else f".{file_format}"
        precision = f"-{settings.quantize}" if settings.quantize else ""
        output = run.exports / f"step-{step}{precision}{ending}"

    if file_format == SAVED_MODEL:
        check_versions_folder(output)
    else:
        require_packages(file_format, writing=True)
        index = training_data(source, config)
    start_for(source, config.session)
    from estimator_cls.models.saved_run import open_run
    from estimator_cls.training.export_setup import simulated_graph

    with tempfile.TemporaryDirectory(prefix="estimator-cls-") as folder, plugin_errors():
        export, saved = source.path, None
        if source.kind == "checkpoint":
            saved, metrics = _evaluated(source)
            if moved:
                saved, fitted = saved.with_decision(decision, Path(folder))
                metrics = {k: v for k, v in metrics.items() if k not in TARGET_METRICS} | fitted
            base = output if file_format == SAVED_MODEL else Path(folder, "versions")
            export = _saved_model(saved, metrics, base, settings)
        manifest = read_manifest(export)
        targets = manifest.info.get("rate_targets", ())
        if file_format == SAVED_MODEL:
            return ExportResult(export, step, None, targets, manifest.findings)
        from estimator_cls.formats.conversion import convert_export

        graph = None
        simulated = merged.train.quant and (file_format, settings.quantize) == ("tflite", "int8")
        # An export on its own is converted as it is: the ranges are in the checkpoint.
        if simulated and (whole_run or saved):
            graph = simulated_graph(saved or open_run(source.path))
        content, comparison = convert_export(export, file_format, settings, index, graph, run)
    atomic.write_bytes(output, content)
    return ExportResult(output, step, comparison, targets, read_description(output).findings)


def chosen_format(asked: str | None, output: Path | None) -> str:
    """Take the format that is asked for, or else the one that the output's ending implies."""
    known = (SAVED_MODEL, *FORMATS)
    implied = format_of(output) if output and format_of(output) in FORMATS else SAVED_MODEL
    if asked and asked not in known:
        hint = did_you_mean(asked, known)
        raise InputError(f"There is no format {asked!r}.{hint} Use one of {', '.join(known)}.")
    chosen = asked or implied
    if output and (chosen != implied or (chosen != SAVED_MODEL and output.is_dir())):
        wanted = "a folder" if chosen == SAVED_MODEL else f"a file that ends in .{chosen}"
        raise InputError(f"--output {output}: the format {chosen} needs {wanted}.")
    if output and not asked and chosen == SAVED_MODEL and format_of(output).isalpha():
        _log.warning(
            "%s ends in neither .tflite nor .onnx, so it is a folder for a SavedModel.", output.name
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
