"""Tries other networks on the images where the first leaves errors, and keeps the best."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence

from estimator_cls.backbones.catalogue import NETWORKS
from estimator_cls.backbones.network import Network, Size
from estimator_cls.config.presets import PRESETS
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.errors import RunError
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.features.ridge import Ridge, RidgeFit
from estimator_cls.models.spec import Readout, standardisation
from estimator_cls.recipe.evidence import beats, labels_of, sample_of, with_shots_grouped
from estimator_cls.recipe.measuring import Trial
from estimator_cls.recipe.recipe import Recipe

__all__ = ["Contest"]

_log = logging.getLogger(__name__)
# Each rival first sees so many images, and only those that lead there see the whole sample.
_PROBED_IMAGES = 160
# The share of a frozen transformer's loss and errors that is left where fine-tuning pays. On the
# same images, a convolutional network gained nothing.
_LEFT_BY_TUNING = 0.5
# To gain that takes as much work as a frozen pass over so many images.
_IMAGES_TO_TUNE = 3600
# A convolutional network costs about as much as a transformer on this many times the side.
_CONVOLUTIONAL_SIDE, _CONVOLUTIONAL_STRIDE = 4 / 3, 32


def _cost(trial: Trial, images: int) -> float:
    """Estimate the GFLOP of a pass over so many images."""
    return trial.model.network.gflops_at(trial.model.image_size) * images


def _singles(trials: Iterable[Trial]) -> list[Trial]:
    """Keep the trials whose networks are not joined ones."""
    return [trial for trial in trials if len(trial.model.network.parts) == 1]


def _rivals_size(rival: Network, first: Trial, stated: Size | None) -> Size:
    """Give a rival the size that the user stated, or one that follows the first network's."""
    side = max(first.model.image_size)
    if not rival.transformer:
        side = round(side * _CONVOLUTIONAL_SIDE / _CONVOLUTIONAL_STRIDE) * _CONVOLUTIONAL_STRIDE
    side = rival.nearest_side(min(side, rival.image_size))
    return stated or (side, side)


