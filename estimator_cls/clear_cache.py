"""`estimator-cls clear_cache`."""

import sys

from estimator_cls import cache
from estimator_cls.cli import Command

__all__ = ["main"]

_command = Command(
    "clear_cache",
    "Delete cached scans, unpacked archives and features. Do it while no run is using them.",
)
_command.config_sources()


@_command.entry_point
def main() -> None:
    """Delete the cache."""
    folder = _command.load_config().project.cache_dir
    cache.clear(folder)
    print(f"Cleared the cache in {folder or cache.default_cache_dir()}.")


if __name__ == "__main__":
    sys.exit(main())
