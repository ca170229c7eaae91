"""Errors that a user can act on. Commands print their message without a traceback."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import NamedTuple, Self

__all__ = [
    "Choice",
    "ChoiceError",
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

    def reworded(self, reword: Callable[[str], str]) -> Self:
        """Change the message, and return this error with its type and all else that it holds."""
        self.args = (reword(str(self)),)
        return self


class Choice(NamedTuple):
    """One way to go on: some lines that describe it, and the flags or settings that choose it."""

    lines: Sequence[str]
    flags: Sequence[str]
    settings: Mapping[str, object]


class ChoiceError(InputError):
    """The error for a question that only the user can answer. A terminal asks it."""

    def __init__(self, question: str, choices: Sequence[Choice], closing: str) -> None:
        self.question, self.choices, self.closing = question, choices, closing
        super().__init__(self.worded(lambda choice: f"settings={choice.settings!r}"))

    def worded(self, how_to_choose: Callable[[Choice], str]) -> str:
        """Word the question and its numbered choices, each with the line that chooses it."""
        listed = (
            f"{number}. " + "\n   ".join([*choice.lines, how_to_choose(choice)])
            for number, choice in enumerate(self.choices, 1)
        )
        return "\n\n".join([self.question, *listed, self.closing])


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
