"""`estimator-cls review`: a page on which to label photos and correct labels."""

import logging
import shlex
import sys

from estimator_cls import api
from estimator_cls.cli import Command, stop_signal

__all__ = ["main"]

_log = logging.getLogger("estimator_cls.review")
_command = Command(
    "review",
    "Label photos and correct labels in a page. Each answer is saved at once in a table that\n"
    "`train` reads. Ctrl-C stops it, and the same command goes on.",
)
_command.flags_from(api.review)
_command.data_flags()
_command.config_flag(
    "network", "model.network", "The pretrained network behind the suggestions. Default: as audit."
)
_command.gpu_flag()


@_command.entry_point
def main() -> None:
    """Serve the page until a signal comes."""
    with api.review(**_command.options_for(api.review)) as review, stop_signal() as stop:
        print(f"Review: {review.url}", flush=True)
        table = shlex.quote(_command.flags.labels)
        _log.info("Open that address. Afterwards, run: estimator-cls train --data %s", table)
        while not stop.wait(1):
            pass


if __name__ == "__main__":
    sys.exit(main())
