"""Where in an image each class's evidence lies, as a coarse grid over the model's input."""

import numpy as np
import tensorflow as tf

from estimator_cls.errors import InputError
from estimator_cls.models.classifier import Classifier
from estimator_cls.models.heads import WildcatHead, as_grid
from estimator_cls.models.pooling import patch_terms, pool_tokens
from estimator_cls.models.spec import VECTORS, Readout
from estimator_cls.tasks import Task

__all__ = ["logits_and_maps"]

# Among hundreds of classes, some would beat the right one in every cell by chance.
_RIVALS = 4
# The most cells along a side of a map that joins several blocks.
_FINEST = 28


def _chosen(logits: tf.Tensor, wanted: int | None) -> tf.Tensor:
    top = tf.argmax(logits, axis=1, output_type=tf.int32)
    return top if wanted is None else tf.fill(tf.shape(top), wanted)


def _smoothed(maps: tf.Tensor) -> tf.Tensor:
    """Blur the maps a little, as single cells are noisy, and most so at the border."""
    down, across = (
        np.float32(np.eye(side) / 2 + (np.eye(side, k=1) + np.eye(side, k=-1)) / 4)
        for side in maps.shape[1:]
    )
    return tf.einsum("ih,nhw,wj->nij", down, maps, across)


def _evidence(class_maps: tf.Tensor, logits: tf.Tensor, chosen: tf.Tensor, task: Task) -> tf.Tensor:
    """Under a softmax, a cell speaks for a class only as far as it beats the class's rivals."""
    chosen_map = tf.gather(class_maps, chosen, axis=3, batch_dims=1)
    if task.multi_label:
        return chosen_map
    classes = logits.shape[1]
    others = logits + tf.one_hot(chosen, classes, -np.inf, 0.0)
    rivals = tf.math.top_k(others, min(_RIVALS, classes - 1)).indices
    return chosen_map - tf.reduce_max(tf.gather(class_maps, rivals, axis=3, batch_dims=1), axis=3)


def _last_spatial_depth(classifier: Classifier) -> int:
    for depth in range(classifier.full_depth - 1, 0, -1):
        shape = classifier.output_shape(depth)
        if len(shape) > 1 and shape[0] > 1:
            return depth
    raise InputError(
        f"{classifier.network.name} has no feature map to draw. End the network before its pooling."
    )


def _by_gradient(
    classifier: Classifier, images: tf.Tensor, wanted: int | None, task: Task
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """HiResCAM, for a network that does its own pooling: activations times their gradients."""
    depth = _last_spatial_depth(classifier)
    inner = classifier.run(images, 0, depth)
    with tf.GradientTape() as tape:
        tape.watch(inner)
        logits = classifier.head(classifier.run(inner, depth, classifier.full_depth))
        chosen = _chosen(logits, wanted)
        evidence = _evidence(logits[:, None, None], logits, chosen, task)
    return logits, chosen, tf.reduce_sum(as_grid(inner * tape.gradient(evidence, inner)), axis=3)


def _by_readout(
    classifier: Classifier,
    readout: Readout,
    images: tf.Tensor,
    wanted: int | None,
    task: Task,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Share each pooled feature's term of the logits among the patches that made it."""
    head, blocks = classifier.head, list(classifier.tapped_tokens(images))[::-1]
    pooled = [pool_tokens(tokens, readout.pooling, grid) for tokens, grid in blocks]
    logits, sizes = head(tf.concat(pooled, axis=1)), [part.shape[1] for part in pooled]
    kernels = tf.split(head.kernel * head.scale[:, None], sizes)
    # A convolutional network's maps grow finer toward its input.
    finest = max((grid for _, grid in blocks if max(grid) <= _FINEST), default=blocks[0][1])
    class_maps = 0.0
    for (tokens, grid), kernel, centre in zip(
        blocks, kernels, tf.split(head.centre, sizes), strict=True
    ):
        by_vector = VECTORS[readout.pooling], tokens.shape[2]
        terms = patch_terms(tokens, readout.pooling, grid, tf.reshape(centre, by_vector))
        kernel = tf.reshape(kernel, [*by_vector, head.num_classes])
        by_patch = sum(tf.tensordot(each, kernel[at], axes=1) for at, each in enumerate(terms))
        by_cell = tf.reshape(by_patch, [-1, *grid, head.num_classes])
        class_maps += (
            by_cell if grid == finest else tf.image.resize(by_cell, finest, antialias=True)
        )
    chosen = _chosen(logits, wanted)
    return logits, chosen, _smoothed(_evidence(class_maps, logits, chosen, task))


def logits_and_maps(
    classifier: Classifier, images: tf.Tensor, wanted: int | None, task: Task
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the logits, each image's class (`wanted`, or its top one) and its [N, h, w] map.

    A linear head on averaged features is the average of that head on each cell, so class
    activation maps need no gradient.
    """
    head, output = classifier.head, classifier.output_shape(classifier.full_depth)
    readout = classifier.spec.readout
    if readout:
        return _by_readout(classifier, readout, images, wanted, task)
    if len(output) == 1 or output[:-1] == (1, 1):
        return _by_gradient(classifier, images, wanted, task)
    features = classifier.readable(classifier.feature_map(images), classifier.full_depth)
    grid = as_grid(features)
    logits = head(head.intake(features))
    chosen = _chosen(logits, wanted)
    if isinstance(head, WildcatHead):
        return logits, chosen, _evidence(head.class_maps(grid), logits, chosen, task)
    # A transformer's head reads the class token and the patches' mean. The class token has no
    # place, but is gathered from the patches, so its weights are applied to them too.
    width = grid.shape[-1]
    scaled = head.kernel * tf.reshape(head.scale, [-1, 1])
    kernel = tf.reduce_sum(tf.reshape(scaled, [-1, width, head.num_classes]), axis=0)
    class_maps = tf.tensordot(grid - head.centre[-width:], kernel, axes=1)
    return logits, chosen, _smoothed(_evidence(class_maps, logits, chosen, task))
