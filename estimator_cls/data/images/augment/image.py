"""The augmentations of a single image, applied in order."""

import math
from random import Random

import numpy as np
from PIL import Image, ImageChops, ImageEnhance

from estimator_cls.config.augment import AugmentConfig
from estimator_cls.data.images.augment.framing import reframe, zoom_out
from estimator_cls.data.images.augment.randaugment import randaugment
from estimator_cls.data.images.spec import ImageSpec

__all__ = ["augment_image"]


def augment_image(
    pixels: np.ndarray, spec: ImageSpec, config: AugmentConfig, dice: Random
) -> np.ndarray:
    """Augment one image at random, and return it as uint8 [height, width, 3].

    Unless `config.reframes`, `pixels` must have that size already.
    """
    image = Image.frombytes("RGB", (pixels.shape[1], pixels.shape[0]), pixels.data)
    if config.reframes:
        image = reframe(image, spec, config, dice)
    # Turned off, it must not draw: runs that were saved without it resume with the same draws.
    if config.zoom_out_chance and dice.random() < config.zoom_out_chance:
        image = zoom_out(image, config, dice)
    if dice.random() < config.flip_chance:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if dice.random() < config.flip_vertical:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    if dice.random() < config.color_probability:
        image = _distort_color(image, config, dice)
    if dice.random() < config.randaugment_probability:
        image = randaugment(image, config, dice)
    if dice.random() < config.erase_probability:
        _erase(image, config, dice)
    if spec.grayscale:
        image = image.convert("L").convert("RGB")
    pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(spec.height, spec.width, 3)
    if dice.random() < config.shift_chance:
        for axis, side in enumerate((spec.height, spec.width)):
            reach = math.ceil(config.shift_fraction * side - 0.5)
            if shift := dice.randint(-reach, reach):
                pixels = pixels.take(np.arange(shift, shift + side), axis, mode="clip")
    return pixels


def _distort_color(image: Image.Image, config: AugmentConfig, dice: Random) -> Image.Image:
    changes = [
        (ImageEnhance.Brightness, config.brightness),
        (ImageEnhance.Contrast, config.contrast),
        (ImageEnhance.Color, config.saturation),
    ]
    dice.shuffle(changes)
    for enhancer, reach in changes:
        if reach:
            image = enhancer(image).enhance(1 + dice.uniform(-reach, reach))
    if turn := round(256 * dice.uniform(-config.hue, config.hue)):
        hue, *rest = image.convert("HSV").split()
        hue = ImageChops.add_modulo(hue, Image.new("L", hue.size, turn % 256))
        image = Image.merge("HSV", (hue, *rest)).convert("RGB")
    return image


def _erase(image: Image.Image, config: AugmentConfig, dice: Random) -> None:
    share = dice.uniform(*config.erase_area)
    # The rectangle's share of the width and of the height, both at most 1.
    skew = math.sqrt(min(3.3, 1 / share)) ** dice.uniform(-1, 1)
    width = max(round(image.width * math.sqrt(share) * skew), 1)
    height = max(round(image.height * math.sqrt(share) / skew), 1)
    noise = Image.frombytes("RGB", (width, height), dice.randbytes(width * height * 3))
    corner = dice.randint(0, image.width - width), dice.randint(0, image.height - height)
    image.paste(noise, corner)
