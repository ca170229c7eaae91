"""`estimator-cls explain`: where the model found its answer."""

import sys

from estimator_cls import api
from estimator_cls.cli import Command
from estimator_cls.errors import counted
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command("explain", "Draw a heat map over each image: where the model found a class.")
_command.flags_from(api.explain, renamed={"class_name": "class"})
_command.data_flags()
_command.gpu_flag()


@_command.entry_point
def main() -> None:
    """Draw the heat maps."""
    drawn = api.explain(**_command.options_for(api.explain))
    say(f"Wrote {counted(len(drawn.maps), 'heat map')}. Open {drawn.path / 'index.html'}")


if __name__ == "__main__":
    sys.exit(main())
