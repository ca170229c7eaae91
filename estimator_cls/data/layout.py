"""How a data set was understood, in words, for the user to check."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

__all__ = ["Layout", "some"]

_log = logging.getLogger(__name__)
_MOST_SHOWN = 6


def some(names: Iterable[str], limit: int = 5) -> str:
    """Quote the first few of `names` for a message, and count the rest."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more


@dataclass
class Layout:
    """The layout that was recognised, and what the user should know of it."""

    reasons: list[str] = field(default_factory=list)
    """What it is and why, with a sentence for each part that is laid out differently."""
    columns: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """For each table, its columns by their role, the unused ones included."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """What is read as it stands, but may not be all that the user meant to give."""
    settings: dict[str, Any] = field(default_factory=dict)
    """By their dotted keys, the settings that choose this reading of the data."""

    @classmethod
    def joined(cls, parts: Sequence["Layout"]) -> Self:
        """Combine the layouts of a data set's parts, and say each thing once."""
        return cls(
            list(dict.fromkeys(line for part in parts for line in part.reasons)),
            {name: roles for part in parts for name, roles in part.columns.items()},
            list(dict.fromkeys(line for part in parts for line in part.notes)),
            list(dict.fromkeys(line for part in parts for line in part.warnings)),
        )

    def column_lines(self, limit: int) -> list[str]:
        """Word the tables' columns, with up to `limit` names for each role."""
        tables: dict[str, list[str]] = {}
        for name, roles in self.columns.items():
            text = "; ".join(f"{role}: {some(names, limit)}" for role, names in roles.items())
            tables.setdefault(text, []).append(name)
        return [f"Columns of {some(names, 3)}: {text}." for text, names in tables.items()]

    def announce(self, *, labels: bool = True) -> None:
        """Log the short form. A command that reads no `labels` gets just the first line."""
        _log.info("Layout: %s", " ".join(self.reasons[:_MOST_SHOWN]))
        for line in [*self.column_lines(5), *self.notes][:_MOST_SHOWN] if labels else ():
            _log.info("%s", line)
        for line in self.warnings if labels else ():
            _log.warning("%s", line)
