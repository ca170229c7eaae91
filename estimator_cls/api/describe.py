"""`describe`: say how a data set is read."""

from estimator_cls.api.arguments import Data, Settings, build_config
from estimator_cls.config import Config
from estimator_cls.data.description import DataDescription, describe_data

__all__ = ["describe"]


def describe(
    data: Data | None = None,
    *,
    check_all: bool = False,
    config: Config | None = None,
    settings: Settings | None = None,
) -> DataDescription:
    """Say how a data set is read, without TensorFlow.

    Args:
        data: The labelled images, as for `train`.
        check_all: Decode every image, and not just a sample.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        Its layout, splits and classes, what is left out, and any warnings.

    Raises:
        InputError: The data is missing, or it is not clear how to read it.
    """
    config = build_config(config, settings, data)
    return describe_data(config.data, config.project.cache_dir, check_all)
