"""`estimator-cls records`: write any data set as sharded TFRecords."""

import sys
from pathlib import Path

from estimator_cls.cli import Command
from estimator_cls.errors import InputError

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
    from estimator_cls.data.loading import load_data
    from estimator_cls.data.tfrecord.writing import check_output, write_records

    config = _command.load_config()
    if not _command.flags.output:
        raise InputError("Pass --output, the folder to write the records to.")
    output = Path(_command.flags.output).expanduser()
    check_output(output)
    index = load_data(config.data, cache_dir=config.project.cache_dir)
    metadata = write_records(index, output, _command.flags.shards)
    counts = ", ".join(f"{count:,} {split}" for split, count in metadata.examples.items())
    print(
        f"Wrote {counts} examples of {len(metadata.class_names)} class(es) "
        f"as {len(metadata.shards)} files in {output}"
    )


if __name__ == "__main__":
    sys.exit(main())
