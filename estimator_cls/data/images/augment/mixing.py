"""MixUp and CutMix: each image of a batch is blended with the one before it."""

import math
from random import Random

import numpy as np

from estimator_cls.config.augment import AugmentConfig

__all__ = ["mix_batch"]


def mix_batch(
    images: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    config: AugmentConfig,
    dice: Random,
) -> None:
    """Apply MixUp, CutMix or neither to a batch, changing the three float arrays in place.

    Targets and weights are mixed in the same shares as the pixels.
    """
    # Chances that add up to more than 1 are shared out in proportion.
    draw = dice.random() * max(config.mixup_probability + config.cutmix_probability, 1.0)
    if draw < config.mixup_probability:
        share = dice.betavariate(config.mixup_alpha, config.mixup_alpha)
        share = min(share, 1 - share)  # Each image stays mostly itself.
        _blend(images, share)
    elif draw < config.mixup_probability + config.cutmix_probability:
        side = math.sqrt(dice.betavariate(config.cutmix_alpha, config.cutmix_alpha))
        _, height, width, _ = images.shape
        down, across = round(height * side), round(width * side)
        top, left = dice.randint(0, height - down), dice.randint(0, width - across)
        patch = images[:, top : top + down, left : left + across]
        patch[:] = np.roll(patch, 1, axis=0)
        share = down * across / (height * width)
    else:
        return
    _blend(targets, share)
    _blend(weights, share)


def _blend(values: np.ndarray, share: float) -> None:
    values += share * (np.roll(values, 1, axis=0) - values)
