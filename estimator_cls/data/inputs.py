"""The `tf.data` pipelines for training, evaluation and feature extraction."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from random import Random

import numpy as np
import tensorflow as tf

from estimator_cls.config.data import DataConfig
from estimator_cls.data.images.augment import augment_image, mix_batch
from estimator_cls.data.images.preprocess import decode_for_cropping, preprocess, preprocess_batch
from estimator_cls.data.images.spec import ImageSpec
from estimator_cls.data.index import Example
from estimator_cls.data.sampling import Order, example_weights, targets_of
from estimator_cls.data.scan import worker_count
from estimator_cls.data.sources import read_decodable

__all__ = [
    "eval_dataset",
    "example_weights",
    "index_batches",
    "targets_of",
    "train_dataset",
    "view_dataset",
    "without_autotune",
]

_ENDLESS = 2**62
_STEPS_PER_DRAW = 64
# Up to this size, augmenting is mostly Python, and more threads would only take turns.
_SMALL_PIXELS = 64 * 64
_EVAL_SHARE_OF_MEMORY = 0.25

_Element = tuple[dict[str, tf.Tensor], dict[str, tf.Tensor]]


def train_dataset(
    examples: Sequence[Example],
    *,
    num_classes: int,
    spec: ImageSpec,
    config: DataConfig,
    batch_size: int,
    seed: int,
    start_step: int = 0,
    stop_step: int = _ENDLESS,
    share: Callable[[int], slice] = slice,
    teacher: np.ndarray | None = None,
) -> tf.data.Dataset:
    """Build the dataset of augmented training batches.

    Each batch depends on the seed and its step alone, so a run can resume at any step.

    Args:
        examples: The training examples.
        num_classes: The number of classes.
        spec: The size of the images, and how they are resized.
        config: The settings for sampling, augmentation, threads and memory.
        batch_size: The examples in each batch. Every batch is full.
        seed: Decides the order and the augmentation.
        start_step: The step of the first batch.
        stop_step: The step to stop before. By default the dataset is endless.
        share: Picks the rows to read, given a batch's length. By default it picks all.
        teacher: A row of further targets for each example, which become the label `teacher`.

    Returns:
        A dataset of `({"image"}, {"targets", "weights"})`, all float32.

    Raises:
        InputError: If there are no examples, or every example's weight is 0.
    """
    rows = range(batch_size)[share(batch_size)]
    order = Order(examples, num_classes, config, batch_size, seed)
    all_weights = example_weights(examples, num_classes, config)
    further = np.empty((len(examples), 0), np.float32) if teacher is None else teacher

    def augment(step: int, positions: list[int], decoded: list[np.ndarray]) -> list[np.ndarray]:
        dice = Random(f"{seed}/{step}" + (f"/{rows.start}" if rows.start else ""))
        images = np.empty((len(rows), spec.height, spec.width, 3), np.float32)
        for row, pixels in enumerate(decoded):
            images[row] = augment_image(pixels, spec, config.augment, dice)
        targets = targets_of([examples[at] for at in positions], num_classes)
        # One array, so that MixUp and CutMix blend both.
        targets, weights = np.hstack([targets, further[positions]]), all_weights[positions]
        if rows:
            mix_batch(images, targets, weights, config.augment, dice)
        return [images, targets, weights]

    def as_element(images: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor) -> _Element:
        features, labels = _as_element(images, targets[:, :num_classes], weights)
        return features, labels | ({} if teacher is None else {"teacher": targets[:, num_classes:]})

    decoded = _DecodedImages(examples, spec, config, config.memory_cache_mb * 2**20)
    width = num_classes + further.shape[1]
    batches = decoded.dataset(
        tf.data.Dataset.range(start_step, stop_step),
        lambda step: order.batches(step)[0, rows.start : rows.stop].tolist(),
        augment,
        [[len(rows), spec.height, spec.width, 3], [len(rows), width], [len(rows)]],
    )
    return _prefetched(_map(batches, as_element), config)


def eval_dataset(
    examples: Sequence[Example],
    *,
    num_classes: int,
    spec: ImageSpec,
    config: DataConfig,
    batch_size: int,
    share: Callable[[int], slice] = slice,
    objects: np.ndarray | None = None,
) -> tf.data.Dataset:
    """Build the dataset that gives every example once, in order, through `preprocess`.

    A small set is cached in memory, and so is decoded only once.

    Args:
        examples: The examples to evaluate.
        num_classes: The number of classes.
        spec: The size of the images, and how they are resized.
        config: The settings for threads and memory.
        batch_size: The examples in each batch. The last may have fewer.
        share: Picks the rows to read, given a batch's length. By default it picks all.
        objects: A number for each example's object, which the labels then have as `objects`.

    Returns:
        A dataset of `({"image"}, {"targets", "weights"})`, in which every weight is 1.
    """

    def read(number: np.ndarray) -> list[np.ndarray]:
        start = int(number) * batch_size
        positions = np.arange(start, min(start + batch_size, len(examples)))
        positions = positions[share(len(positions))]
        batch = [examples[at] for at in positions.tolist()]
        return [_read_all(batch, spec), targets_of(batch, num_classes), positions]

    def load(number: tf.Tensor) -> _Element:
        shapes, types = ((None,), (None, num_classes), (None,)), [tf.string, tf.float32, tf.int64]
        encoded, targets, positions = _call(read, [number], types, shapes)
        weights = tf.ones(tf.shape(targets)[:1])
        features, labels = _as_element(preprocess_batch(encoded, spec), targets, weights)
        if objects is not None:
            labels["objects"] = tf.gather(objects.astype(np.float32), positions)
        return features, labels

    batches = _map(_batch_numbers(examples, batch_size), load, worker_count(config))
    size = len(examples) * (spec.height * spec.width * 3 + num_classes) * 4
    if size <= _EVAL_SHARE_OF_MEMORY * config.memory_cache_mb * 2**20:
        batches = batches.cache()
    return _prefetched(batches, config)


def view_dataset(
    examples: Sequence[Example],
    *,
    spec: ImageSpec,
    config: DataConfig,
    batch_size: int,
    seed: int,
    view: int,
) -> tf.data.Dataset:
    """Build the dataset that gives one plain or augmented view of each example, in order.

    An example's view depends on `seed`, `view` and its digest alone.

    Args:
        examples: The examples to read.
        spec: The size of the images, and how they are resized.
        config: The settings for augmentation and threads.
        batch_size: The images in each batch. The last may have fewer.
        seed: Decides the augmentation.
        view: 0 for the output of `preprocess`. Each other number is one augmented view.

    Returns:
        A dataset of float32 images of shape [batch, height, width, 3], from 0 to 255.
    """

    def positions_of(number: int) -> list[int]:
        return list(range(number * batch_size, min((number + 1) * batch_size, len(examples))))

    def read(number: np.ndarray) -> list[np.ndarray]:
        return [_read_all((examples[at] for at in positions_of(int(number))), spec)]

    def load(number: tf.Tensor) -> tf.Tensor:
        return preprocess_batch(_call(read, [number], [tf.string], [[None]])[0], spec)

    def augment(_: int, positions: list[int], decoded: list[np.ndarray]) -> list[np.ndarray]:
        views = []
        for at, pixels in zip(positions, decoded, strict=True):
            dice = Random(f"{seed}/{view}/{examples[at].digest}")
            views.append(augment_image(pixels, spec, config.augment, dice))
        return [np.array(views, np.float32)]

    numbers = _batch_numbers(examples, batch_size)
    if view == 0:
        return _prefetched(_map(numbers, load, worker_count(config)), config)
    decoded = _DecodedImages(examples, spec, config, budget=0)
    batches = decoded.dataset(numbers, positions_of, augment, [[None, spec.height, spec.width, 3]])
    return _prefetched(_map(batches, lambda images: images), config)


def index_batches(
    examples: Sequence[Example],
    *,
    num_classes: int,
    config: DataConfig,
    batch_size: int,
    seed: int,
    start_step: int = 0,
) -> tf.data.Dataset:
    """Build the dataset that says which examples are in each of `train_dataset`'s batches.

    Args:
        examples: The training examples.
        num_classes: The number of classes.
        config: The settings for shuffling and balanced sampling.
        batch_size: The examples in each batch.
        seed: Decides the order.
        start_step: The step of the first batch.

    Returns:
        An endless dataset of positions in `examples`, as int64 [batch_size].

    Raises:
        InputError: If there are no examples.
    """
    order = Order(examples, num_classes, config, batch_size, seed)

    def draw(step: np.ndarray) -> list[np.ndarray]:
        return [order.batches(int(step), _STEPS_PER_DRAW)]

    def load(step: tf.Tensor) -> tf.Tensor:
        return _call(draw, [step], [tf.int64], [[_STEPS_PER_DRAW, batch_size]])[0]

    return _map(tf.data.Dataset.range(start_step, _ENDLESS, _STEPS_PER_DRAW), load).unbatch()


class _DecodedImages:
    """Images as the graph decodes them, kept in memory until the budget is spent.

    None is ever dropped: with a new order each epoch, no image is a better one to keep.
    """

    def __init__(
        self, examples: Sequence[Example], spec: ImageSpec, config: DataConfig, budget: float
    ) -> None:
        self._examples, self._spec, self._config = examples, spec, config
        self._kept: dict[int, np.ndarray] = {}
        self._budget = budget
        self._lock = threading.Lock()

    def dataset(
        self,
        numbers: tf.data.Dataset,
        positions_of: Callable[[int], list[int]],
        finish: Callable[[int, list[int], list[np.ndarray]], list[np.ndarray]],
        shapes: Sequence[Sequence[int | None]],
    ) -> tf.data.Dataset:
        """Map each of `numbers` to the float arrays that `finish` makes of its decoded images."""

        def read(number: np.ndarray) -> list[np.ndarray]:
            missing = sorted({at for at in positions_of(int(number)) if at not in self._kept})
            files = _read_all((self._examples[at] for at in missing), self._spec)
            return [np.array(missing, np.int64), files]

        def decode(number: tf.Tensor) -> tuple[tf.Tensor, ...]:
            missing, encoded = _call(read, [number], [tf.int64, tf.string], [[None], [None]])
            return number, missing, *self._decode_all(encoded)

        def gather(number: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
            fresh = self._keep(*arrays)
            positions = positions_of(int(number))
            images = [fresh[at] if at in fresh else self._kept[at] for at in positions]
            return finish(int(number), positions, images)

        def assemble(*tensors: tf.Tensor) -> tuple[tf.Tensor, ...]:
            return tuple(_call(gather, list(tensors), [tf.float32] * len(shapes), shapes))

        workers = worker_count(self._config)
        small = self._spec.height * self._spec.width <= _SMALL_PIXELS
        return _map(_map(numbers, decode, workers), assemble, 1 if small else workers)

    def _decode(self, encoded: tf.Tensor) -> tf.Tensor:
        augment = self._config.augment
        if not augment.reframes:
            return tf.cast(tf.round(preprocess(encoded, self._spec)), tf.uint8)
        zoom = 1 / math.sqrt(augment.crop_area[0]) if augment.crop_chance else 1.0
        if augment.central_crop_probability:
            zoom = max(zoom, 1 / augment.central_crop_fraction)
        return decode_for_cropping(encoded, self._spec, min(zoom, 2.0))

    def _decode_all(self, encoded: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Decode the images, and return their shapes and all their pixels end to end."""
        count = tf.size(encoded)

        def step(
            at: tf.Tensor, shapes: tf.TensorArray, pixels: tf.TensorArray
        ) -> tuple[tf.Tensor, tf.TensorArray, tf.TensorArray]:
            image = self._decode(tf.gather(encoded, at))
            shapes = shapes.write(at, tf.shape(image))
            return at + 1, shapes, pixels.write(at, tf.reshape(image, [-1]))

        shapes = tf.TensorArray(tf.int32, size=count, element_shape=[3])
        pixels = tf.TensorArray(tf.uint8, size=count, element_shape=[None], infer_shape=False)
        _, shapes, pixels = tf.while_loop(lambda at, *_: at < count, step, (0, shapes, pixels))
        return shapes.stack(), pixels.concat()

    def _keep(
        self, positions: np.ndarray, shapes: np.ndarray, pixels: np.ndarray
    ) -> dict[int, np.ndarray]:
        fresh, start = {}, 0
        for at, shape in zip(positions.tolist(), shapes.tolist(), strict=True):
            size = math.prod(shape)
            fresh[at] = pixels[start : start + size].reshape(shape)
            start += size
            with self._lock:
                if at not in self._kept and size <= self._budget:
                    self._kept[at] = fresh[at].copy()  # `pixels` is TensorFlow's memory.
                    self._budget -= size
        return fresh


