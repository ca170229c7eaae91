"""`Estimator` and `train_and_evaluate`."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from easydict import EasyDict

from estimator_cls.estimator.callbacks import SessionRunHook
from estimator_cls.estimator.contract import (
    EstimatorSpec,
    EvalSpec,
    InputFn,
    ModeKeys,
    Nest,
    RunConfig,
    TrainSpec,
)
from estimator_cls.estimator.controller import run_training
from estimator_cls.estimator.distributed.evaluator_task import EvaluatorTask
from estimator_cls.estimator.distributed.remote_evaluator import RemoteEvaluator
from estimator_cls.estimator.graphs import TraceSettings, split_batch
from estimator_cls.estimator.receiver import ReceiverFn, receivers_of
from estimator_cls.estimator.runtime import Runtime, without_tf32
from estimator_cls.estimator.signatures import Signatures
from estimator_cls.estimator.stage_evaluator import LocalEvaluator
from estimator_cls.estimator.stage_trainer import planned_steps
from estimator_cls.estimator.versions import publish_version

__all__ = ["Estimator", "train_and_evaluate"]


class Estimator:
    """Trains, evaluates, predicts with and exports the model that `model_fn` describes.

    `model_fn` names any of `features`, `labels`, `mode`, `params` and `config`. An `input_fn`
    names any of `mode`, `params`, `config`, `start_step` and `input_context`, and returns a
    batched `tf.data.Dataset`. One that takes `start_step` begins at that batch of the stage; for
    any other, a resumed run reads and drops the batches that it has already used. One that takes
    `input_context` gives just this worker's share of each batch; any other gives whole batches.

    Args:
        model_fn: Returns an `EstimatorSpec`.
        model_dir: Where checkpoints and exports go. The default is a temporary folder.
        config: The seed, the devices, and how often to save.
        params: Any values, which `model_fn` and each `input_fn` get as an `EasyDict`.
    """

    def __init__(
        self,
        model_fn: Callable[..., EstimatorSpec],
        model_dir: str | Path | None = None,
        config: RunConfig | None = None,
        params: Mapping[str, object] | None = None,
    ) -> None:
        config = config or RunConfig()
        if not callable(model_fn):
            raise TypeError(f"model_fn must be a function, not a {type(model_fn).__name__}.")
        if model_dir and config.model_dir and Path(model_dir) != Path(config.model_dir):
            raise ValueError("Estimator and its RunConfig name different model_dirs. Give one.")
        folder = Path(model_dir or config.model_dir or tempfile.mkdtemp(prefix="estimator-"))
        self._runtime = Runtime(model_fn, folder, config, dict(params or {}))
        self._signatures: dict[ReceiverFn, Signatures] = {}

    @property
    def model_dir(self) -> str:
        """The folder of the checkpoints and exports."""
        return str(self._runtime.model_dir)

    @property
    def config(self) -> RunConfig:
        """The `RunConfig` in use."""
        return self._runtime.config

    @property
    def params(self) -> EasyDict:
        """A copy of the params."""
        return self._runtime.graphs.params(TraceSettings())

    def latest_checkpoint(self) -> str | None:
        """The newest checkpoint's prefix, which `tf.train.load_checkpoint` reads too."""
        return self._runtime.checkpoints.latest()

    def train(
        self,
        input_fn: InputFn,
        hooks: Sequence[SessionRunHook] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
    ) -> "Estimator":
        """Train `steps` more steps, or up to `max_steps`, or until the input or a hook stops.

        Returns:
            This estimator.

        Raises:
            ValueError: Both `steps` and `max_steps` are given.
            InputError: The input is empty, or the checkpoints are another model's.
        """
        if steps is not None and max_steps is not None:
            raise ValueError("Give steps or max_steps, not both.")
        if steps is not None and steps <= 0:
            raise ValueError(f"steps is {steps}. Give more than 0, or None.")
        run_training(self._runtime, TrainSpec(input_fn, max_steps, hooks or ()), more_steps=steps)
        return self

    def evaluate(
        self,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Sequence[SessionRunHook] | None = None,
        checkpoint_path: str | Path | None = None,
    ) -> dict[str, float]:
        """Evaluate a checkpoint, by default the latest, on `steps` batches or the whole input.

        Returns:
            The loss, the metrics and `global_step`.

        Raises:
            InputError: There is no checkpoint, or the input is empty.
        """
        with self._runtime.group.together():
            self._runtime.load(checkpoint_path)
            dataset = self._runtime.dataset(input_fn, ModeKeys.EVAL, TraceSettings())
            return self._runtime.evaluate(dataset, TraceSettings(), steps, hooks or ())

    def predict(
        self,
        input_fn: InputFn,
        predict_keys: Sequence[str] | None = None,
        *,
        checkpoint_path: str | Path | None = None,
        yield_single_examples: bool = True,
    ) -> Iterator[Any]:
        """Predict from a checkpoint, by default the latest.

        Yields:
            The predictions, or those under `predict_keys`, as NumPy values: an example at a time,
                or without `yield_single_examples` a batch.

        Raises:
            InputError: There is no checkpoint.
        """
        checkpoint_path = checkpoint_path or self.latest_checkpoint()
        for batch in self._runtime.dataset(input_fn, ModeKeys.PREDICT, TraceSettings()):
            # The caller may have loaded other weights since the last batch was handed over.
            self._runtime.load(checkpoint_path)
            features, _ = split_batch(batch)
            with without_tf32():
                predictions = _select(self._runtime.predictor(features).run(features), predict_keys)
            arrays = [tensor.numpy() for tensor in tf.nest.flatten(predictions)]
            for values in zip(*arrays, strict=True) if yield_single_examples else [arrays]:
                yield tf.nest.pack_sequence_as(predictions, list(values))

    def export_saved_model(
        self,
        export_dir_base: str | Path,
        serving_input_receiver_fn: ReceiverFn,
        assets_extra: Mapping[str, str | Path] | None = None,
        *,
        checkpoint_path: str | Path | None = None,
        before_publish: Callable[[Path, Signatures], object] | None = None,
    ) -> str:
        """Write the next numbered version under `export_dir_base`, and return its folder.

        `assets_extra` maps names under `assets.extra/` to files to copy there. `before_publish`
        gets the folder while it is still hidden from the server, to add to or to refuse.
        """
        self._runtime.load(checkpoint_path)
        if serving_input_receiver_fn not in self._signatures:
            receivers = receivers_of(serving_input_receiver_fn)
            self._signatures[serving_input_receiver_fn] = Signatures(self._runtime, receivers)
        signatures = self._signatures[serving_input_receiver_fn]

        def write(folder: Path) -> None:
            signatures.save(folder)
            for name, source in (assets_extra or {}).items():
                target = folder / "assets.extra" / name
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
            if before_publish:
                before_publish(folder, signatures)

        with without_tf32():
            return str(publish_version(export_dir_base, write))


