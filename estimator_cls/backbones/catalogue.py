"""One record per network: where its weights come from and what input they expect."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, cast

from estimator_cls.errors import InputError

__all__ = ["NETWORKS", "Network", "cannot_simulate", "has_convolutions"]

_Triple = tuple[float, float, float]


@dataclass(frozen=True)
class Network:
    """What is known of a network before it is built."""

    name: str
    # A keras-hub preset, a function of `keras.applications`, a `.keras` file or a plug-in.
    source: str
    kind: Literal["preset", "application", "file", "plugin", "small_cnn"] = "preset"
    image_size: int = 224
    # Of red, green and blue values from 0 to 1.
    mean: _Triple = (0.485, 0.456, 0.406)
    std: _Triple = (0.229, 0.224, 0.225)
    bgr: bool = False
    crop_fraction: float = 1.0
    resize_method: str = "bicubic"
    smallest_side: int = 4
    transformer: bool = False
    # If set, the input must be square and a whole number of patches.
    patch_size: int | None = None
    # Height and width, if the network takes no others.
    only_size: tuple[int, int] | None = None
    # One forward pass at `image_size`, which the recipe uses to estimate costs without a clock.
    gflops: float = 8.0
    licence: str = "see its model card"
    auxiliary_layer: str | None = None
    # For the function of `keras.applications`.
    arguments: Mapping[str, object] = field(default_factory=dict)
    # The commit of the hub's repository that the weights come from.
    revision: str | None = None
    # A preset's `config.json`, from which its layers are built without asking the hub.
    architecture: Mapping[str, object] = field(default_factory=dict)
    # Whether `train.quant` is known to take all of its layers.
    simulates_int8: bool = False
    # A convolutional preset is cut short after this layer.
    last_layer: str | None = None

    @property
    def users_own(self) -> bool:
        """Whether it comes from the user's file or plug-in."""
        return self.kind in ("file", "plugin")

    @property
    def block_count(self) -> int:
        """How many blocks a head may choose from. It is 0 unless this is a ViT or a DINOv2."""
        plain = self.architecture.get("model_type") in ("dinov2", "vit")
        return cast(int, self.architecture["num_hidden_layers"]) if plain else 0

    @property
    def width(self) -> int:
        """The length of each token, in a network that has a `block_count`."""
        return cast(int, self.architecture["hidden_size"])

    def gflops_at(self, size: tuple[int, int]) -> float:
        """The cost of one forward pass at an input size."""
        pixels = size[0] * size[1]
        if self.kind == "small_cnn":  # It strides a large image down before it does any work.
            pixels = min(pixels, 48 * 48)
        return self.gflops * pixels / self.image_size**2

    def check_size(self, size: tuple[int, int]) -> None:
        """Raise `InputError`, with the nearest size that works, if it cannot take `size`."""
        if (patch := self.patch_size) and (size[0] != size[1] or size[0] % patch):
            rule = f"square images whose side is a multiple of {patch}"
            nearest = str(max(round(max(size) / patch), 1) * patch)
        elif min(size) < self.smallest_side:
            rule = f"images of at least {self.smallest_side} pixels a side"
            nearest = str(self.smallest_side)
        elif self.only_size not in (None, size):
            rule = nearest = "x".join(map(str, self.only_size or ()))
        else:
            return
        raise InputError(
            f"{self.name} takes {rule}, not {size[0]}x{size[1]}. Use --image_size {nearest}."
        )


_preset = functools.partial(Network, licence="Apache-2.0")
_application = functools.partial(
    Network,
    kind="application",
    crop_fraction=0.875,
    resize_method="bilinear",
    smallest_side=32,
    licence="Apache-2.0",
)
_HALF = (0.5, 0.5, 0.5)
_from_minus_one_to_one = functools.partial(_application, mean=_HALF, std=_HALF)
_from_caffe = functools.partial(
    _application,
    mean=(123.68 / 255, 116.779 / 255, 103.939 / 255),
    std=(1 / 255,) * 3,
    bgr=True,
    simulates_int8=True,
)
_inception = functools.partial(_from_minus_one_to_one, image_size=299, smallest_side=75)
_RAW = {"include_preprocessing": False}
_BY_128 = (128 / 255,) * 3


def _dinov2(size: str, revision: str, width: int, gflops: float) -> Network:
    architecture = {
        "model_type": "dinov2",
        "image_size": 518,
        "patch_size": 14,
        "num_hidden_layers": 12,
        "hidden_size": width,
        "num_attention_heads": width // 64,
        "mlp_ratio": 4,
        "layerscale_value": 1.0,
        "use_swiglu_ffn": False,
        "hidden_dropout_prob": 0.0,
        "drop_path_rate": 0.0,
    }
    return _preset(
        f"dinov2_{size}",
        f"hf://facebook/dinov2-{size}",
        revision=revision,
        architecture=architecture,
        crop_fraction=0.875,
        transformer=True,
        patch_size=14,
        gflops=gflops,
    )


