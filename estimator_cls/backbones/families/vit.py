"""The original vision transformer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from estimator_cls.backbones.network import Size
from estimator_cls.backbones.transformer import VisionTransformer

if TYPE_CHECKING:
    import keras

__all__ = ["ViT"]

_BASE = {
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
}


@dataclass(frozen=True)
class ViT(VisionTransformer):
    """Its position embeddings are not resized, so its published weights fit one input size."""

    checkpoints = "ViT from transformers or Keras"
    preset_types = ("vit", "ViTBackbone")
    stem_layers = 2
    fixed_positions = True

    @classmethod
    def listed(cls) -> Sequence[Self]:
        """Return the base model."""
        base = cls.published(
            "vit_base",
            "hf://google/vit-base-patch16-224",
            "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
            _BASE,
            mean=(0.5, 0.5, 0.5),
            std=(0.5, 0.5, 0.5),
            resize_method="bilinear",
            licence="Apache-2.0, trained on ImageNet",
        )
        return (base,)

    def split(self, backbone: "keras.Model", size: Size) -> list["keras.Layer"]:
        """Cut it into the embedding, a dropout, each block, and the final normalisation."""
        from estimator_cls.backbones.blocks import patches_by_matrix_product

        embedding, encoder = backbone.layers[-2:]
        patches_by_matrix_product(embedding)
        return [embedding, encoder.dropout, *encoder.encoder_layers, encoder.layer_norm]
