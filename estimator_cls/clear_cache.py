"""`estimator-cls clear_cache`."""

import sys
from collections.abc import Sequence

from estimator_cls import cache
from estimator_cls.cli import Command

__all__ = ["main"]

_command = Command(
    "clear_cache",
    "Delete cached scans, unpacked archives and features. Do it while no run is using them.",
)
_command.config_sources()


def _clear() -> None:
    folder = _command.load_config().project.cache_dir
    cache.clear(folder)
    print(f"Cleared the cache in {folder or cache.default_cache_dir()}.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, or the program's arguments, and return its exit status."""
    return _command.run(_clear, argv)


if __name__ == "__main__":
    sys.exit(main())
