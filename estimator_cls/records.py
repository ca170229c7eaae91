"""`estimator-cls records`: write any data set as sharded TFRecords."""

import sys

from estimator_cls import api
from estimator_cls.cli import Command
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command(
    "records",
    "Write any data set as sharded TFRecords, with its class names in metadata.json.",
)
_command.data_flags()
_command.flags_from(api.records)


@_command.entry_point
def main() -> None:
    """Write the records."""
    written = api.records(data=None, **_command.options_for(api.records))
    say(f"Wrote {written}")


if __name__ == "__main__":
    sys.exit(main())
