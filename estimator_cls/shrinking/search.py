"""Decides which candidate to make next: the cheap ones first, and a student only if it must."""

import logging
import math
import time
from collections.abc import Iterable, Sequence

from estimator_cls.backbones.catalogue import NETWORKS, Network
from estimator_cls.errors import RunError
from estimator_cls.formats.frozen_graph import FAST_INT8
from estimator_cls.runs.frontier import Frontier
from estimator_cls.shrinking.designs import STUDENT_WEIGHTS, Design, Designs
from estimator_cls.shrinking.workshop import Made, Workshop
from estimator_cls.training.export_model import SAVED_MODEL

__all__ = ["Search"]

_log = logging.getLogger(__name__)
_BYTES_PER_WEIGHT = {None: 4, "float16": 2, "int8": 1, FAST_INT8: 1}
# A model within so many points of the full one is not worth training a student to beat.
_CLOSE_POINTS = 3.0
# At most so much of a SavedModel is its graph, which is no part of a converted file.
_GRAPH_MB = 4
# No runtime makes a float32 SavedModel this many times faster.
_MOST_SPEED_UP = 4
# Timing a student takes seconds, so one that is estimated this much too slow is still timed.
_DOUBT = 1.1
# Other work on a shared machine has slowed one file down by this much, for minutes on end.
_MOST_SLOWDOWN = 1.7
# A tie spans one validation image, and not two.
_TIED_IMAGES = 1.5
# With less time than this to train in, a student learns nothing.
_LEAST_TRAINING_SECONDS = 10


