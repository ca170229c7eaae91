"""ResNets from timm and from transformers, and ResNet-18 cut short for students."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from estimator_cls.backbones.checkpoint import CheckpointNetwork, Layout, Shapes, numbers_in
from estimator_cls.backbones.network import Size, Tap
from estimator_cls.backbones.preset import PresetNetwork

if TYPE_CHECKING:
    import keras

__all__ = ["TimmResNet", "TransformersResNet"]

# Each stage's blocks, and the width of the first stage, which each later one doubles.
_TIMM_STAGES = {
    "resnet18": ((2, 2, 2, 2), 64),
    "resnet34": ((3, 4, 6, 3), 64),
    "resnet50": ((3, 4, 6, 3), 256),
    "resnet101": ((3, 4, 23, 3), 256),
    "resnet152": ((3, 8, 36, 3), 256),
}


def _taps(widths: Sequence[int]) -> tuple[Tap, ...]:
    """Tap each residual block of a chain that begins with one block for the stem."""
    return tuple(Tap(depth, width) for depth, width in enumerate(widths, 2))


@dataclass(frozen=True)
class TimmResNet(PresetNetwork):
    """keras-hub builds it as a functional model, which needs no special cutting."""

    checkpoints = "ResNet from timm"

    @classmethod
    def recognises(cls, architecture: Mapping[str, Any]) -> bool:
        """Whether timm calls the preset a ResNet."""
        return str(architecture.get("architecture")).startswith("resnet")

    @classmethod
    def listed(cls) -> Sequence[Self]:
        """Return ResNet-18, its first three and its first two stages, and ResNet-50."""
        resnet18 = cls._published("resnet18", "491b427b45c94c7fb0e78b5474cc919aff584bbf", 3.6)
        return (
            resnet18,
            replace(resnet18, name="resnet18_stage3", gflops=2.8, last_layer="stack2_block1_out"),
            replace(resnet18, name="resnet18_stage2", gflops=2.0, last_layer="stack1_block1_out"),
            cls._published("resnet50", "767268603ca0cb0bfe326fa87277f19c419566ef", 8.2),
        )

    @property
    def taps(self) -> tuple[Tap, ...]:
        """The output of each block of a plain ResNet. One that is cut short is only a student."""
        depths, width = _TIMM_STAGES.get(self.architecture["architecture"], ((), 0))
        widths = [width * 2**stage for stage, depth in enumerate(depths) for _ in range(depth)]
        return () if self.last_layer else _taps(widths)

    @classmethod
    def _published(cls, name: str, revision: str, gflops: float) -> Self:
        return cls(
            name,
            f"hf://timm/{name}.a1_in1k",
            revision=revision,
            architecture={"architecture": name},
            crop_fraction=0.95,
            gflops=gflops,
            licence="Apache-2.0, trained on ImageNet",
            simulates_int8=True,
        )


@dataclass(frozen=True)
class TransformersResNet(CheckpointNetwork):
    """Its chain is the stem and the residual blocks."""

    checkpoints = "ResNet from transformers"
    preset_names = "resnet"
    renamings = (
        (r"^classifier\..*", ""),
        (r"^(resnet\.)?embedder\.embedder", "stem"),
        (r"^(resnet\.)?encoder\.", ""),
    )

    @classmethod
    def layout_of(cls, architecture: Mapping[str, Any], shapes: Shapes) -> Layout:
        """List each block's convolutions as their window, filters and stride."""
        blocks = []
        for stage, position in numbers_in(shapes, r"stages\.(\d+)\.layers\.(\d+)\."):
            name = f"stages.{stage}.layers.{position}"
            kernels = (shapes.get(f"{name}.layer.{at}.convolution.weight") for at in range(3))
            layers = [[kernel[2], kernel[0], 1] for kernel in kernels if kernel]
            if not position and (stage or architecture.get("downsample_in_first_stage")):
                is_middle = len(layers) == 3 and not architecture.get("downsample_in_bottleneck")
                layers[is_middle][2] = 2
            blocks.append({"name": name, "layers": layers})
        return {"stem": shapes["stem.convolution.weight"][0], "blocks": blocks}

    @classmethod
    def traits(cls, architecture: Mapping[str, Any], image_size: int) -> dict[str, Any]:
        """Work out the cost."""
        layout = architecture["layout"]
        products, channels, side = 0.0, layout["stem"], image_size / 4
        for window, filters, stride in (row for each in layout["blocks"] for row in each["layers"]):
            side /= stride
            products, channels = products + side**2 * window**2 * channels * filters, filters
        return {"gflops": float(f"{2 * products / 1e9:.3g}")}

    @property
    def taps(self) -> tuple[Tap, ...]:
        """The output of each block."""
        return _taps([block["layers"][-1][1] for block in self.layout["blocks"]])

    def build_layers(self, size: Size) -> list["keras.Layer"]:
        """Build a model for the stem and for each block."""
        import keras

        from estimator_cls.backbones.arithmetic import convolution

        def names(prefix: str) -> tuple[str, str]:
            return f"{prefix}.convolution", f"{prefix}.normalization"

        images = keras.Input((*size, 3))
        maps = keras.layers.ReLU()(
            convolution(images, names("stem"), 7, self.layout["stem"], stride=2)
        )
        maps = keras.layers.MaxPooling2D(3, 2)(keras.layers.ZeroPadding2D(1)(maps))
        models = [keras.Model(images, maps)]
        for block in self.layout["blocks"]:
            name = block["name"]
            maps = shortcut = inputs = keras.Input(maps.shape[1:])
            for at, (window, filters, stride) in enumerate(block["layers"]):
                maps = keras.layers.ReLU()(maps) if at else maps
                maps = convolution(
                    maps, names(f"{name}.layer.{at}"), window, filters, stride=stride
                )
            stride = max(stride for _, _, stride in block["layers"])
            if stride > 1 or filters != inputs.shape[3]:
                shortcut = convolution(inputs, names(f"{name}.shortcut"), 1, filters, stride=stride)
            maps = keras.layers.ReLU()(keras.layers.Add()([shortcut, maps]))
            models.append(keras.Model(inputs, maps))
        return models
