"""Whether a command may go on with what is in a run folder, and what it saves there to begin."""

import contextlib
import logging
from collections.abc import Collection

from estimator_cls.backbones.catalogue import NETWORKS
from estimator_cls.backbones.lookup import network_name, save_network
from estimator_cls.config import Config, load_config, save_config
from estimator_cls.config.loading import Settings, flatten, keys_in, shown_setting
from estimator_cls.config.scopes import Scope
from estimator_cls.data.data_record import data_changes, in_recorded_order, write_data_record
from estimator_cls.data.image_records import content_hash, has_records, seen_by, write_hashes
from estimator_cls.data.index import DataIndex
from estimator_cls.data.layout import some
from estimator_cls.errors import InputError
from estimator_cls.recipe.recipe import Recipe, stages_for, total_steps
from estimator_cls.runs import upgrade
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import installed_versions, labels_text, read_labels
from estimator_cls.runs.model_paths import StoredModel
from estimator_cls.support import atomic
from estimator_cls.support.urls import Location, local
from estimator_cls.training.held_out import write_record
from estimator_cls.training.model_files import with_copies, without_originals

__all__ = [
    "begin_run",
    "carried_settings",
    "check_ours",
    "has_ended",
    "is_finished",
    "resumed_config",
    "resumed_data",
    "stated_settings",
]

_log = logging.getLogger(__name__)
_START_AGAIN = "To start a new run, choose another --model_dir."


def stated_settings(config: Config) -> Settings:
    """The settings that the user gave a value."""
    return {k: v for k, v in flatten(config, only_set=True).items() if v is not None}


def carried_settings(run: RunFolder) -> Settings:
    """A run's saved settings, without those that belong to the machine that it was trained on."""
    config = run.read_config()
    machines = keys_in(Scope.MACHINE)
    settings = {key: value for key, value in flatten(config).items() if key not in machines}
    return settings | upgrade.implied_settings(config)


def check_ours(run: RunFolder) -> None:
    """Refuse a folder in which training would overwrite, or be mixed up with, something else."""
    taken = run.foreign_files()
    if taken:
        raise InputError(
            f"{run.path} holds {', '.join(path.name for path in taken)} but is not a run folder, "
            "and training would write there. Choose another --model_dir."
        )
    if not run.started and any(run.exports.glob("*/[0-9]*")):
        raise InputError(
            f"{run.path} holds exports but no checkpoints, so its run cannot go on, and a "
            f"new one would be mixed up with it. {_START_AGAIN}"
        )


def resumed_config(run: RunFolder, config: Config) -> tuple[Config, dict[str, str]]:
    """Lay what `config` states over the run's saved settings, or refuse a change to a fixed one.

    Returns the merged config, and a description of each change by its key.
    """
    if not run.started:
        return config, {}
    lost = upgrade.lost_sections(run.read_config())
    if lost:
        raise InputError(
            f"{run.config_file} is cut short: it lacks {some(lost)}. Restore it from a copy. "
            f"{_START_AGAIN}"
        )
    saved = carried_settings(run)
    stated = without_originals(stated_settings(config), saved)
    if stated.get("model.network"):
        stated["model.network"] = network_name(stated["model.network"])
    listed = NETWORKS.get(saved["model.network"])
    if listed and not listed.has_published_weights and not saved["model.pretrained"]:
        stated.pop("model.pretrained", None)  # It starts from random weights either way.
    changes = {
        key: f"{key} is {shown_setting(key, saved[key])} there and {shown_setting(key, value)} here"
        for key, value in stated.items()
        if key in saved and saved[key] != value and not isinstance(value, Location)
    }
    refused = [text for key, text in changes.items() if key in keys_in(Scope.FIXED)]
    if refused:
        only_decision = all(text.startswith("decision.") for text in refused)
        remedy = " `estimator-cls export` takes those flags without training." * only_decision
        raise InputError(
            f"{run.path} holds another run: {'; '.join(refused)}. {_START_AGAIN}{remedy}"
        )
    for name in ("teacher", "unlabelled"):
        if stated.get(f"train.{name}") and not saved[f"train.{name}"]:
            raise InputError(f"{run.path} was started without --{name}. {_START_AGAIN}")
    if "train.moving_average_decay" in changes and not saved["train.moving_average_decay"]:
        raise InputError(
            f"{run.path} has kept no moving averages. Start a new run that does, with "
            f"another --model_dir and --set train.warm_start.path={run.path}."
        )
    return load_config(overrides=stated, base=load_config(overrides=saved)), changes


