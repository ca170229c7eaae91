"""Builds a network's record into a chain of blocks."""

import contextlib
import json
import sys
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path

import keras
import tensorflow as tf

from estimator_cls.backbones.batch_norm import (
    FusedBatchNormalization,
    configure_batch_norm,
    with_fused_batch_norm,
)
from estimator_cls.backbones.blocks import patches_by_matrix_product, split_into_blocks
from estimator_cls.backbones.catalogue import Network
from estimator_cls.backbones.dinov2 import correct_positions, dinov2_blocks
from estimator_cls.backbones.hub import download_failed, weights_folder
from estimator_cls.compat.keras_internals import numbering_layers_afresh
from estimator_cls.errors import InputError, RunError, one_line
from estimator_cls.models.spec import ModelSpec
from estimator_cls.plugins import call_plugin

__all__ = ["build_blocks"]

_Size = tuple[int, int]
# Larger inputs are strided down to this first, which keeps the cost nearly the same at any size.
_WORKING_SIDE = 48
_STAGES = ((32,), (64, 64), (128, 128))


def build_blocks(spec: ModelSpec, load_weights: bool) -> list[keras.Layer]:
    """Build layers that, called in turn on normalised images, give a feature map or tokens."""
    network, size, model = spec.network, spec.image_size, spec.settings
    published = load_weights and model.pretrained and not spec.warm_start.path
    weights = model.weights if published else None
    if weights and not weights.exists():
        raise InputError(f"model.weights: there is no {weights}. Check the path.")
    with numbering_layers_afresh():
        if network.kind == "preset":
            blocks = _preset_blocks(network, size, published, model.weights)
        else:
            if network.kind == "application":
                built = _application(network, size, download=published and not weights)
            elif network.kind == "small_cnn":
                built = _small_cnn(size)
            else:
                built = _users_model(network, size, spec.plugins.options)
            if weights:
                _load_file(built, weights, network)
            features = _image_to_features(built, size, network)
            blocks = split_into_blocks(with_fused_batch_norm(features))
    configure_batch_norm(blocks, model, spec.sync_batch_norm, spec.deterministic)
    return blocks


def _preset_blocks(
    network: Network, size: _Size, published: bool, local: Path | None
) -> list[keras.Layer]:
    import keras_hub

    # `find_network` has made a folder of weights, or a .safetensors file's, the network's source.
    keras_file = local if local and local.is_file() and local.suffix != ".safetensors" else None
    backbone = _from_preset(network, size, published and not keras_file)
    if published and keras_file:
        _load_file(backbone, keras_file, network)
    if isinstance(backbone, keras_hub.models.DINOV2Backbone):
        correct_positions(backbone.embeddings)
        patches_by_matrix_product(backbone.embeddings)
        return dinov2_blocks(backbone)
    if isinstance(backbone, keras_hub.models.ViTBackbone):
        embedding, encoder = backbone.layers[-2:]
        patches_by_matrix_product(embedding)
        return [embedding, encoder.dropout, *encoder.encoder_layers, encoder.layer_norm]
    if network.last_layer:
        backbone = keras.Model(backbone.inputs[0], backbone.get_layer(network.last_layer).output)
    return split_into_blocks(with_fused_batch_norm(_image_to_features(backbone, size, network)))


def _from_preset(network: Network, size: _Size, load_weights: bool) -> keras.Model:
    import keras_hub

    preset = network.source
    downloaded = weights_folder(preset, network.revision) if load_weights else None
    try:
        with tempfile.TemporaryDirectory() as described:
            Path(described, "config.json").write_text(json.dumps(network.architecture))
            return keras_hub.models.Backbone.from_preset(
                str(downloaded or described), load_weights=load_weights, image_shape=(*size, 3)
            )
    except (ValueError, TypeError, LookupError, tf.errors.OpError) as error:
        remedy = (
            "Choose another --network; its ResNets, for one, come from timm, as resnet50 does."
            if "no converter" in str(error)
            else f"Try its own --image_size in place of {size[0]}x{size[1]}, or another --network."
        )
        raise InputError(f"keras-hub cannot load {preset} ({one_line(error)}). {remedy}") from error
    except Exception as error:  # safetensors and HDF5 each have their own, for a damaged file.
        raise download_failed(preset, error) from error


