"""`estimator-cls preview`: see what the network is given."""

import sys

from estimator_cls import api
from estimator_cls.cli import Command
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command(
    "preview", "Draw training images beside their augmented forms, from the training pipeline."
)
_command.data_flags()
_command.flag("output", str, "preview.png", "The sheet: a .png or .html file.")
_command.flag("count", int, 16, "How many images to draw.", lower_bound=1, upper_bound=1000)
_command.config_flag("image_size", "model.image_size", "224 (the default), or HEIGHTxWIDTH.")
_command.config_flag("batch_size", "train.batch_size", "MixUp and CutMix work within a batch.")
_command.config_flag("seed", "train.seed", "Decides the images and their changes.")


@_command.entry_point
def main() -> None:
    """Draw the sheet."""
    given = _command.flags
    sheet = api.preview(None, given.output, count=given.count, config=_command.load_config())
    say(f"Wrote {sheet.pairs} pairs to {sheet.path}")


if __name__ == "__main__":
    sys.exit(main())
