"""Pools a transformer block's tokens into the vectors of a `Readout`."""

import math

import numpy as np
import tensorflow as tf

from estimator_cls.models.spec import VECTORS

__all__ = ["normalised", "patch_terms", "pool_tokens"]

_GRID = 3
# Under a square root, it keeps the gradient finite where all values are alike.
_EPSILON = 1e-6


def normalised(tokens: tf.Tensor) -> tf.Tensor:
    """Give each token a mean of 0 and a deviation of 1, which an inner block's lack."""
    tokens = tf.cast(tokens, tf.float32)
    tokens -= tf.reduce_mean(tokens, axis=2, keepdims=True)
    return tokens * tf.math.rsqrt(tf.reduce_mean(tokens * tokens, axis=2, keepdims=True) + _EPSILON)


def _cell_shares(patches: int) -> np.ndarray:
    """[cells, patches]: the weight of each patch in the mean of each cell of the grid."""
    side = math.isqrt(patches)
    edges, starts = np.linspace(0, side, _GRID + 1)[:, None], np.arange(side)
    overlaps = (np.minimum(edges[1:], starts + 1) - np.maximum(edges[:-1], starts)).clip(0)
    shares = overlaps / overlaps.sum(axis=1, keepdims=True)
    return np.kron(shares, shares).astype(np.float32)


def pool_tokens(tokens: tf.Tensor, pooling: str) -> tf.Tensor:
    """Reduce [N, tokens, width] to `VECTORS[pooling]` vectors for each image, end to end."""
    tokens = tf.cast(tokens, tf.float32)
    patches, wanted, (_, count, width) = tokens[:, 1:], VECTORS[pooling], tokens.shape
    mean = tf.reduce_mean(patches, axis=1, keepdims=True)
    vectors = [tokens[:, :1], mean]
    if wanted >= VECTORS["deviation"]:
        squares = tf.math.squared_difference(patches, mean)
        vectors.append(tf.sqrt(tf.reduce_mean(squares, axis=1, keepdims=True) + _EPSILON))
    if wanted >= VECTORS["extremes"]:
        vectors += [reduce(patches, 1, keepdims=True) for reduce in (tf.reduce_max, tf.reduce_min)]
    if wanted >= VECTORS["grid"]:
        by_channel = tf.reshape(tf.transpose(patches, [0, 2, 1]), [-1, count - 1])
        cells = tf.matmul(by_channel, _cell_shares(count - 1).T)
        vectors.append(tf.transpose(tf.reshape(cells, [-1, width, _GRID**2]), [0, 2, 1]))
    return tf.reshape(tf.concat(vectors, axis=1), [-1, wanted * width])


def patch_terms(tokens: tf.Tensor, pooling: str, centres: tf.Tensor) -> list[tf.Tensor]:
    """For each pooled vector less its centre, find the patches' terms, whose mean it is.

    Each is [N, patches, width]. The class token has no place, but is gathered from the patches,
    so it gets their terms of the mean.
    """
    patches, count = tokens[:, 1:], tokens.shape[1] - 1
    pooled = tf.reshape(pool_tokens(tokens, pooling), [-1, *centres.shape])
    terms = [patches - centres[1]] * 2
    if len(terms) < VECTORS[pooling]:
        squares = tf.math.squared_difference(patches, pooled[:, 1:2])
        terms.append(squares / pooled[:, 2:3] - centres[2])
    for at in range(VECTORS["deviation"], min(VECTORS["extremes"], VECTORS[pooling])):
        holders = tf.cast(patches == pooled[:, at : at + 1], tf.float32)
        shares = holders / tf.reduce_mean(holders, axis=1, keepdims=True)
        terms.append(shares * (pooled[:, at : at + 1] - centres[at]))
    cells = _cell_shares(count)[: VECTORS[pooling] - len(terms)]
    for at, shares in enumerate(cells, len(terms)):
        terms.append(count * shares[:, None] * (patches - centres[at]))
    return terms
