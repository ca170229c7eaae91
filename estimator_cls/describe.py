"""`estimator-cls describe`: see how a data set is understood."""

import json
import sys

from estimator_cls import api
from estimator_cls.cli import STDOUT, Command
from estimator_cls.errors import InputError
from estimator_cls.storage.staging import deliver_text
from estimator_cls.support.tables import print_parts
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command(
    "describe", "Say how data is read: its layout, splits and classes, and what is left out."
)
_command.data_flags()
_command.flag("check_all", bool, False, "Decode every image, and not just a sample.")
_command.output_flag("json", "Print JSON, or with a value, write it to that file.")


@_command.entry_point
def main() -> None:
    """Print the description."""
    config, given = _command.load_config(), _command.flags
    found = api.describe(check_all=given.check_all, config=config)
    text = json.dumps(found.to_json(), indent=2, ensure_ascii=given.json == STDOUT)
    if given.json == STDOUT:
        say(text)
    else:
        print_parts(found.parts())
        if given.json:
            deliver_text(given.json, f"{text}\n", config.project.cache_dir)
    if found.error:
        raise InputError(found.error)


if __name__ == "__main__":
    sys.exit(main())