def _trained_classes(run: RunFolder, names: tuple[str, ...]) -> tuple[str, ...]:
    """Read the run's classes. An export that has exactly `names` overrules a damaged label file."""
    with contextlib.suppress(InputError):
        export = run.newest_export()
        if export and tuple(read_labels(export)) == names:
            return names
    return run.read_labels()


def resumed_data(run: RunFolder, index: DataIndex) -> DataIndex:
    """Put the examples in the order in which the run has seen them. Other ones are refused."""
    if not run.started:
        return index
    follow = (
        f"{_START_AGAIN} With --previous {run.path}, old images keep their side of the split. "
        "Features that are already cached are not computed again."
    )
    names = tuple(index.class_names)
    saved = _trained_classes(run, names)
    if saved != names:
        extras = {"the run": set(saved) - set(names), "the data": set(names) - set(saved)}
        differences = [
            f"only {side} has {some(sorted(classes))}"
            for side, classes in extras.items()
            if classes
        ]
        detail = "; ".join(differences) or "their order differs"
        raise InputError(
            f"{run.path} was trained on other classes: {detail}. {run.labels_file.name} lists "
            f"them. {follow}"
        )
    if not run.examples_file.exists():
        _log.warning("%s is missing, so the data is taken to be unchanged.", run.examples_file)
    # Its best score would be compared with scores on other images, or on its training images.
    changes = data_changes(run.examples_file, index)
    if changes:
        raise InputError(
            f"The images differ from those that {run.path} was trained on: {changes}. {follow}"
        )
    return in_recorded_order(run.examples_file, index)


def has_ended(run: RunFolder) -> bool:
    """Whether training has come to its end, whatever became of the run's files after that."""
    state = run.checkpoints.newest_state()
    return bool(state and state.stop_reason)


def is_finished(run: RunFolder, config: Config, count: int, changes: Collection[str]) -> bool:
    """Whether the run has ended, and the `changes` to its settings give it no more to do."""
    if run.read_summary().get("status") != "finished" or "train.folds" in changes:
        return False
    state = run.checkpoints.newest_state()
    planned = total_steps(stages_for(config, count), config.train.max_steps)
    longer = "train.max_steps" in changes or "train.epochs" in changes
    return bool(state and state.stop_reason and not (longer and state.goes_on_with(planned)))


def _record_images(run: RunFolder, recipe: Recipe, index: DataIndex) -> None:
    sides = {split: set(map(content_hash, index.splits[split])) for split in ("train", "val")}
    validated = set(sides["val"])
    learnt = sides["train"] | (validated if recipe.model.learns_validation else set())
    # What was left out is as good as seen, and a gate could not tell that from its bytes.
    learnt |= {content_hash(e) for out in index.left_out.values() for e in out} - validated
    train = recipe.config.train
    for source in map(local, filter(None, (train.warm_start.path, train.teacher))):
        earlier = StoredModel("checkpoint", source, RunFolder.containing(source))
        seen = seen_by(earlier, index.select("all"))
        if seen:
            learnt |= seen.trained
            validated |= seen.validated
    write_hashes(run.trained_on_file, {"images": learnt, "validated": validated})
    write_hashes(run.split_file, sides)


def begin_run(run: RunFolder, recipe: Recipe, index: DataIndex) -> None:
    """Save all that a later command needs to go on with the run, or to rebuild its model."""
    atomic.remove_leftovers(run.path, below=False)
    atomic.remove_leftovers(run.model_files)
    save_config(with_copies(recipe.config, run.model_files), run.config_file)
    atomic.write_text(run.labels_file, labels_text(index.class_names))
    index.write_skipped(run.skipped_file)
    write_data_record(run.examples_file, index)
    write_record(run, index, validates_all=not recipe.config.train.eval_max_batches)
    if not (run.started and has_records(run)):
        _record_images(run, recipe, index)
    save_network(recipe.model.network, run)
    versions = installed_versions("keras-hub", "numpy", "Pillow").items()
    atomic.write_text(run.packages_file, "".join(f"{name}=={at}\n" for name, at in versions))
