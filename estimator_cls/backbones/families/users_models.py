"""A model of the user's own, from a `.keras` file or an architecture plug-in."""

import json
import re
import zipfile
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from estimator_cls.backbones.network import BuildOptions, Network, Size, Triple
from estimator_cls.errors import InputError, one_line
from estimator_cls.plugins import call_plugin

if TYPE_CHECKING:
    import keras

__all__ = ["FileModel", "PluginModel"]


@dataclass(frozen=True)
class _UsersModel(Network):
    users_own = True

    # It gets pixels from 0 to 255, as Keras's own loaders give them.
    mean: Triple = (0, 0, 0)
    std: Triple = (1 / 255,) * 3
    resize_method: str = "bilinear"

    def usual_size(self, small_images: Size | None) -> tuple[Size, str]:
        if self.only_size:
            return self.only_size, "the model's own"
        return small_images or (self.image_size, self.image_size), "the model does not say"


@dataclass(frozen=True)
class PluginModel(_UsersModel):
    """Its `source` is the plug-in that builds it."""

    def build_blocks(self, options: BuildOptions) -> list["keras.Layer"]:
        """Call the plug-in, and cut its model into blocks."""
        from estimator_cls.backbones.blocks import blocks_of_model

        model = call_plugin(self.source, options.plugin_options, input_shape=(*options.size, 3))
        return blocks_of_model(model, options.size, self.name, options.weights)


@dataclass(frozen=True)
class FileModel(_UsersModel):
    """Its `source` is a `.keras` file."""

    @classmethod
    def describe(cls, file: str) -> Self:
        """Make the record of a file, with the input size that it states, without loading it."""
        try:
            with zipfile.ZipFile(file) as archive:
                layout = json.dumps(json.loads(archive.read("config.json")))
        except (zipfile.BadZipFile, KeyError, ValueError) as error:
            raise InputError(
                f"{file} is not a Keras 3 model. Write it with model.save()."
            ) from error
        sides = re.search(r'"batch_shape": \[\w+, (\w+), (\w+), ', layout)
        size = (int(sides[1]), int(sides[2])) if sides and "null" not in sides.groups() else None
        return cls(file, file, only_size=size)

    def build_blocks(self, options: BuildOptions) -> list["keras.Layer"]:
        """Load the file, and cut its model into blocks."""
        import keras
        import keras_hub  # noqa: F401  Registers its layers, which the file may hold.

        from estimator_cls.backbones.blocks import blocks_of_model

        try:
            model = keras.saving.load_model(self.source, compile=False)
        except (OSError, ValueError, TypeError, LookupError) as error:
            raise InputError(
                f"Keras cannot load {self.source} ({one_line(error, 160)}). A model with layers "
                "of your own needs their code: build it in plugins.architecture."
            ) from error
        return blocks_of_model(model, options.size, self.name, options.weights)
