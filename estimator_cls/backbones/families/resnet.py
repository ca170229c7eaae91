"""ResNets with timm's weights, and ResNet-18 cut short for students."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from estimator_cls.backbones.preset import PresetNetwork

__all__ = ["TimmResNet"]


@dataclass(frozen=True)
class TimmResNet(PresetNetwork):
    """keras-hub builds it as a functional model, which needs no special cutting."""

    @classmethod
    def recognises(cls, architecture: Mapping[str, Any]) -> bool:
        """Whether timm calls the preset a ResNet."""
        return str(architecture.get("architecture")).startswith("resnet")

    @classmethod
    def listed(cls) -> Sequence[Self]:
        """Return ResNet-18, its first three and its first two stages, and ResNet-50."""
        resnet18 = cls._published("resnet18", "491b427b45c94c7fb0e78b5474cc919aff584bbf", 3.6)
        return (
            resnet18,
            replace(resnet18, name="resnet18_stage3", gflops=2.8, last_layer="stack2_block1_out"),
            replace(resnet18, name="resnet18_stage2", gflops=2.0, last_layer="stack1_block1_out"),
            cls._published("resnet50", "767268603ca0cb0bfe326fa87277f19c419566ef", 8.2),
        )

    @classmethod
    def _published(cls, name: str, revision: str, gflops: float) -> Self:
        return cls(
            name,
            f"hf://timm/{name}.a1_in1k",
            revision=revision,
            architecture={"architecture": name},
            crop_fraction=0.95,
            gflops=gflops,
            licence="Apache-2.0",
            simulates_int8=True,
        )
