"""Chooses what the head reads, and whether to fine-tune, from held-out answers on a sample."""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from estimator_cls.backbones.network import Network
from estimator_cls.config import DataConfig, ModelConfig
from estimator_cls.data.index import Example
from estimator_cls.data.sampling import example_weights, spread, targets_of
from estimator_cls.data.splits import object_numbers
from estimator_cls.features.ridge import HeldOutFit, Labels, Ridge, RidgeFit
from estimator_cls.metrics.neighbours import near_groups
from estimator_cls.models.spec import VECTORS, Readout, standardisation
from estimator_cls.tasks import Task

__all__ = [
    "NEAR_GUESSING",
    "SAMPLED_IMAGES",
    "Evidence",
    "beats",
    "candidates",
    "compare_readouts",
    "labels_of",
    "sample_of",
    "widest",
    "with_shots_grouped",
]

# Beyond these, a choice is no better, and its cost grows faster than the data.
SAMPLED_IMAGES, _IMAGES_PER_CLASS = 1000, 10
# Of the cached features and of the head's kernel, in floats.
_LARGEST_CACHE, _LARGEST_KERNEL = 2**29, 2**23
# Fine-tuning pays if the lower blocks' loss is under this share of the last block's, and there
# are errors to mend.
_LOWER_BLOCKS_WIN, _ERROR_WORTH_TUNING = 0.8, 0.02
# Before fine-tuning, the top blocks are dropped if that raises the loss by less than this factor.
_TUNING_MAKES_UP = 1.5
# Above this share of a blind guess's errors, a model does not see what tells the classes apart.
NEAR_GUESSING = 0.6
_POOLED = {
    "mean": "means",
    "deviation": "means and deviations",
    "extremes": "means, deviations and extremes",
    "grid": "means, deviations, extremes and a 3x3 grid",
}


@dataclass(frozen=True)
class Evidence:
    """What was measured on the training images at one input size, and what follows from it."""

    image_size: tuple[int, int]
    readout: Readout
    penalty: float
    # Of held-out answers, with that read-out and penalty.
    loss: float
    error: float
    tuning_pays: bool
    # For the user: why this read-out, and why fine-tuning pays or does not.
    why_readout: str
    why_tuning: str
    # See `HeldOutFit`.
    unsolved: float = 0.0
    label_noise: float = 0.0
    why_size: str = ""
    # Set if the head on patches has beaten the pooled one.
    why_patches: str = ""
    # A larger input that may mend the errors left, and the seconds that the run lacked to try it.
    unaffordable: tuple[tuple[int, int], float] | None = None
    # Set if several networks were tried: the one that all this was measured on, and why it won.
    network: str = ""
    why_network: str = ""
    # The estimated work of trying them, which leaves less time for fine-tuning.
    search_gflop: float = 0.0


