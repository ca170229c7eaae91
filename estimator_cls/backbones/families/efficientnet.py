"""The networks of inverted residual blocks: MobileNetV3, EfficientNet and EfficientNetV2."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from estimator_cls.backbones.checkpoint import CheckpointNetwork, Layout, Shapes, numbers_in
from estimator_cls.backbones.network import Size, Tap

if TYPE_CHECKING:
    import keras

__all__ = ["EfficientNet"]

# No shape tells each stage's stride, or how many stages of a MobileNet come before hard swish.
_STRIDES, _SMALL_MOBILENET_STRIDES = (1, 2, 2, 2, 1, 2, 1), (2, 2, 2, 1, 2, 1)
_RELU_STAGES, _SMALL_MOBILENET_RELU_STAGES = 3, 2
# By stage, each block's window, and its expanded, squeezed and final channels.
_LARGE_MOBILENET = (
    [(3, 64, 0, 24), (3, 72, 0, 24)],
    [(5, 72, 24, 40), (5, 120, 32, 40), (5, 120, 32, 40)],
    [(3, 240, 0, 80), (3, 200, 0, 80), (3, 184, 0, 80), (3, 184, 0, 80)],
    [(3, 480, 120, 112), (3, 672, 168, 112)],
    [(5, 672, 168, 160), (5, 960, 240, 160), (5, 960, 240, 160)],
)


@dataclass(frozen=True)
class EfficientNet(CheckpointNetwork):
    """Its chain is the stem, the blocks, and a last 1x1 convolution.

    MobileNetV3's layers after its pooling belong to its classifier, and are left out.
    """

    checkpoints = "MobileNetV3 and EfficientNetV2 from timm; EfficientNet from timm or transformers"
    preset_names = (
        r"(tf_)?(mobilenetv3_(large|small)_\d+|efficientnet(_b\d|v2_(b\d|[sml]|xl|rw_[tsm]))?)"
    )
    renamings = (
        (r"^(efficientnet\.)?classifier\..*", ""),
        (r"^(efficientnet\.)?embeddings\.convolution", "conv_stem"),
        (r"^(efficientnet\.)?embeddings\.batchnorm", "bn1"),
        (r"^(efficientnet\.)?encoder\.top_conv", "conv_head"),
        (r"^(efficientnet\.)?encoder\.top_bn", "bn2"),
        (r"^(?:efficientnet\.)?encoder\.blocks\.(\d+)", r"blocks.\1.0"),
        (r"expansion\.expand_conv", "conv_pw"),
        (r"expansion\.expand_bn", "bn1"),
        (r"depthwise_conv\.depthwise_conv", "conv_dw"),
        (r"depthwise_conv\.depthwise_norm", "bn2"),
        (r"squeeze_excite\.", "se.conv_"),
        (r"projection\.project_conv", "conv_pwl"),
        (r"projection\.project_bn", "bn3"),
    )

    @classmethod
    def listed(cls) -> Sequence[Self]:
        """Return the large MobileNetV3 with timm's weights."""
        architecture: dict[str, Any] = {"architecture": "mobilenetv3_large_100"}
        architecture["layout"] = cls.layout_of(architecture, _large_mobilenet_shapes())
        large = cls.published(
            "mobilenet_v3_timm",
            "hf://timm/mobilenetv3_large_100.ra_in1k",
            "96f46a1c52932f27492dff66c72378eb99b443a7",
            architecture,
            crop_fraction=0.875,
            licence="Apache-2.0, trained on ImageNet",
        )
        return (large,)

    @classmethod
    def is_unused(cls, architecture: Mapping[str, Any], name: str) -> bool:
        """MobileNetV3 applies its `conv_head` after the pooling."""
        return name.startswith("conv_head.") and "mobilenet" in architecture.get("architecture", "")

    @classmethod
    def layout_of(cls, architecture: Mapping[str, Any], shapes: Shapes) -> Layout:
        """List each block's convolutions, with its stride and its activation."""
        name = architecture.get("architecture", "tf_")  # transformers has TensorFlow's weights.
        is_mobilenet, is_small = "mobilenet" in name, "mobilenetv3_small" in name
        strides = _SMALL_MOBILENET_STRIDES if is_small else _STRIDES
        relu_stages = _SMALL_MOBILENET_RELU_STAGES if is_small else _RELU_STAGES
        swish = "hard_silu" if is_mobilenet else "silu"

        def lone(convolution: str, norm: str, stride: int) -> Layout:
            filters, _, window, _ = shapes[f"{convolution}.weight"]
            layers = [[convolution, norm, window, filters]]
            return {"layers": layers, "squeezed": 0, "stride": stride, "activation": swish}

        numbers = numbers_in(shapes, r"blocks\.(\d+)\.(\d+)\.")
        inner = [_block_of(f"blocks.{stage}.{block}", shapes) for stage, block in numbers]
        blocks = [lone("conv_stem", "bn1", 2)]
        # A stage's blocks all end in the same number of channels.
        for stage, (_, members) in enumerate(itertools.groupby(inner, _width)):
            activation = "relu" if is_mobilenet and stage < relu_stages else swish
            for position, block in enumerate(members):
                stride = 1 if position else strides[stage]
                blocks.append(block | {"stride": stride, "activation": activation})
        if not is_mobilenet:
            blocks.append(lone("conv_head", "bn2", 1))
        return {
            "blocks": blocks,
            "gate": ["relu", "hard_sigmoid"] if is_mobilenet else ["silu", "sigmoid"],
            "from_tensorflow": name.startswith("tf_"),
        }

    @classmethod
    def traits(cls, architecture: Mapping[str, Any], image_size: int) -> dict[str, Any]:
        """Work out the cost."""
        products, channels, side = 0.0, 3, float(image_size)
        for block in architecture["layout"]["blocks"]:
            for _, _, window, filters in block["layers"]:
                side /= block["stride"] if window > 1 else 1
                products += side**2 * window**2 * channels * (filters or 1)
                channels = filters or channels
        return {"gflops": float(f"{2 * products / 1e9:.3g}"), "smallest_side": 32}

    @property
    def taps(self) -> tuple[Tap, ...]:
        """The output of each block above the stem."""
        blocks = list(enumerate(self.layout["blocks"], 1))
        return tuple(Tap(depth, _width(block)) for depth, block in blocks[1:])

    def build_layers(self, size: Size) -> list["keras.Layer"]:
        """Build a model for each block."""
        import keras

        models, shape = [], (*size, 3)
        for block in self.layout["blocks"]:
            maps = keras.Input(shape)
            models.append(keras.Model(maps, self._through(block, maps)))
            shape = models[-1].output.shape[1:]
        return models

    def _through(self, block: Layout, inputs: "keras.KerasTensor") -> "keras.KerasTensor":
        from keras import layers

        from estimator_cls.backbones.arithmetic import convolution

        maps, convolutions = inputs, block["layers"]
        from_tensorflow, (gate_activation, gate) = (
            self.layout["from_tensorflow"],
            self.layout["gate"],
        )
        for position, (name, norm, window, filters) in enumerate(convolutions):
            is_projection = 0 < position == len(convolutions) - 1
            if is_projection and block["squeezed"]:
                prefix = name.rpartition(".")[0].replace(".", "_") + "_se_conv"
                means = layers.GlobalAveragePooling2D()(maps)
                squeezed = layers.Dense(block["squeezed"], gate_activation, name=f"{prefix}_reduce")
                gates = layers.Dense(maps.shape[3], gate, name=f"{prefix}_expand")(squeezed(means))
                maps = layers.Multiply()([maps, layers.Reshape((1, 1, maps.shape[3]))(gates)])
            maps = convolution(
                *(maps, (name, norm), window, filters),
                stride=block["stride"] if window > 1 else 1,
                epsilon=1e-3 if from_tensorflow else 1e-5,
                pads_as_tensorflow=from_tensorflow,
            )
            if not is_projection:
                maps = layers.Activation(block["activation"], name=f"{norm.replace('.', '_')}_act")(
                    maps
                )
        is_residual = block["stride"] == 1 and maps.shape == inputs.shape and "." in name
        return layers.Add()([inputs, maps]) if is_residual else maps


