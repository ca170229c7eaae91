"""`review`: label photos and correct labels in a page."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from estimator_cls.api.arguments import Settings, build_config, check_ending, require_between
from estimator_cls.config import Config
from estimator_cls.errors import InputError
from estimator_cls.runs.remote import fetch_model, with_models_fetched
from estimator_cls.support.urls import as_url

if TYPE_CHECKING:
    from estimator_cls.reviewing.server import Review

__all__ = ["review"]


def review(
    data: str | Path | None = None,
    labels: str | Path = "labels.csv",
    *,
    model: str | Path | None = None,
    port: int = 8502,
    config: Config | None = None,
    settings: Settings | None = None,
) -> "Review":
    """Serve a page on which to label photos and to correct labels, on background threads.

    Args:
        data: A folder or a table of photos, of which all, some or none have labels.
        labels: The .csv table that gets the answers, and that `train` reads. One that exists is
            continued.
        model: A run. Its photos join the table, and its mistakes are shown with heat maps.
        port: The port on 127.0.0.1. 0 picks a free one.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The review, with the page's `url`. Call its `stop`, or use it in a `with`.

    Raises:
        InputError: The photos, the table or the run cannot be used, or the port is taken.
    """
    from estimator_cls.reviewing.server import Review
    from estimator_cls.reviewing.session import Session

    require_between(0, 65535, port=port)
    config = with_models_fetched(build_config(config, settings, data))
    check_ending(labels, (".csv",), "--labels")
    if as_url(labels):
        raise InputError(
            f"Each answer is saved on this machine. Give --labels a file, not {labels}."
        )
    table = Path(labels).expanduser()
    if config.data.path and os.path.realpath(config.data.path) == os.path.realpath(table):
        config = config.model_copy(update={"data": config.data.model_copy(update={"path": None})})
    if not (config.data.path or model or table.exists()):
        raise InputError(f"{table} does not exist yet. Give photos as --data, or a run as --model.")
    run = model and fetch_model(model, config.project.cache_dir, checkpoints=True)
    return Review(port, functools.partial(Session, table, run, config))
