"""Networks that keras-hub loads from a timm, transformers or Keras preset."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from estimator_cls.backbones.hub import download_failed, weights_folder
from estimator_cls.backbones.network import BuildOptions, Network, Size
from estimator_cls.errors import InputError, one_line

if TYPE_CHECKING:
    import keras

__all__ = ["PresetNetwork"]


@dataclass(frozen=True)
class PresetNetwork(Network):
    """Any preset. A family that knows more about some presets subclasses it and `recognises` them.

    A preset then gets that family's record under any name: listed, `hf://` or a folder.
    """

    # A convolutional preset is cut short after this layer.
    last_layer: str | None = None

    @classmethod
    def recognises(cls, architecture: Mapping[str, Any]) -> bool:
        """Whether the preset with this `config.json` belongs to the family."""
        return False

    @classmethod
    def traits(cls, architecture: Mapping[str, Any], image_size: int) -> dict[str, Any]:
        """Return the fields of the record that follow from a preset's `config.json`."""
        patch_size = architecture.get("patch_size")
        if not isinstance(patch_size, int):
            return {}
        return {"patch_size": patch_size, "transformer": True}

    @classmethod
    def published(
        cls, name: str, source: str, revision: str, architecture: Mapping[str, Any], **fields: Any
    ) -> Self:
        """Make the record of a listed preset, with the traits that its `config.json` gives."""
        fields |= cls.traits(architecture, cls.image_size)
        return cls(name, source, revision=revision, architecture=architecture, **fields)

    def download(self) -> None:
        """Fetch the preset's files, unless they are here already."""
        weights_folder(self.source, self.revision)

    def build_blocks(self, options: BuildOptions) -> list["keras.Layer"]:
        """Load the preset, and cut it into blocks."""
        from estimator_cls.backbones.blocks import load_weights_file

        # `find_network` has made a folder of weights, or a .safetensors file's, the `source`.
        weights, size = options.weights, self.size_to_load(options.size)
        if weights and weights.is_file() and weights.suffix != ".safetensors":
            backbone = self._load(size, load_weights=False)
            load_weights_file(backbone, weights, self.name)
        else:
            backbone = self._load(size, options.load_weights)
        return self.split(backbone, options.size)

    def size_to_load(self, size: Size) -> Size:
        """Return the input size at which keras-hub builds the model for a run of some size."""
        return size

    def split(self, backbone: "keras.Model", size: Size) -> list["keras.Layer"]:
        """Cut keras-hub's model into the chain of blocks."""
        import keras

        from estimator_cls.backbones.blocks import blocks_of_model

        if self.last_layer:
            backbone = keras.Model(backbone.inputs[0], backbone.get_layer(self.last_layer).output)
        return blocks_of_model(backbone, size, self.name)

    def _load(self, size: Size, load_weights: bool) -> "keras.Model":
        import keras_hub
        import tensorflow as tf

        downloaded = weights_folder(self.source, self.revision) if load_weights else None
        try:
            with tempfile.TemporaryDirectory() as described:
                Path(described, "config.json").write_text(json.dumps(self.architecture))
                return keras_hub.models.Backbone.from_preset(
                    str(downloaded or described), load_weights=load_weights, image_shape=(*size, 3)
                )
        except (ValueError, TypeError, LookupError, tf.errors.OpError) as error:
            remedy = (
                "`estimator-cls networks` lists the families that load."
                if "no converter" in str(error)
                else f"Try its own --image_size in place of {size[0]}x{size[1]}, or another "
                "--network."
            )
            raise InputError(
                f"keras-hub cannot load {self.source} ({one_line(error)}). {remedy}"
            ) from error
        except Exception as error:  # safetensors and HDF5 each have their own, for a damaged file.
            raise download_failed(self.source, error) from error
