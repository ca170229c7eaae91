"""Networks that we build ourselves, from the tensors of a timm or transformers checkpoint."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np

from estimator_cls.backbones.hub import download_failed, weights_folder
from estimator_cls.backbones.network import BuildOptions, Size
from estimator_cls.backbones.preset import PresetNetwork
from estimator_cls.data.layout import some
from estimator_cls.errors import InputError

if TYPE_CHECKING:
    import keras

__all__ = ["CheckpointNetwork", "Layout", "Shapes", "numbers_in"]

# Each tensor's shape in PyTorch's order of axes, by the family's name for it.
Shapes: TypeAlias = Mapping[str, Sequence[int]]
# The dimensions from which a family builds its layers, as plain JSON values.
Layout: TypeAlias = dict[str, Any]

_PYTORCH_NAMES = {
    "kernel": "weight",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_FUSED = re.compile(r"(?<=\.)q?kv(?=\.)")


def numbers_in(shapes: Shapes, pattern: str) -> list[tuple[int, ...]]:
    """List in order the numbers that a pattern's groups find at the start of the tensors' names."""
    matches = filter(None, (re.match(pattern, name) for name in shapes))
    return sorted({tuple(map(int, match.groups())) for match in matches})


@dataclass(frozen=True)
class CheckpointNetwork(PresetNetwork):
    """A family that keras-hub cannot load, or not as a graph that TensorFlow Serving runs.

    The checkpoint's shapes give the `layout`, which a run saves with the rest of `architecture`.
    Each layer is named after its module in the checkpoint, and so finds its own weights.
    """

    # timm's `architecture`, or transformers' `model_type`.
    preset_names: ClassVar[str]
    # Regular expressions that turn a checkpoint's names into the family's, applied in turn. A
    # tensor whose name becomes empty, such as the classifier's, is not used.
    renamings: ClassVar[Sequence[tuple[str, str]]]

    @classmethod
    def layout_of(cls, architecture: Mapping[str, Any], shapes: Shapes) -> Layout:
        """Work out the dimensions from a `config.json` and the checkpoint's shapes."""
        raise NotImplementedError

    @classmethod
    def is_unused(cls, architecture: Mapping[str, Any], name: str) -> bool:
        """Whether this member leaves out a tensor that others of the family use."""
        return False

    def build_layers(self, size: Size) -> list["keras.Layer"]:
        """Build the chain of blocks, with random weights."""
        raise NotImplementedError

    @classmethod
    def takes(cls, architecture: Mapping[str, Any]) -> bool:
        """Whether a `config.json`, as it is published, names a member of the family."""
        name = architecture.get("architecture") or architecture.get("model_type")
        return bool(re.fullmatch(cls.preset_names, str(name)))

    @classmethod
    def recognises(cls, architecture: Mapping[str, Any]) -> bool:
        """Whether it has a layout too. Runs of earlier releases lack one, and used keras-hub."""
        return "layout" in architecture and cls.takes(architecture)

    @classmethod
    def with_layout(
        cls, architecture: Mapping[str, Any], source: str, revision: str | None
    ) -> dict[str, Any]:
        """Add the layout to a `config.json`. This downloads the weights."""
        shapes: dict[str, Sequence[int]] = {}
        for file, key, names in cls._tensors(weights_folder(source, revision), source):
            first, *rest = file.get_slice(key).get_shape() or [1]
            shapes |= dict.fromkeys(names, (first // len(names), *rest))
        try:
            return {**architecture, "layout": cls.layout_of(architecture, shapes)}
        except (LookupError, ValueError) as error:
            raise _other_variant(source, f"it lacks {error}") from error

    @classmethod
    def _tensors(cls, folder: Path, source: str) -> Iterator[tuple[Any, str, list[str]]]:
        """Yield each used tensor's open file, its key there, and the names of its equal parts."""
        import safetensors

        with contextlib.ExitStack() as stack:
            for path in sorted(folder.glob("model*.safetensors")):
                try:
                    file = stack.enter_context(safetensors.safe_open(path, "numpy"))
                except safetensors.SafetensorError as error:
                    raise download_failed(source, error) from error
                for key in file.keys():  # noqa: SIM118 - it is no mapping.
                    name = "" if key.endswith(("num_batches_tracked", "position_ids")) else key
                    for pattern, replacement in cls.renamings:
                        name = re.sub(pattern, replacement, name)
                    if fused := _FUSED.search(name):
                        yield file, key, [_FUSED.sub(letter, name) for letter in fused[0]]
                    elif name:
                        yield file, key, [name]

    @property
    def layout(self) -> Layout:
        """The dimensions of its layers."""
        return dict(self.architecture["layout"])

    def build_blocks(self, options: BuildOptions) -> list["keras.Layer"]:
        """Build the layers, and give each its published weights if the run asks for them."""
        weights = options.weights
        if weights and weights.is_file() and weights.suffix != ".safetensors":
            raise InputError(
                f"model.weights: {self.name} cannot load {weights}. Give the folder that has its "
                "config.json and model.safetensors."
            )
        blocks = self.build_layers(options.size)
        if options.load_weights:
            self._assign([variable for block in blocks for variable in block.weights])
        return blocks

    def _assign(self, variables: Sequence["keras.Variable"]) -> None:
        """Fill each variable from its tensor. One that is left over would change the answers."""
        unfilled = {}
        for variable in variables:
            *layers, kind = variable.path.split("/")
            unfilled["_".join([*layers, _PYTORCH_NAMES.get(kind, kind)])] = variable
        folder = weights_folder(self.source, self.revision)
        for file, key, names in self._tensors(folder, self.source):
            parts = np.split(np.atleast_1d(file.get_tensor(key)).astype(np.float32), len(names))
            for name, values in zip(names, parts, strict=True):
                if self.is_unused(self.architecture, name):
                    continue
                variable = unfilled.pop(name.replace(".", "_"), None)
                if variable is None or values.size != np.prod(variable.shape):
                    raise _other_variant(self.source, f"{key} has no place in it")
                if name.endswith(".weight") and values.ndim > 1:
                    # PyTorch has the outputs first, and a convolution's window last.
                    values = values.transpose(*range(2, values.ndim), 1, 0)
                variable.assign(values.reshape(variable.shape))
        if unfilled:
            raise _other_variant(self.source, f"it lacks {some(unfilled, 2)}")


def _other_variant(source: str, reason: str) -> InputError:
    return InputError(
        f"{source} is a variant of its family that cannot be loaded: {reason}. "
        "`estimator-cls networks` lists what can."
    )
