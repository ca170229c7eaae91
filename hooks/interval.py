"""Training results averaged over the steps between two reports."""

import time
from collections import defaultdict

from estimator_cls.estimator.callbacks import SessionRunValues

__all__ = ["Interval"]


class Interval:
    """Averages results over some steps. Evaluations and exports do not count towards the rate."""

    def __init__(self) -> None:
        self.steps = 0
        self.seconds = 0.0
        self._examples = 0
        self._totals: dict[str, float] = defaultdict(float)
        self._since: float | None = None

    def start_step(self) -> None:
        """Start the clock, unless it is running."""
        self._since = self._since or time.monotonic()

    def end_step(self, run_values: SessionRunValues) -> None:
        """Add a step's results and its time."""
        now = time.monotonic()
        self.seconds += now - (self._since or now)
        self._since = now  # Waiting for the next batch is part of the next step.
        self.steps += 1
        self._examples += run_values.examples
        for name, value in run_values.results.items():
            self._totals[name] += value

    def pause(self) -> None:
        """Stop the clock until the next step."""
        self._since = None

    def take(self) -> dict[str, float]:
        """The means since the last call, with `examples_per_second`."""
        means = {name: total / self.steps for name, total in self._totals.items()}
        means["examples_per_second"] = self._examples / max(self.seconds, 1e-9)
        self.steps, self.seconds, self._examples = 0, 0.0, 0
        self._totals.clear()
        return means
