"""Draws pictures of metal washers, sound and damaged, to try the commands without any data."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from estimator_cls.support import atomic

__all__ = ["CLASSES", "write_sample_photos"]

CLASSES = ("chipped", "cracked", "sound")
_SIDE, _DRAWN = 224, 448


def _washer(kind: str, dice: np.random.Generator) -> Image.Image:
    centre, outer = dice.uniform(0.44, 0.56, 2) * _DRAWN, dice.uniform(0.3, 0.4) * _DRAWN
    inner, angle = outer * dice.uniform(0.35, 0.5), dice.uniform(0, 2 * np.pi)
    y, x = np.mgrid[:_DRAWN, :_DRAWN] - centre[::-1, None, None]
    radius = np.hypot(x, y)

    def point(distance: float, turn: float) -> tuple[float, float]:
        return centre[0] + distance * np.cos(turn), centre[1] + distance * np.sin(turn)

    shape = Image.fromarray(np.uint8(255) * ((inner < radius) & (radius < outer)))
    if kind == "chipped":
        turns = angle + np.linspace(-1, 1, 5) * dice.uniform(0.1, 0.3)
        depths = [1.05, *1 - dice.uniform(0.05, 0.3, 3), 1.05]
        bite = [point(outer * depth, turn) for depth, turn in zip(depths, turns, strict=True)]
        ImageDraw.Draw(shape).polygon([*bite, point(1.3 * outer, angle)], fill=0)
    if kind == "cracked":
        reach = np.linspace(outer, outer - dice.uniform(0.35, 1) * (outer - inner), 7)
        turns = angle + np.cumsum(dice.normal(0, 0.04, 7))
        crack = [point(distance, turn) for distance, turn in zip(reach, turns, strict=True)]
        ImageDraw.Draw(shape).line(crack, fill=20, width=int(dice.integers(2, 6)))

    # Turned metal has fine rings, and a sheen on two opposite sides.
    rings = np.interp(radius, np.arange(_DRAWN), dice.normal(0, 7, _DRAWN))
    sheen = 35 * np.cos(2 * np.arctan2(y, x) + dice.uniform(0, 6))
    metal = (dice.uniform(160, 200) + rings + sheen)[..., None] * (1, 0.98, dice.uniform(0.7, 1.03))
    belt = dice.uniform(45, 95, 3) + (0.08 * x + dice.normal(0, 9, x.shape))[..., None]
    shadow = np.roll(np.asarray(shape.filter(ImageFilter.GaussianBlur(7))), (8, 6), (0, 1))
    belt *= 1 - shadow[..., None] / 400
    pixels = belt + np.asarray(shape)[..., None] / 255 * (metal - belt)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).reduce(_DRAWN // _SIDE)


def write_sample_photos(folder: Path, count: int, seed: int) -> None:
    """Write `count` JPEG files into a folder for each class. Another `seed` gives other ones."""
    with atomic.replacing(folder.resolve()) as temporary:
        for number, kind in enumerate(CLASSES):
            (temporary / kind).mkdir(parents=True)
            for at in range(count):
                washer = _washer(kind, np.random.default_rng([seed, number, at]))
                washer.save(temporary / kind / f"{seed}-{at:03}.jpg", quality=90)
