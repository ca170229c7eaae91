"""Turns the arguments that the functions share into a config and local paths."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

from estimator_cls.config import Config, SessionConfig, load_config
from estimator_cls.config.loading import flatten
from estimator_cls.errors import InputError
from estimator_cls.estimator.devices.hardware import choose_kernels
from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.storage.staging import delivering
from estimator_cls.support.terminal import in_command
from estimator_cls.support.urls import Url, as_location, as_url

__all__ = [
    "Data",
    "Settings",
    "build_config",
    "check_ending",
    "optional_output",
    "require_between",
    "start_without_gpu",
]

# What `--data` takes, or labelled images in memory.
Data: TypeAlias = str | Path | Iterable[Any]
Settings: TypeAlias = Mapping[str, object]


def build_config(
    config: Config | None,
    settings: Settings | None,
    data: Data | None = None,
    arguments: Settings | None = None,
    labels: Iterable[Any] | None = None,
) -> Config:
    """Build the config of one call, from `config` or else the process-wide one.

    `settings` are laid over it, then those `arguments` that are not None, and then `data`. Images
    in memory are first written to the cache as a table, with their `labels`.
    """
    if not in_command.get():  # A later call in this process may load any network.
        choose_kernels(convolutions=True)
    given = {key: value for key, value in (arguments or {}).items() if value is not None}
    config = load_config(
        overrides={**(settings or {}), **given}, base=config or Config.get_default()
    )
    if isinstance(data, str | os.PathLike) and labels is not None:
        raise InputError(f"{data} brings its own labels. Give `labels` with a list of images.")
    if not isinstance(data, str | os.PathLike | None):
        from estimator_cls.data.frames import as_table

        data = as_table(data, labels, config.data, config.project.cache_dir)
    if data is not None:
        config = load_config(overrides={"data.path": data}, base=config)
    for value in flatten(config).values():
        if isinstance(value, Url):
            as_url(value)  # It refuses a secret before anything can save it.
    return config


def check_ending(output: str | Path, endings: tuple[str, ...], flag: str = "--output") -> None:
    """Refuse an output that is a folder, or has none of some endings."""
    as_url(output)  # It refuses a secret before the message below can show it.
    path = as_location(output)
    if Path(path).suffix.lower() not in endings or os.path.isdir(path):
        *others, last = (ending for ending in endings if ending != ".htm")
        kinds = f"{', '.join(others)} or {last}" if others else last
        raise InputError(f"{flag} must name a {kinds} file, not {path}.")


def require_between(lowest: int, highest: int, **values: float | None) -> None:
    """Raise `InputError` for an argument that is neither None nor a number in a range."""
    for name, value in values.items():
        is_within = isinstance(value, Real) and lowest <= float(value) <= highest
        if value is not None and not is_within:
            raise InputError(f"{name} is {value!r}. Give a number from {lowest:,} to {highest:,}.")


def optional_output(
    output: str | Path | None, config: Config
) -> contextlib.AbstractContextManager[Path | None]:
    """Give a local path that is delivered to `output` afterwards, or None without an output."""
    return delivering(output, config.project.cache_dir) if output else contextlib.nullcontext()


def start_without_gpu(session: SessionConfig) -> None:
    """Start TensorFlow for a command that needs no GPU, unless the user has named one.

    A Python caller keeps the GPU, because the next call may want it.
    """
    if in_command.get() and not session.gpu:
        session = session.model_copy(update={"gpu": "none"})
    start_tensorflow(session)
