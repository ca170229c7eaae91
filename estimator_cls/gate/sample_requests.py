"""Make up inputs to try an export with."""

import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from PIL import Image

from estimator_cls.compat.protos import meta_graph_pb2
from estimator_cls.data.convert import encode_png
from estimator_cls.serving.answers import Tensors
from estimator_cls.serving.example_api import image_example

__all__ = ["as_batch", "as_examples", "as_files", "made_up_inputs"]

_ROWS = 3
_OPEN_DIMENSION = 64  # Large enough to survive a convolutional network's strides.


def made_up_inputs(signature: meta_graph_pb2.SignatureDef, decodes_images: bool) -> Tensors | None:
    """Guess inputs from the signature alone, or return None if one cannot be guessed."""
    random = np.random.default_rng(0)
    inputs = {}
    for name, info in signature.inputs.items():
        if not info.name or info.tensor_shape.unknown_rank:
            return None
        shape = [
            dim.size if dim.size >= 0 else _OPEN_DIMENSION if axis else _ROWS
            for axis, dim in enumerate(info.tensor_shape.dim)
        ]
        dtype = tf.as_dtype(info.dtype)
        if dtype == tf.string:
            count = int(np.prod(shape))
            strings = np.array([f"text {index}".encode() for index in range(count)], dtype=object)
            if decodes_images:
                strings = as_files(random.integers(0, 256, (count, 32, 32, 3)))
            if re.fullmatch("inputs|examples?", name):
                strings = as_examples(list(strings))
            inputs[name] = strings.reshape(shape)
        elif dtype.is_floating:
            inputs[name] = random.uniform(0.1, 1, shape).astype(dtype.as_numpy_dtype)
        elif dtype.is_integer or dtype.is_bool:
            inputs[name] = random.integers(0, 2, shape).astype(dtype.as_numpy_dtype)
        else:
            return None
    return inputs


def as_batch(inputs: Tensors) -> Tensors | None:
    """Give `inputs` at least two rows, or return None if they share no first dimension."""
    sizes = {array.shape[:1] for array in inputs.values()}
    if len(sizes) != 1 or sizes & {(), (0,)}:
        return None
    if sizes != {(1,)}:
        return inputs
    return {
        name: np.concatenate([array, array / 2 if array.dtype.kind == "f" else array])
        for name, array in inputs.items()
    }


def as_files(pixels: np.ndarray) -> np.ndarray:
    """Encode each image of a batch as a PNG file, which loses nothing."""
    files = [encode_png(Image.fromarray(image)) for image in pixels.astype(np.uint8)]
    return np.array(files, dtype=object)


def as_examples(files: Sequence[bytes]) -> np.ndarray:
    """Wrap each image file in a serialized `tf.Example`."""
    return np.array([image_example(file).SerializeToString() for file in files], dtype=object)
