"""The `data.augment` section, which sets the random changes to training images."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat

from estimator_cls.config.section import Probability, Section, Share

__all__ = ["AugmentConfig", "ResizeMethod"]


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("the smaller bound comes first")
    return bounds


ResizeMethod = Literal["bilinear", "bicubic", "lanczos", "area", "nearest"]
_ShareRange = Annotated[tuple[Share, Share], AfterValidator(_ascending)]
_RatioRange = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_ascending)]
_CROP_AREA, _CROP_ASPECT = (0.5, 1.0), (3 / 4, 4 / 3)


class AugmentConfig(Section):
    """Random changes to training images. A probability of 0 turns one off."""

    crop_probability: Probability | None = Field(
        None,
        description="Chance of a random crop. Null means 0, or 1 if you change `crop_area` or "
        "`crop_aspect` and the images are not small.",
    )
    crop_area: _ShareRange = Field(
        _CROP_AREA, description="Least and greatest share of the image that a random crop keeps."
    )
    crop_aspect: _RatioRange = Field(
        _CROP_ASPECT, description="Least and greatest factor on a random crop's aspect ratio."
    )
    central_crop_probability: Probability = Field(
        0.0, description="Chance of a central crop, in place of a random one."
    )
    central_crop_fraction: Share = Field(
        0.875, description="The share of each side that a central crop keeps."
    )
    pad_probability: Probability = Field(
        0.0, description="Chance of keeping the aspect ratio by padding with black."
    )
    resize_method_probability: Probability = Field(
        0.0, description="Chance of resizing with a method drawn from resize_methods."
    )
    resize_methods: tuple[ResizeMethod, ...] = Field(
        ("bilinear", "bicubic", "area", "nearest"),
        min_length=1,
        description="The resize methods to draw from.",
    )
    zoom_out_probability: Probability | None = Field(
        None,
        description="Chance of shrinking, turning and moving the image within its frame, which "
        "loses no part of it. The edge is repeated into the gap. Null means 1, or 0 with random "
        "crops and for small images that are learnt from scratch.",
    )
    zoom_out_scale: Share = Field(0.85, description="The least factor on each side.")
    zoom_out_degrees: float = Field(10.0, ge=0, le=180, description="The greatest turn.")
    flip_horizontal: Probability | None = Field(
        None,
        description="Chance of a left-right flip. Null: 0.5, or 0 for small or aligned images.",
    )
    flip_vertical: Probability = Field(0.0, description="Chance of an upside-down flip.")
    shift_probability: Probability | None = Field(
        None,
        description="Chance of a shift by whole pixels. The edge is repeated into the gap. Null "
        "means 0, or 0.5 for small images that are learnt from scratch.",
    )
    shift_fraction: float = Field(
        0.1, ge=0, le=0.5, description="The greatest shift, as a share of each side."
    )
    color_probability: Probability = Field(0.0, description="Chance of colour distortion.")
    brightness: float = Field(0.3, ge=0, le=1, description="Greatest relative brightness change.")
    contrast: float = Field(0.3, ge=0, le=1, description="Greatest relative contrast change.")
    saturation: float = Field(0.3, ge=0, le=1, description="Greatest relative saturation change.")
    hue: float = Field(0.05, ge=0, le=0.5, description="Greatest hue change, in whole turns.")
    randaugment_probability: Probability = Field(0.0, description="Chance of RandAugment.")
    randaugment_operations: int = Field(2, ge=1, description="RandAugment operations per image.")
    randaugment_magnitude: float = Field(9.0, ge=0, le=30, description="Their strength, 0 to 30.")
    erase_probability: Probability = Field(
        0.0, description="Chance of filling a random rectangle with noise."
    )
    erase_area: _ShareRange = Field(
        (0.02, 0.33), description="Least and greatest share of the image that is erased."
    )
    mixup_probability: Probability = Field(0.0, description="Chance of MixUp for a batch.")
    mixup_alpha: float = Field(0.2, gt=0, description="MixUp's Beta distribution parameter.")
    cutmix_probability: Probability = Field(
        0.0, description="Chance of CutMix for a batch. A batch never gets both."
    )
    cutmix_alpha: float = Field(1.0, gt=0, description="CutMix's Beta distribution parameter.")

    @property
    def crop_chance(self) -> float:
        """`crop_probability`, or what null means for ordinary photos."""
        if self.crop_probability is None:
            return float((self.crop_area, self.crop_aspect) != (_CROP_AREA, _CROP_ASPECT))
        return self.crop_probability

    @property
    def zoom_out_chance(self) -> float:
        """`zoom_out_probability`, or what null means for ordinary photos."""
        if self.zoom_out_probability is None:
            return 0.0 if self.crop_chance else 1.0
        return self.zoom_out_probability

    @property
    def flip_chance(self) -> float:
        """`flip_horizontal`, or what null means for ordinary photos."""
        return 0.5 if self.flip_horizontal is None else self.flip_horizontal

    @property
    def shift_chance(self) -> float:
        """`shift_probability`, or what null means for ordinary photos."""
        return self.shift_probability or 0.0

    @property
    def reframes(self) -> bool:
        """Tell whether a training image may be cropped or resized differently from evaluation."""
        return bool(
            self.crop_chance
            or self.central_crop_probability
            or self.pad_probability
            or self.resize_method_probability
        )
