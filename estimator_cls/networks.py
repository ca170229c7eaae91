"""`estimator-cls networks`."""

import sys

from estimator_cls.cli import Command
from estimator_cls.models.networks.catalogue import NETWORKS

__all__ = ["main"]

_command = Command(
    "networks",
    "List the names that train's --network takes. It also takes hf://owner/name, a preset's\n"
    "folder and a .keras file.",
)


@_command.entry_point
def main() -> None:
    """Print the table of networks."""
    rows = [("Name", "Size", "GFLOP", "Weights", "Licence")]
    for network in NETWORKS.values():
        source = network.source or "none"
        weights = f"keras.applications.{source}" if network.kind == "application" else source
        cost = f"{network.gflops:.2f}"
        rows.append((network.name, str(network.image_size), cost, weights, network.licence))
    for row in rows:
        print("{:20} {:>4} {:>7}  {:37} {}".format(*row))


if __name__ == "__main__":
    sys.exit(main())
