"""`estimator-cls explain`: where the model found its answer."""

import sys

from estimator_cls import api
from estimator_cls.cli import Command
from estimator_cls.errors import counted
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command("explain", "Draw a heat map over each image: where the model found a class.")
_command.flag("model", str, None, "A run folder, or a checkpoint or export in one.")
_command.data_flags()
_command.flag("output", str, "heat_maps", "The folder to write into.")
_command.flag("class", str, None, "The class to draw. Default: each image's top one.")
_command.flag("split", str, "all", "train, val, test or all.")
_command.flag("count", int, None, "Draw only this many, evenly spread.", lower_bound=1)
_command.gpu_flag()


@_command.entry_point
def main() -> None:
    """Draw the heat maps."""
    given = _command.flags
    options = {"class_name": given["class"].value, "split": given.split, "count": given.count}
    drawn = api.explain(given.model, None, given.output, config=_command.load_config(), **options)
    say(f"Wrote {counted(len(drawn.maps), 'heat map')}. Open {drawn.path / 'index.html'}")


if __name__ == "__main__":
    sys.exit(main())
