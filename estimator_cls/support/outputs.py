"""The rule that an output is never one of the command's inputs, nor inside one.

A command says what it will write with `writing`. Whatever opens a user's data, model or config
says so with `reading`, which refuses before anything is written.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path

from estimator_cls.errors import InputError
from estimator_cls.support.urls import Location, as_location, as_url, origin_of

__all__ = ["reading", "reading_files", "writing"]

_outputs: ContextVar[tuple[Location, ...]] = ContextVar("outputs", default=())


@contextlib.contextmanager
def writing(*paths: str | Path | None) -> Iterator[None]:
    """Declare files or folders as outputs, for the length of the block."""
    declared = [as_location(path) for path in paths if path]
    token = _outputs.set((*_outputs.get(), *declared))
    try:
        yield
    finally:
        _outputs.reset(token)


def _identity(path: str | Path) -> tuple[int, int] | None:
    """Tell files apart, whatever links or letter case lead to them."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _url(path: str | Path) -> str | None:
    return as_url(path) or origin_of(path)


def _refusal(output: Location, what: str, path: str | Path) -> InputError:
    place = " that this command reads" if os.path.isfile(output) else f", {path}"
    return InputError(f"{output} is inside {what}{place}. Write it somewhere else.")


def reading(what: str, *paths: str | Path | None) -> None:
    """Raise `InputError` if an output is one of some files or folders, or lies below one."""
    for output in _outputs.get():
        if url := _url(output):
            for path in filter(None, paths):
                if f"{url}/".startswith(f"{_url(path)}/"):
                    raise _refusal(output, what, path)
            continue
        real = Path(os.path.realpath(output))
        around = {*map(_identity, (real, *real.parents, Path(output).parent))} - {None}
        for path in filter(None, paths):
            if _identity(path) in around or real.is_relative_to(os.path.realpath(path)):
                raise _refusal(output, what, path)


def reading_files(what: str, paths: Iterable[str | Path]) -> None:
    """Do as `reading` for any number of files. It costs nothing unless an output exists."""
    outputs = (output for output in _outputs.get() if _url(output) or os.path.isfile(output))
    if taken := {_url(output) or _identity(output): output for output in outputs}:
        for path in paths:
            if output := taken.get(origin_of(path) or _identity(path)):
                raise _refusal(output, what, path)
