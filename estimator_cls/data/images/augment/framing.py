"""Choosing which part of a training image is shown, and resizing it to the model's input."""

import math
from random import Random

import numpy as np
from PIL import Image

from estimator_cls.config.augment import AugmentConfig
from estimator_cls.data.images.spec import ImageSpec

__all__ = ["reframe", "zoom_out"]

_FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
    "area": Image.Resampling.BOX,
    "nearest": Image.Resampling.NEAREST,
}
_Box = tuple[float, float, float, float]


def reframe(
    image: Image.Image, spec: ImageSpec, config: AugmentConfig, dice: Random
) -> Image.Image:
    """Resize an image to the model's input, with a randomly drawn crop, padding and method."""
    mode = "pad" if dice.random() < config.pad_probability else spec.resize_mode
    method = spec.resize_method
    if dice.random() < config.resize_method_probability:
        method = dice.choice(config.resize_methods)

    whole = (0, 0, image.width, image.height)
    size = (spec.width, spec.height)
    if dice.random() < config.central_crop_probability:
        return _fit(image, whole, size, mode, method, config.central_crop_fraction)
    if dice.random() < config.crop_chance:
        # Crops vary around the shape that evaluation shows, so a wide input gets wide crops.
        shape = spec.width / spec.height if mode == "crop" else image.width / image.height
        box = _random_box(image.size, shape, config, dice)
        if mode == "pad":
            return _fit(image, box, size, mode, method)
        return image.resize(size, _FILTERS[method], box)
    fraction = spec.crop_fraction if mode == spec.resize_mode else 1
    return _fit(image, whole, size, mode, method, fraction)


def zoom_out(image: Image.Image, config: AugmentConfig, dice: Random) -> Image.Image:
    """Shrink, turn and move an image at random, so that all of it stays within its frame."""
    half = np.array(image.size) / 2
    angle = math.radians(dice.uniform(-config.zoom_out_degrees, config.zoom_out_degrees))
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    forward = turn * [dice.uniform(config.zoom_out_scale, 1) for _ in half]
    forward /= max(1, *(np.abs(forward) @ half / half))
    centre = half + (half - np.abs(forward) @ half) * [dice.uniform(-1, 1) for _ in half]
    # Pillow wants the map from the result's pixels back to the source's, and pads with one colour.
    back, margin = np.linalg.inv(forward), max(image.size) // 2
    padded = np.pad(np.asarray(image), [(margin, margin), (margin, margin), (0, 0)], "edge")
    matrix = np.column_stack([back, half + margin - back @ centre]).ravel().tolist()
    method = Image.Transform.AFFINE
    return Image.fromarray(padded).transform(image.size, method, matrix, _FILTERS["bilinear"])


def _random_box(size: tuple[int, int], shape: float, config: AugmentConfig, dice: Random) -> _Box:
    width, height = size
    narrowest, widest = config.crop_aspect
    aspect = shape * narrowest * (widest / narrowest) ** dice.random()
    fitting = min(width / (height * aspect), height * aspect / width)
    least, most = config.crop_area
    area = width * height * dice.uniform(min(least, fitting), min(most, fitting))
    across, down = min(math.sqrt(area * aspect), width), min(math.sqrt(area / aspect), height)
    left, top = dice.random() * (width - across), dice.random() * (height - down)
    return left, top, min(left + across, width), min(top + down, height)


def _fit(
    image: Image.Image,
    box: _Box,
    size: tuple[int, int],
    mode: str,
    method: str,
    fraction: float = 1.0,
) -> Image.Image:
    """Bring `box` to `size` (width, height) by the rule that `preprocess` follows."""
    if image.size == size == box[2:] and box[:2] == (0, 0) and fraction == 1:
        return image
    x_scale = size[0] / fraction / (box[2] - box[0])
    y_scale = size[1] / fraction / (box[3] - box[1])
    if mode != "stretch":
        x_scale = y_scale = max(x_scale, y_scale) if mode == "crop" else min(x_scale, y_scale)
    left, right, x, across = _place(box[0], box[2], x_scale, size[0])
    top, bottom, y, down = _place(box[1], box[3], y_scale, size[1])
    resized = image.resize((across, down), _FILTERS[method], (left, top, right, bottom))
    if resized.size == size:
        return resized
    canvas = Image.new(image.mode, size)
    canvas.paste(resized, (x, y))
    return canvas


def _place(low: float, high: float, scale: float, side: int) -> tuple[float, float, int, int]:
    """Find where the visible part starts and ends on one axis, and its offset and length."""
    length = max(round((high - low) * scale), 1)
    offset = (side - length) // 2
    if offset >= 0:
        return low, high, offset, length
    step = (high - low) / length
    return low - offset * step, min(low + (side - offset) * step, high), 0, side
