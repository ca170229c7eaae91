"""Runs a function over batches: two at a time, or so as to find the items that make one fail."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

__all__ = ["run_isolating_failures", "two_at_a_time"]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def two_at_a_time(run: Callable[[_Item], _Result], batches: Iterable[_Item]) -> Iterator[_Result]:
    """Yield the results in order. A second batch uses the cores that small ops leave idle."""
    with ThreadPoolExecutor(2) as threads:
        running: deque[Future[_Result]] = deque()
        for batch in batches:
            running.append(threads.submit(run, batch))
            if len(running) == 2:
                yield running.popleft().result()
        yield from (future.result() for future in running)


def run_isolating_failures(
    run: Callable[[Sequence[_Item]], _Result],
    batch: Sequence[_Item],
    blames_item: Callable[[Exception], bool],
) -> Iterator[tuple[Sequence[_Item], _Result | Exception]]:
    """Run a batch. If it fails, run its halves, until each item that fails stands alone.

    Args:
        run: Gives the result for some of the items.
        batch: The items.
        blames_item: Whether a bad item may have caused an error. Any other error is raised.

    Yields:
        The batch's parts in order, each with its result, or a single item with its error.
    """
    outcome: _Result | Exception
    try:
        outcome = run(batch)
    except Exception as error:
        if not blames_item(error):
            raise
        outcome = error
    if isinstance(outcome, Exception) and len(batch) > 1:
        middle = len(batch) // 2
        yield from run_isolating_failures(run, batch[:middle], blames_item)
        yield from run_isolating_failures(run, batch[middle:], blames_item)
    else:
        yield batch, outcome
