"""The exporters that a run's settings ask for."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_cls.config import ExportConfig
from estimator_cls.data.images.portable_resize import framing_of
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.sampling import spread
from estimator_cls.data.sources import read_encoded
from estimator_cls.errors import InputError
from estimator_cls.estimator.callbacks import Exporter
from estimator_cls.estimator.receiver import ReceiverFn
from estimator_cls.exporters.best import BestExporter
from estimator_cls.exporters.edge import EdgeExporter
from estimator_cls.exporters.latest import FinalExporter, LatestExporter
from estimator_cls.exporters.saved_model import SavedModelExporter
from estimator_cls.formats.frozen_graph import FrozenGraph, freeze
from estimator_cls.formats.record import FileFormat
from estimator_cls.formats.registry import FILE_FORMATS
from estimator_cls.models.classifier import Classifier
from estimator_cls.models.decisions import DecisionVariables
from estimator_cls.models.heat_maps import outputs_with_map
from estimator_cls.models.novelty_variables import NoveltyVariables
from estimator_cls.models.saved_run import SavedRun, model_info, open_run
from estimator_cls.models.spec import ModelSpec
from estimator_cls.plugins import build_plugin
from estimator_cls.recipe.recipe import Recipe
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import TRAINED_ON_FILE, ModelInfo
from estimator_cls.serving.image_signatures import image_receivers
from estimator_cls.serving.verification import Verifier
from estimator_cls.training.assessing import assessed

__all__ = ["answers_graph", "build_exporters", "checkpoint_exporter", "simulated_graph"]

_CHECKED_IMAGES = 3
_SAVED_MODELS = {"final": FinalExporter, "latest": LatestExporter}


def _receiver_fn(model: ModelSpec, export: ExportConfig, val: Sequence[Example]) -> ReceiverFn:
    real = [val[at] for at in spread(len(val), _CHECKED_IMAGES)]
    return lambda: image_receivers(
        model.image, model.class_names, export, map(read_encoded, real), model.has_peak
    )


def _options(model: ModelSpec, export: ExportConfig, run: RunFolder) -> dict[str, Any]:
    record = run.trained_on_file
    names = ModelInfo(input_name=export.input_name, output_names=export.output_names)
    return {
        "exports_to_keep": export.exports_to_keep,
        "assets_extra": {TRAINED_ON_FILE.name: record} if record.exists() else None,
        "labels": model.class_names,
        "tolerance": export.tolerance,
        "model_info": lambda checkpoint_path: model_info(model, checkpoint_path) | names,
        "assess": functools.partial(assessed, run, model),
    }


def checkpoint_exporter(run: SavedRun, export: ExportConfig) -> SavedModelExporter:
    """Make an exporter that writes what a run's own do, without needing its data."""
    options = _options(run.model, export, run.folder)
    return LatestExporter("step", _receiver_fn(run.model, export, ()), **options)


def answers_graph(
    model: ModelSpec,
    classifier: Classifier,
    decisions: DecisionVariables,
    novelty: NoveltyVariables | None,
) -> FrozenGraph:
    """Freeze a classifier's live objects into the graph that a converted file has."""

    def answers(images: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = outputs_with_map(classifier, images)
        decided = outputs | decisions.answers(outputs["logits"])
        return decided | (novelty.answers(outputs["embedding"]) if novelty else {})

    return freeze(answers, *model.image_size, framing_of(model.image))


def simulated_graph(run: SavedRun) -> FrozenGraph:
    """Freeze a quantisation-aware checkpoint, with its learnt ranges."""
    with run.restored(int8=True) as objects:
        return answers_graph(run.model, *objects)


def _edge_exporter(
    file_format: FileFormat, model: ModelSpec, export: ExportConfig, index: DataIndex
) -> EdgeExporter:
    if model.simulates_int8 and file_format.takes_learnt_ranges and export.quantize == "int8":
        return EdgeExporter(
            file_format, index, export, graph_of=lambda path: simulated_graph(open_run(path))
        )
    return EdgeExporter(file_format, index, export)


def build_exporters(
    recipe: Recipe, index: DataIndex, run: RunFolder, verifier: Verifier
) -> list[Exporter]:
    """Make the best exporter, the others that are listed, and the plug-ins'."""
    model, export = recipe.model, recipe.config.export
    receiver_fn = _receiver_fn(model, export, index.splits["val"])
    options = _options(model, export, run)
    mode, every = recipe.config.train.monitor_mode, export.best_every_steps
    exporters: list[Exporter] = [
        BestExporter(
            "best",
            receiver_fn,
            metric=recipe.monitor,
            mode=mode,
            every_steps=every,
            # The head's model can be served while fine-tuning goes on.
            first_step=recipe.stages[0].steps if len(recipe.stages) > 1 else None,
            margin=export.best_margin or 0.0,
            verifier=verifier,
            **options,
        )
    ]
    for name in export.exporters[1:]:
        if name in FILE_FORMATS:
            exporters.append(_edge_exporter(FILE_FORMATS[name], model, export, index))
        else:
            exporters.append(_SAVED_MODELS[name](name, receiver_fn, **options))
    for reference in model.plugins.exporters:
        offered = {"serving_input_receiver_fn": receiver_fn, "export_options": options}
        extra = build_plugin(reference, Exporter, model.plugins, config=recipe.config, **offered)
        if extra.name in [exporter.name for exporter in exporters]:
            raise InputError(f"{reference} names its exporter {extra.name!r}. Give it a free name.")
        exporters.append(extra)
    return exporters
