"""Cuts a Keras model into a chain of blocks, so that it can be frozen and cached up to any."""

import functools

import keras
import tensorflow as tf

from estimator_cls.compat.keras_internals import last_call, replace_call, sublayers

__all__ = ["patches_by_matrix_product", "split_into_blocks"]

_NORMALISATIONS = (keras.layers.BatchNormalization, keras.layers.LayerNormalization)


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
