"""Finds images that are unlike all the others, whatever their labels."""

import math

import numpy as np

from estimator_cls.analysis.audit.label_errors import Features
from estimator_cls.data.sampling import spread

__all__ = ["OUTLYING", "strangeness"]

# The strangeness from which an image is reported.
OUTLYING = 3.0
_NEIGHBOURS = 5
_BLOCK, _REFERENCE = 512, 8192
_FEWEST = 20
# The spread is taken from the far side, where distances have a long tail even in clean data.
_FAR_PERCENT, _FAR_SIGMAS = 90, 1.2816
# Training packs a class so tightly that any ordinary variation would count as strange.
_LEAST_SPREAD = 0.04


def _directions(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def strangeness(features: Features, count: int) -> np.ndarray:
    """By how many robust standard deviations each image is further from its nearest few than usual.

    In a large set the neighbours come from an even sample, which bounds time and memory.
    """
    if count < _FEWEST:
        return np.zeros(count)
    chosen = spread(count, _REFERENCE)
    reference, parts = _directions(features(chosen)), []
    for block in np.array_split(np.arange(count), math.ceil(count / _BLOCK)):
        distances = 1 - _directions(features(block)) @ reference.T
        distances[block[:, None] == chosen] = np.inf
        parts.append(np.partition(distances, _NEIGHBOURS, axis=1)[:, :_NEIGHBOURS].mean(axis=1))
    distances = np.concatenate(parts)
    beyond = distances - np.median(distances)
    return beyond / max(float(np.percentile(beyond, _FAR_PERCENT)) / _FAR_SIGMAS, _LEAST_SPREAD)
