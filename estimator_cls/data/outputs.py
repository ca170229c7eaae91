"""The check that a command does not write into its own input data."""

from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.errors import InputError

__all__ = ["check_outside_data"]


def check_outside_data(output: Path, config: DataConfig) -> None:
    """Raise `InputError` if `output` lies inside the training or validation data.

    There it could replace an image, or be read as a class the next time.
    """
    for path in (config.path, config.eval_path):
        if path and output.resolve().is_relative_to(path.resolve()):
            raise InputError(f"{output} is inside the data, {path}. Write it somewhere else.")
