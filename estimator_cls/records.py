"""`estimator-cls records`: write any data set as sharded TFRecords."""

import sys

from estimator_cls import api
from estimator_cls.cli import Command
from estimator_cls.errors import InputError
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command(
    "records",
    "Write any data set as sharded TFRecords, with its class names in metadata.json.",
)
_command.data_flags()
_command.flag("output", str, None, "A new or empty folder for the records.")
_command.flag(
    "shards", int, None, "Files per split. By default, one for about every 128 MB.", lower_bound=1
)


@_command.entry_point
def main() -> None:
    """Write the records."""
    given, config = _command.flags, _command.load_config()
    if not given.output:
        raise InputError("Pass --output, the folder to write the records to.")
    say(f"Wrote {api.records(None, given.output, shards=given.shards, config=config)}")


if __name__ == "__main__":
    sys.exit(main())
