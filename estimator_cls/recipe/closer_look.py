"""Tries the head on patches, and more of the photos' pixels, for as long as errors remain."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

from estimator_cls.backbones.network import Size
from estimator_cls.config import Config
from estimator_cls.data.sampling import by_class_in_turn
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.features.ridge import HeldOutFit
from estimator_cls.models.tiles import ONE_PASS_PATCHES
from estimator_cls.recipe.evidence import NEAR_GUESSING, beats
from estimator_cls.recipe.input_choices import MOST_PIXELS, size_like_photos
from estimator_cls.recipe.measuring import PatchTrial, PooledTrial, Trial, cost_of
from estimator_cls.recipe.patch_choices import rules_out_patches
from estimator_cls.recipe.recipe import Drafter, Recipe
from estimator_cls.recipe.referee import Referee
from estimator_cls.recipe.stats import DatasetStats

__all__ = ["CloserLook"]

# As a share of a blind guess's errors, with all classes weighing the same.
_WORTH_MENDING = 0.04
# Each step has this many times the pixels. One that would have fewer than the least is not taken.
_STEP, _LEAST_STEP = 4, 1.7
# One small mark tells apart a few classes, and seldom many.
_MOST_PATCH_CLASSES = 10
# An input is never cut into tiles for a pooled head, which needs to see the whole.
_MOST_POOLED_PIXELS = ONE_PASS_PATCHES * 14**2


class CloserLook:
    """Challenges a run's best trial so far. `request` has what the user stated."""

    def __init__(
        self, referee: Referee, draft_for: Drafter, request: Config, data: DatasetStats, best: Trial
    ) -> None:
        self._referee, self._draft_for, self._request = referee, draft_for, request
        self._data, self._best, self._before = data, best, best.evidence
        self._why_patches = self._why_size = ""
        self._most_patch_pixels = math.prod(best.model.image_size) * isinstance(best, PatchTrial)

    def winner(self, first: Trial) -> Trial:
        """Return the best trial, whose evidence says why. `first` has the run's default network."""
        may_use_patches, is_inspection = self._may_use_patches(first), self._request.data.good
        is_pair_with_errors = len(self._data.class_names) == 2 and self._has_errors()
        is_pooled = isinstance(self._best, PooledTrial)
        if may_use_patches and is_pooled and (is_inspection or is_pair_with_errors):
            size = None if is_inspection else first.model.image_size
            self._challenge(self._draft_for(first.model.network.name, size, "patches"), first)
        unaffordable = self._enlarge(first, may_use_patches)

        best, before = self._best, self._before
        evidence = dataclasses.replace(best.evidence, unaffordable=unaffordable)
        if best.evidence is not before:
            keeps_network = best.model.network.name == before.network
            evidence = dataclasses.replace(
                evidence,
                network=before.network if keeps_network else "",
                why_network=before.why_network if keeps_network else "",
                why_patches=self._why_patches if isinstance(best, PatchTrial) else "",
                why_size=self._why_size,
                search_gflop=self._referee.gflop_spent,
            )
        best.evidence = evidence
        return best

    def _enlarge(self, first: Trial, may_use_patches: bool) -> tuple[Size, float] | None:
        """Try larger inputs. Return any that the time did not allow, with the seconds it needs."""
        referee, pooled = (
            self._referee,
            self._best if isinstance(self._best, PooledTrial) else first,
        )
        for pixels in self._larger_inputs():
            if not self._has_errors():
                break
            drafts = []
            if may_use_patches and pixels >= _LEAST_STEP * self._most_patch_pixels:
                drafts += self._drafts_at(first, pixels, "patches")
            if isinstance(pooled, PooledTrial) and pixels <= _MOST_POOLED_PIXELS:
                drafts += self._drafts_at(pooled, pixels, "linear")
            affordable = [draft for draft in drafts if referee.has_time_for(self._work(draft))]
            if drafts and not affordable:
                return drafts[0].model.image_size, referee.seconds_with(self._work(drafts[0]))
            has_gained = any(self._challenge(draft, first) for draft in affordable)
            if affordable and not has_gained and self._best.evidence.unsolved < NEAR_GUESSING:
                break
        return None

    def _may_use_patches(self, first: Trial) -> bool:
        if isinstance(first, PatchTrial):
            return True
        request = self._request.model_copy(deep=True)
        model, request.model.pretrained = request.model, True  # Or nothing would be measured.
        is_stated = "head" in model.model_fields_set or model.pooled_blocks
        return not (
            is_stated
            or request.train.ridge_penalty
            or len(self._data.class_names) > _MOST_PATCH_CLASSES
            or rules_out_patches(request, first.model.network, self._data)
        )

    def _has_errors(self) -> bool:
        """Whether enough is left to mend. A single image may well have the wrong label."""
        best = self._best
        unsolved = best.evidence.unsolved * self._referee.share_left(best)
        return unsolved > _WORTH_MENDING and best.evidence.error * len(best.sample) > 1.5

    def _larger_inputs(self) -> Iterator[float]:
        """Yield growing numbers of pixels, up to the photos' own."""
        pixels: float = math.prod(self._best.model.image_size)
        most = min(math.prod(self._data.size), MOST_PIXELS)
        harmless = 1 if self._request.data.good else self._referee.preset.harmless_shrinking
        if self._request.model.image_size or math.prod(self._data.size) <= pixels * harmless**2:
            return
        while most >= _LEAST_STEP * pixels:
            pixels = most if most < _LEAST_STEP * _STEP * pixels else _STEP * pixels
            yield pixels

    def _drafts_at(self, trial: Trial, pixels: float, head: str) -> list[Recipe]:
        """Draft a trial's network with so many pixels, unless it takes only its own size."""
        network = trial.model.network
        size = size_like_photos(self._data.size, pixels, network)
        return [self._draft_for(network.name, size, head)] if network.takes_any_size else []

    def _work(self, draft: Recipe) -> float:
        return cost_of(draft.model) * self._referee.image_count

    def _challenge(self, draft: Recipe, first: Trial) -> bool:
        """Measure a recipe, and keep it if it beats the best. Return whether it did."""
        referee, best, size = self._referee, self._best, draft.model.image_size
        sample, on_patches = best.sample, draft.model.settings.head == "patches"
        is_large = referee.probe_size < len(sample)
        images = by_class_in_turn(sample, referee.probe_size) if is_large else sample
        trial: Trial
        if on_patches:
            trial = PatchTrial.load(draft, referee.index, images, first)
            self._most_patch_pixels = math.prod(size)
        else:
            trial = PooledTrial.load(draft, size, referee.index, images)
        referee.gflop_spent += trial.gflops * len(images)
        fits = referee.compared([best, trial], images)
        if is_large:
            if not self._wins(trial, fits, len(images) / len(sample)):
                return False
            referee.gflop_spent += trial.gflops * (len(sample) - len(images))
            fits = referee.compared([best, trial], sample)
        if not self._wins(trial, fits):
            return False
        self._best = trial.on(sample)
        reason = (
            f"its held-out loss on {len(sample):,} images is {fits[trial].loss:.3f}, against "
            f"{fits[best].loss:.3f} for {best.title}"
        )
        if on_patches and not isinstance(best, PatchTrial):
            self._why_patches = reason
            is_larger = math.prod(size) > _LEAST_STEP * math.prod(best.model.image_size)
            reason = "fewer pixels left errors" if is_larger else "the size that it was tried at"
        self._why_size = reason
        return True

    def _wins(self, trial: Trial, fits: Mapping[Trial, HeldOutFit], share_seen: float = 1) -> bool:
        """Whether a challenger leads by enough, or on a share of the sample is on course to."""
        best, needed = self._best, self._referee.preset.contest.standard_errors
        # Only the head on patches also flags the kinds of defect that it has never seen, so among
        # good parts it is the other head that must be clearly better.
        is_favoured = isinstance(trial, PatchTrial) and not isinstance(best, PatchTrial)
        if self._request.data.good and is_favoured:
            wins = share_seen < 1 or not beats(fits[best], fits[trial], needed)
        else:
            # On fewer images, the same lead is fewer standard errors.
            wins = beats(fits[trial], fits[best], needed * math.sqrt(share_seen))
        return current_group().from_chief(wins)
