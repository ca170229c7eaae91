"""`estimator-cls explain`: where the model found its answer."""

import sys
from pathlib import Path

from estimator_cls.cli import Command
from estimator_cls.errors import InputError, counted, did_you_mean

__all__ = ["main"]

_command = Command("explain", "Draw a heat map over each image: where the model found a class.")
_command.flag("model", str, None, "A run folder, or a checkpoint or export in one.")
_command.data_flags()
_command.flag("output", str, "heat_maps", "The folder to write into.")
_command.flag("class", str, None, "The class to draw. Default: each image's top one.")
_command.flag("split", str, "all", "train, val, test or all.")
_command.flag("count", int, None, "Draw only this many, evenly spread.", lower_bound=1)
_command.gpu_flag()


def _check_output(output: Path) -> None:
    if output.exists() and not output.is_dir():
        raise InputError(f"--output must be a folder, and {output} is a file.")


@_command.entry_point
def main() -> None:
    """Draw the heat maps."""
    from estimator_cls.data.layout import some
    from estimator_cls.data.loading import load_data
    from estimator_cls.data.sampling import spread
    from estimator_cls.predictors.opening import started_run

    config, given = _command.load_config(), _command.flags
    output, name = Path(given.output).expanduser(), given["class"].value
    _check_output(output)
    index = load_data(config.data, cache_dir=config.project.cache_dir, keep_unlabelled=True)
    examples = index.select(given.split)
    examples = [examples[at] for at in spread(len(examples), given.count or len(examples))]
    run = started_run(given.model, config.session)
    names = run.model.class_names
    if name is not None and name not in names:
        raise InputError(
            f"--class: the model has no class {name!r}.{did_you_mean(name, names)} "
            f"Its classes: {some(names, 10)}."
        )
    from estimator_cls.insight.heat_map_pages import write_heat_maps

    write_heat_maps(run, examples, None if name is None else names.index(name), output)
    print(f"Wrote {counted(len(examples), 'heat map')}. Open {output / 'index.html'}")


if __name__ == "__main__":
    sys.exit(main())
