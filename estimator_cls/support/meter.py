"""Progress: a bar on a terminal or in a notebook, and a line now and then elsewhere."""

import abc
import datetime
import html
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from estimator_cls.support.terminal import in_notebook

__all__ = ["BAR_SECS", "Bar", "metered", "new_bar", "time_left"]

_Batch = TypeVar("_Batch", bound=Sized)
BAR_SECS, _LINE_SECS = 0.25, 10


class Bar(abc.ABC):
    """A progress bar, which is visible from a call of `show` until one of `hide`."""

    @abc.abstractmethod
    def show(self, title: str, done: int, total: int | None, status: str) -> None:
        """Draw it, or draw it anew."""

    @abc.abstractmethod
    def hide(self) -> None:
        """Take it down."""


class _TerminalBar(Bar):
    def __init__(self) -> None:
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[status]}", markup=False),
            console=Console(stderr=True, soft_wrap=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=1 / BAR_SECS,
        )
        self._task = self._progress.add_task("", status="")

    def show(self, title: str, done: int, total: int | None, status: str) -> None:
        self._progress.update(
            self._task, description=title, status=status, completed=done, total=total
        )
        self._progress.start()

    def hide(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()


class _NotebookBar(Bar):
    """Plain HTML that is updated in place, which unlike a widget needs no extension."""

    _handle: Any = None

    def show(self, title: str, done: int, total: int | None, status: str) -> None:
        from IPython.display import HTML, display

        amount = f'value="{done}" max="{total}"' if total else ""
        bar = HTML(f"{html.escape(title)} <progress {amount}></progress> {html.escape(status)}")
        if self._handle:
            self._handle.update(bar)
        else:
            self._handle = display(bar, display_id=True)

    def hide(self) -> None:
        if self._handle:
            self._handle.update({"text/plain": ""}, raw=True)
            self._handle = None


def new_bar() -> Bar | None:
    """Make the kind of bar that can be shown here, if any can."""
    return _NotebookBar() if in_notebook() else _TerminalBar() if sys.stderr.isatty() else None


def time_left(seconds: float, done: int, total: int) -> str:
    """Word the time that remains, if what is `done` has taken some `seconds`."""
    return f"{datetime.timedelta(seconds=round(seconds / done * (total - done)))} left"


def metered(batches: Iterable[_Batch], total: int, title: str) -> Iterator[_Batch]:
    """Yield `batches`, whose lengths add up to `total`, and show how far they are."""
    started = shown = time.monotonic()
    done, bar = 0, None
    try:
        for batch in batches:
            yield batch
            done, now = done + len(batch), time.monotonic()
            if now - shown < BAR_SECS or not 0 < done < total:
                continue
            status = f"{done}/{total}  {time_left(now - started, done, total)}"
            if bar := bar or new_bar():
                shown = now
                bar.show(title, done, total, status)
            elif now - shown >= _LINE_SECS:
                shown = now
                print(f"{title}: {status}", file=sys.stderr, flush=True)
    finally:
        if bar:
            bar.hide()
