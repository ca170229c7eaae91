"""`evaluate` and `watch`: score a model, or each checkpoint of a run as it appears."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from estimator_cls.analysis.evaluate.result import Evaluation
from estimator_cls.analysis.evaluate.scoring import EvaluationOptions, evaluate_model, watch_run
from estimator_cls.api.arguments import Data, Settings, build_config
from estimator_cls.config import Config
from estimator_cls.errors import InputError, require_positive
from estimator_cls.runs.remote import fetch_model
from estimator_cls.support.urls import as_url, with_urls

__all__ = ["evaluate", "watch"]


def evaluate(
    model: str | Path,
    data: Data | None = None,
    *,
    split: str | None = None,
    top_k: int | Sequence[int] | None = None,
    batch_size: int = 32,
    max_batches: int | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
) -> Evaluation:
    """Score a model on labelled images.

    Args:
        model: A run folder (its best export), an export, a checkpoint, or a TFLite or ONNX file.
        data: The images. The default is those of the model's own run.
        split: The split to score, or "all". The default is test, else val.
        top_k: Also report the accuracy at each of these k. The default is 5.
        batch_size: Images at a time.
        max_batches: Score only this many batches, spread over the split.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The metrics, their interval, each class's figures and the confusion matrix.

    Raises:
        InputError: The model or the data cannot be read, or their classes differ.
        RunError: The model rejects an image, or answers NaN.
    """
    options = _evaluation_options(split, top_k, batch_size, max_batches)
    config = build_config(config, settings, data)
    result = evaluate_model(fetch_model(model, config.project.cache_dir), config, options)
    return dataclasses.replace(result, model=with_urls(result.model))


def watch(
    model_dir: str | Path,
    data: Data | None = None,
    *,
    timeout: float = 3600,
    split: str | None = None,
    top_k: int | Sequence[int] | None = None,
    batch_size: int = 32,
    max_batches: int | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
) -> Iterator[Evaluation]:
    """Score each checkpoint of a run as it appears, until its training ends.

    Args:
        model_dir: The run folder, which need not exist yet.
        timeout: While watching, the longest wait for a new checkpoint, in seconds.

    The other arguments are those of `evaluate`.

    Returns:
        An iterator with an `Evaluation` for each checkpoint.

    Raises:
        InputError: As for `evaluate`.
        RunError: No checkpoint came in time.
    """
    require_positive(timeout=timeout)
    if url := as_url(model_dir):
        raise InputError(f"--watch follows a local run folder. For {url}, leave it out.")
    config = build_config(config, settings, data)
    config.session.gpu = config.session.gpu or "none"  # The trainer has it.
    options = _evaluation_options(split, top_k, batch_size, max_batches)
    return watch_run(model_dir, config, options, timeout)


def _evaluation_options(
    split: str | None, top_k: int | Sequence[int] | None, batch_size: int, max_batches: int | None
) -> EvaluationOptions:
    ks = [top_k] if isinstance(top_k, int | str) else top_k
    for k in ks or ():
        require_positive(top_k=k)
    require_positive(batch_size=batch_size, max_batches=max_batches)
    return EvaluationOptions(split, ks, batch_size, max_batches)
