"""A DINOv2 with random weights, in the files that the hub has, so that the real code loads it."""

import json

import numpy as np
from safetensors.numpy import save_file

BLOCKS, SIDE = 3, 28


def write_tiny_dinov2(folder, width=48, registers=0):
    random = np.random.default_rng(0)
    weights = {}

    def noise(name, *shape, mean=0.0, deviation=0.1):
        weights[name] = random.normal(mean, deviation, shape).astype("float32")

    def dense(name, outputs, *inputs):
        noise(f"{name}.weight", outputs, *inputs, deviation=np.prod(inputs) ** -0.5)
        noise(f"{name}.bias", outputs)

    def norm(name):
        noise(f"{name}.weight", width, mean=1)
        noise(f"{name}.bias", width)

    noise("embeddings.cls_token", 1, 1, width)
    noise("embeddings.mask_token", 1, width)
    noise("embeddings.position_embeddings", 1, 1 + 4 * 4, width)
    dense("embeddings.patch_embeddings.projection", width, 3, 14, 14)
    for block in (f"encoder.layer.{number}" for number in range(BLOCKS)):
        for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
            dense(f"{block}.attention.{part}", width, width)
        dense(f"{block}.mlp.fc1", 4 * width, width)
        dense(f"{block}.mlp.fc2", width, 4 * width)
        for number in (1, 2):
            norm(f"{block}.norm{number}")
            noise(f"{block}.layer_scale{number}.lambda1", width, mean=0.5)
    norm("layernorm")
    if registers:
        noise("embeddings.register_tokens", 1, registers, width, deviation=5)
    # As in the real one, a value of the class token dwarfs all others, and fits no 8-bit range.
    weights["embeddings.cls_token"][0, 0, 0] = 500

    folder.mkdir(exist_ok=True)
    save_file(weights, str(folder / "model.safetensors"))
    config = {
        "model_type": "dinov2",
        "image_size": 4 * 14,
        "patch_size": 14,
        "mlp_ratio": 4,
        "hidden_size": width,
        "num_attention_heads": 2,
        "num_hidden_layers": BLOCKS,
        "layerscale_value": 1.0,
        "hidden_dropout_prob": 0.0,
        "drop_path_rate": 0.0,
        "use_swiglu_ffn": False,
    }
    if registers:
        config |= {"model_type": "dinov2_with_registers", "num_register_tokens": registers}
    (folder / "config.json").write_text(json.dumps(config))
    preprocessing = {"size": SIDE, "image_mean": 0.45, "image_std": 0.225}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return folder
