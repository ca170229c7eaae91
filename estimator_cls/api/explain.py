"""`explain`: draw where a model found its answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from estimator_cls.api.arguments import Settings, build_config
from estimator_cls.config import Config
from estimator_cls.data.in_memory import Images, each_image
from estimator_cls.data.layout import some
from estimator_cls.data.loading import load_data
from estimator_cls.data.sampling import spread
from estimator_cls.errors import InputError, counted, did_you_mean, require_positive
from estimator_cls.predictors.opening import started_run
from estimator_cls.runs.remote import fetch_model
from estimator_cls.storage.staging import delivering
from estimator_cls.support.results import Record, Result, picture_html
from estimator_cls.support.urls import Location, public_path
from estimator_cls.training.labelled_data import runs_data

if TYPE_CHECKING:
    from estimator_cls.analysis.explain.heat_map_pages import HeatMap

__all__ = ["HeatMaps", "explain"]


@dataclass(frozen=True, repr=False)
class HeatMaps(Result):
    """The folder that `explain` wrote, with each image's class, probability, peak and file."""

    path: Location
    maps: "Sequence[HeatMap]"

    def _headline(self) -> str:
        return f"{counted(len(self.maps), 'heat map')} in {self.path}"

    def _records(self) -> Iterator[Record]:
        for heat_map in self.maps:
            yield {name: value for name, value in heat_map._asdict().items() if name != "picture"}

    def _pictures(self, rows: int) -> list[str]:
        return [picture_html(heat_map.picture, 160) for heat_map in self.maps[:rows]]


def explain(
    model: str | Path,
    data: Images | None = None,
    output: str | Path = "heat_maps",
    *,
    class_name: str | None = None,
    split: str = "all",
    count: int | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
) -> HeatMaps:
    """Draw a heat map over each image, of where the model found a class.

    Args:
        model: A run folder, or a checkpoint or an export in one. Its images are the default data.
        data: One or many images, as `Model.predict` takes them.
        output: The folder to write the pictures and their page into.
        class_name: The class to draw. The default is each image's top one.
        split: The split to draw, or "all".
        count: Draw only this many, evenly spread.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        The folder, and a row for each image.

    Raises:
        InputError: The data, the model, the class or the folder cannot be used.
    """
    require_positive(count=count)
    if isinstance(data, str | Path | None):
        config = build_config(config, settings, data)
    else:
        images = list(each_image(data))
        config = build_config(config, settings, images, labels=[None] * len(images))
    cache_dir = config.project.cache_dir
    with delivering(output, cache_dir) as folder:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"--output must be a folder, and {folder} is a file.")
        model = model and fetch_model(model, cache_dir, checkpoints=True)
        if model and not config.data.path:
            index, _ = runs_data(model, config)
        else:
            index = load_data(config.data, cache_dir=cache_dir, keep_unlabelled=True)
        examples = index.select(split)
        examples = [examples[at] for at in spread(len(examples), count or len(examples))]
        run = started_run(model, config.session)
        names = run.model.class_names
        if class_name is not None and class_name not in names:
            raise InputError(
                f"--class: the model has no class {class_name!r}.{did_you_mean(class_name, names)} "
                f"Its classes: {some(names, 10)}."
            )
        from estimator_cls.analysis.explain.heat_map_pages import write_heat_maps

        wanted = None if class_name is None else names.index(class_name)
        return HeatMaps(public_path(folder), write_heat_maps(run, examples, wanted, folder))