class Search:
    """Fills a `frontier`, which has the full model, with candidates until the `deadline`."""

    def __init__(
        self, frontier: Frontier, designs: Designs, workshop: Workshop, deadline: float | None
    ) -> None:
        self._frontier, self._budget = frontier, frontier.budget
        self._designs, self._workshop, self._deadline = designs, workshop, deadline
        self._made: list[Made] = []
        self._converts = frontier.file_format != SAVED_MODEL
        # Whether the deadline has kept a candidate from being made.
        self.cut_short = False

    def run(self, student: Network | None = None) -> Made | None:
        """Search, and return the most accurate candidate that keeps every limit, if any does."""
        self._quantise()
        if not self._is_close():
            self._refit()
            self._time_again()
        if not self._is_close():
            self._distil([student] if student else [NETWORKS[name] for name in STUDENT_WEIGHTS])
            self._time_again()
        return self._best(self._fitting())

    def _fitting(self) -> list[Made]:
        usable = (made for made in self._made if made.path)
        return [made for made in usable if self._frontier.verdict(made.candidate) == "fits"]

    def _best(self, among: Sequence[Made]) -> Made | None:
        """Pick the highest score. Between those that are an image apart, the lower loss wins."""
        top = max((made.candidate.score or 0 for made in among), default=0)
        tie = top - _TIED_IMAGES / self._frontier.images
        tied = (made for made in among if (made.candidate.score or 0) >= tie)
        return min(tied, key=lambda made: made.candidate.loss or 0, default=None)

    def _is_close(self) -> bool:
        lost = (self._frontier.points_lost(made.candidate) for made in self._fitting())
        return min(lost, default=math.inf) <= _CLOSE_POINTS

    def _seconds_left(self) -> float | None:
        """The time until the deadline, less what making a candidate has last taken."""
        if self._deadline is None:
            return None
        usual = self._made[-1].candidate.seconds if self._made else 0
        return self._deadline - time.monotonic() - usual

    def _has_time(self, design: Design, precision: str | None) -> bool:
        left = self._seconds_left()
        needed = _LEAST_TRAINING_SECONDS if design.student else 0
        if left is None or left > needed or self._workshop.has_made(design, precision):
            return True
        self.cut_short = True
        return False

    def _make(self, design: Design, precision: str | None) -> Made | None:
        # However short the time, the run's own model is tried.
        if (self._made or design.settings) and not self._has_time(design, precision):
            return None
        doing = "Distilling" if design.student else "Refitting" if design.settings else "Trying"
        _log.info("%s %s, %s.", doing, design.title, precision or "float32")
        return self._note(self._workshop.make(design, precision, self._seconds_left()))

    def _note(self, made: Made) -> Made:
        own = made.candidate
        score = "untrained" if own.score is None else f"{own.score:.1%}"
        verdict = self._frontier.verdict(own)
        _log.info("  %.2f MB, %.1f ms, %s: %s.", own.size_mb, own.latency_ms, score, verdict)
        self._made.append(made)
        self._frontier.candidates = [
            one.candidate for one in self._made if one.path or not self._budget.fits(one.candidate)
        ]
        return made

    def _time_again(self) -> None:
        """Give another timing to each file that would win, had the machine only been busy."""
        budget = self._budget
        for made in sorted(self._made, key=lambda made: -(made.candidate.score or 0)):
            own = made.candidate
            near = budget.share(own.size_mb, own.latency_ms / _MOST_SLOWDOWN) <= 1
            wins = self._best([*self._fitting(), made]) is made
            if made.path and near and wins and not budget.fits(own):
                _log.info("Timing %s again.", made.design.title)
                again = self._workshop.make(made.design, made.precision)
                self._made.remove(made)
                self._note(min(made, again, key=lambda one: one.candidate.latency_ms))

    def _quantise(self) -> None:
        """Try the run's own model, in the most precise form that may fit."""
        own, full, budget = self._designs.own, self._frontier.full, self._budget
        smallest = self._designs.refits(self._designs.depths()[-1])[0].weights / own.weights
        precisions: list[str | None] = [None, "float16", "int8"] if self._converts else [None]
        if self._frontier.file_format == "onnx" and own.blocks and budget.max_latency_ms:
            precisions.append(FAST_INT8)
        for precision in precisions:
            size = max(full.size_mb - _GRAPH_MB, 0) * _BYTES_PER_WEIGHT[precision] / 4
            if precision == precisions[-1]:  # It is also what the refits are estimated from.
                hopeless = budget.share(size * smallest, 0) > 1
            else:
                slow = (budget.share(0, made.candidate.latency_ms) > 1 for made in self._made)
                hopeless = budget.share(size, full.latency_ms / _MOST_SPEED_UP) > 1 or any(slow)
            if not hopeless and self._make(own, precision) and self._is_close():
                return
        if not self._made:
            _log.info("No useful part of %s fits in %g MB.", own.network, budget.max_size_mb)

    def _may_fit(self, designs: Iterable[Design], precision: str | None) -> Design | None:
        """Find the first design that fits, going by the likest one that has been measured."""
        for design in designs:
            like = min(
                (
                    made
                    for made in reversed(self._made)
                    if (made.design.network, made.design.student, made.precision)
                    == (design.network, design.student, precision)
                ),
                # Depth first: a shorter network gains more, as its weights fit the CPU's cache.
                key=lambda made: (
                    made.design.blocks != design.blocks,
                    abs(math.log(made.design.cost / design.cost)),
                ),
                default=None,
            )
            if like is None:
                return design
            size = like.candidate.size_mb * design.weights / like.design.weights
            latency = like.candidate.latency_ms * design.cost / like.design.cost
            if self._budget.share(size, latency / (_DOUBT if design.student else 1)) <= 1:
                return design
        return None

    def _refit(self) -> None:
        """Try the run's network on a smaller input, and cut shorter for as long as that pays."""
        if not self._made:
            return
        designs, share = self._designs, self._budget.share
        nearest = min(self._made, key=lambda m: share(m.candidate.size_mb, m.candidate.latency_ms))
        precision = nearest.precision
        possible = [n for n in designs.depths() if self._may_fit(designs.refits(n), precision)]
        wanted = [round(part * blocks) for blocks in possible[:1] for part in (1, 2 / 3, 1 / 2)]
        for blocks in (blocks for blocks in dict.fromkeys(wanted) if blocks in possible):
            before, refits = self._best(self._fitting()), designs.refits(blocks)
            tried = [made.design for made in self._made]
            # Each measurement corrects the estimate, which may then allow another size.
            while (design := self._may_fit(refits, precision)) and design not in tried:
                tried.append(design)
                try:
                    if not self._make(design, precision):
                        return
                except RunError as error:  # The other candidates may still do.
                    _log.warning("%s is left out. %s", design.title, error)
            if design == refits[0] or (before and before is self._best(self._fitting())):
                return
            if not self._inner_blocks_serve():
                return

    def _inner_blocks_serve(self) -> bool:
        """Whether a shorter network may do. A run that reads its last block alone has found not."""
        return self._designs.reads_inner_blocks or not self._fitting()

    def _distil(self, networks: Sequence[Network]) -> None:
        """Train the first student that fits, at the largest size that does."""
        precision = "int8" if self._converts else None
        for network in networks:
            size = STUDENT_WEIGHTS.get(network.name, 0) * _BYTES_PER_WEIGHT[precision]
            if self._budget.share(size, 0) > 1 and network is not networks[-1]:
                continue
            designs = self._designs.students(network)
            while design := self._may_fit(designs, precision):
                designs = designs[designs.index(design) + 1 :]
                if not self._has_time(design, precision):
                    return
                if not self._workshop.has_made(design, precision):
                    _log.info("Timing %s before it is trained.", design.title)
                    timed = self._note(self._workshop.time_untrained(design, precision))
                    if not self._budget.fits(timed.candidate):
                        continue
                made = self._make(design, precision)
                if not made or self._budget.fits(made.candidate):
                    return
