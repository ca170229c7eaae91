"""The settings that a run follows, as a type apart from those that the user asked for.

A `Config` is the request, in which null means "choose for me". In a `ChosenConfig` every choice
has been made: what every run needs cannot be null, and any other null means "not in use".
"""

from typing import Literal, Self

from estimator_cls.config import Config, DataConfig, ExportConfig, ModelConfig, TrainConfig
from estimator_cls.config.augment import AugmentConfig, ResizeMethod
from estimator_cls.config.loading import flatten, nest

__all__ = ["ChosenConfig"]


class ChosenAugment(AugmentConfig):
    """The `data.augment` section, with the chances that depend on the images decided."""

    crop_probability: float
    zoom_out_probability: float
    flip_horizontal: float
    shift_probability: float


class ChosenData(DataConfig):
    """The `data` section, with the kind of labels and the framing decided."""

    multi_label: bool
    crop_fraction: float
    resize_method: ResizeMethod
    augment: ChosenAugment


class ChosenModel(ModelConfig):
    """The `model` section, with the weights and the input decided."""

    pretrained: bool
    image_size: tuple[int, int]
    dropout: float


class ChosenTrain(TrainConfig):
    """The `train` section, with the last stage and the stopping rule decided."""

    batch_size: int
    learning_rate: float
    precision: Literal["float32", "bfloat16", "float16"]
    cached_views: int
    monitor: str
    patience: int


class ChosenExport(ExportConfig):
    """The `export` section, with the spacing of the exports decided."""

    best_every_steps: int


class ChosenConfig(Config):
    """A run's settings, which it saves as its `config.yaml`."""

    data: ChosenData
    model: ChosenModel
    train: ChosenTrain
    export: ChosenExport

    @classmethod
    def from_filled(cls, config: Config) -> Self:
        """Convert a config whose choices have been filled in. A missed one is a `ValueError`."""
        return cls.model_validate(nest(flatten(config, only_set=True)))