def sample_of(examples: Sequence[Example], count: int = SAMPLED_IMAGES) -> list[Example]:
    """Pick the images to measure on, by their content. Of very many classes, the largest count."""
    ordered = sorted(examples, key=lambda example: (example.labels, example.digest))
    sizes = Counter(label for example in ordered for label in example.labels)
    kept = {label for label, _ in sizes.most_common(count // _IMAGES_PER_CLASS)}
    ordered = [e for e in ordered if not e.labels or kept.intersection(e.labels)]
    return [ordered[at] for at in spread(len(ordered), count)]


def labels_of(examples: Sequence[Example], classes: int, task: Task, data: DataConfig) -> Labels:
    """Gather the examples' targets, their weights, and their related groups."""
    weights = example_weights(examples, classes, data)
    if data.balanced_sampling:  # A closed form draws nothing, so it weighs instead.
        weights = weights * example_weights(examples, classes, DataConfig(class_weights="balanced"))
    groups = object_numbers(examples)
    return Labels(targets_of(examples, classes), weights / weights.mean(), groups, task)


def candidates(
    network: Network, model: ModelConfig, images: int = 1, classes: int = 1
) -> list[Readout]:
    """List the read-outs to try, the plainest first. Any part that `model` states is kept.

    Those are left out whose features for all the `images`, or whose kernel, would be too large.
    """

    def blocks(*twelfths: int) -> tuple[int, ...]:
        return model.pooled_blocks or network.blocks_at([share / 12 for share in twelfths])

    last, upper, every = blocks(12), blocks(8, 10, 12), blocks(3, 6, 8, 10, 12)
    listed = [(last, "mean"), (last, "extremes"), (upper, "deviation"), (upper, "extremes")]
    listed += [(every, pooling) for pooling in ("deviation", "extremes", "grid")]
    listed += [(blocks(4, 6, 8), pooling) for pooling in ("deviation", "grid")]
    plain, *others = dict.fromkeys(Readout(taps, model.pooling or kind) for taps, kind in listed)
    most = min(_LARGEST_CACHE // images, _LARGEST_KERNEL // classes)
    return [plain, *(readout for readout in others if readout.floats(network.widths) <= most)]


def widest(readouts: Sequence[Readout]) -> Readout:
    """Make the read-out that has every vector of the given ones."""
    blocks = tuple(sorted({block for readout in readouts for block in readout.blocks}))
    return Readout(blocks, max((readout.pooling for readout in readouts), key=VECTORS.__getitem__))


def with_shots_grouped(labels: Labels, embeddings: Sequence[np.ndarray]) -> Labels:
    """Drop the classes without an image, and group the near shots that any embeddings show.

    Held out alone, one of several shots of an object would favour the features that memorise.
    """
    targets, groups = labels.targets[:, labels.targets.any(axis=0)], labels.groups
    for each in embeddings:
        groups = near_groups(each, targets, groups)
    return dataclasses.replace(labels, targets=targets, groups=groups)


def _fits(
    pooled: np.ndarray,
    widths: Sequence[int],
    readouts: Sequence[Readout],
    labels: Labels,
    penalty: float | None,
) -> dict[Readout, RidgeFit]:
    """Fit each read-out on the `pooled` features of the widest one."""
    whole = widest(readouts)

    @functools.cache
    def products(block: int, first: int, last: int) -> np.ndarray:
        start, width = whole.start_of(block, widths), widths[block - 1]
        features = pooled[:, start + first * width : start + last * width]
        centre, scale = standardisation(features)
        features = (features - centre) * scale
        return features @ features.T

    def kernel(readout: Readout) -> np.ndarray:
        ends = [end for end in VECTORS.values() if end <= VECTORS[readout.pooling]]
        spans = list(itertools.pairwise([0, *ends]))
        return np.sum([products(block, *span) for block in readout.blocks for span in spans], 0)

    embeddings = pooled[:, Readout(whole.blocks[-1:], "mean").columns_in(whole, widths)]
    labels = with_shots_grouped(labels, [embeddings])
    ridges = ((readout, Ridge(kernel(readout), labels)) for readout in readouts)
    return {readout: ridge.fit(penalty) if penalty else ridge.best() for readout, ridge in ridges}


def beats(fit: HeldOutFit, other: HeldOutFit, standard_errors: float = 1.0) -> bool:
    """Whether a fit's loss is lower by so many standard errors of the difference, over groups."""
    gains, groups = other.losses - fit.losses, np.unique(fit.groups, return_inverse=True)[1]
    count = len(set(groups))
    if count < 2:
        return False
    deviations = np.bincount(groups, gains - gains.mean())
    error = math.sqrt(deviations @ deviations * count / (count - 1)) / len(gains)
    return bool(gains.mean() > standard_errors * error)


def _best(fits: Mapping[Readout, RidgeFit]) -> Readout:
    return min(fits, key=lambda readout: fits[readout].loss)


def compare_readouts(
    pooled: np.ndarray,
    widths: Sequence[int],
    readouts: Sequence[Readout],
    labels: Labels,
    size: tuple[int, int],
    *,
    penalty: float | None = None,
    may_tune: bool = True,
) -> Evidence:
    """Compare the `readouts` by the loss of held-out answers. The first wins unless it is beaten.

    Lower blocks alone may know an object's background better than the object, which held-out
    images of one batch cannot show. So the top is dropped only where fine-tuning follows.

    Args:
        pooled: The sample's features under the widest of them.
        widths: The width of each of the network's taps.
        readouts: What `candidates` gave.
        labels: The sample's labels.
        size: The input size at which the features were computed.
        penalty: The user's ridge penalty, if any. Otherwise each read-out gets its best.
        may_tune: Whether fine-tuning may follow.
    """
    fits, plain = _fits(pooled, widths, readouts, labels, penalty), readouts[0]
    top = plain.blocks[-1]
    whole = {readout: fit for readout, fit in fits.items() if readout.blocks[-1] == top}
    cut = {readout: fit for readout, fit in fits.items() if readout not in whole}
    richer = _best(whole)
    # The best of several often leads by one standard error by chance. That is too little where
    # it also gets more images wrong.
    standard_errors = 2 if fits[richer].error > fits[plain].error else 1
    chosen = richer if beats(fits[richer], fits[plain], standard_errors) else plain
    pays, why_tuning = False, "no lower blocks were measured, to tell whether it pays"
    if cut:
        cut_readout = _best(cut)
        lower = cut[cut_readout]
        # Richer pooling alone must not pass for what the lower blocks know.
        last = fits[_best({each: fit for each, fit in fits.items() if each.blocks == plain.blocks})]
        wins = beats(lower, last) and lower.loss < _LOWER_BLOCKS_WIN * last.loss
        pays = may_tune and wins and min(fits[chosen].error, lower.error) >= _ERROR_WORTH_TUNING
        if pays and lower.loss < _TUNING_MAKES_UP * fits[chosen].loss:
            chosen = cut_readout  # The blocks above it need never run.
        verdict = "the top is not clearly worse, so the run expects little of fine-tuning"
        if fits[chosen].unsolved > NEAR_GUESSING:
            verdict = "no block sees much of what tells these classes apart"
        if wins:
            verdict = "the top of the network discards what tells these classes apart"
            verdict += "" if pays else ", but few errors are left to mend"
        why_tuning = (
            f"blocks up to {cut_readout.blocks[-1]} get {lower.error:.1%} wrong and the last "
            f"{last.error:.1%}: {verdict}"
        )
    fit, judged = fits[chosen], len(fits[chosen].losses)
    why_readout = f"their {_POOLED[chosen.pooling]} get {fit.error:.1%} of {judged:,} images wrong"
    why_readout += " when each is held out"
    if not judged:
        why_readout = "no class has images in two groups, so nothing can be held out"
    elif chosen != plain:
        why_readout += f"; the last block's means, {fits[plain].error:.1%}"
    elif len(whole) > 1:
        why_readout += f"; none of {len(whole) - 1} richer read-outs is clearly better"
    figures, reasons = (fit.penalty, fit.loss, fit.error), (why_readout, why_tuning)
    return Evidence(size, chosen, *figures, pays, *reasons, fit.unsolved, fit.label_noise)
