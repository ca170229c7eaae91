"""`compare`: say whether one model is better than another."""

from pathlib import Path

from estimator_cls.analysis.compare.result import ModelComparison
from estimator_cls.api.arguments import Data, Settings, build_config, check_ending
from estimator_cls.config import Config
from estimator_cls.runs.model_paths import find_model
from estimator_cls.runs.remote import fetch_model
from estimator_cls.storage.staging import deliver_text
from estimator_cls.support.outputs import writing
from estimator_cls.training.labelled_data import labelled_data, with_copies_traced

__all__ = ["compare"]


def compare(
    old: str | Path,
    new: str | Path,
    data: Data | None = None,
    *,
    split: str | None = None,
    metric: str | None = None,
    output: str | Path | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
) -> ModelComparison:
    """Compare two models on the images that neither has seen, in the classes of both.

    Args:
        old: The model to compare with, in any form that `evaluate` takes.
        new: The model that the verdict is about.
        data: The images. The default is those of the new model's run, or else of the old one's.
        split: The split to score, or "all". The default is test, else val, else all.
        metric: What the verdict goes by, such as "recall:CLASS". The default is a target's recall
            and false alarms, or else accuracy or mAP.
        output: A .html file for the page of the images that were fixed and broken.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The verdict with its interval, each class's change, and both models' latency and size.

    Raises:
        InputError: A model or the data cannot be read, or no unseen image remains.
        RunError: A model rejects an image, or answers NaN.
    """
    from estimator_cls.analysis.compare.comparison import compare_models

    config = build_config(config, settings, data)
    if output is not None:
        check_ending(output, (".html",))
    with writing(output):
        before = find_model(fetch_model(old, config.project.cache_dir))
        after = find_model(fetch_model(new, config.project.cache_dir))
        index = labelled_data(after if after.run or not before.run else before, config)
        index = with_copies_traced(index, split, [before, after], config)
        comparison = compare_models(before, after, index, split, metric, config)
    if output is not None:
        deliver_text(output, comparison.html(), config.project.cache_dir)
    return comparison
