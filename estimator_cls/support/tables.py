"""Lines and tables for a terminal, in which users' text stays text."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from estimator_cls.support.urls import with_urls

__all__ = ["literal", "print_parts", "table"]


def literal(text: str) -> Text:
    """Show text as it is, with neither rich's markup nor a terminal's control codes."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in with_urls(text)))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Make a table whose first column has names, and whose others have figures."""
    made = Table(box=None, pad_edge=False)
    for position, name in enumerate(header):
        made.add_column(literal(name), justify="right" if position else "left", overflow="fold")
    for row in rows:
        made.add_row(*map(literal, row))
    return made


def print_parts(parts: Iterable[RenderableType]) -> None:
    """Print lines and tables. Only tables are folded, and only on a terminal."""
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    for part in parts:
        is_line = isinstance(part, str)
        console.print(literal(part) if isinstance(part, str) else part, soft_wrap=is_line)
