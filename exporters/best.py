"""The exporter whose newest version is always the run's best model."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from estimator_cls.estimator.callbacks import Metrics
from estimator_cls.estimator.checkpoints.directory import Checkpoints
from estimator_cls.estimator.estimator import Estimator
from estimator_cls.estimator.monitor import Mode, Monitor
from estimator_cls.estimator.receiver import ReceiverFn
from estimator_cls.exporters.saved_model import SavedModelExporter

__all__ = ["BestExporter"]


class BestExporter(SavedModelExporter):
    """Exports when `metric` improves, the first evaluation included. A lower loss breaks ties.

    With `every_steps`, a new best waits until training is that far past the last export, or
    ends; the first waits only until `first_step`, if that is given. Its checkpoint and the exported
    one are kept. Values of `metric` within `margin` of the best value so far count as a tie.
    Other arguments are `SavedModelExporter`'s.
    """

    def __init__(
        self,
        name: str = "best",
        serving_input_receiver_fn: ReceiverFn | None = None,
        assets_extra: Mapping[str, str | Path] | None = None,
        *,
        metric: str = "loss",
        mode: Mode | None = None,
        every_steps: int = 0,
        first_step: int | None = None,
        margin: float = 0.0,
        **options: Any,
    ) -> None:
        if serving_input_receiver_fn is None:
            raise TypeError("BestExporter needs a serving_input_receiver_fn.")
        super().__init__(name, serving_input_receiver_fn, assets_extra, **options)
        self._monitors = [Monitor(metric, mode), Monitor("loss")]
        self._every_steps, self._first_step, self._margin = every_steps, first_step, margin
        self.set_state({})

    def get_state(self) -> dict[str, Any]:
        """Return the best evaluation and score, and when and of which step the last export was."""
        exported = {"exported_at": self._exported_at, "exported": self._exported}
        return {"best": self._best, "top_score": self._top_score, **exported}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what `get_state` gave."""
        self._best: dict[str, float] | None = state.get("best")
        # Ties are measured from here. Measured from `_best`, each could lose another `margin`.
        self._top_score: float | None = state.get("top_score")
        self._exported_at: int = state.get("exported_at", 0)
        self._exported: int | None = state.get("exported")

    @property
    def best_step(self) -> int | None:
        """The step of the best evaluation so far, which may be yet to be exported."""
        return int(self._best["global_step"]) if self._best else None

    @property
    def _kept_steps(self) -> list[int | None]:
        # Commands take a run's best model to be its best export, which may be an earlier best.
        return [self.best_step, self._exported]

    def _beats(self, metrics: Metrics, other: Metrics | None) -> bool:
        scores = [monitor.score(metrics) for monitor in self._monitors]
        if not other or any(monitor.metric not in other for monitor in self._monitors):
            return True
        others = [monitor.score(other) for monitor in self._monitors]
        top = max(scores[0], others[0], -math.inf if self._top_score is None else self._top_score)
        tied = top - min(scores[0], others[0]) <= self._margin
        return scores[1] > others[1] if tied else scores > others

    def after_evaluation(self, eval_result: Metrics) -> None:
        """Remember the evaluation if it is the best so far."""
        if self._beats(eval_result, self._best):
            self._best = dict(eval_result)
        score = self._monitors[0].score(eval_result)
        if math.isfinite(score) and (self._top_score is None or score > self._top_score):
            self._top_score = score

    def export(
        self,
        estimator: Estimator,
        export_path: Path,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> Path | None:
        """Publish the best checkpoint, if it is due and beats the newest version."""
        step = int(eval_result["global_step"])
        first = self._exported is None and step >= (self._first_step or math.inf)
        due = is_the_final_export or first or step >= self._exported_at + self._every_steps
        if self._best is None or not due:
            return None
        # The disk can be ahead of this memory, after a fall back to an older checkpoint.
        published = self._published(export_path)
        if published and not self._beats(self._best, published.metrics):
            return None
        best = Checkpoints(Path(estimator.model_dir)).prefix(int(self._best["global_step"]))
        version = self._publish(estimator, export_path, best, self._best)
        self._exported_at, self._exported = step, self.best_step
        return version
