"""Errors that a user can act on. Commands print their message without a traceback."""

import difflib
from collections.abc import Iterable
from numbers import Real

__all__ = [
    "InputError",
    "RunError",
    "check_format_version",
    "counted",
    "did_you_mean",
    "one_line",
    "require_positive",
]


class InputError(ValueError):
    """Bad usage or input. Commands exit with status 2."""


class RunError(RuntimeError):
    """A run or a check failed. Commands exit with status 1."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choice; empty if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def counted(count: int, noun: str, plural: str = "") -> str:
    """Word a count for a message: "1 image", or "1,250 images"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def one_line(error: object, length: int = 300) -> str:
    """Another library's error on one line, cut to `length`, to quote in a sentence of ours."""
    return " ".join(str(error).split())[:length].rstrip(".")


def check_format_version(path: object, found: object, known: int) -> None:
    """Raise `InputError` unless a stored file's format version is `known` or an earlier one."""
    if str(found) not in map(str, range(1, known + 1)):
        raise InputError(
            f"{path} has format_version {found}, and this release reads up to {known}. "
            "Upgrade estimator-cls."
        )


def require_positive(**values: float | None) -> None:
    """Raise `InputError` for an argument that is neither None nor a number above 0."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and float(value) > 0):
            raise InputError(f"{name} is {value!r}. Give a number above 0.")
