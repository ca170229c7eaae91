"""RandAugment (Cubuk et al., 2020): a few of fourteen operations, all at one strength."""

from collections.abc import Callable
from random import Random

from PIL import Image, ImageEnhance, ImageOps

from estimator_cls.config.augment import AugmentConfig

__all__ = ["randaugment"]

_FILL = (128, 128, 128)
_SMOOTH = Image.Resampling.BILINEAR


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, _SMOOTH, fillcolor=_FILL)


# Each takes a level from -1 to 1, where 0 is no change.
_OPERATIONS: tuple[Callable[[Image.Image, float], Image.Image], ...] = (
    lambda image, _: image,
    lambda image, _: ImageOps.autocontrast(image),
    lambda image, _: ImageOps.equalize(image),
    lambda image, level: ImageOps.solarize(image, round(256 * (1 - abs(level)))),
    lambda image, level: ImageOps.posterize(image, 8 - round(4 * abs(level))),
    lambda image, level: ImageEnhance.Color(image).enhance(1 + 0.9 * level),
    lambda image, level: ImageEnhance.Contrast(image).enhance(1 + 0.9 * level),
    lambda image, level: ImageEnhance.Brightness(image).enhance(1 + 0.9 * level),
    lambda image, level: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * level),
    lambda image, level: image.rotate(30 * level, _SMOOTH, fillcolor=_FILL),
    lambda image, level: _affine(image, 1, 0.3 * level, -0.15 * level * image.height, 0, 1, 0),
    lambda image, level: _affine(image, 1, 0, 0, 0.3 * level, 1, -0.15 * level * image.width),
    lambda image, level: _affine(image, 1, 0, 0.45 * level * image.width, 0, 1, 0),
    lambda image, level: _affine(image, 1, 0, 0, 0, 1, 0.45 * level * image.height),
)


def randaugment(image: Image.Image, config: AugmentConfig, dice: Random) -> Image.Image:
    """Apply randomly chosen operations to an image, each in a random direction."""
    for operation in dice.choices(_OPERATIONS, k=config.randaugment_operations):
        image = operation(image, dice.choice((-1, 1)) * config.randaugment_magnitude / 30)
    return image
