"""`estimator-cls networks`."""

import sys

from estimator_cls import api
from estimator_cls.cli import Command
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command(
    "networks",
    "List the names that train's --network takes. It also takes hf://owner/name, a preset's\n"
    "folder and a .keras file.",
)


@_command.entry_point
def main() -> None:
    """Print the table of networks."""
    say(f"{'Name':20} {'Size':>4} {'GFLOP':>7}  {'Weights':37} Licence")
    for row in api.networks():
        say("{name:20} {size:>4} {gflops:>7.2f}  {weights:37} {licence}".format(**row))


if __name__ == "__main__":
    sys.exit(main())
