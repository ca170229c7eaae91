"""The vision transformers that keras-hub lacks: SigLIP's image tower, and timm's ViT and DINOv2."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from estimator_cls.backbones.checkpoint import CheckpointNetwork, Layout, Shapes, numbers_in
from estimator_cls.backbones.families.dinov2 import small_dinov2_side
from estimator_cls.backbones.network import Size, Tap
from estimator_cls.backbones.transformer import Dimensions

if TYPE_CHECKING:
    import keras

__all__ = ["PlainViT"]

# No shape tells the number of heads. timm gives each 64 channels, except at these widths.
_HEADS = {1152: 16, 1280: 16, 1408: 16, 1664: 16}
_SIGLIP_2_BASE = {
    "blocks": 12,
    "width": 768,
    "hidden": 3072,
    "heads": 12,
    "patch_size": 16,
    "grid": 14,
    "class_token": False,
    "registers": 0,
    "positioned_prefix": 0,
    "layer_scale": False,
    "attention_pool": True,
    "approximate_gelu": True,
    "antialias": False,
}


@dataclass(frozen=True)
class PlainViT(CheckpointNetwork):
    """Its chain is the embedding, the blocks, and the final normalisation with any pooling.

    The position embeddings are resized in the graph, so its weights fit any input size.
    """

    convolves = False
    takes_rectangles = True
    checkpoints = "SigLIP and SigLIP 2 from timm or transformers; plain ViT and DINOv2 from timm"
    preset_names = r"siglip(_vision_model)?|vit_[a-z0-9]+_patch\d+(_reg\d)?_(dinov2|(siglip_)?\d+)"
    renamings = (
        (r"^(text_model\.|logit_|classifier\.|mask_token|head\.(weight|bias)).*", ""),
        (r"^vision_model\.", ""),
        (r"^(embeddings\.patch_embedding|patch_embed\.proj)", "embedding.patches"),
        (r"^(embeddings\.position_embedding\.weight|pos_embed)", "embedding.positions"),
        (r"^(cls_token|reg_token)", r"embedding.\1"),
        (r"^encoder\.layers\.", "blocks."),
        (r"\.layer_norm(\d)", r".norm\1"),
        (r"\.(self_attn|attention)\.", ".attn."),
        (r"\.([qkv])_proj\.", r".\1."),
        (r"\.in_proj_", ".qkv."),
        (r"\.out_proj\.", ".proj."),
        (r"\.ls(\d)\.gamma", r".layer_scale\1"),
        (r"^(post_layernorm|norm)\.", "top.norm."),
        (r"^(head|attn_pool)\.(probe|latent)", "top.probe"),
        (r"^(head\.layernorm|attn_pool\.norm)\.", "top.norm2."),
        (r"^(head|attn_pool)\.mlp\.", "top.mlp."),
        (r"^(head\.attn|attn_pool)\.", "top.attn."),
    )

    @classmethod
    def listed(cls) -> Sequence[Self]:
        """Return the image tower of SigLIP 2's base model."""
        architecture = {"model_type": "siglip", "layout": _SIGLIP_2_BASE}
        base = cls.published(
            "siglip2_base",
            "hf://google/siglip2-base-patch16-224",
            "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
            architecture,
            mean=(0.5, 0.5, 0.5),
            std=(0.5, 0.5, 0.5),
            licence="Apache-2.0",
        )
        return (base,)

    @classmethod
    def layout_of(cls, architecture: Mapping[str, Any], shapes: Shapes) -> Layout:
        """Read the dimensions from the shapes, and the rest from the library's own conventions."""
        width, _, patch_size, _ = shapes["embedding.patches.weight"]
        positions = shapes["embedding.positions"][-2]
        timm_name = architecture.get("architecture", "")
        if timm_name:
            heads = 16 if timm_name.startswith("vit_giantopt") else _HEADS.get(width, width // 64)
            stated = architecture.get("model_args", {})
            heads = stated.get("num_heads", heads)
            is_approximate = timm_name.startswith(("vit_giantopt", "vit_so400m_patch16"))
            is_approximate |= stated.get("act_layer") == "gelu_tanh"
        else:
            stated = architecture.get("vision_config", architecture)
            heads = stated.get("num_attention_heads", 12)
            is_approximate = stated.get("hidden_act") != "gelu"
        return {
            "blocks": len(numbers_in(shapes, r"blocks\.(\d+)\.")),
            "width": width,
            "hidden": shapes["blocks.0.mlp.fc1.weight"][0],
            "heads": heads,
            "patch_size": patch_size,
            "grid": math.isqrt(positions),
            "class_token": "embedding.cls_token" in shapes,
            "registers": shapes.get("embedding.reg_token", (0, 0))[1],
            "positioned_prefix": positions - math.isqrt(positions) ** 2,
            "layer_scale": "blocks.0.layer_scale1" in shapes,
            "attention_pool": "top.probe" in shapes,
            "approximate_gelu": is_approximate,
            "antialias": bool(timm_name),
        }

    @classmethod
    def traits(cls, architecture: Mapping[str, Any], image_size: int) -> dict[str, Any]:
        """Work out the patch size, the prefix tokens and the cost."""
        layout = architecture["layout"]
        if _is_dinov2(architecture):  # timm states 518 pixels, and transformers the usual size.
            image_size = cls.image_size
        prefix_tokens = layout["class_token"] + layout["registers"]
        dimensions = Dimensions(
            layout["blocks"], layout["width"], layout["patch_size"], prefix_tokens
        )
        return {**dimensions.traits(image_size), "image_size": image_size}

    @property
    def taps(self) -> tuple[Tap, ...]:
        """The output of each block. The last one's is read after the final normalisation."""
        blocks, width = self.layout["blocks"], self.layout["width"]
        inner = (Tap(1 + block, width) for block in range(1, blocks))
        # What the attention has pooled comes first, as a class token would.
        prefix_tokens = 1 if self.layout["attention_pool"] else None
        return *inner, Tap(blocks + 2, width, needs_normalising=False, prefix_tokens=prefix_tokens)

    @property
    def cheap_side(self) -> int | None:
        """A small DINOv2 gets the presets' sizes, as it does from transformers."""
        return small_dinov2_side(self) if _is_dinov2(self.architecture) else None

    def build_layers(self, size: Size) -> list["keras.Layer"]:
        """Build the embedding, the blocks and the top."""
        from estimator_cls.backbones.families.plain_vit_layers import Embedding, Encoder, Top
        from estimator_cls.backbones.repeated import sharing_one_trace

        embedding = Embedding(self.layout, size)
        shape = embedding.shape
        blocks = [
            Encoder(f"blocks_{at}", shape, self.layout) for at in range(self.layout["blocks"])
        ]
        return [embedding, *sharing_one_trace(blocks), Top(shape, self.layout)]


def _is_dinov2(architecture: Mapping[str, Any]) -> bool:
    return str(architecture.get("architecture")).endswith("dinov2")
