"""ConvNeXt, from timm or transformers."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from estimator_cls.backbones.checkpoint import CheckpointNetwork, Layout, Shapes, numbers_in
from estimator_cls.backbones.network import Size, Tap

if TYPE_CHECKING:
    import keras

__all__ = ["ConvNeXt"]

_STEM_STRIDE, _WINDOW = 4, 7


@dataclass(frozen=True)
class ConvNeXt(CheckpointNetwork):
    """Its chain is a stem, and then its blocks with a downsampling between two stages.

    It ends before the last normalisation, whose work the head's own scaling does.
    """

    convolves = False
    checkpoints = "ConvNeXt (not V2), from timm or transformers"
    preset_names = r"convnext(_\w+)?"
    renamings = (
        (r"^(convnext\.)?(head|classifier|layernorm)\..*", ""),
        (r"^(convnext\.)?embeddings\.patch_embeddings", "stem.0"),
        (r"^(convnext\.)?embeddings\.layernorm", "stem.1"),
        (r"^(convnext\.)?encoder\.", ""),
        (r"\.downsampling_layer\.", ".downsample."),
        (r"\.layers\.", ".blocks."),
        (r"\.dwconv\.", ".conv_dw."),
        (r"\.layernorm\.", ".norm."),
        (r"\.pwconv", ".mlp.fc"),
        (r"\.(gamma|layer_scale_parameter)$", ".layer_scale"),
    )

    @classmethod
    def listed(cls) -> Sequence[Self]:
        """Return the tiny model, as it was trained on the 21,841 classes of ImageNet-22k."""
        layout = {"depths": [3, 3, 9, 3], "widths": [96, 192, 384, 768]}
        architecture = {"architecture": "convnext_tiny", "layout": layout}
        tiny = cls.published(
            "convnext_tiny",
            "hf://timm/convnext_tiny.fb_in22k",
            "342f2588bb2ea79d793d0712c9be16ec6ae0149a",
            architecture,
            crop_fraction=0.875,
            licence="Apache-2.0, trained on ImageNet",
        )
        return (tiny,)

    @classmethod
    def layout_of(cls, architecture: Mapping[str, Any], shapes: Shapes) -> Layout:
        """Count each stage's blocks, and read its width."""
        stages = [stage for stage, _ in numbers_in(shapes, r"stages\.(\d+)\.blocks\.(\d+)\.")]
        numbers = range(max(stages) + 1)
        return {
            "depths": [stages.count(stage) for stage in numbers],
            "widths": [shapes[f"stages.{stage}.blocks.0.norm.weight"][0] for stage in numbers],
        }

    @classmethod
    def traits(cls, architecture: Mapping[str, Any], image_size: int) -> dict[str, Any]:
        """Work out the cost, and the smallest input that leaves a cell."""
        depths, widths = (architecture["layout"][key] for key in ("depths", "widths"))
        products = sum(
            (image_size / _STEM_STRIDE / 2**stage) ** 2 * depth * width * (8 * width + _WINDOW**2)
            for stage, (depth, width) in enumerate(zip(depths, widths, strict=True))
        )
        smallest_side = _STEM_STRIDE * 2 ** (len(depths) - 1)
        return {"gflops": float(f"{2 * products / 1e9:.3g}"), "smallest_side": smallest_side}

    @property
    def taps(self) -> tuple[Tap, ...]:
        """The output of each block."""
        depths, widths = self.layout["depths"], self.layout["widths"]
        starts = itertools.accumulate((1 + depth for depth in depths), initial=1)
        return tuple(
            Tap(start + block, width)
            for start, depth, width in zip(starts, depths, widths, strict=False)
            for block in range(1, depth + 1)
        )

    def build_layers(self, size: Size) -> list["keras.Layer"]:
        """Build the stem, the downsamplings and the blocks."""
        from estimator_cls.backbones.families.convnext_layers import Downsampling, ResidualBlock
        from estimator_cls.backbones.repeated import sharing_one_trace

        layers: list[keras.Layer] = []
        shape = (*size, 3)
        stages = zip(self.layout["depths"], self.layout["widths"], strict=True)
        for stage, (depth, width) in enumerate(stages):
            name, stride = (f"stages_{stage}_downsample", 2) if stage else ("stem", _STEM_STRIDE)
            layers.append(Downsampling(name, shape, width, stride, normalises_first=stage > 0))
            shape = shape[0] // stride, shape[1] // stride, width
            names = (f"stages_{stage}_blocks_{block}" for block in range(depth))
            layers += sharing_one_trace([ResidualBlock(name, shape, _WINDOW) for name in names])
        return layers
