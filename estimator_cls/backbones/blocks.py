"""Cuts a Keras model into a chain of blocks, so that it can be frozen and cached up to any."""

import functools
from pathlib import Path

import keras
import tensorflow as tf

from estimator_cls.backbones.batch_norm import with_fused_batch_norm
from estimator_cls.backbones.network import Size
from estimator_cls.compat.keras_internals import last_call, replace_call, sublayers
from estimator_cls.errors import InputError, one_line

__all__ = ["blocks_of_model", "load_weights_file", "patches_by_matrix_product", "split_into_blocks"]

_NORMALISATIONS = (keras.layers.BatchNormalization, keras.layers.LayerNormalization)


def blocks_of_model(
    model: keras.Model, size: Size, name: str, weights: Path | None = None
) -> list[keras.Layer]:
    """Cut a model from images to features into blocks, after loading any file of `weights`.

    Raises:
        InputError: If the model or the file cannot be used. The message calls the model `name`.
    """
    if weights:
        load_weights_file(model, weights, name)
    return split_into_blocks(with_fused_batch_norm(_image_to_features(model, size, name)))


def load_weights_file(model: keras.Model, file: Path, name: str) -> None:
    """Load a Keras weights file into the network called `name`, or raise `InputError`."""
    try:
        model.load_weights(str(file))
    except (OSError, ValueError, LookupError) as error:
        raise InputError(
            f"model.weights: {file} does not fit {name} ({one_line(error)}). Give that "
            "network's weights without its top, or take what fits with train.warm_start.path."
        ) from error


def _image_to_features(model: keras.Model, size: Size, name: str) -> keras.Model:
    """Return `model` as a functional one from an image to features, or refuse it."""
    if not isinstance(model, keras.Layer):
        raise InputError(f"{name} gave a {type(model).__name__}. Return a keras.Model.")
    if not getattr(model, "inputs", None):
        images = keras.Input((*size, 3))
        model = keras.Model(images, model(images))
    shapes = [tuple(tensor.shape[1:]) for tensor in model.inputs]
    fits = len(shapes) == 1 and len(shapes[0]) == 3
    if not fits or len(model.outputs) != 1 or len(model.outputs[0].shape) not in (2, 3, 4):
        raise InputError(
            f"{name} does not map one image to one feature map, sequence or vector. "
            "Choose an image classification network."
        )
    if any(side not in (None, wanted) for side, wanted in zip(shapes[0], (*size, 3), strict=True)):
        raise InputError(
            f"{name} takes images of shape {shapes[0]}, and would get {(*size, 3)}. Set "
            "--image_size to its size, and give it three channels."
        )
    last = model.layers[-1]
    activation = getattr(last, "activation", None)
    if isinstance(last, keras.layers.Softmax) or activation is keras.activations.softmax:
        raise InputError(
            f"{name} ends in the softmax layer {last.name}. The trainer adds the head, "
            "so end the model at its features, as include_top=False does."
        )
    return keras.Model(model.inputs[0], model.outputs[0])


def split_into_blocks(model: keras.Model) -> list[keras.Model]:
    """Cut a functional model wherever a single tensor carries everything from before to after."""
    operations = [op for op in model.operations if not isinstance(op, keras.layers.InputLayer)]
    calls = [last_call(op) for op in operations]
    last_use = {id(t): position for position, call in enumerate(calls) for t in call.input_tensors}
    cuts = [model.inputs[0]]
    live, candidate, has_weights = {id(cuts[0]): cuts[0]}, None, False
    for position, (operation, call) in enumerate(zip(operations, calls, strict=True)):
        if any(id(tensor) not in live for tensor in call.input_tensors):
            return [model]  # A layer is called more than once, so this walk cannot follow it.
        if len(live) == 1 and has_weights:
            (candidate,) = live.values()
        if getattr(operation, "weights", None):
            # Cut just before the next weights, but keep a normalisation with its convolution.
            if candidate is not None and not isinstance(operation, _NORMALISATIONS):
                cuts.append(candidate)
            candidate, has_weights = None, True
        live |= {id(tensor): tensor for tensor in call.outputs}
        live = {key: tensor for key, tensor in live.items() if last_use.get(key, -1) > position}
    ends = [*cuts[1:], model.outputs[0]]
    return [keras.Model(start, end) for start, end in zip(cuts, ends, strict=True)]


def patches_by_matrix_product(embedding: keras.Layer) -> None:
    """Compute a transformer's one convolution as a product. `choose_kernels` says why."""

    def product(layer: keras.layers.Conv2D, images: tf.Tensor) -> tf.Tensor:
        patches = tf.nn.space_to_depth(images, layer.kernel_size[0])
        flat = tf.reshape(patches, [-1, patches.shape[3]])
        outputs = tf.matmul(flat, tf.reshape(layer.kernel, [-1, layer.filters]))
        outputs = outputs + layer.bias if layer.use_bias else outputs
        return tf.reshape(layer.activation(outputs), [-1, *patches.shape[1:3], layer.filters])

    for layer in sublayers(embedding):
        is_convolution = isinstance(layer, keras.layers.Conv2D)
        if is_convolution and len({*layer.kernel_size, *layer.strides}) == 1:
            replace_call(layer, functools.partial(product, layer))
