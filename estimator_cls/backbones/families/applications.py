"""The networks of `keras.applications`: ResNet, MobileNet, Inception, EfficientNet V2 and VGG."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from estimator_cls.backbones.network import BuildOptions, Network, Size
from estimator_cls.errors import RunError, one_line

if TYPE_CHECKING:
    import keras

__all__ = ["KerasApplication"]


@dataclass(frozen=True)
class KerasApplication(Network):
    """Its `source` is the name of a function in `keras.applications`."""

    crop_fraction: float = 0.875
    resize_method: str = "bilinear"
    smallest_side: int = 32
    licence: str = "Apache-2.0"
    # More arguments for that function.
    arguments: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def listed(cls) -> Sequence["KerasApplication"]:
        """Return each network, with the preprocessing that its weights expect."""
        return (*_resnets(), *_mobilenets(), *_inceptions(), *_efficientnets(), *_vggs())

    @property
    def weights_origin(self) -> str:
        """The function that downloads its weights."""
        return f"keras.applications.{self.source}"

    def build_blocks(self, options: BuildOptions) -> list["keras.Layer"]:
        """Build it without its top. Keras downloads the weights, unless the user has a copy."""
        from estimator_cls.backbones.blocks import blocks_of_model

        model = self._model(options.size, download=options.load_weights and not options.weights)
        return blocks_of_model(model, options.size, self.name, options.weights)

    def _model(self, size: Size, download: bool) -> "keras.Model":
        import keras

        build = getattr(keras.applications, self.source)
        # It draws a download's progress on stdout, and warns of each size that it was not
        # trained at.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            try:
                return build(
                    include_top=False,
                    weights="imagenet" if download else None,
                    input_shape=(*size, 3),
                    **self.arguments,
                )
            except Exception as error:  # Keras raises a bare Exception for a failed download.
                if not download:
                    raise
                raise RunError(
                    f"Could not get the weights of {self.name} ({one_line(error)}). Check the "
                    "connection, or give the file with --set model.weights=FILE, or start from "
                    "random weights with --set model.pretrained=false."
                ) from error


_HALF = (0.5, 0.5, 0.5)
_from_minus_one_to_one = functools.partial(KerasApplication, mean=_HALF, std=_HALF)
_from_caffe = functools.partial(
    KerasApplication,
    mean=(123.68 / 255, 116.779 / 255, 103.939 / 255),
    std=(1 / 255,) * 3,
    bgr=True,
    simulates_int8=True,
)
# The classifier normalises the pixels itself, from the record's mean and deviation.
_RAW = {"include_preprocessing": False}


def _resnets() -> Iterator[KerasApplication]:
    for depth, gflops in ((50, 7.7), (101, 15.2), (152, 22.6)):
        yield _from_caffe(f"resnet_v1_{depth}", f"ResNet{depth}", gflops=gflops, licence="MIT")
    for depth, gflops in ((50, 7.0), (101, 14.4), (152, 21.9)):
        yield _from_minus_one_to_one(f"resnet_v2_{depth}", f"ResNet{depth}V2", gflops=gflops)


def _mobilenets() -> Iterator[KerasApplication]:
    widths = (("", 1.0, 1.14), ("_075", 0.75, 0.65), ("_050", 0.5, 0.3), ("_025", 0.25, 0.08))
    for suffix, width, gflops in widths:
        yield _from_minus_one_to_one(
            f"mobilenet_v1{suffix}",
            "MobileNet",
            gflops=gflops,
            arguments={"alpha": width},
            simulates_int8=True,
        )
    yield _from_minus_one_to_one("mobilenet_v2", "MobileNetV2", gflops=0.6, simulates_int8=True)
    for variant, gflops in (("small", 0.12), ("large", 0.44)):
        function = f"MobileNetV3{variant.title()}"
        yield _from_minus_one_to_one(
            f"mobilenet_v3_{variant}", function, gflops=gflops, arguments=_RAW
        )


def _inceptions() -> Iterator[KerasApplication]:
    inception = functools.partial(_from_minus_one_to_one, image_size=299, smallest_side=75)
    yield inception(
        "inception_v3", "InceptionV3", gflops=11.4, auxiliary_layer="mixed7", simulates_int8=True
    )
    yield inception(
        "inception_resnet_v2", "InceptionResNetV2", gflops=26.3, auxiliary_layer="block17_20_ac"
    )


def _efficientnets() -> Iterator[KerasApplication]:
    for number, (side, gflops) in enumerate(((224, 1.45), (240, 2.4), (260, 3.4), (300, 6.1))):
        yield KerasApplication(
            f"efficientnet_v2_b{number}",
            f"EfficientNetV2B{number}",
            image_size=side,
            gflops=gflops,
            arguments=_RAW,
        )
    for letter, side, gflops in (("S", 384, 16.8), ("M", 480, 49.4), ("L", 480, 112.0)):
        yield KerasApplication(
            f"efficientnet_v2_{letter.lower()}",
            f"EfficientNetV2{letter}",
            image_size=side,
            mean=(128 / 255,) * 3,
            std=(128 / 255,) * 3,
            crop_fraction=1.0,
            gflops=gflops,
            arguments=_RAW,
        )


def _vggs() -> Iterator[KerasApplication]:
    for depth, gflops in ((16, 30.7), (19, 39.0)):
        yield _from_caffe(f"vgg_{depth}", f"VGG{depth}", gflops=gflops, licence="CC BY 4.0")
