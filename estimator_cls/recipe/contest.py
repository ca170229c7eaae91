"""Tries other networks on the images where the first leaves errors, and keeps the best."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence

from estimator_cls.backbones.catalogue import NETWORKS
from estimator_cls.backbones.network import Network, Size
from estimator_cls.data.index import Example
from estimator_cls.errors import RunError
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.features.ridge import HeldOutFit
from estimator_cls.recipe.evidence import beats, sample_of
from estimator_cls.recipe.measuring import PooledTrial
from estimator_cls.recipe.recipe import Drafter
from estimator_cls.recipe.referee import Referee

__all__ = ["Contest"]

_log = logging.getLogger(__name__)
# A convolutional network costs about as much as a transformer on this many times the side.
_CONVOLUTIONAL_SIDE = 4 / 3


def _singles(trials: Iterable[PooledTrial]) -> list[PooledTrial]:
    """Keep the trials whose networks are not joined ones."""
    return [trial for trial in trials if len(trial.model.network.parts) == 1]


def _rivals_size(rival: Network, first: PooledTrial, stated: Size | None) -> Size:
    """Give a rival the size that the user stated, or one that follows the first network's."""
    side = max(first.model.image_size)
    if not rival.transformer:
        side = round(side * _CONVOLUTIONAL_SIDE / rival.side_step) * rival.side_step
    side = rival.nearest_side(min(side, rival.image_size))
    return stated or (side, side)


class Contest:
    """Compares the rivals that a draft names, at the `stated_size` if the user asked for one."""

    def __init__(self, referee: Referee, draft_for: Drafter, stated_size: Size | None) -> None:
        self._referee, self._draft_for, self._stated_size = referee, draft_for, stated_size
        self._rules = referee.preset.contest

    def winner(self, first: PooledTrial) -> PooledTrial:
        """Return the best trial. Its evidence says why, if any other network was tried."""
        referee, sample = self._referee, first.sample
        mendable = first.evidence.error - first.evidence.label_noise
        if mendable * referee.share_left(first) <= self._rules.error_to_mend:
            return first
        if referee.draft.rivals and current_group().is_chief:
            wrong = f"{first.title} gets {first.evidence.error:.1%} of held-out images wrong"
            _log.info("%s. Trying %s.", wrong, ", ".join(referee.draft.rivals))
        is_large = referee.probe_size < len(sample)
        probe = sample_of(sample, referee.probe_size) if is_large else sample
        loaded = (self._probed(NETWORKS[name], first, probe) for name in referee.draft.rivals)
        rivals = [trial for trial in loaded if trial]
        if not rivals:
            return first

        fits = referee.compared([first, *rivals], probe)
        finalists = self._finalists(list(fits), first, len(probe))
        best, reason = first, f"no rival has a lower held-out loss on {len(probe)} images"
        if finalists != [first]:
            if is_large or finalists[-1] not in fits:
                fits = referee.compared(list(dict.fromkeys([first, *finalists])), sample)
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
            search_gflop=referee.gflop_spent,
        )
        return best

    def _finalists(
        self, ranked: Sequence[PooledTrial], first: PooledTrial, probed: int
    ) -> list[PooledTrial]:
        """Measure the leaders on the whole sample, and two of them joined if they may be.

        A runner-up must leave the time for the costliest of them to see all the other images.
        """
        referee, finalists = self._referee, list[PooledTrial]()
        unseen = referee.image_count - len(first.sample)
        for trial in ranked[: self._rules.finalists]:
            work = 0 if trial is first else trial.gflops * (len(first.sample) - probed)
            costliest = max(each.gflops for each in (*finalists, trial))
            if finalists and work and not referee.has_time_for(work + costliest * unseen):
                break
            referee.gflop_spent += work
            finalists.append(trial.on(first.sample))
        if len(finalists) > 1 and self._may_join(finalists[0], finalists[1]):
            finalists.append(finalists[0].joined_to(finalists[1]))
        return finalists

    def _probed(
        self, rival: Network, first: PooledTrial, probe: Sequence[Example]
    ) -> PooledTrial | None:
        """Load a rival and measure it. Return None if the run must do without it."""
        referee, size = self._referee, _rivals_size(rival, first, self._stated_size)
        if min(size) < rival.smallest_side or size != rival.nearest_size(size):
            return None
        if not referee.has_time_for(rival.gflops_at(size) * referee.image_count):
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
        referee.gflop_spent += rival.gflops_at(size) * len(probe)
        return PooledTrial.load(self._draft_for(rival.name, size), size, referee.index, probe)

    def _may_join(self, one: PooledTrial, other: PooledTrial) -> bool:
        """Whether they take the same pixels, stay frozen, and together fit in the time."""
        unseen = self._referee.image_count - len(one.sample)
        has_time = self._referee.has_time_for((one.gflops + other.gflops) * unseen)
        is_frozen = not (one.tuning_pays or other.tuning_pays)
        height, width = one.model.image_size
        return one.model.image == other.model.image and height == width and is_frozen and has_time

    def _place_of_best(self, fits: dict[PooledTrial, HeldOutFit], first: PooledTrial) -> int:
        """Find the winner among ordered fits. A joined network costs more, so it must gain more."""
        best = _singles(fits)[0]
        if not beats(fits[best], fits[first], self._rules.standard_errors):
            best = first
        leader = next(iter(fits))
        return 0 if beats(fits[leader], fits[best]) else list(fits).index(best)
