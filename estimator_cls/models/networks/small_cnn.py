"""A network for small images, trained from scratch."""

import keras

from estimator_cls.models.networks.batch_norm import FusedBatchNormalization

__all__ = ["build_small_cnn"]

# Larger inputs are strided down to this first, which keeps the cost nearly the same at any size.
_WORKING_SIDE = 48
_STAGES = ((32,), (64, 64), (128, 128))


def _unit(x: keras.KerasTensor, filters: int, name: str, stride: int = 1) -> keras.KerasTensor:
    x = keras.layers.Conv2D(filters, 3, stride, "same", use_bias=False, name=f"{name}_conv")(x)
    x = FusedBatchNormalization(momentum=0.9, name=f"{name}_bn")(x)
    return keras.layers.ReLU(name=f"{name}_relu")(x)


def build_small_cnn(size: tuple[int, int]) -> keras.Model:
    """Build five convolutions for images of a size, behind a stem if they are large."""
    x = images = keras.Input((*size, 3))
    stems = 0
    while min(x.shape[1:3]) > _WORKING_SIDE:
        x = _unit(x, _STAGES[0][0], f"stem{stems}", stride=2)
        stems += 1
    for stage, widths in enumerate(_STAGES):
        if stage and min(x.shape[1:3]) >= 8:
            x = keras.layers.MaxPooling2D(name=f"stage{stage}_pool")(x)
        for position, filters in enumerate(widths):
            x = _unit(x, filters, f"stage{stage}_{position}")
    return keras.Model(images, x, name="small_cnn")
