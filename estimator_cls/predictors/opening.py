"""From a stored model to its predictor. Only a checkpoint runs a run folder's plug-in code."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from estimator_cls.backbones.catalogue import has_convolutions
from estimator_cls.config import SessionConfig
from estimator_cls.errors import InputError
from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.predictors.exported import EdgePredictor, SavedModelPredictor
from estimator_cls.predictors.interface import Predictor
from estimator_cls.runs.model_paths import StoredModel, find_checkpoint, find_model

if TYPE_CHECKING:
    from estimator_cls.models.saved_run import SavedRun

__all__ = ["open_predictor", "start_for", "started_run"]

_log = logging.getLogger(__name__)


def start_for(model: StoredModel, session: SessionConfig) -> None:
    """Start TensorFlow on the session's devices, with the kernels that suit the model."""
    start_tensorflow(session, convolutions=has_convolutions(model.manifest().info.get("network")))


def started_run(path: str | Path | None, session: SessionConfig) -> "SavedRun":
    """Start TensorFlow, and open the checkpoint that a path in a run folder stands for."""
    if not path:
        raise InputError("No run was given. Pass its folder as --model.")
    _, checkpoint = find_checkpoint(path)
    start_for(find_model(checkpoint), session)
    from estimator_cls.models.saved_run import open_run

    return open_run(checkpoint)


def open_predictor(
    model: StoredModel,
    session: SessionConfig,
    extras: Sequence[str] = (),
    layers: Sequence[str] = (),
) -> Predictor:
    """Start TensorFlow and load a model. `extras` may name `logits` and `embeddings`."""
    if model.kind == "edge_file" and (extras or layers):
        raise InputError(
            f"{model.path} gives its answers only. For logits, embeddings or layers, give the "
            "run folder as --model."
        )
    start_for(model, session)
    if model.kind == "edge_file":
        return EdgePredictor.open(model.path)
    if model.kind == "saved_model" and not layers:
        return SavedModelPredictor.open(model.path, extras)
    from estimator_cls.predictors.from_checkpoint import CheckpointPredictor

    _, checkpoint = find_checkpoint(model.path)
    if model.kind != "checkpoint":
        _log.info("Inner layers need a checkpoint: using %s.", Path(checkpoint).parent)
    return CheckpointPredictor(checkpoint, extras, layers)
