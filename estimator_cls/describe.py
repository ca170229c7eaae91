"""`estimator-cls describe`: see how a data set is understood."""

import json
import sys
from pathlib import Path

from estimator_cls import atomic
from estimator_cls.cli import STDOUT, Command
from estimator_cls.data.description import describe_data
from estimator_cls.errors import InputError
from estimator_cls.tables import print_parts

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
    found = describe_data(config.data, config.project.cache_dir, given.check_all)
    if given.json == STDOUT:
        print(json.dumps(found.to_json(), indent=2))
    else:
        print_parts(found.parts())
        if given.json:
            atomic.write_json(Path(given.json).expanduser(), found.to_json())
    if found.error:
        raise InputError(found.error)


if __name__ == "__main__":
    sys.exit(main())
