"""The functions that need no trained model: those for data, and the list of networks."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from estimator_cls.api.arguments import Data, Settings, check_ending, layered, without_gpu
from estimator_cls.backbones.catalogue import NETWORKS
from estimator_cls.config import Config, load_config
from estimator_cls.config.presets import whole_image_settings
from estimator_cls.data.description import DataDescription, describe_data
from estimator_cls.data.layout import some
from estimator_cls.data.loading import load_data, load_training_data
from estimator_cls.data.sample_photos import write_sample_photos
from estimator_cls.errors import counted, require_positive
from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.storage.staging import delivering
from estimator_cls.support import cache
from estimator_cls.support.results import Record, Result, framed, picture_html
from estimator_cls.support.urls import public_path

__all__ = [
    "Networks",
    "Preview",
    "Records",
    "clear_cache",
    "describe",
    "networks",
    "preview",
    "records",
    "sample_photos",
]

_PREVIEW_SIZE, _PREVIEW_BATCH = (224, 224), 32


@dataclass(frozen=True, repr=False)
class Preview(Result):
    """The sheet that `preview` wrote, and how many pairs of images it has."""

    path: Path
    pairs: int
    _content: bytes

    def _headline(self) -> str:
        return f"{counted(self.pairs, 'pair')} in {self.path}"

    def _records(self) -> list[Record]:
        return [{"path": str(self.path), "pairs": self.pairs}]

    def _repr_html_(self) -> str:
        if self.path.suffix.lower() != ".png":
            return framed(self._content.decode())
        return picture_html(
            f"data:image/png;base64,{base64.b64encode(self._content).decode()}", 900
        )


@dataclass(frozen=True, repr=False)
class Records(Result):
    """The folder that `records` wrote: its classes, and the examples by split and by file."""

    path: Path
    class_names: Sequence[str]
    examples: Mapping[str, int]
    shards: Mapping[str, int]

    def _headline(self) -> str:
        counts = ", ".join(f"{count:,} {split}" for split, count in self.examples.items())
        classes, files = len(self.class_names), len(self.shards)
        return f"{counts} examples of {classes} class(es) as {files} files in {self.path}"

    def _records(self) -> list[Record]:
        return [{"file": name, "examples": count} for name, count in self.shards.items()]


class Networks(Result, list[dict[str, Any]]):
    """A list with each network's `name`, input `size`, `gflops`, `weights` and `licence`."""

    def _headline(self) -> str:
        return some([own["name"] for own in self])

    def _records(self) -> Iterable[Record]:
        return self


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
    config = layered(config, settings, data)
    return describe_data(config.data, config.project.cache_dir, check_all)


def preview(
    data: Data | None = None,
    output: str | Path = "preview.png",
    *,
    count: int = 16,
    config: Config | None = None,
    settings: Settings | None = None,
) -> Preview:
    """Draw training images beside their augmented forms, from the training pipeline.

    Args:
        data: The labelled images, as for `train`. None shows the demo's.
        output: The sheet, a .png or .html file.
        count: How many images to draw.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The sheet.

    Raises:
        InputError: The data or the output cannot be used.
    """
    from estimator_cls.data.demo import write_digits
    from estimator_cls.data.images.spec import ImageSpec
    from estimator_cls.data.sheet import preview_pairs, write_sheet

    require_positive(count=count)
    config = layered(config, settings, data)
    config = load_config(overrides=whole_image_settings(config.data), base=config)
    check_ending(output, (".png", ".html", ".htm"))
    cache_dir, seed = config.project.cache_dir, config.train.seed
    own = config.data.with_fallbacks(path=config.data.path or write_digits(cache_dir))
    with delivering(output, cache_dir) as file:
        index = load_training_data(own, seed=seed, cache_dir=cache_dir)
        start_tensorflow(without_gpu(config.session))
        spec = ImageSpec.from_config(own, config.model.image_size or _PREVIEW_SIZE)
        batch_size = config.train.batch_size or _PREVIEW_BATCH
        write_sheet(
            pairs := preview_pairs(index, spec, own, batch_size, seed, count), file, index.name
        )
        return Preview(public_path(file), len(pairs), file.read_bytes())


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
        output: A new or empty folder.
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
    config = layered(config, settings, data)
    with delivering(output, config.project.cache_dir) as folder:
        check_output(folder)
        made = write_records(
            load_data(config.data, cache_dir=config.project.cache_dir), folder, shards
        )
        return Records(public_path(folder), made.class_names, made.examples, made.shards)


def sample_photos(output: str | Path = "photos", *, count: int = 60, seed: int = 0) -> Path:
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

    require_positive(count=count)
    with delivering(output, Config.get_default().project.cache_dir) as folder:
        check_output(folder)
        write_sample_photos(folder, count, seed)
        return public_path(folder)


def networks() -> Networks:
    """List the networks that `train` takes by name.

    Returns:
        A row for each.
    """
    rows = Networks()
    for own in NETWORKS.values():
        weights = f"keras.applications.{own.source}" if own.kind == "application" else own.source
        facts = {"name": own.name, "size": own.image_size, "gflops": own.gflops}
        rows.append(facts | {"weights": weights or "none", "licence": own.licence})
    return rows


def clear_cache(*, config: Config | None = None, settings: Settings | None = None) -> Path:
    """Delete cached scans, features and copies from buckets. Do it while no run is using them.

    Args:
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The cache folder.
    """
    folder = layered(config, settings).project.cache_dir
    cache.clear(folder)
    return folder or cache.default_cache_dir()
