"""The registry of backbone families, and the networks that they list by name."""

from estimator_cls.backbones.families.applications import KerasApplication
from estimator_cls.backbones.families.convnext import ConvNeXt
from estimator_cls.backbones.families.dinov2 import DinoV2
from estimator_cls.backbones.families.efficientnet import EfficientNet
from estimator_cls.backbones.families.joined import Joined
from estimator_cls.backbones.families.plain_vit import PlainViT
from estimator_cls.backbones.families.resnet import TimmResNet, TransformersResNet
from estimator_cls.backbones.families.small_cnn import SmallCnn
from estimator_cls.backbones.families.vit import ViT
from estimator_cls.backbones.network import Network
from estimator_cls.errors import InputError

__all__ = [
    "DEFAULT_NETWORK",
    "FAMILIES",
    "NETWORKS",
    "Network",
    "cannot_simulate",
    "has_convolutions",
    "listed_network",
]

# A new family is a file in families/, and an entry here.
FAMILIES: tuple[type[Network], ...] = (
    SmallCnn,
    DinoV2,
    ViT,
    PlainViT,
    ConvNeXt,
    EfficientNet,
    TimmResNet,
    TransformersResNet,
    KerasApplication,
)
NETWORKS = {network.name: network for family in FAMILIES for network in family.listed()}
DEFAULT_NETWORK = "dinov2_small"


def listed_network(name: str | None) -> Network | None:
    """Look up a listed network, or two of them with a plus between their names."""
    members = [NETWORKS.get(part) for part in (name or "").split("+")]
    found = [member for member in members if member]
    if len(found) < len(members) or len(found) > 2:
        return None
    return Joined.of(found) if len(found) == 2 else found[0]


def has_convolutions(name: str | None) -> bool:
    """Whether a network may run a Conv2D op. Only of a listed one is it known that it does not."""
    network = listed_network(name)
    return not network or any(part.convolves for part in network.parts.values())


def cannot_simulate(name: str, reason: str) -> InputError:
    """Word the refusal of quantisation-aware training for a network."""
    return InputError(
        f"train.quant cannot simulate {name}: {reason}. Train in float and use `estimator-cls "
        "export --quantize dynamic`, or use a ResNet V1, MobileNet V1 or V2, Inception V3, VGG or "
        "small_cnn."
    )