class Contest:
    """Compares networks by the loss of their held-out answers on the same images.

    Args:
        draft: The recipe for the first network, which names its rivals.
        index: The images.
        draft_for: Makes the recipe for a network's name and an input size.
        gflops: The devices' rate of work, from which it is estimated what there is time for.
        stated_size: The input size that the user asked for, if any.
    """

    def __init__(
        self,
        draft: Recipe,
        index: DataIndex,
        draft_for: Callable[[str, Size], Recipe],
        gflops: float,
        stated_size: Size | None,
    ) -> None:
        self._draft, self._index, self._draft_for = draft, index, draft_for
        self._stated_size, preset = stated_size, PRESETS[draft.config.train.preset]
        self._rules = preset.contest
        usual_seconds = preset.measured_seconds(len(index.splits["train"]))
        self._gflop_allowed = gflops * (draft.config.train.time_budget or usual_seconds)
        self._gflop_spent = 0.0
        self._image_count = sum(map(len, index.splits.values()))

    def winner(self, first: Trial) -> Trial:
        """Return the best trial. Its evidence says why, if any other network was tried."""
        sample = first.sample
        if first.evidence.error * self._share_left(first) <= self._rules.error_to_mend:
            return first
        self._gflop_spent += _cost(first, len(sample))
        is_large = len(sample) > 1.5 * _PROBED_IMAGES
        probe = sample_of(sample, _PROBED_IMAGES) if is_large else sample
        loaded = (self._probed(NETWORKS[name], first, probe) for name in self._draft.rivals)
        rivals = [trial for trial in loaded if trial]
        if not rivals:
            return first

        fits = self._compared([first, *rivals], probe)
        finalists = [trial.on(sample) for trial in list(fits)[: self._rules.finalists]]
        for trial in finalists:
            self._gflop_spent += 0 if trial is first else _cost(trial, len(sample) - len(probe))
        if len(finalists) > 1 and self._may_join(finalists[0], finalists[1], first):
            finalists.append(finalists[0].joined_to(finalists[1]))
        best, reason = first, f"it fits best of {1 + len(rivals)} networks, on {len(probe)} images"
        if finalists != [first]:
            if is_large or finalists[-1] not in fits:
                fits = self._compared(list(dict.fromkeys([first, *finalists])), sample)
            best = list(fits)[current_group().from_chief(self._place_of_best(fits, first))]
            other = next(trial for trial in _singles(fits) if trial is not best)
            reason = (
                f"it gets {fits[best].error:.1%} of {len(sample):,} images wrong when each is held "
                f"out, and {other.model.network.name} {fits[other].error:.1%}"
            )
        best.evidence = dataclasses.replace(
            best.evidence,
            network=best.model.network.name,
            why_network=reason,
            search_gflop=self._gflop_spent,
        )
        return best

    def _has_time_for(self, gflop: float, first: Trial) -> bool:
        """Whether some work fits, in place of the first network's on the images not yet seen."""
        spared = _cost(first, self._image_count - len(first.sample))
        return self._gflop_spent + gflop - spared <= self._gflop_allowed

    def _share_left(self, trial: Trial) -> float:
        """Estimate the share of a frozen network's loss that the finished model will have."""
        has_time = self._gflop_spent + _cost(trial, _IMAGES_TO_TUNE) <= self._gflop_allowed
        gains = trial.evidence.tuning_pays and trial.model.network.transformer
        return _LEFT_BY_TUNING if gains and has_time else 1.0

    def _probed(self, rival: Network, first: Trial, probe: Sequence[Example]) -> Trial | None:
        """Load a rival and measure it. Return None if the run must do without it."""
        size = _rivals_size(rival, first, self._stated_size)
        if min(size) < rival.smallest_side or size[0] % (rival.patch_size or 1):
            return None
        if not self._has_time_for(rival.gflops_at(size) * self._image_count, first):
            _log.info("%s is not tried, as it would take too long. See --time_budget.", rival.name)
            return None
        problem = ""
        try:
            rival.download()
        except RunError as error:  # A machine without a connection still has the first network.
            problem = str(error).partition(" Check the name")[0]
        problem = max(current_group().gather(problem))
        if problem:
            _log.warning("%s is not tried, though it may do better. %s", rival.name, problem)
            return None
        self._gflop_spent += rival.gflops_at(size) * len(probe)
        return Trial.load(self._draft_for(rival.name, size), size, self._index, probe)

    def _may_join(self, one: Trial, other: Trial, first: Trial) -> bool:
        """Whether they take the same pixels, stay frozen, and together fit in the time."""
        unseen = self._image_count - len(first.sample)
        has_time = self._has_time_for(_cost(one, unseen) + _cost(other, unseen), first)
        is_frozen = not (one.evidence.tuning_pays or other.evidence.tuning_pays)
        return one.model.image == other.model.image and is_frozen and has_time

    def _compared(
        self, trials: Sequence[Trial], images: Sequence[Example]
    ) -> dict[Trial, RidgeFit]:
        """Fit each trial's read-out with the same groups held out. The best comes first."""
        index, config = self._index, self._draft.config
        embeddings = [
            trial.features(images, Readout(trial.evidence.readout.blocks[-1:], "mean"))
            for trial in trials
        ]
        labels = labels_of(images, len(index.class_names), index.task, config.data)
        labels = with_shots_grouped(labels, embeddings)
        fits, lines = [], []
        for trial in trials:
            features = trial.features(images, trial.evidence.readout)
            centre, scale = standardisation(features)
            features = (features - centre) * scale
            fit = Ridge(features @ features.T, labels).best()
            fits.append(dataclasses.replace(fit, losses=fit.losses * self._share_left(trial)))
            tuned = ", which fine-tuning should halve" * (self._share_left(trial) < 1)
            title = f"{trial.title} ({trial.model.network.licence})"
            lines.append(f"{title}: {fit.error:.1%} wrong, loss {fit.loss:.3f}{tuned}")
        if current_group().is_chief:
            _log.info("Held-out answers for %d images:\n  %s", len(images), "\n  ".join(lines))
        order = current_group().from_chief(sorted(range(len(fits)), key=lambda at: fits[at].loss))
        return {trials[at]: fits[at] for at in order}

    def _place_of_best(self, fits: dict[Trial, RidgeFit], first: Trial) -> int:
        """Find the winner among ordered fits. A joined network costs more, so it must gain more."""
        best = _singles(fits)[0]
        if not beats(fits[best], fits[first], self._rules.standard_errors):
            best = first
        leader = next(iter(fits))
        return 0 if beats(fits[leader], fits[best]) else list(fits).index(best)
