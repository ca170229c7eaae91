"""Pools a block's tokens into the vectors of a `Readout`."""

import numpy as np
import tensorflow as tf

from estimator_cls.models.spec import VECTORS

__all__ = ["class_token_and_patches", "normalised", "patch_terms", "pool_tokens"]

_GRID = 3
# Under a square root, it keeps the gradient finite where all values are alike.
_EPSILON = 1e-6


def class_token_and_patches(tokens: tf.Tensor, prefix_tokens: int) -> tf.Tensor:
    """Arrange a network's tokens as every head reads them: a class token, and then the patches.

    Registers, which follow the class token, are dropped. Without a class token, the patches' mean
    stands in for it.
    """
    if prefix_tokens == 1:
        return tokens
    class_token = tokens[:, :1] if prefix_tokens else tf.reduce_mean(tokens, axis=1, keepdims=True)
    return tf.concat([class_token, tokens[:, prefix_tokens:]], axis=1)


def normalised(tokens: tf.Tensor) -> tf.Tensor:
    """Give each token a mean of 0 and a deviation of 1, which an inner block's lack."""
    tokens = tf.cast(tokens, tf.float32)
    tokens -= tf.reduce_mean(tokens, axis=2, keepdims=True)
    return tokens * tf.math.rsqrt(tf.reduce_mean(tokens * tokens, axis=2, keepdims=True) + _EPSILON)


def _cell_shares(grid: tuple[int, int]) -> np.ndarray:
    """Return each patch's weight in the mean of each of the 3x3 cells, as [cells, patches]."""

    def along(side: int) -> np.ndarray:
        edges, starts = np.linspace(0, side, _GRID + 1)[:, None], np.arange(side)
        overlaps = (np.minimum(edges[1:], starts + 1) - np.maximum(edges[:-1], starts)).clip(0)
        return overlaps / overlaps.sum(axis=1, keepdims=True)

    return np.kron(along(grid[0]), along(grid[1])).astype(np.float32)


def pool_tokens(tokens: tf.Tensor, pooling: str, grid: tuple[int, int]) -> tf.Tensor:
    """Reduce each image's class token and `grid` of patches to `VECTORS[pooling]` vectors."""
    tokens = tf.cast(tokens, tf.float32)
    _, count, width = tokens.shape
    patches, wanted = tokens[:, 1:], VECTORS[pooling]
    mean = tf.reduce_mean(patches, axis=1, keepdims=True)
    vectors = [tokens[:, :1], mean]
    if wanted >= VECTORS["deviation"]:
        squares = tf.math.squared_difference(patches, mean)
        vectors.append(tf.sqrt(tf.reduce_mean(squares, axis=1, keepdims=True) + _EPSILON))
    if wanted >= VECTORS["extremes"]:
        vectors += [reduce(patches, 1, keepdims=True) for reduce in (tf.reduce_max, tf.reduce_min)]
    if wanted >= VECTORS["grid"]:
        by_channel = tf.reshape(tf.transpose(patches, [0, 2, 1]), [-1, count - 1])
        cells = tf.matmul(by_channel, _cell_shares(grid).T)
        vectors.append(tf.transpose(tf.reshape(cells, [-1, width, _GRID**2]), [0, 2, 1]))
    return tf.reshape(tf.concat(vectors, axis=1), [-1, wanted * width])


def patch_terms(
    tokens: tf.Tensor, pooling: str, grid: tuple[int, int], centres: tf.Tensor
) -> list[tf.Tensor]:
    """Share each centred vector of `pool_tokens` among the patches, for a heat map.

    Each result is [N, patches, width], and its mean over the patches is the vector less its
    centre. The class token has no place in the image, so it gets the terms of the patches' mean.
    """
    patches, count = tokens[:, 1:], tokens.shape[1] - 1
    pooled = tf.reshape(pool_tokens(tokens, pooling, grid), [-1, *centres.shape])
    terms = [patches - centres[1]] * 2
    if len(terms) < VECTORS[pooling]:
        squares = tf.math.squared_difference(patches, pooled[:, 1:2])
        terms.append(squares / pooled[:, 2:3] - centres[2])
    for at in range(VECTORS["deviation"], min(VECTORS["extremes"], VECTORS[pooling])):
        holders = tf.cast(patches == pooled[:, at : at + 1], tf.float32)
        shares = holders / tf.reduce_mean(holders, axis=1, keepdims=True)
        terms.append(shares * (pooled[:, at : at + 1] - centres[at]))
    cells = _cell_shares(grid)[: VECTORS[pooling] - len(terms)]
    for at, shares in enumerate(cells, len(terms)):
        terms.append(count * shares[:, None] * (patches - centres[at]))
    return terms
