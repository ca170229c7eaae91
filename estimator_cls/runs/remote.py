"""Run folders and models in a bucket: fetching what a command needs, and uploading what it made."""

import contextlib
import posixpath
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from estimator_cls.config import Config, load_config
from estimator_cls.config.loading import flatten
from estimator_cls.formats.registry import FILE_FORMATS
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.working_copy import working_copy
from estimator_cls.storage import versions
from estimator_cls.storage.mirror import Mirror
from estimator_cls.storage.staging import fetch
from estimator_cls.storage.store import Store
from estimator_cls.support.urls import as_url, origin_of

__all__ = ["editing_run", "fetch_model", "is_best_exports", "with_models_fetched"]

_RUN = RunFolder(Path())
_CHECKPOINTS, _EXPORTS = str(_RUN.checkpoints.folder), str(_RUN.exports)
# The settings that name a run, and those that name any file or folder of weights.
_RUN_SETTINGS = ("train.teacher", "train.previous_run")
_WEIGHT_SETTINGS = ("train.warm_start.path", "model.weights")


def _within(key: str, folder: str | Path) -> bool:
    return not str(folder) or f"{key}/".startswith(f"{folder}/")


def _run_and_rest(url: str) -> tuple[str, str]:
    """Split a URL into its run folder and the path in it. Outside a run, the second is empty."""
    found = re.fullmatch(rf"(.*[^/])/((?:{_EXPORTS}|{_CHECKPOINTS})(?:/.*)?)", url)
    if found and Store(found[1]).file(str(_RUN.config_file)):
        return found[1], found[2]
    return url, ""


def is_best_exports(copy: Path) -> bool:
    """Whether a path is the copy of a bucket's folder in which a run publishes its best model."""
    url = origin_of(copy)
    return url is not None and _run_and_rest(url)[1] == f"{_EXPORTS}/best"


def fetch_model(given: str | Path, cache_dir: Path | None, checkpoints: bool = False) -> Path:
    """Give a local path for anything that `--model` takes, with its run's `checkpoints` if asked.

    Of a folder of versions, only the newest whole one is fetched.
    """
    url = as_url(given)
    if not url:
        return Path(given).expanduser()
    root, rest = _run_and_rest(url)
    mirror = Mirror(root, cache_dir)
    listing = mirror.store.listing()
    folders = [rest] if rest in listing or posixpath.join(rest, versions.GRAPH) in listing else []
    for parent in (rest, f"{_EXPORTS}/best"):
        folders += list(versions.whole_folders(listing, parent).values())[-1:]
    if checkpoints or _within(rest, _CHECKPOINTS):
        folders += versions.whole_folders(listing, _CHECKPOINTS).values()
    if versions.is_last(f"{rest}/{versions.GRAPH}") and rest.startswith(_EXPORTS):
        folders.append(rest)  # One version, of whichever format.
    folders += [
        str(part) for part in (*_RUN.parts, _RUN.frontier_file) if str(part) != _CHECKPOINTS
    ]
    folders += [record.file_name for record in FILE_FORMATS.values()]
    wanted = [key for key in listing if any(_within(key, folder) for folder in folders)]
    mirror.pull(listing, wanted)
    return mirror.local / rest


def with_models_fetched(
    config: Config,
    run: RunFolder | None = None,
    keys: Collection[str] = (*_RUN_SETTINGS, *_WEIGHT_SETTINGS),
) -> Config:
    """Fetch the models that a config names by URL, and return one that names their local copies.

    Args:
        config: The settings. Saving the result writes the URLs again, and not the copies' paths.
        run: The run to train. If it has started, its saved settings fill those that are null.
        keys: The settings to look at.
    """
    settings = flatten(config)
    saved = flatten(run.read_config()) if run and run.started and run.is_run else {}
    copies = {}
    for key in keys:
        url = as_url(settings[key] or saved.get(key))
        if url:
            fetch_copy = fetch_model if key in _RUN_SETTINGS else fetch
            copies[key] = fetch_copy(url, config.project.cache_dir)
    return load_config(overrides=copies, base=config) if copies else config


@contextlib.contextmanager
def editing_run(given: str | Path, cache_dir: Path | None) -> Iterator[Path]:
    """Give a local path for a `--model` into whose run folder a command writes."""
    url = as_url(given)
    root, rest = _run_and_rest(url) if url else ("", "")
    if not (rest or (root and Store(root).file(str(_RUN.config_file)))):
        yield fetch_model(given, cache_dir)
        return
    with working_copy(root, cache_dir, trains=False) as copy:
        yield copy.path / rest
