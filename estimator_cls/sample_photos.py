"""Draw pictures of chipped, cracked and sound washers, to try the commands without any data."""

import sys

from estimator_cls import api
from estimator_cls.cli import Command
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command("sample_photos", __doc__)
_command.flag("output", str, "photos", "A new or empty folder.")
_command.flag("count", int, 60, "The pictures of each class.", lower_bound=1, upper_bound=100_000)
_command.flag("seed", int, 0, "Another one gives other pictures.", lower_bound=0)


@_command.entry_point
def main() -> None:
    """Draw the pictures."""
    given = _command.flags
    folder = api.sample_photos(given.output, count=given.count, seed=given.seed)
    say(f"Drew {given.count:,} pictures of each class in {folder}")


if __name__ == "__main__":
    sys.exit(main())
