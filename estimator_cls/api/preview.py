"""`preview`: draw training images beside their augmented forms."""

import base64
from dataclasses import dataclass
from pathlib import Path

from estimator_cls.api.arguments import (
    Data,
    Settings,
    build_config,
    check_ending,
    require_between,
    start_without_gpu,
)
from estimator_cls.config import Config
from estimator_cls.data.loading import load_training_data
from estimator_cls.errors import counted
from estimator_cls.storage.staging import delivering
from estimator_cls.support.results import Record, Result, framed, picture_html
from estimator_cls.support.urls import Location, public_path

__all__ = ["Preview", "preview"]

_PREVIEW_SIZE = (224, 224)
_PREVIEW_BATCH = 32
_MOST_PAIRS = 1000


@dataclass(frozen=True, repr=False)
class Preview(Result):
    """The sheet that `preview` wrote, and how many pairs of images it has."""

    path: Location
    pairs: int
    _content: bytes

    def _headline(self) -> str:
        return f"{counted(self.pairs, 'pair')} in {self.path}"

    def _records(self) -> list[Record]:
        return [{"path": str(self.path), "pairs": self.pairs}]

    def _repr_html_(self) -> str:
        if not self.path.name.lower().endswith(".png"):
            return framed(self._content.decode())
        return picture_html(
            f"data:image/png;base64,{base64.b64encode(self._content).decode()}", 900
        )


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

    require_between(1, _MOST_PAIRS, count=count)
    config = build_config(config, settings, data)
    check_ending(output, (".png", ".html", ".htm"))
    cache_dir, seed = config.project.cache_dir, config.train.seed
    data_config = config.data.with_fallbacks(path=config.data.path or write_digits(cache_dir))
    with delivering(output, cache_dir) as file:
        index = load_training_data(data_config, seed=seed, cache_dir=cache_dir)
        start_without_gpu(config.session)
        spec = ImageSpec.from_config(data_config, config.model.image_size or _PREVIEW_SIZE)
        batch_size = config.train.batch_size or _PREVIEW_BATCH
        pairs = preview_pairs(index, spec, data_config, batch_size, seed, count)
        write_sheet(pairs, file, index.name)
        return Preview(public_path(file), len(pairs), file.read_bytes())
