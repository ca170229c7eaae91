"""Draw pictures of chipped, cracked and sound washers, to try the commands without any data."""

import sys

from estimator_cls import api
from estimator_cls.cli import Command
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command("sample_photos", __doc__)
_command.flags_from(api.sample_photos)


@_command.entry_point
def main() -> None:
    """Draw the pictures."""
    folder = api.sample_photos(**_command.options_for(api.sample_photos))
    say(f"Drew {_command.flags.count:,} pictures of each class in {folder}")


if __name__ == "__main__":
    sys.exit(main())
