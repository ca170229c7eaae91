"""A run folder's model, for the commands that come after training."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf
from easydict import EasyDict

from estimator_cls.config import Config, load_config
from estimator_cls.data.spec import ImageSpec
from estimator_cls.errors import InputError
from estimator_cls.estimator.checkpoints import checkpoint_of, run_folder_of
from estimator_cls.estimator.estimator import Estimator
from estimator_cls.estimator.specs import RunConfig
from estimator_cls.estimator.store import Store
from estimator_cls.models.classifier import Classifier
from estimator_cls.models.decisions import Decisions
from estimator_cls.models.model_fn import model_fn
from estimator_cls.models.networks import Network, network_of
from estimator_cls.models.parts import as_exported, get_classifier, get_decisions

__all__ = ["SavedRun", "open_run"]


@dataclass(frozen=True)
class SavedRun:
    """Building its model runs the plug-ins in its `model_files/`, if it has any."""

    folder: Path
    config: Config
    network: Network
    spec: ImageSpec
    class_names: tuple[str, ...]
    # The prefix of the checkpoint that the path stood for.
    checkpoint: str

    @property
    def multi_label(self) -> bool:
        return bool(self.config.data.multi_label)

    def params(self, layers: Sequence[str] = ()) -> dict[str, Any]:
        return {
            "config": self.config,
            "network": self.network,
            "class_names": self.class_names,
            "multi_label": self.multi_label,
            "fresh": False,
            "layers": list(layers),
        }

    def estimator(self, layers: Sequence[str] = ()) -> Estimator:
        """Its features are `{"image": pixels}`. It also predicts `layers`, as `layer/<name>`."""
        run_config = RunConfig(tf_random_seed=self.config.train.seed)
        return Estimator(model_fn, self.folder, run_config, self.params(layers))

    @contextlib.contextmanager
    def model(self, *, int8: bool = False) -> Iterator[tuple[Classifier, Decisions]]:
        """The checkpoint's objects. Inside the context they compute what an export does.

        With `int8`, a quantisation-aware run's compute what its TFLite file does.
        """
        store, params = Store(tf.distribute.get_strategy(), 0), EasyDict(self.params())
        store.load(self.checkpoint)
        with store.tracing():
            parts, exported = (
                (get_classifier(params), get_decisions(params)),
                as_exported(params, int8),
            )
        with exported:
            yield parts


def open_run(path: str | Path) -> SavedRun:
    """`path` is a run folder, meaning its best checkpoint, or one of its checkpoints or exports."""
    if (folder := run_folder_of(path)) is None:
        raise InputError(f"{path} is not a run folder or a part of one. Give train's --model_dir.")
    config = load_config(folder / "config.yaml")
    network = network_of(config, folder)
    spec = ImageSpec.from_config(config.data, config.model.image_size or (network.image_size,) * 2)
    classes = (folder / "labels.txt").read_text("utf-8").removesuffix("\n").split("\n")
    return SavedRun(folder, config, network, spec, tuple(classes), checkpoint_of(path))
