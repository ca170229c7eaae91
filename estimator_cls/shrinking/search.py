"""Decides which candidate to build next: the cheap ones first, and a student only if it must."""

import logging
import math
import time
from collections.abc import Iterable, Sequence

from estimator_cls.backbones.catalogue import NETWORKS, Network
from estimator_cls.errors import RunError
from estimator_cls.formats.record import FAST_INT8, WEIGHTS_ONLY
from estimator_cls.formats.registry import format_named
from estimator_cls.runs.frontier import Frontier
from estimator_cls.shrinking.candidates import CandidateBuilder, MeasuredModel
from estimator_cls.shrinking.designs import FROZEN_WEIGHTS, STUDENT_WEIGHTS, Design, Designs

__all__ = ["Search"]

_log = logging.getLogger(__name__)
_BYTES_PER_WEIGHT = {None: 4, "float16": 2, WEIGHTS_ONLY: 1, "int8": 1, FAST_INT8: 1}
# 8-bit activations cost a frozen MobileNet several points, even with ranges found as it runs.
_PRECISE_FIRST = ("float16", WEIGHTS_ONLY)
# A model within so many points of the full one is not worth training a student to beat.
_CLOSE_POINTS = 3.0
# At most so much of a SavedModel is its graph, which is no part of a converted file.
_GRAPH_MB = 4
# No runtime makes a float32 SavedModel this many times faster.
_MOST_SPEED_UP = 4
# Timing a student takes only seconds, so one that is estimated this much too slow is still timed.
_STUDENT_LATENCY_MARGIN = 1.1
# A tie spans one validation image, and not two.
_TIED_IMAGES = 1.5
# With less time than this to train in, a student learns nothing.
_LEAST_TRAINING_SECONDS = 10


