"""`records`: write a data set as TFRecords."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from estimator_cls.api.arguments import Data, Settings, build_config
from estimator_cls.config import Config
from estimator_cls.data.loading import load_data
from estimator_cls.errors import require_positive
from estimator_cls.storage.staging import delivering
from estimator_cls.support.results import Record, Result
from estimator_cls.support.urls import Location, public_path

__all__ = ["Records", "records"]


@dataclass(frozen=True, repr=False)
class Records(Result):
    """The folder that `records` wrote: its classes, and the examples by split and by file."""

    path: Location
    class_names: Sequence[str]
    examples: Mapping[str, int]
    shards: Mapping[str, int]

    def _headline(self) -> str:
        counts = ", ".join(f"{count:,} {split}" for split, count in self.examples.items())
        classes, files = len(self.class_names), len(self.shards)
        return f"{counts} examples of {classes} class(es) as {files} files in {self.path}"

    def _records(self) -> list[Record]:
        return [{"file": name, "examples": count} for name, count in self.shards.items()]


def records(
    data: Data | None,
    output: str | Path,
    *,
    shards: int | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
) -> Records:
    """Write any data set as sharded TFRecords, with its class names in metadata.json.

    Args:
        data: The labelled images, as for `train`.
        output: A new or empty folder for the records.
        shards: Files per split. The default is one for about every 128 MB.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        What was written.

    Raises:
        InputError: The data cannot be read, or the folder is in use.
    """
    from estimator_cls.data.tfrecord.writing import check_output, write_records

    require_positive(shards=shards)
    config = build_config(config, settings, data)
    with delivering(output, config.project.cache_dir) as folder:
        check_output(folder)
        index = load_data(config.data, cache_dir=config.project.cache_dir)
        written = write_records(index, folder, shards)
        return Records(public_path(folder), written.class_names, written.examples, written.shards)