def _read_all(examples: Iterable[Example], spec: ImageSpec) -> np.ndarray:
    return np.array(
        [read_decodable(example, spec.conversion) for example in examples], dtype=object
    )


def _batch_numbers(examples: Sequence[Example], batch_size: int) -> tf.data.Dataset:
    return tf.data.Dataset.range(math.ceil(len(examples) / batch_size))


def _as_element(images: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor) -> _Element:
    return {"image": images}, {"targets": targets, "weights": weights}


def _call(
    function: Callable[..., list[np.ndarray]],
    arguments: list[tf.Tensor],
    types: list[tf.DType],
    shapes: Sequence[Sequence[int | None]],
) -> list[tf.Tensor]:
    results = tf.nest.flatten(tf.numpy_function(function, arguments, types))
    return [tf.ensure_shape(result, shape) for result, shape in zip(results, shapes, strict=True)]


def _map(
    dataset: tf.data.Dataset, function: Callable[..., object], workers: int | None = None
) -> tf.data.Dataset:
    def plain(*tensors: tf.Tensor) -> object:
        return function(*tensors)

    # AutoGraph has nothing to convert here, and would take longer than the tracing itself.
    unconverted = tf.autograph.experimental.do_not_convert(plain)
    return dataset.map(unconverted, workers, deterministic=True if workers else None)


def _prefetched(dataset: tf.data.Dataset, config: DataConfig) -> tf.data.Dataset:
    return without_autotune(dataset.prefetch(config.prefetch) if config.prefetch else dataset)


def without_autotune(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turn off `tf.data`'s autotuning for a dataset.

    Nothing here is left to tune, and closing an iterator waits out the tuner's long sleeps.

    Args:
        dataset: Any dataset.

    Returns:
        A dataset with the same elements.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    # No default rewrite applies to these pipelines, and trying them all takes a while.
    options.experimental_optimization.apply_default_optimizations = False
    return dataset.with_options(options)
