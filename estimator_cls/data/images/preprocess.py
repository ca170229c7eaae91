"""The one preprocessing function. Evaluation, prediction and every export call it."""

import functools
from collections.abc import Callable

import tensorflow as tf

from estimator_cls.data.images.graph.decode import decode
from estimator_cls.data.images.graph.guards import checked
from estimator_cls.data.images.spec import (
    MOST_REQUEST_IMAGES,
    MOST_REQUEST_MEGAPIXELS,
    TOO_MANY_IMAGES,
    ImageSpec,
)

__all__ = [
    "ImageSpec",
    "decode_for_cropping",
    "preprocess",
    "preprocess_batch",
    "preprocess_request",
]

_KERNELS = {
    "bilinear": "triangle",
    "bicubic": "keyscubic",
    "lanczos": "lanczos3",
    "area": "box",
    "nearest": "box",
}
_LUMA = (0.299, 0.587, 0.114)
# A reduced JPEG keeps this many pixels per output pixel, which leaves the resize method the last
# word on sharpness and a random crop of half the area its full detail.
_DECODE_MARGIN = 1.5
# A batch's images that are decoded at once. Each may take a gigabyte at the pixel limit.
_DECODED_AT_ONCE = 2

_Traced = Callable[[tf.Tensor], tf.Tensor]


def preprocess(encoded: tf.Tensor | bytes, spec: ImageSpec) -> tf.Tensor:
    """Decode and resize one file's bytes to float32 [height, width, 3], from 0 to 255."""
    return _traced_single(spec)(encoded)


def preprocess_batch(encoded: tf.Tensor | list[bytes], spec: ImageSpec) -> tf.Tensor:
    """Decode and resize N files' bytes to float32 [N, height, width, 3]. N may be 0."""
    return _traced_batch(spec, limited=False)(tf.convert_to_tensor(encoded, tf.string))


def preprocess_request(encoded: tf.Tensor, spec: ImageSpec) -> tf.Tensor:
    """Do as `preprocess_batch` for a client's files, and fail past the limits on one request."""
    return _traced_batch(spec, limited=True)(encoded)


def decode_for_cropping(encoded: tf.Tensor, spec: ImageSpec, zoom: float) -> tf.Tensor:
    """Decode the whole image to uint8 as `preprocess` does, shrinking it if that loses nothing.

    Nothing is lost while crops are enlarged by no more than `zoom`, beyond what `spec` does.
    """
    image = _traced_decoder(spec)(encoded)
    size = tf.cast(tf.shape(image)[:2], tf.float32)
    scale = tf.reduce_max([spec.height, spec.width] / size) * (zoom / spec.crop_fraction)

    def shrunk() -> tf.Tensor:
        smaller = tf.math.ceil(size * scale)
        pixels = _resample(image, tf.cast(smaller, tf.int32), smaller / size, [0.0, 0.0], "bicubic")
        return tf.cast(tf.round(pixels), tf.uint8)

    return tf.cond(scale < 0.75, shrunk, lambda: image)  # Slight shrinking would only blur.


def _trace(function: _Traced, shape: list[int | None]) -> _Traced:
    """Trace `function` once, pinned to the CPU.

    Decoding is strings and branches. Left to the placer, its small ops would go to a GPU, at a
    hundred copies for each image. The pin is part of the graph, so exports keep it.
    """

    def on_cpu(encoded: tf.Tensor) -> tf.Tensor:
        with tf.device("/device:CPU:0"):
            return function(tf.identity(encoded))  # Or a loop would carry its input on the GPU.

    signature = [tf.TensorSpec(shape, tf.string)]
    return tf.function(on_cpu, input_signature=signature, autograph=False)


@functools.lru_cache(maxsize=16)
def _traced_decoder(spec: ImageSpec) -> _Traced:
    ample_side = _DECODE_MARGIN * max(spec.height, spec.width) / spec.crop_fraction

    def decode_image(encoded: tf.Tensor) -> tf.Tensor:
        side = ample_side if spec.reduced_decoding else None
        return decode(encoded, spec.max_megapixels, side, spec.intensity_range)

    return _trace(decode_image, [])


@functools.lru_cache(maxsize=16)
def _traced_single(spec: ImageSpec) -> _Traced:
    def preprocess_image(encoded: tf.Tensor) -> tf.Tensor:
        return _fit(_traced_decoder(spec)(encoded), spec)

    return _trace(preprocess_image, [])


@functools.lru_cache(maxsize=16)
def _traced_batch(spec: ImageSpec, limited: bool) -> _Traced:
    most = max(MOST_REQUEST_MEGAPIXELS, spec.max_megapixels)
    too_large = f"The request decodes to over {most:,.0f} megapixels. Send fewer images at a time."

    def preprocess_files(encoded: tf.Tensor) -> tf.Tensor:
        def step(at: tf.Tensor, pixels: tf.Tensor, done: tf.TensorArray) -> tuple[object, ...]:
            image = _traced_decoder(spec)(tf.gather(encoded, at))
            if limited:
                pixels += tf.size(image, tf.int64) // 3
                pixels = checked(pixels, pixels <= round(most * 1e6), too_large)
            return at + 1, pixels, done.write(at, _fit(image, spec))

        count = tf.size(encoded)
        if limited:
            count = checked(count, count <= MOST_REQUEST_IMAGES, TOO_MANY_IMAGES)
        shape = [spec.height, spec.width, 3]
        images = tf.TensorArray(tf.float32, size=count, element_shape=shape)
        _, pixels, images = tf.while_loop(
            lambda at, *_: at < count,
            step,
            (0, tf.constant(0, tf.int64), images),
            parallel_iterations=_DECODED_AT_ONCE,
        )
        with tf.control_dependencies([pixels]):
            return tf.ensure_shape(images.stack(), [None, *shape])

    return _trace(preprocess_files, [None])


def _fit(image: tf.Tensor, spec: ImageSpec) -> tf.Tensor:
    """Resize to whole pixels, then keep the middle or pad around it, all in one pass."""
    size = tf.cast(tf.shape(image)[:2], tf.float32)
    target = tf.constant([spec.height, spec.width], tf.float32)
    scale = [spec.height / spec.crop_fraction, spec.width / spec.crop_fraction] / size
    if spec.resize_mode != "stretch":
        scale = tf.reduce_max(scale) if spec.resize_mode == "crop" else tf.reduce_min(scale)
    resized = tf.maximum(tf.round(size * scale), 1.0)
    corner = tf.floor((target - resized) * 0.5)
    fitted = _resample(image, [spec.height, spec.width], resized / size, corner, spec.resize_method)
    fitted.set_shape([spec.height, spec.width, 3])
    if not spec.grayscale:
        return fitted
    grey = tf.minimum(tf.reduce_sum(fitted * _LUMA, axis=2, keepdims=True), 255.0)
    return tf.tile(grey, [1, 1, 3])


def _resample(
    image: tf.Tensor, size: tf.Tensor, scale: tf.Tensor, corner: tf.Tensor, method: str
) -> tf.Tensor:
    resampled = tf.raw_ops.ScaleAndTranslate(
        images=tf.expand_dims(image, 0),
        size=size,
        scale=scale,
        translation=corner,
        kernel_type=_KERNELS[method],
        antialias=method != "nearest",
    )
    return tf.maximum(tf.minimum(tf.squeeze(resampled, 0), 255.0), 0.0)