def _select(predictions: Nest, keys: Sequence[str] | None) -> Nest:
    if keys is None:
        return predictions
    known = predictions if isinstance(predictions, Mapping) else {}
    if unknown := [key for key in keys if key not in known]:
        raise ValueError(
            f"predict_keys has {unknown}, but the predictions' keys are {list(known)}."
        )
    return {key: known[key] for key in keys}


def train_and_evaluate(
    estimator: Estimator, train_spec: TrainSpec, eval_spec: EvalSpec
) -> tuple[dict[str, float], list[Path | None]]:
    """Train, evaluate and export, going on from the latest checkpoint if there is one.

    Args:
        estimator: The model and its folder.
        train_spec: The training input, its length, its stages and its hooks.
        eval_spec: The validation input, when to evaluate, and the exporters.

    Returns:
        The last evaluation, and each exporter's newest version from this call, or None.

    Raises:
        InputError: An input is empty, or the folder is in use or holds another model.
        RunError: Training diverged, an export failed its check, or a task was lost.
        KeyboardInterrupt: A signal stopped the run, after a checkpoint was saved.
    """
    runtime = estimator._runtime
    local = LocalEvaluator(estimator, runtime, train_spec, eval_spec)
    task = runtime.group.task
    asks_the_task = task.has_evaluator and not task.is_evaluator
    evaluator = RemoteEvaluator(runtime, eval_spec) if asks_the_task else local
    if task.is_evaluator:
        state = EvaluatorTask(runtime, local, planned_steps(train_spec)).run()
    else:
        state = run_training(runtime, train_spec, evaluator)
    return state.last_evaluation, list(evaluator.exported.values())