def _timm_resnet(name: str, revision: str, gflops: float) -> Network:
    return _preset(
        name,
        f"hf://timm/{name}.a1_in1k",
        revision=revision,
        architecture={"architecture": name},
        crop_fraction=0.95,
        gflops=gflops,
        simulates_int8=True,
    )


_RESNET18 = _timm_resnet("resnet18", "491b427b45c94c7fb0e78b5474cc919aff584bbf", 3.6)
_RECORDS = [
    Network(
        "small_cnn",
        "",
        "small_cnn",
        32,
        _HALF,
        (0.25,) * 3,
        resize_method="bilinear",
        gflops=0.058,
        licence="none",
        simulates_int8=True,
    ),
    _dinov2("small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", 384, 12.2),
    _dinov2("base", "f9e44c814b77203eaa57a6bdbbd535f21ede1415", 768, 46.3),
    _preset(
        "vit_base",
        "hf://google/vit-base-patch16-224",
        revision="3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
        architecture={
            "model_type": "vit",
            "image_size": 224,
            "patch_size": 16,
            "num_hidden_layers": 12,
            "hidden_size": 768,
            "num_attention_heads": 12,
            "intermediate_size": 3072,
            "qkv_bias": True,
            "hidden_dropout_prob": 0.0,
            "attention_probs_dropout_prob": 0.0,
        },
        mean=_HALF,
        std=_HALF,
        resize_method="bilinear",
        transformer=True,
        patch_size=16,
        gflops=35.1,
    ),
    _RESNET18,
    *(
        dataclasses.replace(
            _RESNET18,
            name=f"resnet18_stage{stage}",
            gflops=gflops,
            last_layer=f"stack{stage - 1}_block1_out",
        )
        for stage, gflops in ((3, 2.8), (2, 2.0))
    ),
    _timm_resnet("resnet50", "767268603ca0cb0bfe326fa87277f19c419566ef", 8.2),
    *(
        _from_caffe(f"resnet_v1_{depth}", f"ResNet{depth}", gflops=gflops, licence="MIT")
        for depth, gflops in ((50, 7.7), (101, 15.2), (152, 22.6))
    ),
    *(
        _from_minus_one_to_one(f"resnet_v2_{depth}", f"ResNet{depth}V2", gflops=gflops)
        for depth, gflops in ((50, 7.0), (101, 14.4), (152, 21.9))
    ),
    *(
        _from_minus_one_to_one(
            f"mobilenet_v1{suffix}",
            "MobileNet",
            gflops=gflops,
            arguments={"alpha": width},
            simulates_int8=True,
        )
        for suffix, width, gflops in (
            ("", 1.0, 1.14),
            ("_075", 0.75, 0.65),
            ("_050", 0.5, 0.3),
            ("_025", 0.25, 0.08),
        )
    ),
    _from_minus_one_to_one("mobilenet_v2", "MobileNetV2", gflops=0.6, simulates_int8=True),
    _from_minus_one_to_one("mobilenet_v3_small", "MobileNetV3Small", gflops=0.12, arguments=_RAW),
    _from_minus_one_to_one("mobilenet_v3_large", "MobileNetV3Large", gflops=0.44, arguments=_RAW),
    _inception(
        "inception_v3", "InceptionV3", gflops=11.4, auxiliary_layer="mixed7", simulates_int8=True
    ),
    _inception(
        "inception_resnet_v2", "InceptionResNetV2", gflops=26.3, auxiliary_layer="block17_20_ac"
    ),
    *(
        _application(
            f"efficientnet_v2_b{n}",
            f"EfficientNetV2B{n}",
            image_size=side,
            gflops=g,
            arguments=_RAW,
        )
        for n, (side, g) in enumerate(((224, 1.45), (240, 2.4), (260, 3.4), (300, 6.1)))
    ),
    *(
        _application(
            f"efficientnet_v2_{letter.lower()}",
            f"EfficientNetV2{letter}",
            image_size=side,
            mean=_BY_128,
            std=_BY_128,
            crop_fraction=1.0,
            gflops=gflops,
            arguments=_RAW,
        )
        for letter, side, gflops in (("S", 384, 16.8), ("M", 480, 49.4), ("L", 480, 112.0))
    ),
    _from_caffe("vgg_16", "VGG16", gflops=30.7, licence="CC BY 4.0"),
    _from_caffe("vgg_19", "VGG19", gflops=39.0, licence="CC BY 4.0"),
]
NETWORKS = {network.name: network for network in _RECORDS}


def has_convolutions(name: str | None) -> bool:
    """Whether a network may have convolutions. The listed transformers have none."""
    return not (name in NETWORKS and NETWORKS[name].transformer)


def cannot_simulate(name: str, reason: str) -> InputError:
    """Word the refusal of quantisation-aware training for a network."""
    return InputError(
        f"train.quant cannot simulate {name}: {reason}. Train in float and use `estimator-cls "
        "export --quantize dynamic`, or use a ResNet V1, MobileNet V1 or V2, Inception V3, VGG or "
        "small_cnn."
    )
