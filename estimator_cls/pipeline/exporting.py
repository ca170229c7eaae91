"""The exporters that a config asks for."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from estimator_cls.config import Config, ExportConfig
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.sources import read_encoded
from estimator_cls.data.spec import ImageSpec
from estimator_cls.errors import InputError
from estimator_cls.estimator.exporter import Exporter
from estimator_cls.estimator.receiver import ReceiverFn
from estimator_cls.exporters import (
    BestExporter,
    FinalExporter,
    LatestExporter,
    OnnxExporter,
    SavedModelExporter,
    TFLiteExporter,
)
from estimator_cls.exporters.frozen_graph import FrozenGraph, freeze
from estimator_cls.exporters.image_signatures import image_receivers
from estimator_cls.models.decisions import read_decisions
from estimator_cls.models.networks import Network
from estimator_cls.pipeline.extras import plugged_in
from estimator_cls.pipeline.recipe import has_learnt_ranges
from estimator_cls.pipeline.saved_run import SavedRun, open_run

__all__ = ["build_exporters", "checkpoint_exporter", "simulated_graph"]

_CHECKED_IMAGES = 3
_SAVED_MODELS = {"final": FinalExporter, "latest": LatestExporter}
_EDGE_FILES = {"tflite": TFLiteExporter, "onnx": OnnxExporter}


def _receiver_fn(
    export: ExportConfig, spec: ImageSpec, class_names: Sequence[str], val: Sequence[Example]
) -> ReceiverFn:
    real = val[:: max(len(val) // _CHECKED_IMAGES, 1)][:_CHECKED_IMAGES]
    return lambda: image_receivers(spec, class_names, export, [read_encoded(e) for e in real])


def _options(
    config: Config, network: Network, spec: ImageSpec, class_names: Sequence[str], multi_label: bool
) -> dict[str, Any]:
    export = config.export

    def model_info(checkpoint_path: str) -> dict[str, Any]:
        return {
            "network": Path(network.name).name
            if Path(network.name).is_absolute()
            else network.name,
            **({"network_revision": network.revision} if network.revision else {}),
            "head": config.model.head,
            "image_size": [spec.height, spec.width],
            "multi_label": multi_label,
            "ap_method": config.train.ap_method,
            "preprocessing": dataclasses.asdict(spec),
            "input_name": export.input_name,
            "output_names": export.output_names,
            **read_decisions(checkpoint_path, multi_label),
        }

    return {
        "exports_to_keep": export.exports_to_keep,
        "labels": class_names,
        "tolerance": export.tolerance,
        "model_info": model_info,
    }


def checkpoint_exporter(run: SavedRun, export: ExportConfig) -> SavedModelExporter:
    """Writes what the run's own exporters do, without needing its data."""
    config = run.config.model_copy(update={"export": export})
    options = _options(config, run.network, run.spec, run.class_names, run.multi_label)
    return LatestExporter("step", _receiver_fn(export, run.spec, run.class_names, ()), **options)


def simulated_graph(path: Path) -> FrozenGraph:
    """A quantisation-aware run's checkpoint that `path` stands for, with its learnt ranges."""
    run = open_run(path)
    with run.model(int8=True) as (classifier, decisions):

        def probabilities(images: Any) -> Any:
            logits = classifier.head(classifier.run(images, 0, classifier.full_depth))
            return decisions.answers(logits)["probabilities"]

        return freeze(probabilities, run.spec.height, run.spec.width)


def build_exporters(
    config: Config, network: Network, index: DataIndex, spec: ImageSpec
) -> list[Exporter]:
    export = config.export
    receiver_fn = _receiver_fn(export, spec, index.class_names, index.splits["val"])
    options = _options(config, network, spec, index.class_names, index.multi_label)
    best = BestExporter(
        "best",
        receiver_fn,
        metric=config.train.monitor or "accuracy",
        mode=config.train.monitor_mode,
        every_steps=export.best_every_steps or 0,
        **options,
    )
    exporters: list[Exporter] = [best]
    for name in export.exporters[1:]:
        if name in _EDGE_FILES:
            graph_of = simulated_graph if has_learnt_ranges(config, name, export) else None
            exporters.append(_EDGE_FILES[name](index, export, graph_of=graph_of))
        else:
            exporters.append(_SAVED_MODELS[name](name, receiver_fn, **options))
    for reference in config.plugins.exporters:
        offered = {"serving_input_receiver_fn": receiver_fn, "export_options": options}
        exporters.append(extra := plugged_in(reference, Exporter, config, **offered))
        if [exporter.name for exporter in exporters].count(extra.name) > 1:
            raise InputError(f"{reference} names its exporter {extra.name!r}. Give it a free name.")
    return exporters
