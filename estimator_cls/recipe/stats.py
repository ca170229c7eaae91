"""What the plan goes by: statistics of the images, and of the devices."""

import os
from collections import Counter
from dataclasses import dataclass, field, replace
from statistics import median_low

import numpy as np

from estimator_cls.config import DataConfig
from estimator_cls.data.images.pictures import picture_of
from estimator_cls.data.images.spec import Conversion
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.estimator.devices.hardware import cpu_features
from estimator_cls.features.ridge import Ridge
from estimator_cls.recipe.evidence import labels_of, sample_of
from estimator_cls.tasks import Task, task_of

__all__ = ["DatasetStats", "DeviceStats", "dataset_stats", "device_stats", "gpu_gflops"]

_SMALL_SIDE = 64
# From here on, a small network can learn simple images as well as a large one that enlarges them.
_ENOUGH_FROM_SCRATCH = 5000
_THUMBNAIL_SIDE, _PIXEL_PENALTY = 16, 1.0
# Rough rates of useful work, which only have to choose a number of epochs.
_GFLOPS_PER_CORE, _GFLOPS_OF_UNKNOWN_GPU = 45, 3000
# By the lowest compute capability of each kind of card: about a tenth of its published float16
# peak. The fastest kind is held lower, as its host cannot feed it small networks at that rate.
_GFLOPS_BY_CAPABILITY = {
    (0, 0): 1500,  # No tensor cores, as in the P100.
    (7, 0): 12_000,  # V100
    (7, 5): 6000,  # T4
    (8, 0): 30_000,  # A100
    (8, 6): 12_000,  # A10, L4 and the RTX cards of their years
    (9, 0): 60_000,  # H100 and B200
    (11, 0): 12_000,  # Later desktop and embedded cards
}


@dataclass(frozen=True)
class DatasetStats:
    """What the plan needs to know of the images."""

    train_count: int
    val_count: int
    # The median height and width.
    size: tuple[int, int]
    # They are small and many, and their raw pixels tell much of their classes, as digits' do.
    simple: bool
    multi_label: bool = False
    class_names: tuple[str, ...] = ()
    has_test: bool = False
    # The classes without a validation image.
    unvalidated: frozenset[str] = frozenset()
    conversion: Conversion = field(default_factory=Conversion)
    unlabelled_count: int = 0
    # Each class's training images.
    class_counts: tuple[int, ...] = ()

    @property
    def task(self) -> Task:
        """What a model of this data is asked to do."""
        return task_of(self.multi_label)

    @property
    def small(self) -> bool:
        """Whether the images are as small as icons or digits."""
        return max(self.size) <= _SMALL_SIDE

    @property
    def small_and_many(self) -> bool:
        """Whether a small network could learn them from scratch, if they are simple."""
        return self.small and self.train_count >= _ENOUGH_FROM_SCRATCH


@dataclass(frozen=True)
class DeviceStats:
    """What the plan needs to know of the machines."""

    gpus: int
    cores: int
    cpu_bfloat16: bool = False
    # Of the slowest GPU, for which the others wait at each step.
    gflops_per_gpu: float = _GFLOPS_OF_UNKNOWN_GPU

    @property
    def gflops(self) -> float:
        """A rough rate of useful work, in GFLOP a second."""
        return self.gpus * self.gflops_per_gpu or self.cores * _GFLOPS_PER_CORE


def _thumbnail(example: Example) -> np.ndarray:
    picture = picture_of(example, _SMALL_SIDE).resize((_THUMBNAIL_SIDE,) * 2)
    return np.asarray(picture, np.float32).ravel()


def _pixels_tell_classes(index: DataIndex) -> bool:
    """Whether a linear model on raw pixels makes under half the errors of a blind guess."""
    sample = sample_of(index.splits["train"])
    pixels = np.stack([_thumbnail(example) for example in sample])
    pixels -= pixels.mean(axis=0)
    labels = labels_of(sample, len(index.class_names), index.task, DataConfig())
    blind = index.task.blind_error_rate(labels.targets)
    return bool(Ridge(pixels @ pixels.T, labels).fit(_PIXEL_PENALTY).error < blind / 2)


def dataset_stats(index: DataIndex) -> DatasetStats:
    """Count and measure the images. If they are small and many, also try their raw pixels."""
    train = index.splits["train"]
    size = median_low(e.height for e in train), median_low(e.width for e in train)
    counts, tested = (len(train), len(index.splits["val"])), "test" in index.splits
    stats = DatasetStats(*counts, size, False, index.multi_label, index.class_names, tested)
    validated = {name for example in index.splits["val"] for name in example.label_names}
    trained = Counter(name for example in train for name in example.label_names)
    stats = replace(
        stats,
        unvalidated=frozenset(index.class_names) - validated,
        conversion=index.conversion,
        class_counts=tuple(trained[name] for name in index.class_names),
    )
    return replace(stats, simple=stats.small_and_many and _pixels_tell_classes(index))


def gpu_gflops(capability: tuple[int, int] | None) -> float:
    """Estimate a GPU's rate of useful work from its compute capability, if it states one."""
    if not capability:
        return _GFLOPS_OF_UNKNOWN_GPU
    return _GFLOPS_BY_CAPABILITY[max(low for low in _GFLOPS_BY_CAPABILITY if low <= capability)]


def device_stats() -> DeviceStats:
    """Count this machine's GPUs and cores. TensorFlow must have been started."""
    import tensorflow as tf

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    bfloat16 = "avx512_bf16" in cpu_features() and os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"
    cards = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    rates = [gpu_gflops(card.get("compute_capability")) for card in cards]
    slowest = min(rates, default=_GFLOPS_OF_UNKNOWN_GPU)
    return DeviceStats(len(tf.config.list_logical_devices("GPU")), cores or 1, bfloat16, slowest)
