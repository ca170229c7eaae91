"""The labelled images to score a model on: `--data`, or else those of the model's own run."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from estimator_cls.config import Config, load_config
from estimator_cls.data.data_record import data_changes
from estimator_cls.data.index import DataIndex
from estimator_cls.data.loading import load_data
from estimator_cls.errors import InputError
from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.features.copies import Fingerprints, duplicate_groups
from estimator_cls.metrics.neighbours import MOST_IMAGES
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.model_paths import StoredModel, find_checkpoint, find_model
from estimator_cls.support.terminal import quietly
from estimator_cls.support.urls import resolved
from estimator_cls.training.data_source import load_index
from estimator_cls.training.resume import carried_settings, stated_settings

__all__ = [
    "labelled_data",
    "run_config",
    "runs_data",
    "training_data",
    "with_copies_traced",
    "with_good_class",
]

_log = logging.getLogger(__name__)


def run_config(run: RunFolder, config: Config) -> Config:
    """Lay the settings that `config` states over the run's saved ones."""
    carried = carried_settings(run)
    if path := config.data.path:
        del carried["plugins.input"]
        trained_on = carried["data.path"]
        if not trained_on or resolved(trained_on) != resolved(path):
            # How the run's own data was laid out says nothing of other data.
            carried = {key: value for key, value in carried.items() if not key.startswith("data.")}
    return load_config(overrides=stated_settings(config), base=load_config(overrides=carried))


def with_good_class(model: StoredModel, config: Config) -> Config:
    """Have every class but an inspector's good one count as defective."""
    try:
        good = model.manifest().info.get("good")
    except InputError:  # Whatever reads the model next will say what is damaged.
        return config
    if not good:
        return config
    return config.model_copy(update={"data": config.data.with_fallbacks(good=good)})


def labelled_data(model: StoredModel, config: Config) -> DataIndex:
    """Load `config.data.path` with its own splits, or without one, the model's training data."""
    if not config.data.path:
        return training_data(model, config)
    config = run_config(model.run, config) if model.run else config
    data = with_good_class(model, config).data
    if model.manifest().info.get("multi_label"):  # Or images of no class could count as unlabelled.
        data = data.with_fallbacks(multi_label=True)
    return load_data(data, cache_dir=config.project.cache_dir, model_classes=model.class_names())


def with_copies_traced(
    index: DataIndex, split: str | None, models: Sequence[StoredModel], config: Config
) -> DataIndex:
    """Give each resized or re-encoded copy of a model's own images the hash of its original.

    A model lists the images that it has seen by their hashes, which saving one again would change.
    This needs the originals, so it does nothing for a run whose data is not on this disk.
    """
    if not config.data.path:  # The images are a run's own, which that run has searched already.
        return index
    for run in {model.run.path: model.run for model in models if model.run}.values():
        try:
            theirs = run_config(run, Config(project=config.project))
            path = theirs.data.path
            if theirs.plugins.input or not (isinstance(path, Path) and path.exists()):
                continue
            with quietly(logging.WARNING):
                splits = load_index(theirs, run).splits
        except InputError:
            continue
        originals, given = [*splits["train"], *splits["val"]], index.select(split)
        if len(originals) > MOST_IMAGES:
            continue
        examples, traced = [*originals, *given], {}
        for first, *copies in duplicate_groups(examples, Fingerprints(theirs)):
            for copy in (examples[at] for at in copies if first < len(originals) <= at):
                traced[copy] = replace(copy, copy_of=examples[first].image_digest)
        index = index.with_replaced(traced)
    return index


def runs_data(path: str | Path, config: Config) -> tuple[DataIndex, Config]:
    """Load all the images of the run that a path lies in, and give `config` its data settings."""
    run, checkpoint = find_checkpoint(path)
    index = training_data(find_model(checkpoint), config).as_given()
    return index, config.model_copy(update={"data": run_config(run, config).data})


def training_data(model: StoredModel, config: Config) -> DataIndex:
    """Load the data split as training split it, a held-out validation share included."""
    run = model.run
    if run is None:
        if not config.data.path:
            raise InputError(
                f"{model.path} is in no run folder, so it has no data. Pass --data, or put it in "
                "its run's folder to use that run's splits."
            )
        return load_index(with_good_class(model, config))
    merged = run_config(run, config)
    if merged.plugins.input:
        if model.kind != "checkpoint":
            raise InputError(
                f"The data of {run.path} comes from a plug-in, and reading an export runs no "
                f"plug-in code. Pass --data, or give a checkpoint in {run.checkpoints.folder}."
            )
        start_tensorflow(config.session)  # Before the plug-in can import it.
    try:
        index = load_index(merged, run)
    except InputError as error:
        if config.data.path:
            raise
        message = f"{error}\nThat is the data of {run.path}. If it moved, pass --data."
        raise InputError(message) from error
    changes = None if config.data.path else data_changes(run.examples_file, index)
    if changes:
        _log.warning("The run's data has changed since training: %s.", changes)
    return index
