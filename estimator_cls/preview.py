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
_command.flags_from(api.preview)
_command.config_flag("image_size", "model.image_size", "224 (the default), or HEIGHTxWIDTH.")
_command.config_flag("batch_size", "train.batch_size", "MixUp and CutMix work within a batch.")
_command.config_flag("seed", "train.seed", "Decides the images and their changes.")


@_command.entry_point
def main() -> None:
    """Draw the sheet."""
    sheet = api.preview(**_command.options_for(api.preview))
    say(f"Wrote {sheet.pairs} pairs to {sheet.path}")


if __name__ == "__main__":
    sys.exit(main())
