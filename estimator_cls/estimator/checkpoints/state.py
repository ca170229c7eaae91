"""Everything besides variables that a restarted run needs. It is a checkpoint's `state.json`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from estimator_cls.support.records import Fields, RecordFormat

__all__ = ["PendingEvaluation", "TrainingState"]

# The file's keys, where they differ from the fields' names.
_KEYS = {"callbacks": "memories", "pending": "unsettled", "requested_step": "awaited"}


class PendingEvaluation(TypedDict):
    """The loop's state at a step whose evaluation is due but has not reached the hooks."""

    # Why the stage ends at this step, if it ends before its planned length.
    reason: str | None
    # Whether a hook has stopped the whole run.
    stop: bool


@dataclass
class TrainingState:
    """Where a run stands."""

    step: int = 0
    stage: str = ""
    stage_start: int = 0
    # Batches taken since the input last began, for an input_fn that cannot seek.
    input_position: int = 0
    planned_steps: int | None = None
    # None while training goes on; then "max_steps", "end_of_input" or "stopped_early".
    stop_reason: str | None = None
    # Set from an evaluation until its exporters have returned, so that a restart calls them again.
    exports_due: bool = False
    last_evaluation: dict[str, float] = field(default_factory=dict)
    # What each hook's and exporter's `get_state` gave.
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    saved_at: float = 0.0
    pending: PendingEvaluation | None = None
    # The step that the evaluator task has been asked about, until its answer is taken in.
    requested_step: int | None = None

    @property
    def evaluated_step(self) -> int | None:
        """The step of `last_evaluation`, if there has been one."""
        return int(self.last_evaluation["global_step"]) if self.last_evaluation else None

    def goes_on_with(self, planned_steps: int | None) -> bool:
        """Whether a new number of planned steps gives a stopped run more to do."""
        changed = planned_steps != self.planned_steps
        return changed and (planned_steps is None or planned_steps > self.step)

    def write(self, path: Path) -> None:
        """Write the state atomically."""
        fields = {_KEYS.get(name, name): value for name, value in vars(self).items()}
        _FORMAT.write(path, fields)

    @staticmethod
    def read(path: Path) -> "TrainingState":
        """Read a state. Raise OSError or LookupError if the file is missing or damaged."""
        state = _FORMAT.loads(path.read_bytes(), path)
        if state is None:
            raise LookupError(f"{path.name} is damaged")
        return state


def _parsed(fields: Fields) -> TrainingState:
    names = {key: name for name, key in _KEYS.items()}
    del fields["format_version"]
    return TrainingState(**{names.get(key, key): value for key, value in fields.items()})


_FORMAT = RecordFormat(_parsed, version=2)
