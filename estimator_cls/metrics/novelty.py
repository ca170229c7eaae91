"""How unlike the known images an image is: its Mahalanobis distance to the nearest class mean.

The distance is between unit-length embeddings, under one covariance for all classes. That keeps its
main axes and one variance for the rest, so it is cheap, and no single image can be read from it.
"""

import math
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from estimator_cls.metrics.neighbours import deal_folds, near_groups, unit_length

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = ["MOST_AXES", "MOST_MEANS", "NoveltyModel", "held_out_distances", "radius_at"]

MOST_AXES, MOST_MEANS = 64, 64
# A mean or an axis stands for at least this many images.
_FEWEST = 4
_FOLDS = 5
# Embeddings that differ by less are alike but for rounding, which must not be magnified.
_NOISE = 0.01


class NoveltyModel(NamedTuple):
    """The statistics of the known images. For `in_graph`, they are tensors."""

    # [width], [width, axes] and [means, width]. The means are centred and whitened.
    centre: np.ndarray
    axes: np.ndarray
    means: np.ndarray

    @classmethod
    def fitted(
        cls, embeddings: np.ndarray, targets: np.ndarray, most_means: int, like: int = 0
    ) -> Self:
        """Fit on some images. Classes that are small, or beyond `most_means`, share one mean.

        The number of axes sets the distances' scale, so a fold keeps as many as `like` images do.
        """
        points = unit_length(np.asarray(embeddings, np.float64))
        centre = points.mean(axis=0)
        points -= centre
        _, kinds, sizes = np.unique(
            np.packbits(targets > 0.5, axis=1), return_inverse=True, return_counts=True, axis=0
        )
        largest = [k for k in np.argsort(-sizes, kind="stable") if sizes[k] >= _FEWEST]
        members = [kinds.ravel() == kind for kind in largest[: most_means - 1]]
        rest = ~np.any([np.zeros(len(points), bool), *members], axis=0)
        means = [points[rows].mean(axis=0) for rows in members]
        if rest.any():
            members.append(rest)
            means.append(points[rest].mean(axis=0) if rest.sum() >= _FEWEST else 0 * centre)
        residuals = points - np.array(means)[np.argmax(members, axis=0)]
        axes = _shrinking_axes(residuals, min((like or len(points)) // _FEWEST, MOST_AXES))
        whitened = means - means @ axes @ axes.T
        return cls(*(np.asarray(part, np.float32) for part in (centre, axes, whitened)))

    def distances(self, embeddings: np.ndarray) -> np.ndarray:
        """Compute each image's distance."""
        points = unit_length(embeddings) - self.centre
        points = points - points @ self.axes @ self.axes.T
        nearest = (points @ self.means.T - np.square(self.means).sum(axis=1) / 2).argmax(axis=1)
        return np.asarray(np.sqrt(np.square(points - self.means[nearest]).sum(axis=1) + _NOISE**2))

    def in_graph(self, embeddings: "tf.Tensor") -> "tf.Tensor":
        """Trace `distances`, in ops that TFLite and ONNX have too."""
        import tensorflow as tf

        # As a column, since OpenCV 4 fails on the root of a vector.
        def squared(rows: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(rows * rows, axis=1, keepdims=True)

        lengths = tf.maximum(tf.sqrt(squared(embeddings)), 1e-6)
        points = embeddings / lengths - self.centre
        points -= tf.matmul(tf.matmul(points, self.axes), self.axes, transpose_b=True)
        halves = tf.transpose(squared(self.means)) / 2
        closeness = tf.matmul(points, self.means, transpose_b=True) - halves
        # Taken anew from the nearest mean: `closeness` is too coarse for a small distance.
        nearest = tf.gather(self.means, tf.argmax(closeness, axis=1))
        return tf.reshape(tf.sqrt(squared(points - nearest) + _NOISE**2), [-1])


def _shrinking_axes(residuals: np.ndarray, most: int) -> np.ndarray:
    """Find the matrix that damps the directions in which the residuals vary most.

    With that matrix A, x - x A A' has along each main axis the variance of the other axes.
    """
    count, width = residuals.shape
    kept = min(most, count // 2, width // 2)
    # The smaller of the two products has the same spectrum.
    spectrum, turns = np.linalg.eigh(
        residuals @ residuals.T if count < width else residuals.T @ residuals
    )
    top, turns = spectrum[::-1][:kept].clip(1e-12), turns[:, ::-1][:, :kept]
    axes = residuals.T @ turns / np.sqrt(top) if count < width else turns
    other = max(spectrum.sum() - top.sum(), count * _NOISE**2) / (width - kept)
    return axes * np.sqrt((1 - np.sqrt(other / top)).clip(0))


def held_out_distances(embeddings: np.ndarray, targets: np.ndarray, most_means: int) -> np.ndarray:
    """Compute each image's distance under a fit without it and its near shots; none if too few."""
    folds, found = deal_folds(near_groups(embeddings, targets), targets, _FOLDS), [np.empty(0)]
    for held in (folds == fold for fold in np.unique(folds)):
        if (~held).sum() >= _FEWEST:
            model = NoveltyModel.fitted(embeddings[~held], targets[~held], most_means, len(folds))
            found.append(model.distances(embeddings[held]))
    return np.concatenate(found)


def radius_at(distances: np.ndarray, rate: float) -> float:
    """Find the distance that a share `rate` of ordinary images exceed, from held-out distances.

    Where those are too few to show that share, it lies beyond the largest, as far as a log-normal
    tail would. Without any, it is infinite.
    """
    if not len(distances):
        return math.inf
    ranked, count = np.sort(distances), len(distances)
    rank = math.ceil((count + 1) * (1 - rate))
    if rank <= count:
        # Just beyond, since many equal images would otherwise lie on the edge.
        return float(ranked[rank - 1]) * 1.005
    from scipy.special import ndtri

    beyond = ndtri(1 - rate) - ndtri(count / (count + 1))
    return float(ranked[-1] * np.exp(beyond * np.log(ranked).std())) * 1.005
