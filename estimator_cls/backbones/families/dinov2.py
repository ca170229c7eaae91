"""DINOv2, with or without registers. The small one is the default network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from estimator_cls.backbones.network import Network, Size
from estimator_cls.backbones.transformer import VisionTransformer

if TYPE_CHECKING:
    import keras

__all__ = ["SMALL_WIDTH", "DinoV2", "small_dinov2_side"]

SMALL_WIDTH = 384
# Patches along a side of the smallest input that is still useful.
_FEWEST_PATCHES = 8


def small_dinov2_side(network: Network) -> int | None:
    """Give a small DINOv2's `cheap_side`. Whoever picks a larger one wants its best."""
    if network.patch_size and network.widths[-1] <= SMALL_WIDTH:
        return _FEWEST_PATCHES * network.patch_size
    return None


@dataclass(frozen=True)
class DinoV2(VisionTransformer):
    """Its position embeddings are resized, so its published weights fit any input size."""

    checkpoints = "DINOv2, with registers too, from transformers or Keras"
    takes_rectangles = True
    preset_types = ("dinov2", "dinov2_with_registers", "DINOV2Backbone")

    @classmethod
    def listed(cls) -> Sequence[Self]:
        """Return the small and the base model."""
        return (
            cls._variant("small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", SMALL_WIDTH),
            cls._variant("base", "f9e44c814b77203eaa57a6bdbbd535f21ede1415", 768),
        )

    @classmethod
    def _variant(cls, variant: str, revision: str, width: int) -> Self:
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
        return cls.published(
            f"dinov2_{variant}",
            f"hf://facebook/dinov2-{variant}",
            revision,
            architecture,
            crop_fraction=0.875,
            licence="Apache-2.0",
        )

    @property
    def cheap_side(self) -> int | None:
        """The small model gets the presets' sizes."""
        return small_dinov2_side(self)

    def split(self, backbone: "keras.Model", size: Size) -> list["keras.Layer"]:
        """Cut it into the embeddings, each block, and the final normalisation."""
        from estimator_cls.backbones.blocks import patches_by_matrix_product
        from estimator_cls.backbones.families.dinov2_layers import (
            dinov2_blocks,
            embeddings_for,
            resize_positions,
        )

        embeddings = backbone.embeddings
        if size[0] != size[1]:
            embeddings = embeddings_for(embeddings, size)
        resize_positions(embeddings)
        patches_by_matrix_product(embeddings)
        return dinov2_blocks(backbone, embeddings)

    def size_to_load(self, size: Size) -> Size:
        """Give keras-hub a square. `split` then makes embeddings of the right shape."""
        return min(size), min(size)

    def adapt_warm_start(self, blocks: Sequence["keras.Layer"], misfits: Sequence[str]) -> None:
        """Resize the restored position embeddings, if the other model had another input size."""
        from estimator_cls.backbones.families.dinov2_layers import resize_positions

        if any("interpolated_position_embeddings" in name for name in misfits):
            resize_positions(blocks[0])
