"""The settings that decide which pixels the model gets from a file."""

from dataclasses import dataclass
from typing import Self

from estimator_cls.config.data import DataConfig

__all__ = [
    "LONGEST_SIDE",
    "MOST_REQUEST_IMAGES",
    "MOST_REQUEST_MEGAPIXELS",
    "TOO_MANY_IMAGES",
    "ImageSpec",
]

# JPEG's and GIF's own limit. Resizing takes memory for the width times the model's height, however
# few pixels the image has.
LONGEST_SIDE = 65_535
# For one call to an export. The pixels are those that are decoded, and a JPEG's are often fewer.
MOST_REQUEST_IMAGES, MOST_REQUEST_MEGAPIXELS = 1000, 2000
TOO_MANY_IMAGES = f"The request has over {MOST_REQUEST_IMAGES:,} images. Send fewer at a time."


@dataclass(frozen=True)
class ImageSpec:
    """The size of the model's input, and how an image is decoded and resized to fit it."""

    height: int
    width: int
    crop_fraction: float = 1.0
    resize_mode: str = "crop"
    resize_method: str = "bilinear"
    grayscale: bool = False
    reduced_decoding: bool = True
    max_megapixels: float = 256.0

    @classmethod
    def from_config(
        cls,
        data_config: DataConfig,
        size: tuple[int, int],
        *,
        crop_fraction: float = 1.0,
        resize_method: str = "bilinear",
    ) -> Self:
        """Build the spec for an input of `size`, which is (height, width).

        The keywords are the network's defaults, which apply where `data_config` has null.
        """
        if data_config.resize_mode != "crop":  # Whoever pads or stretches wants the whole image.
            crop_fraction = 1.0
        return cls(
            height=size[0],
            width=size[1],
            crop_fraction=data_config.crop_fraction or crop_fraction,
            resize_mode=data_config.resize_mode,
            resize_method=data_config.resize_method or resize_method,
            grayscale=data_config.grayscale,
            reduced_decoding=data_config.reduced_decoding,
            max_megapixels=data_config.max_megapixels,
        )
