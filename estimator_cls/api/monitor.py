"""`monitor`: say whether new photos have shifted from a model's usual ones."""

from collections.abc import Sequence
from pathlib import Path

from estimator_cls.analysis.monitor.result import Drift
from estimator_cls.api.arguments import Settings, build_config, check_ending
from estimator_cls.config import Config
from estimator_cls.errors import InputError, did_you_mean
from estimator_cls.metrics.drift import MEASURES
from estimator_cls.runs.model_paths import find_model
from estimator_cls.runs.remote import fetch_model
from estimator_cls.storage.staging import deliver_text
from estimator_cls.support.outputs import writing
from estimator_cls.support.urls import as_location

__all__ = ["monitor"]


def monitor(
    model: str | Path,
    data: str | Path | None = None,
    *,
    reference: str | Path | None = None,
    ignore: Sequence[str] = (),
    model_name: str | None = None,
    output: str | Path | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
) -> Drift:
    """Say whether photos, or their mix of classes, have shifted from a model's held-out images.

    Args:
        model: The model, in any form that `evaluate` takes.
        data: A folder that `serve --capture` has filled, or any new photos. They need no labels.
        reference: Usual photos that the model has not learnt from, to compare with instead.
        ignore: Measures whose shift is expected, such as "classes" or "brightness".
        model_name: Whose photos to judge, if a server has captured those of several models.
        output: A .html file for the page of examples.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The verdict, and each shift with its clearest photos.

    Raises:
        InputError: The model or the photos cannot be read.
    """
    from estimator_cls.analysis.monitor.monitoring import monitor_photos

    config = build_config(config, settings, data)
    ignore = [ignore] if isinstance(ignore, str) else ignore
    for name in sorted(set(ignore) - set(MEASURES)):
        raise InputError(
            f"--ignore: there is no measure {name!r}.{did_you_mean(name, MEASURES)} They are "
            f"{', '.join(MEASURES)}."
        )
    if output is not None:
        check_ending(output, (".html",))
    with writing(output):
        stored = find_model(fetch_model(model, config.project.cache_dir))
        usual = as_location(reference) if reference else None
        result = monitor_photos(stored, usual, ignore, model_name, config)
    if output is not None:
        deliver_text(output, result.html(), config.project.cache_dir)
    return result
