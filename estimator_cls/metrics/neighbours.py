"""Finds several shots of one object by their embeddings, and deals whole groups into folds."""

from collections.abc import Hashable, Iterable

import numpy as np

from estimator_cls.data.splits import connected_groups

__all__ = ["MOST_IMAGES", "deal_folds", "label_kinds", "near_groups", "near_pairs", "unit_length"]

# Every pair is compared, which beyond this would take longer than a minute.
MOST_IMAGES = 50_000
_CELLS_PER_BLOCK = 2**23
# Two images are near if their squared distance is under this share of that to the tenth neighbour
# of either. With more neighbours, look-alikes from one batch pass for one object.
_NEIGHBOURS, _NEAR = 10, 0.35


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """Scale each row to a length of 1. A row of zeros stays as it is."""
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-6)


def label_kinds(labels: Iterable[Hashable]) -> np.ndarray:
    """Number the images' sets of labels in one column, which `near_pairs` takes for `targets`."""
    numbers: dict[Hashable, int] = {}
    return np.array([[numbers.setdefault(label, len(numbers))] for label in labels])


def near_pairs(embeddings: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """List, as [pairs, 2], images of the same labels that are far nearer than other neighbours.

    Each image sets its own scale, so a class of look-alikes does not become one object. `targets`
    has a row for each image, which is the same for the same labels.
    """
    count = len(embeddings)
    neighbours = min(_NEIGHBOURS, count // 4)
    if neighbours < 2:
        return np.empty((0, 2), int)
    points = unit_length(np.asarray(embeddings, np.float32))
    points -= points.mean(axis=0)  # Or rounding would swamp the distances between look-alikes.
    squares, step = np.square(points).sum(axis=1), max(_CELLS_PER_BLOCK // count, 1)
    nearest, distances = np.empty((count, neighbours), int), np.empty((count, neighbours))
    kinds, spans = label_kinds(row.tobytes() for row in targets), np.empty(count)
    for rows in (slice(top, top + step) for top in range(0, count, step)):
        block = squares[rows, None] + squares - 2 * points[rows] @ points.T
        spans[rows] = block.max(axis=1, where=kinds[rows] == kinds.T, initial=0)
        np.fill_diagonal(block[:, rows], np.inf)
        nearest[rows] = block.argpartition(neighbours - 1, axis=1)[:, :neighbours]
        distances[rows] = np.take_along_axis(block, nearest[rows], axis=1).clip(0)
    reach = np.minimum(distances.max(axis=1), spans)  # Or a small class would be one object.
    first, rank = np.nonzero(distances < _NEAR * np.minimum(reach[:, None], reach[nearest]))
    pairs = np.unique(np.sort(np.column_stack([first, nearest[first, rank]]), axis=1), axis=0)
    return np.asarray(pairs[kinds[pairs[:, 0], 0] == kinds[pairs[:, 1], 0]])


def near_groups(
    embeddings: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None
) -> np.ndarray:
    """Number the images so that near pairs, and members of the given `groups`, share a number."""
    count, pairs = len(embeddings), near_pairs(embeddings, targets)
    if groups is not None:
        _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
        pairs = np.vstack([pairs, np.column_stack([np.arange(count), firsts[numbers]])])
    return connected_groups(count, pairs)


def deal_folds(groups: np.ndarray, targets: np.ndarray, folds: int, seed: int = 0) -> np.ndarray:
    """Give each image a fold. A group stays in one, and each class is spread over them evenly."""
    rarity = 1 / targets.sum(axis=0).clip(1)
    classes = (targets * rarity).argmax(axis=1)  # Of several labels, the rarest counts.
    _, firsts, numbers, sizes = np.unique(groups, True, True, True)
    held, chosen = np.zeros((targets.shape[1], folds)), np.empty(len(firsts), int)
    totals, shuffled = np.zeros(folds), np.random.default_rng(seed).permutation(len(firsts))
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        of_its_class = held[classes[firsts[group]]]
        chosen[group] = fold = np.lexsort((totals, of_its_class))[0]
        of_its_class[fold] += sizes[group]
        totals[fold] += sizes[group]
    return chosen[numbers]
