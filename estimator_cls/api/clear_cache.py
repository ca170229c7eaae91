"""`clear_cache`: delete the cache that runs share."""

from pathlib import Path

from estimator_cls.api.arguments import Settings, build_config
from estimator_cls.config import Config
from estimator_cls.support import cache

__all__ = ["clear_cache"]


def clear_cache(*, config: Config | None = None, settings: Settings | None = None) -> Path:
    """Delete cached scans, features and copies from buckets. Do it while no run is using them.

    Args:
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The cache folder.
    """
    folder = build_config(config, settings).project.cache_dir
    cache.clear(folder)
    return folder or cache.default_cache_dir()
