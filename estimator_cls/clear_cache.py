"""`estimator-cls clear_cache`."""

import sys

from estimator_cls import api
from estimator_cls.cli import Command
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command(
    "clear_cache",
    "Delete cached scans, features and copies from buckets. Do it while no run is using them.",
)
_command.config_sources()


@_command.entry_point
def main() -> None:
    """Delete the cache."""
    say(f"Cleared the cache in {api.clear_cache(config=_command.load_config())}.")


if __name__ == "__main__":
    sys.exit(main())
