"""Divides an input's batches among the workers, and each worker's among its devices."""

from collections.abc import Callable

import tensorflow as tf

from estimator_cls.compat.collectives import pad_ended_inputs
from estimator_cls.estimator.contract import Nest
from estimator_cls.estimator.distributed.worker_group import WorkerGroup

__all__ = ["distributed", "own_share"]

# No run gets through this many batches.
_ENDLESS = 2**40


def _batch_part(batch: Nest, number: tf.Tensor | int, parts: int) -> Nest:
    """Slice part `number` out of a batch, dividing it as `share_of` does."""
    count = tf.shape(tf.nest.flatten(batch)[0], tf.int64)[0]
    number = tf.cast(number, tf.int64)
    start = number * (count // parts) + tf.minimum(number, count % parts)
    stop = start + count // parts + tf.cast(number < count % parts, tf.int64)
    return tf.nest.map_structure(lambda tensor: tensor[start:stop], batch)


def _on_batches(
    function: Callable[[Nest], object], dataset: tf.data.Dataset
) -> Callable[..., object]:
    """Wrap `function` to get whole batches, as tf.data passes a tuple as separate arguments."""
    paired = isinstance(dataset.element_spec, tuple)
    return tf.autograph.experimental.do_not_convert(
        lambda *parts: function(parts if paired else parts[0])
    )


def own_share(dataset: tf.data.Dataset, group: WorkerGroup) -> tf.data.Dataset:
    """Keep this worker's part of each batch, for an input that knows nothing of workers."""
    if group.size == 1:
        return dataset
    return dataset.map(
        _on_batches(lambda batch: _batch_part(batch, group.rank, group.size), dataset)
    )


def distributed(
    dataset: tf.data.Dataset, strategy: tf.distribute.Strategy, group: WorkerGroup, in_step: bool
) -> tf.distribute.DistributedDataset:
    """Spread `dataset`, which has this worker's shares, over the worker's devices.

    With `in_step`, a worker whose input ends first gets empty shares until all have ended.
    """
    if group.size == 1:
        return strategy.experimental_distribute_dataset(dataset)
    length = int(dataset.cardinality())
    ends = length != tf.data.INFINITE_CARDINALITY and length < _ENDLESS
    # Keeping in step takes a round between the workers for each batch.
    pad_ended_inputs(strategy, in_step and any(group.gather(ends)))
    devices = len(strategy.extended.worker_devices)
    if devices > 1:

        def per_device(batch: Nest) -> tf.data.Dataset:
            part = tf.autograph.experimental.do_not_convert(
                lambda at: _batch_part(batch, at, devices)
            )
            return tf.data.Dataset.range(devices).map(part)

        dataset = dataset.flat_map(_on_batches(per_device, dataset))
    return strategy.distribute_datasets_from_function(lambda _: dataset)
