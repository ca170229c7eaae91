"""Finds the items that make a batch fail, when the error does not say which they are."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

__all__ = ["run_isolating_failures"]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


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
