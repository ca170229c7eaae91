"""A DINOv2 with random weights, in the files that the hub has, so that the real code loads it."""

import json

import numpy as np
from safetensors.numpy import save_file

from estimator_cls.models.catalogue import NETWORKS

WIDTH, BLOCKS, SIDE = 48, 3, 28


def write_tiny_dinov2(folder):
    random = np.random.default_rng(0)
    weights = {}

    def noise(name, *shape, mean=0.0, deviation=0.1):
        weights[name] = random.normal(mean, deviation, shape).astype("float32")

    def dense(name, outputs, *inputs):
        noise(f"{name}.weight", outputs, *inputs, deviation=np.prod(inputs) ** -0.5)
        noise(f"{name}.bias", outputs)

    def norm(name):
        noise(f"{name}.weight", WIDTH, mean=1)
        noise(f"{name}.bias", WIDTH)

    noise("embeddings.cls_token", 1, 1, WIDTH)
    noise("embeddings.mask_token", 1, WIDTH)
    noise("embeddings.position_embeddings", 1, 1 + 4 * 4, WIDTH)
    dense("embeddings.patch_embeddings.projection", WIDTH, 3, 14, 14)
    for block in (f"encoder.layer.{number}" for number in range(BLOCKS)):
        for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
            dense(f"{block}.attention.{part}", WIDTH, WIDTH)
        dense(f"{block}.mlp.fc1", 4 * WIDTH, WIDTH)
        dense(f"{block}.mlp.fc2", WIDTH, 4 * WIDTH)
        for number in (1, 2):
            norm(f"{block}.norm{number}")
            noise(f"{block}.layer_scale{number}.lambda1", WIDTH, mean=0.5)
    norm("layernorm")
    # As in the real one, a value of the class token dwarfs all others, and fits no 8-bit range.
    weights["embeddings.cls_token"][0, 0, 0] = 500

    folder.mkdir(exist_ok=True)
    save_file(weights, str(folder / "model.safetensors"))
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": BLOCKS}
    default = NETWORKS["dinov2_small"]
    config = {**default.architecture, **sizes, "image_size": 4 * 14}
    (folder / "config.json").write_text(json.dumps(config))
    preprocessing = {"size": SIDE, "image_mean": default.mean, "image_std": default.std}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return folder
