"""Tiny members of the families that we build ourselves, with the tensors' names of the hub."""

import json

import numpy as np
from safetensors.numpy import save_file

SIDE = 32


class Checkpoint:
    """Random tensors in PyTorch's order of axes."""

    def __init__(self):
        self.tensors, self._random = {}, np.random.default_rng(0)

    def noise(self, name, *shape, mean=0.0, deviation=0.1):
        self.tensors[name] = self._random.normal(mean, deviation, shape).astype("float32")

    def dense(self, name, outputs, *inputs, bias=True):
        self.noise(f"{name}.weight", outputs, *inputs, deviation=np.prod(inputs) ** -0.5)
        if bias:
            self.noise(f"{name}.bias", outputs)

    def norm(self, name, width):
        self.noise(f"{name}.weight", width, mean=1)
        self.noise(f"{name}.bias", width)

    def convolution(self, name, norm, outputs, inputs, window):
        self.dense(name, outputs, inputs, window, window, bias=False)
        self.norm(norm, outputs)
        self.noise(f"{norm}.running_mean", outputs)
        self.noise(f"{norm}.running_var", outputs, mean=1)

    def write(self, folder, timm_name=None, **config):
        folder.mkdir(exist_ok=True)
        save_file(self.tensors, str(folder / "model.safetensors"))
        if timm_name:
            prepared = {"input_size": [3, SIDE, SIDE], "mean": [0.5] * 3, "std": [0.25] * 3}
            config |= {"architecture": timm_name, "pretrained_cfg": prepared}
        else:
            prepared = {"size": SIDE, "image_mean": 0.5, "image_std": 0.25, "resample": 3}
            (folder / "preprocessor_config.json").write_text(json.dumps(prepared))
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)


def convnext(folder, change=lambda tensors: None):
    made = Checkpoint()
    made.dense("stem.0", 8, 3, 4, 4)
    made.norm("stem.1", 8)
    made.norm("stages.1.downsample.0", 8)
    made.dense("stages.1.downsample.1", 16, 8, 2, 2)
    for block, width in {"0.blocks.0": 8, "1.blocks.0": 16, "1.blocks.1": 16}.items():
        made.dense(f"stages.{block}.conv_dw", width, 1, 7, 7)
        made.norm(f"stages.{block}.norm", width)
        made.dense(f"stages.{block}.mlp.fc1", 4 * width, width)
        made.dense(f"stages.{block}.mlp.fc2", width, 4 * width)
        made.noise(f"stages.{block}.gamma", width, mean=0.5)
    made.dense("head.fc", 5, 16)
    change(made.tensors)
    return made.write(folder, "convnext_tiny")


def siglip(folder, change=lambda tensors: None):
    made, width = Checkpoint(), 16
    made.dense("vision_model.embeddings.patch_embedding", width, 3, 8, 8)
    made.noise("vision_model.embeddings.position_embedding.weight", 9, width)
    for block in ("vision_model.encoder.layers.0", "vision_model.encoder.layers.1"):
        for part in ("q", "k", "v", "out"):
            made.dense(f"{block}.self_attn.{part}_proj", width, width)
        made.norm(f"{block}.layer_norm1", width)
        made.norm(f"{block}.layer_norm2", width)
        made.dense(f"{block}.mlp.fc1", 2 * width, width)
        made.dense(f"{block}.mlp.fc2", width, 2 * width)
    made.norm("vision_model.post_layernorm", width)
    made.noise("vision_model.head.probe", 1, 1, width)
    made.noise("vision_model.head.attention.in_proj_weight", 3 * width, width)
    made.noise("vision_model.head.attention.in_proj_bias", 3 * width)
    made.dense("vision_model.head.attention.out_proj", width, width)
    made.norm("vision_model.head.layernorm", width)
    made.dense("vision_model.head.mlp.fc1", 2 * width, width)
    made.dense("vision_model.head.mlp.fc2", width, 2 * width)
    made.dense("text_model.head", width, width)
    change(made.tensors)
    return made.write(folder, model_type="siglip", vision_config={"num_attention_heads": 2})


def mobilenet(folder):
    made = Checkpoint()
    made.convolution("conv_stem", "bn1", 8, 3, 3)
    made.convolution("blocks.0.0.conv_dw", "blocks.0.0.bn1", 8, 1, 3)
    made.convolution("blocks.0.0.conv_pw", "blocks.0.0.bn2", 8, 8, 1)
    made.convolution("blocks.1.0.conv_pw", "blocks.1.0.bn1", 24, 8, 1)
    made.convolution("blocks.1.0.conv_dw", "blocks.1.0.bn2", 24, 1, 5)
    made.dense("blocks.1.0.se.conv_reduce", 8, 24, 1, 1)
    made.dense("blocks.1.0.se.conv_expand", 24, 8, 1, 1)
    made.convolution("blocks.1.0.conv_pwl", "blocks.1.0.bn3", 12, 24, 1)
    made.convolution("blocks.2.0.conv", "blocks.2.0.bn1", 32, 12, 1)
    made.dense("conv_head", 48, 32, 1, 1)
    return made.write(folder, "mobilenetv3_large_100")


def resnet(folder):
    made = Checkpoint()
    layers = {"embedder.embedder": (8, 3, 7), "encoder.stages.1.layers.0.shortcut": (16, 8, 1)}
    for stage, width in enumerate((8, 16)):
        layers[f"encoder.stages.{stage}.layers.0.layer.0"] = (width, 8, 3)
        layers[f"encoder.stages.{stage}.layers.0.layer.1"] = (width, width, 3)
    for name, shape in layers.items():
        made.convolution(f"resnet.{name}.convolution", f"resnet.{name}.normalization", *shape)
    return made.write(folder, model_type="resnet")
