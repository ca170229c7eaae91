"""What a `shrink` search has measured, as its run folder keeps it."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

from estimator_cls.support.records import RecordFormat

__all__ = ["Budget", "Candidate", "Frontier"]


class _Record(BaseModel):
    def write(self, path: Path) -> None:
        """Store it as JSON."""
        RecordFormat(self.model_validate).write(path, self.model_dump())

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Read it back. A missing or damaged one is None, since a search can make it again."""
        return RecordFormat(cls.model_validate).read(path)


class Candidate(_Record):
    """One model that was measured as the real file, in its real runtime."""

    name: str
    size_mb: float
    # The median for one image that has the model's size already.
    latency_ms: float
    # On the validation images: accuracy or mAP, its 95% interval, and the calibrated
    # cross-entropy. None for a student that was only timed.
    score: float | None = None
    interval: tuple[float, float] | None = None
    loss: float | None = None
    # How long it took to make, and the checksum of its file.
    seconds: float = 0.0
    checksum: str = ""


class Budget(BaseModel):
    """The limits that a model must keep. None is no limit."""

    max_size_mb: float | None = None
    max_latency_ms: float | None = None
    # In points, below the full model's validation score.
    max_accuracy_drop: float | None = None

    def share(self, size_mb: float, latency_ms: float) -> float:
        """The largest share of a limit that a model uses. It fits if that is at most 1."""
        limits = ((size_mb, self.max_size_mb), (latency_ms, self.max_latency_ms))
        return max((value / limit for value, limit in limits if limit), default=0.0)

    def fits(self, candidate: Candidate) -> bool:
        """Whether a model keeps the limits on size and latency."""
        return self.share(candidate.size_mb, candidate.latency_ms) <= 1

    def __str__(self) -> str:
        limits = ((self.max_size_mb, "MB"), (self.max_latency_ms, "ms"))
        return " and ".join(f"{limit:g} {unit}" for limit, unit in limits if limit)


class Frontier(_Record):
    """One search: the run's own model, the candidates, and the choice."""

    # Of the run's model.
    step: int
    file_format: str
    budget: Budget
    # What `score` is, "accuracy" or "map", and on how many validation images.
    metric: str
    images: int
    full: Candidate
    candidates: list[Candidate] = []
    chosen: Candidate | None = None

    @property
    def metric_title(self) -> str:
        """The heading of the scores."""
        return "mAP" if self.metric == "map" else "Accuracy"

    def points_lost(self, candidate: Candidate) -> float:
        """How far a candidate's validation score is below the full model's."""
        return 100 * ((self.full.score or 0) - (candidate.score or 0))

    def verdict(self, candidate: Candidate) -> str:
        """Say in a word or two what became of a candidate."""
        budget = self.budget
        if candidate == self.chosen:
            return "chosen"
        if budget.share(candidate.size_mb, 0) > 1:
            return "too large"
        if not budget.fits(candidate):
            return "too slow"
        limit = budget.max_accuracy_drop
        loses = limit is not None and self.points_lost(candidate) > limit + 1e-9
        return "loses too much" if loses and candidate.score is not None else "fits"

    def rows(self) -> list[list[str]]:
        """Make the table, with its headings first."""
        rows = [["Model", "Size, MB", "Latency, ms", self.metric_title, "95% interval", "Result"]]
        for candidate in (self.full, *self.candidates):
            low, high = candidate.interval or (0, 0)
            scored = [f"{candidate.score or 0:.1%}", f"{100 * low:.1f} to {high:.1%}"]
            figures = [f"{candidate.size_mb:.2f}", f"{candidate.latency_ms:.1f}"]
            figures += scored if candidate.interval else ["-", "not trained"]
            rows.append(
                [
                    candidate.name,
                    *figures,
                    "" if candidate is self.full else self.verdict(candidate),
                ]
            )
        return rows
