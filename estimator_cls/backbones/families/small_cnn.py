"""Five convolutions, which learn small images from scratch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from estimator_cls.backbones.network import BuildOptions, Network, Size

if TYPE_CHECKING:
    import keras

__all__ = ["SmallCnn"]

# Larger inputs are strided down to this first, which keeps the cost nearly the same at any size.
_WORKING_SIDE = 48
# The filters of each convolution in each stage.
_STAGES = ((32,), (64, 64), (128, 128))


@dataclass(frozen=True)
class SmallCnn(Network):
    """It is built for the input's size, with a stem if that is large."""

    @classmethod
    def listed(cls) -> Sequence[Self]:
        """Return the family's one network."""
        network = cls(
            "small_cnn",
            image_size=32,
            mean=(0.5, 0.5, 0.5),
            std=(0.25, 0.25, 0.25),
            resize_method="bilinear",
            gflops=0.058,
            licence="none",
            simulates_int8=True,
        )
        return (network,)

    def usual_size(self, small_images: Size | None) -> tuple[Size, str]:
        """Take small images as they are."""
        if small_images:
            return small_images, "the images' own size"
        return (64, 64), "all that small_cnn can use"

    def gflops_at(self, size: Size) -> float:
        """Estimate the cost, which stops growing where the stem begins."""
        return min(super().gflops_at(size), super().gflops_at((_WORKING_SIDE, _WORKING_SIDE)))

    def build_blocks(self, options: BuildOptions) -> list["keras.Layer"]:
        """Build the convolutions for the input's size."""
        from estimator_cls.backbones.blocks import blocks_of_model

        return blocks_of_model(_model(options.size), options.size, self.name, options.weights)


def _model(size: Size) -> "keras.Model":
    import keras

    from estimator_cls.backbones.batch_norm import FusedBatchNormalization

    def unit(x: keras.KerasTensor, filters: int, name: str, stride: int = 1) -> keras.KerasTensor:
        x = keras.layers.Conv2D(filters, 3, stride, "same", use_bias=False, name=f"{name}_conv")(x)
        x = FusedBatchNormalization(momentum=0.9, name=f"{name}_bn")(x)
        return keras.layers.ReLU(name=f"{name}_relu")(x)

    x = images = keras.Input((*size, 3))
    stems = 0
    while min(x.shape[1:3]) > _WORKING_SIDE:
        x = unit(x, _STAGES[0][0], f"stem{stems}", stride=2)
        stems += 1
    for stage, widths in enumerate(_STAGES):
        if stage and min(x.shape[1:3]) >= 8:
            x = keras.layers.MaxPooling2D(name=f"stage{stage}_pool")(x)
        for position, filters in enumerate(widths):
            x = unit(x, filters, f"stage{stage}_{position}")
    return keras.Model(images, x, name="small_cnn")