class Search:
    """Fills a `frontier`, which has the full model, with candidates until the `deadline`."""

    def __init__(
        self,
        frontier: Frontier,
        designs: Designs,
        builder: CandidateBuilder,
        deadline: float | None,
    ) -> None:
        self._frontier, self._budget = frontier, frontier.budget
        self._designs, self._builder, self._deadline = designs, builder, deadline
        self._quantizations = format_named(frontier.file_format).quantizations
        self._measured: list[MeasuredModel] = []
        # Whether the deadline has kept a candidate from being built.
        self.cut_short = False

    def run(self, student: Network | None = None) -> MeasuredModel | None:
        """Search, and return the most accurate candidate that keeps every limit, if any does."""
        self._quantise()
        if not self._is_close():
            self._refit()
        if not (student or self._is_close()):
            self._try_frozen()
        if not self._is_close():
            self._distil([student] if student else [NETWORKS[name] for name in STUDENT_WEIGHTS])
        return self._best()

    def _quantise(self) -> None:
        """Try the run's own model, in the most precise form that may fit."""
        original, full, budget = self._designs.original, self._frontier.full, self._budget
        wanted = ["float16", "int8"]
        if original.blocks and budget.max_latency_ms:
            wanted.append(FAST_INT8)
        precisions = [None, *(name for name in wanted if name in self._quantizations)]
        shortest = self._designs.refits(self._designs.depths()[-1])[0]
        for precision in precisions:
            size = max(full.size_mb - _GRAPH_MB, 0) * _BYTES_PER_WEIGHT[precision] / 4
            if precision == precisions[-1]:
                # The refits are estimated from this one, so it is built if any of them may fit.
                shortest_size = size * shortest.relative_size / original.relative_size
                may_fit = budget.share(shortest_size, 0) <= 1
            else:
                latencies = [model.candidate.latency_ms for model in self._measured]
                may_fit = (
                    budget.share(size, max([full.latency_ms / _MOST_SPEED_UP, *latencies])) <= 1
                )
            if may_fit and self._build(original, precision) and self._is_close():
                return
        if not self._measured:
            _log.info("No useful part of %s fits in %g MB.", original.network, budget.max_size_mb)

    def _refit(self) -> None:
        """Try the run's network on a smaller input, and cut shorter for as long as that pays."""
        if not self._measured:
            return
        precision = min(self._measured, key=self._share_of_budget).precision
        possible = [
            blocks
            for blocks in self._designs.depths()
            if self._first_that_may_fit(self._designs.refits(blocks), precision)
        ]
        if not possible:
            return
        wanted = dict.fromkeys(round(share * possible[0]) for share in (1, 2 / 3, 1 / 2))
        for blocks in (blocks for blocks in wanted if blocks in possible):
            best_before, refits = self._best(), self._designs.refits(blocks)
            design = self._build_largest(refits, precision)
            if self.cut_short:
                return
            has_full_input = design == refits[0]
            gained_nothing = best_before is not None and best_before is self._best()
            # If the run chose to read only its last block, the inner ones were no use to it. A
            # shorter network is then worth trying only while nothing fits.
            shorter_may_help = self._designs.reads_inner_blocks or not self._fitting()
            if has_full_input or gained_nothing or not shorter_may_help:
                return

    def _build_largest(self, designs: Sequence[Design], precision: str | None) -> Design | None:
        """Build one network at the largest of its sizes that fits, and return that design."""
        tried = [model.design for model in self._measured]
        # Each measurement corrects the estimate, which may then allow another size.
        while (design := self._first_that_may_fit(designs, precision)) and design not in tried:
            tried.append(design)
            try:
                if not self._build(design, precision):
                    break
            except RunError as error:  # The other candidates may still do.
                _log.warning("%s is left out. %s", design.title, error)
        return design

    def _try_frozen(self) -> None:
        """Solve a head on a small pretrained network, in the most precise form that may fit."""
        precisions = [None, *(name for name in _PRECISE_FIRST if name in self._quantizations)]
        for name, millions in FROZEN_WEIGHTS.items():
            sizes = {each: millions * _BYTES_PER_WEIGHT[each] for each in precisions}
            fitting = [each for each, size in sizes.items() if self._budget.share(size, 0) <= 1]
            if fitting and name != self._designs.original.network:
                self._build_largest(self._designs.frozen(NETWORKS[name]), fitting[0])

    def _distil(self, networks: Sequence[Network]) -> None:
        """Train the first student that fits, at the largest size that does."""
        precision = "int8" if "int8" in self._quantizations else None
        for network in networks:
            size = STUDENT_WEIGHTS.get(network.name, 0) * _BYTES_PER_WEIGHT[precision]
            if self._budget.share(size, 0) > 1 and network is not networks[-1]:
                continue
            designs = self._designs.students(network)
            while design := self._first_that_may_fit(designs, precision):
                designs = designs[designs.index(design) + 1 :]
                if not self._has_time(design, precision):
                    return
                if not self._builder.is_built(design, precision):
                    _log.info("Timing %s before it is trained.", design.title)
                    untrained = self._add(self._builder.time_untrained(design, precision))
                    if not self._budget.fits(untrained.candidate):
                        continue
                trained = self._build(design, precision)
                if not trained or self._budget.fits(trained.candidate):
                    return

    def _first_that_may_fit(
        self, designs: Iterable[Design], precision: str | None
    ) -> Design | None:
        """Find the first design whose estimated size and latency fit, or that has no estimate."""
        for design in designs:
            similar = self._most_similar(design, precision)
            if similar is None:
                return design
            size = similar.candidate.size_mb * design.relative_size / similar.design.relative_size
            slowdown = design.relative_latency / similar.design.relative_latency
            margin = _STUDENT_LATENCY_MARGIN if design.student else 1
            if self._budget.share(size, similar.candidate.latency_ms * slowdown / margin) <= 1:
                return design
        return None

    def _most_similar(self, design: Design, precision: str | None) -> MeasuredModel | None:
        """Find the measured model of the same network and precision to estimate a design from."""

        def distance(model: MeasuredModel) -> tuple[bool, float]:
            # Depth first: a shorter network gains more, as its weights fit the CPU's cache.
            slowdown = model.design.relative_latency / design.relative_latency
            return model.design.blocks != design.blocks, abs(math.log(slowdown))

        comparable = (
            model
            for model in reversed(self._measured)
            if (model.design.network, model.design.student) == (design.network, design.student)
            and model.precision == precision
        )
        return min(comparable, key=distance, default=None)

    def _build(self, design: Design, precision: str | None) -> MeasuredModel | None:
        """Build and record a candidate, or return None if there is no time for it."""
        # However short the time, the run's own model is tried.
        if (self._measured or design.settings) and not self._has_time(design, precision):
            return None
        doing = "Distilling" if design.student else "Refitting" if design.settings else "Trying"
        _log.info("%s %s, %s.", doing, design.title, precision or "float32")
        return self._add(self._builder.build(design, precision, self._seconds_left()))

    def _add(self, model: MeasuredModel) -> MeasuredModel:
        figures = model.candidate
        score = "untrained" if figures.score is None else f"{figures.score:.1%}"
        verdict = self._frontier.verdict(figures)
        _log.info(
            "  %.2f MB, %.1f ms, %s: %s.", figures.size_mb, figures.latency_ms, score, verdict
        )
        self._measured.append(model)
        # An untrained student that fits is about to be listed as a trained one.
        if model.path or not self._budget.fits(figures):
            self._frontier.candidates = [*self._frontier.candidates, figures]
        return model

    def _fitting(self) -> list[MeasuredModel]:
        built = (model for model in self._measured if model.path)
        return [model for model in built if self._frontier.verdict(model.candidate) == "fits"]

    def _best(self) -> MeasuredModel | None:
        """Pick the highest score that fits. Between those an image apart, the lower loss wins."""
        fitting = self._fitting()
        top = max((model.candidate.score or 0 for model in fitting), default=0)
        lowest_tied = top - _TIED_IMAGES / self._frontier.images
        tied = (model for model in fitting if (model.candidate.score or 0) >= lowest_tied)
        return min(tied, key=lambda model: model.candidate.loss or 0, default=None)

    def _is_close(self) -> bool:
        """Whether a candidate that fits is nearly as accurate as the full model."""
        lost = (self._frontier.points_lost(model.candidate) for model in self._fitting())
        return min(lost, default=math.inf) <= _CLOSE_POINTS

    def _share_of_budget(self, model: MeasuredModel) -> float:
        return self._budget.share(model.candidate.size_mb, model.candidate.latency_ms)

    def _seconds_left(self) -> float | None:
        """Return the time until the deadline, less what the last candidate took to build."""
        if self._deadline is None:
            return None
        last = self._measured[-1].candidate.seconds if self._measured else 0
        return self._deadline - time.monotonic() - last

    def _has_time(self, design: Design, precision: str | None) -> bool:
        left = self._seconds_left()
        needed = _LEAST_TRAINING_SECONDS if design.student else 0
        if left is None or left > needed or self._builder.is_built(design, precision):
            return True
        self.cut_short = True
        return False
