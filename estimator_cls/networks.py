"""`estimator-cls networks`."""

import sys

from estimator_cls import api
from estimator_cls.backbones.catalogue import DEFAULT_NETWORK, FAMILIES
from estimator_cls.cli import Command
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command(
    "networks",
    "List the names that train's --network takes. It also takes a .keras file, and the\n"
    "checkpoints of the families that are listed below the names.",
)


@_command.entry_point
def main() -> None:
    """Print the table of networks, and the families."""
    say(f"{'Name':20} {'Size':>4} {'GFLOP':>7}  {'Weights':41} Licence")
    for row in api.networks():
        say("{name:20} {size:>4} {gflops:>7.2f}  {weights:41} {licence}".format(**row))
    say(f"\nWithout --network, a run starts from {DEFAULT_NETWORK}, and may try others.")
    say("As hf://owner/name, or as a folder, --network also loads:")
    for family in FAMILIES:
        if family.checkpoints:
            say(f"  {family.checkpoints}")


if __name__ == "__main__":
    sys.exit(main())
