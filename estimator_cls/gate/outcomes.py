"""How a check ends. It passes by returning a sentence, and fails or is skipped by raising."""

from collections.abc import Iterable

__all__ = ["Failed", "Skipped", "fail_if", "listed"]

_SHOWN = 5


class Failed(Exception):
    """Raised by a check that finds the export at fault. The message says how."""

    def __init__(self, message: str, remedy: str = "") -> None:
        """A `remedy` takes the place of the check's usual one."""
        super().__init__(message)
        self.remedy = remedy


class Skipped(Exception):
    """Raised by a check that does not apply, or needs what an earlier check found broken."""


def listed(items: Iterable[object], separator: str = ", ") -> str:
    """Join the first few distinct items, and add a count of the rest."""
    texts = list(dict.fromkeys(map(str, items)))
    rest = f" (and {len(texts) - _SHOWN} more)" if len(texts) > _SHOWN else ""
    return separator.join(texts[:_SHOWN]) + rest


def fail_if(problems: Iterable[str]) -> None:
    """Raise `Failed` with a list of the problems, if there are any."""
    if text := listed(problems, "; "):
        raise Failed(text)
