"""What the plan goes by: statistics of the images, and of the devices."""

import io
import os
from dataclasses import dataclass
from statistics import mean, median_low

import numpy as np
from PIL import Image

from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.sources import read_encoded
from estimator_cls.estimator.devices.hardware import cpu_features

__all__ = ["DatasetStats", "DeviceStats", "dataset_stats", "device_stats"]

_SAMPLED = 24
_SMALL_SIDE = 64
# Rough rates of useful work, which only have to choose a number of epochs.
_GFLOPS_PER_CORE, _GFLOPS_PER_GPU = 45, 3000


@dataclass(frozen=True)
class DatasetStats:
    """What the plan needs to know of the images."""

    train_count: int
    val_count: int
    # The median height and width.
    size: tuple[int, int]
    colour_photos: bool
    multi_label: bool = False
    class_names: tuple[str, ...] = ()

    @property
    def small(self) -> bool:
        """Whether the images are as small as icons or digits."""
        return max(self.size) <= _SMALL_SIDE


@dataclass(frozen=True)
class DeviceStats:
    """What the plan needs to know of the machines."""

    gpus: int
    cores: int
    cpu_bfloat16: bool = False

    @property
    def gflops(self) -> float:
        """A rough rate of useful work, in GFLOP a second."""
        return self.gpus * _GFLOPS_PER_GPU or self.cores * _GFLOPS_PER_CORE


def _is_colour_photo(example: Example) -> bool:
    """Scans and X-rays have no colour; drawings and screenshots are largely one flat colour."""
    with Image.open(io.BytesIO(read_encoded(example))) as image:
        image.draft("RGB", (64, 64))
        pixels = np.asarray(image.convert("RGB").resize((32, 32), Image.Resampling.NEAREST))
    pixels = pixels.reshape(-1, 3)
    _, counts = np.unique(pixels, axis=0, return_counts=True)
    return bool(np.ptp(pixels, axis=1).mean() > 4 and counts.max() < 0.4 * len(pixels))


def dataset_stats(index: DataIndex) -> DatasetStats:
    """Count and measure the images, and look at a few of them."""
    train = index.splits["train"]
    size = median_low(e.height for e in train), median_low(e.width for e in train)
    photos = mean(map(_is_colour_photo, train[:: max(len(train) // _SAMPLED, 1)])) > 0.5
    counts = len(train), len(index.splits["val"])
    return DatasetStats(*counts, size, photos, index.multi_label, index.class_names)


def device_stats() -> DeviceStats:
    """Count this machine's GPUs and cores. TensorFlow must have been started."""
    import tensorflow as tf

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    bfloat16 = "avx512_bf16" in cpu_features() and os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"
    return DeviceStats(len(tf.config.list_logical_devices("GPU")), cores or 1, bfloat16)
