"""Progress through a pass over images: a bar on a terminal, a line now and then elsewhere."""

import datetime
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

__all__ = ["metered"]

_Batch = TypeVar("_Batch", bound=Sized)
_LINE_SECS = 10


def metered(batches: Iterable[_Batch], total: int, title: str) -> Iterator[_Batch]:
    """Yield `batches`, whose lengths add up to `total`, and show on stderr how far they are."""
    return (_with_bar if sys.stderr.isatty() else _with_lines)(batches, total, title)


def _with_bar(batches: Iterable[_Batch], total: int, title: str) -> Iterator[_Batch]:
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(
        TextColumn(title, markup=False),
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(title, total=total)
        for batch in batches:
            yield batch
            bar.advance(task, len(batch))


def _with_lines(batches: Iterable[_Batch], total: int, title: str) -> Iterator[_Batch]:
    started = shown = time.monotonic()
    done = 0
    for batch in batches:
        yield batch
        done += len(batch)
        if (now := time.monotonic()) - shown >= _LINE_SECS and done < total:
            shown = now
            left = datetime.timedelta(seconds=round((now - started) / done * (total - done)))
            print(f"{title}: {done}/{total}  {left} left", file=sys.stderr, flush=True)
