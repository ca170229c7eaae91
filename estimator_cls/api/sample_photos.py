"""`sample_photos`: draw pictures to try the commands on."""

from pathlib import Path

from estimator_cls.api.arguments import require_between
from estimator_cls.config import Config
from estimator_cls.config.section import LARGEST_INTEGER
from estimator_cls.data.sample_photos import write_sample_photos
from estimator_cls.storage.staging import delivering
from estimator_cls.support.urls import Location, public_path

__all__ = ["sample_photos"]

_MOST_PICTURES = 100_000


def sample_photos(output: str | Path = "photos", *, count: int = 60, seed: int = 0) -> Location:
    """Draw pictures of chipped, cracked and sound washers, to try things without any data.

    Args:
        output: A new or empty folder, which gets a folder for each class.
        count: The pictures of each class.
        seed: Another one gives other pictures.

    Returns:
        The folder.

    Raises:
        InputError: The folder is in use.
    """
    from estimator_cls.data.tfrecord.writing import check_output

    require_between(1, _MOST_PICTURES, count=count)
    require_between(0, LARGEST_INTEGER, seed=seed)
    with delivering(output, Config.get_default().project.cache_dir) as folder:
        check_output(folder)
        write_sample_photos(folder, count, seed)
        return public_path(folder)
