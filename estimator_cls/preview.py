"""`estimator-cls preview`: see what the network is given."""

import sys
from pathlib import Path

from estimator_cls.cli import Command
from estimator_cls.config import load_config
from estimator_cls.config.presets import whole_image_settings
from estimator_cls.errors import InputError

__all__ = ["main"]

_DEFAULT_SIZE = (224, 224)
_DEFAULT_BATCH_SIZE = 32

_command = Command(
    "preview", "Draw training images beside their augmented forms, from the training pipeline."
)
_command.data_flags()
_command.flag("output", str, "preview.png", "The sheet: a .png or .html file.")
_command.flag("count", int, 16, "How many images to draw.", lower_bound=1, upper_bound=1000)
_command.config_flag("image_size", "model.image_size", "224 (the default), or HEIGHTxWIDTH.")
_command.config_flag("batch_size", "train.batch_size", "MixUp and CutMix work within a batch.")
_command.config_flag("seed", "train.seed", "Decides the images and their changes.")


@_command.entry_point
def main() -> None:
    """Draw the sheet."""
    from estimator_cls.config import SessionConfig
    from estimator_cls.data.demo import write_digits
    from estimator_cls.data.loading import load_training_data
    from estimator_cls.data.sheet import preview_pairs, write_sheet
    from estimator_cls.data.spec import ImageSpec
    from estimator_cls.estimator.devices.startup import start_tensorflow

    config = _command.load_config()
    config = load_config(overrides=whole_image_settings(config.data), base=config)
    output = Path(_command.flags.output).expanduser()
    if output.suffix.lower() not in (".png", ".html", ".htm") or output.is_dir():
        raise InputError(f"--output must name a .png or .html file, not {output}.")
    cache_dir, seed = config.project.cache_dir, config.train.seed
    data = config.data.with_fallbacks(path=config.data.path or write_digits(cache_dir))
    index = load_training_data(data, seed=seed, cache_dir=cache_dir)

    start_tensorflow(SessionConfig(gpu="none"))
    spec = ImageSpec.from_config(data, config.model.image_size or _DEFAULT_SIZE)
    batch_size = config.train.batch_size or _DEFAULT_BATCH_SIZE
    pairs = preview_pairs(index, spec, data, batch_size, seed, _command.flags.count)
    write_sheet(pairs, output, index.name)
    print(f"Wrote {len(pairs)} pairs to {output}")


if __name__ == "__main__":
    sys.exit(main())