def _width(block: Layout) -> int:
    return int(block["layers"][-1][3])


def _block_of(prefix: str, shapes: Shapes) -> Layout:
    """List a block's convolutions as their name, norm, window and filters (None if depthwise)."""
    order = ["conv", "conv_exp", "conv_pw", "conv_dw", "conv_pwl"]
    if f"{prefix}.conv_pwl.weight" not in shapes:  # Nothing expands, and `conv_pw` projects.
        order = ["conv", "conv_dw", "conv_pw"]
    names = [f"{prefix}.{name}" for name in order if f"{prefix}.{name}.weight" in shapes]
    norms = [f"{prefix}.bn{n}" for n in (1, 2, 3) if f"{prefix}.bn{n}.weight" in shapes]
    layers = []
    for name, norm in zip(names, norms, strict=True):
        filters, _, window, _ = shapes[f"{name}.weight"]
        layers.append([name, norm, window, None if name.endswith("dw") else filters])
    return {"layers": layers, "squeezed": shapes.get(f"{prefix}.se.conv_reduce.weight", [0])[0]}


def _large_mobilenet_shapes() -> Shapes:
    """Give as much of the listed MobileNet's shapes as its layout follows from."""
    blocks: dict[str, dict[str, tuple[int, int]]] = {
        "0.0": {"conv_dw": (16, 3), "conv_pw": (16, 1)},
        "6.0": {"conv": (960, 1)},
    }
    shapes: dict[str, Sequence[int]] = {"conv_stem.weight": (16, 3, 3, 3)}
    for stage, members in enumerate(_LARGE_MOBILENET, 1):
        for position, (window, expanded, squeezed, width) in enumerate(members):
            convolutions = (expanded, 1), (expanded, window), (width, 1)
            blocks[f"{stage}.{position}"] = dict(
                zip(("conv_pw", "conv_dw", "conv_pwl"), convolutions, strict=True)
            )
            shapes[f"blocks.{stage}.{position}.se.conv_reduce.weight"] = (squeezed,)
    for block, named in blocks.items():
        for number, (name, (filters, window)) in enumerate(named.items(), 1):
            shapes[f"blocks.{block}.{name}.weight"] = (filters, 0, window, window)
            shapes[f"blocks.{block}.bn{number}.weight"] = (filters,)
    return shapes
