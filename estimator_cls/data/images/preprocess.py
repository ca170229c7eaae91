"""The one preprocessing function. Evaluation, prediction and every export call it."""

import functools
from collections.abc import Callable, Mapping

import tensorflow as tf

from estimator_cls.data.images.graph.decode import decode, photo_size
from estimator_cls.data.images.graph.guards import checked
from estimator_cls.data.images.spec import (
    MOST_REQUEST_IMAGES,
    MOST_REQUEST_MEGAPIXELS,
    TOO_MANY_IMAGES,
    ImageSpec,
)

__all__ = [
    "ImageSpec",
    "answer_each_file",
    "decode_for_cropping",
    "in_photo",
    "placement",
    "preprocess",
    "preprocess_batch",
    "preprocess_request",
    "preprocess_with_sizes",
    "with_spec_colours",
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
_Tensors = dict[str, tf.Tensor]


def preprocess(encoded: tf.Tensor | bytes, spec: ImageSpec) -> tf.Tensor:
    """Decode and resize one file's bytes to float32 [height, width, 3], from 0 to 255."""
    return _traced_single(spec)(encoded)


def preprocess_batch(encoded: tf.Tensor | list[bytes], spec: ImageSpec) -> tf.Tensor:
    """Decode and resize N files' bytes to float32 [N, height, width, 3]. N may be 0."""
    return _traced_batch(spec, limited=False)(tf.convert_to_tensor(encoded, tf.string))


def preprocess_request(encoded: tf.Tensor, spec: ImageSpec) -> tf.Tensor:
    """Do as `preprocess_batch` for a client's files, and fail past the limits on one request."""
    return _traced_batch(spec, limited=True)(encoded)


def preprocess_with_sizes(encoded: tf.Tensor | list[bytes], spec: ImageSpec) -> _Tensors:
    """Do as `preprocess_request`, and give each `image` with its photo's height and width."""
    return _traced_with_sizes(spec)(tf.convert_to_tensor(encoded, tf.string))


def answer_each_file(
    encoded: tf.Tensor, spec: ImageSpec, answer: Callable[[tf.Tensor], _Tensors]
) -> _Tensors:
    """Have a client's files answered one after the other, so that memory holds just one or two.

    `answer` gets a batch of one image. Any `peak` that it gives is moved into the photo's pixels.
    """

    @tf.function(autograph=False)
    def answered(file: tf.Tensor, image: tf.Tensor) -> _Tensors:
        row = answer(_fit(image, spec)[None])
        if "peak" in row:
            row["peak"] = in_photo(row["peak"], photo_size(file, image)[None], spec)
        return {name: tensor[0] for name, tensor in row.items()}

    inputs = tf.TensorSpec([], tf.string), tf.TensorSpec([None, None, 3], tf.uint8)
    traced = answered.get_concrete_function(*inputs)
    rows = {name: tf.TensorSpec.from_tensor(row) for name, row in traced.structured_outputs.items()}
    return _for_each_file(encoded, spec, traced, rows, limited=True)


def in_photo(points: tf.Tensor, sizes: tf.Tensor, spec: ImageSpec) -> tf.Tensor:
    """Move each image's x and y from the input's pixels to those of a photo of [height, width]."""
    sizes = tf.cast(sizes, tf.float32)
    scale, corner = placement(sizes, spec)
    inside = tf.minimum(tf.maximum((points[:, ::-1] - corner) / scale, 0), sizes)
    return inside[:, ::-1]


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
    def resized(_: tf.Tensor, image: tf.Tensor) -> _Tensors:
        return {"image": _fit(image, spec)}

    rows = {"image": tf.TensorSpec([spec.height, spec.width, 3])}
    return _trace(
        lambda files: _for_each_file(files, spec, resized, rows, limited)["image"], [None]
    )


@functools.lru_cache(maxsize=16)
def _traced_with_sizes(spec: ImageSpec) -> Callable[[tf.Tensor], _Tensors]:
    def resized(file: tf.Tensor, image: tf.Tensor) -> _Tensors:
        return {"image": _fit(image, spec), "size": photo_size(file, image)}

    rows = {"image": tf.TensorSpec([spec.height, spec.width, 3]), "size": tf.TensorSpec(2, "int32")}
    return _trace(lambda files: _for_each_file(files, spec, resized, rows, limited=True), [None])


def _for_each_file(
    encoded: tf.Tensor,
    spec: ImageSpec,
    work: Callable[[tf.Tensor, tf.Tensor], _Tensors],
    rows: Mapping[str, tf.TensorSpec],
    limited: bool,
) -> _Tensors:
    """Stack the `rows` that some `work` makes of each file and its decoded pixels."""
    most = max(MOST_REQUEST_MEGAPIXELS, spec.max_megapixels)
    too_large = f"The request decodes to over {most:,.0f} megapixels. Send fewer images at a time."

    def step(at: tf.Tensor, pixels: tf.Tensor, done: _Tensors) -> tuple[object, ...]:
        file = tf.gather(encoded, at)
        image = _traced_decoder(spec)(file)
        if limited:
            pixels += tf.size(image, tf.int64) // 3
            pixels = checked(pixels, pixels <= round(most * 1e6), too_large)
        made = work(file, image)
        return at + 1, pixels, {name: done[name].write(at, made[name]) for name in done}

    count = tf.size(encoded)
    if limited:
        count = checked(count, count <= MOST_REQUEST_IMAGES, TOO_MANY_IMAGES)
    arrays = {
        name: tf.TensorArray(row.dtype, size=count, element_shape=row.shape)
        for name, row in rows.items()
    }
    _, pixels, arrays = tf.while_loop(
        lambda at, *_: at < count,
        step,
        (0, tf.constant(0, tf.int64), arrays),
        parallel_iterations=_DECODED_AT_ONCE,
    )
    with tf.control_dependencies([pixels]):
        return {
            name: tf.ensure_shape(arrays[name].stack(), [None, *row.shape])
            for name, row in rows.items()
        }


def placement(size: tf.Tensor, spec: ImageSpec) -> tuple[tf.Tensor, tf.Tensor]:
    """Find the scale of an image of [..., 2] pixels, and where its corner lies in the input."""
    target = tf.constant([spec.height, spec.width], tf.float32)
    scale = [spec.height / spec.crop_fraction, spec.width / spec.crop_fraction] / size
    if spec.resize_mode != "stretch":
        scale = (tf.reduce_max if spec.resize_mode == "crop" else tf.reduce_min)(scale, -1, True)
    resized = tf.maximum(tf.round(size * scale), 1.0)
    return resized / size, tf.floor((target - resized) * 0.5)


def _fit(image: tf.Tensor, spec: ImageSpec) -> tf.Tensor:
    """Resize to whole pixels, then keep the middle or pad around it, all in one pass."""
    scale, corner = placement(tf.cast(tf.shape(image)[:2], tf.float32), spec)
    fitted = _resample(image, [spec.height, spec.width], scale, corner, spec.resize_method)
    fitted.set_shape([spec.height, spec.width, 3])
    return with_spec_colours(fitted, spec)


def with_spec_colours(pixels: tf.Tensor, spec: ImageSpec) -> tf.Tensor:
    """Turn RGB pixels into three equal channels, if `spec` asks for grey."""
    if not spec.grayscale:
        return pixels
    grey = tf.minimum(tf.reduce_sum(pixels * _LUMA, axis=-1, keepdims=True), 255.0)
    return tf.concat([grey] * 3, axis=-1)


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
