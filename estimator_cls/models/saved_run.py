"""A run folder's model, for the commands that come after training."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

from estimator_cls.config import Config
from estimator_cls.errors import InputError, one_line
from estimator_cls.estimator.checkpoints.tensor_files import DAMAGE
from estimator_cls.estimator.contract import RunConfig
from estimator_cls.estimator.estimator import Estimator
from estimator_cls.estimator.store import Store
from estimator_cls.models import parts
from estimator_cls.models.classifier import Classifier
from estimator_cls.models.decisions import DecisionVariables, read_rule
from estimator_cls.models.model_fn import model_fn
from estimator_cls.models.networks.lookup import network_of
from estimator_cls.models.recipe import ModelSpec
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import ModelInfo
from estimator_cls.runs.model_paths import find_checkpoint

__all__ = ["SavedRun", "explaining_damage", "model_info", "open_run"]


@dataclass(frozen=True)
class SavedRun:
    """One checkpoint of a run. Building its model runs the run's plug-ins, if it has any."""

    folder: RunFolder
    config: Config
    model: ModelSpec
    # The checkpoint's prefix.
    checkpoint: str

    def estimator(self) -> Estimator:
        """Make an estimator that predicts from `{"image": pixels}`."""
        run_config = RunConfig(tf_random_seed=self.config.train.seed)
        return Estimator(model_fn, self.folder.path, run_config, {"model": self.model})

    @contextlib.contextmanager
    def restored(self, *, int8: bool = False) -> Iterator[tuple[Classifier, DecisionVariables]]:
        """Yield the checkpoint's objects, which compute what an export does while this lasts.

        With `int8`, a quantisation-aware run's compute what its TFLite file does.
        """
        store, model = Store(tf.distribute.get_strategy(), 0), self.model
        with explaining_damage(self.checkpoint):
            store.load(self.checkpoint)
        with store.tracing():
            objects = parts.get_classifier(model), parts.get_decisions(model)
            exported = parts.as_exported(
                parts.get_averages(model), parts.get_simulation(model) if int8 else None
            )
        with exported:
            yield objects


def open_run(path: str | Path) -> SavedRun:
    """Open a run folder at its best checkpoint, or one of its checkpoints or exports."""
    folder, checkpoint = find_checkpoint(path)
    config = folder.read_config()
    model = ModelSpec.from_config(config, network_of(config, folder), folder.read_labels())
    return SavedRun(folder, config, model, checkpoint)


def model_info(model: ModelSpec, checkpoint: str) -> ModelInfo:
    """Describe a checkpoint's classifier for a manifest, with the decision rule fitted there."""
    network, rule = model.network, read_rule(checkpoint, model.multi_label)
    info = ModelInfo(
        network=Path(network.name).name if Path(network.name).is_absolute() else network.name,
        head=model.settings.head,
        image_size=list(model.image_size),
        multi_label=model.multi_label,
        ap_method=model.ap_method,
        preprocessing=dataclasses.asdict(model.image),
        temperature=rule.temperature,
    )
    if network.revision:
        info["network_revision"] = network.revision
    if model.learns_validation:
        info["learnt_validation"] = True
    if model.multi_label:
        info["thresholds"] = np.ravel(rule.thresholds).tolist()
    return info


@contextlib.contextmanager
def explaining_damage(checkpoint: str) -> Iterator[None]:
    """Turn a failure to read a checkpoint's files into an `InputError` that names it."""
    try:
        yield
    except DAMAGE as error:
        raise InputError(
            f"The checkpoint {Path(checkpoint).parent} is damaged or gone "
            f"({one_line(error, 200)}). Give another step, or an export."
        ) from error