def _application(network: Network, size: _Size, download: bool) -> keras.Model:
    build = getattr(keras.applications, network.source)
    # It draws a download's progress on stdout, and warns of each size that it was not trained at.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        try:
            return build(
                include_top=False,
                weights="imagenet" if download else None,
                input_shape=(*size, 3),
                **network.arguments,
            )
        except Exception as error:  # Keras raises a bare Exception for a failed download.
            if not download:
                raise
            raise RunError(
                f"Could not get the weights of {network.name} ({one_line(error)}). Check the "
                "connection, or give the file with --set model.weights=FILE, or start from random "
                "weights with --set model.pretrained=false."
            ) from error


def _load_file(model: keras.Model, file: Path, network: Network) -> None:
    try:
        model.load_weights(str(file))
    except (OSError, ValueError, LookupError) as error:
        raise InputError(
            f"model.weights: {file} does not fit {network.name} ({one_line(error)}). Give that "
            "network's weights without its top, or take what fits with train.warm_start.path."
        ) from error


def _users_model(network: Network, size: _Size, options: Mapping[str, object]) -> keras.Model:
    if network.kind == "plugin":
        return call_plugin(network.source, options, input_shape=(*size, 3))
    if network.kind == "file" and "keras_hub" not in sys.modules:
        import keras_hub  # noqa: F401  Registers its layers, which the file may hold.
    try:
        return keras.saving.load_model(network.source, compile=False)
    except (OSError, ValueError, TypeError, LookupError) as error:
        raise InputError(
            f"Keras cannot load {network.source} ({one_line(error, 160)}). A model with layers of "
            "your own needs their code: build it in plugins.architecture."
        ) from error


def _image_to_features(model: keras.Model, size: _Size, network: Network) -> keras.Model:
    """Return `model` as a functional one from an image to features, or refuse it."""
    if not isinstance(model, keras.Layer):
        raise InputError(f"{network.name} gave a {type(model).__name__}. Return a keras.Model.")
    if not getattr(model, "inputs", None):
        images = keras.Input((*size, 3))
        model = keras.Model(images, model(images))
    shapes = [tuple(tensor.shape[1:]) for tensor in model.inputs]
    fits = len(shapes) == 1 and len(shapes[0]) == 3
    if not fits or len(model.outputs) != 1 or len(model.outputs[0].shape) not in (2, 3, 4):
        raise InputError(
            f"{network.name} does not map one image to one feature map, sequence or vector. "
            "Choose an image classification network."
        )
    if any(side not in (None, wanted) for side, wanted in zip(shapes[0], (*size, 3), strict=True)):
        raise InputError(
            f"{network.name} takes images of shape {shapes[0]}, and would get {(*size, 3)}. Set "
            "--image_size to its size, and give it three channels."
        )
    last = model.layers[-1]
    activation = getattr(last, "activation", None)
    if isinstance(last, keras.layers.Softmax) or activation is keras.activations.softmax:
        raise InputError(
            f"{network.name} ends in the softmax layer {last.name}. The trainer adds the head, "
            "so end the model at its features, as include_top=False does."
        )
    return keras.Model(model.inputs[0], model.outputs[0])


def _unit(x: keras.KerasTensor, filters: int, name: str, stride: int = 1) -> keras.KerasTensor:
    x = keras.layers.Conv2D(filters, 3, stride, "same", use_bias=False, name=f"{name}_conv")(x)
    x = FusedBatchNormalization(momentum=0.9, name=f"{name}_bn")(x)
    return keras.layers.ReLU(name=f"{name}_relu")(x)


def _small_cnn(size: tuple[int, int]) -> keras.Model:
    """Build five convolutions for images of a size, behind a stem if they are large."""
    x = images = keras.Input((*size, 3))
    stems = 0
    while min(x.shape[1:3]) > _WORKING_SIDE:
        x = _unit(x, _STAGES[0][0], f"stem{stems}", stride=2)
        stems += 1
    for stage, widths in enumerate(_STAGES):
        if stage and min(x.shape[1:3]) >= 8:
            x = keras.layers.MaxPooling2D(name=f"stage{stage}_pool")(x)
        for position, filters in enumerate(widths):
            x = _unit(x, filters, f"stage{stage}_{position}")
    return keras.Model(images, x, name="small_cnn")
