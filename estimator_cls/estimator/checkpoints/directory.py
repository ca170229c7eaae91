"""The folder of checkpoints: `<step>/model.ckpt.*` with `<step>/state.json`."""

import contextlib
import time
from collections.abc import Callable, Collection
from pathlib import Path

from estimator_cls.errors import InputError
from estimator_cls.estimator.checkpoints.state import TrainingState
from estimator_cls.estimator.versions import list_versions
from estimator_cls.support import atomic

__all__ = ["Checkpoints", "prefix_of"]

_PREFIX = "model.ckpt"
_STATE = "state.json"


def prefix_of(checkpoint_path: str | Path) -> str:
    """The prefix that TensorFlow reads, from a checkpoint's folder or the prefix itself."""
    path = Path(checkpoint_path)
    prefix = path / _PREFIX if path.is_dir() else path
    if not Path(f"{prefix}.index").exists():
        raise InputError(f"There is no checkpoint at {path}. Give <model_dir>/checkpoints/<step>.")
    return str(prefix)


class Checkpoints:
    """The checkpoints under a model folder. Each appears whole, by a rename."""

    def __init__(self, model_dir: Path) -> None:
        self.folder = model_dir / "checkpoints"

    def steps(self) -> list[int]:
        """List the saved steps, oldest first."""
        return list_versions(self.folder)

    def prefix(self, step: int) -> str:
        """The path by which TensorFlow reads a step's variables."""
        return str(self.folder / str(step) / _PREFIX)

    def latest(self) -> str | None:
        """The prefix of the newest checkpoint, if there is one."""
        return next((self.prefix(step) for step in reversed(self.steps())), None)

    def read_state(self, step: int) -> TrainingState:
        """Read a step's state. Raise OSError or LookupError if it is missing or damaged."""
        return TrainingState.read(self.folder / str(step) / _STATE)

    def newest_state(self) -> TrainingState | None:
        """The state of the newest checkpoint, or None if there is none or it is damaged."""
        try:
            return self.read_state(self.steps()[-1])
        except (OSError, LookupError):
            return None

    def update_state(self, state: TrainingState) -> None:
        """Replace the state of a checkpoint that exists."""
        state.write(self.folder / str(state.step) / _STATE)

    def save(self, state: TrainingState, write_variables: Callable[[str], None]) -> None:
        """Save the state's step, with the variables that `write_variables` puts at a prefix."""
        if state.step in self.steps():  # The weights are those already saved.
            self.update_state(state)
            return
        state.saved_at = time.time()
        with atomic.replacing(self.folder / str(state.step)) as staging:
            staging.mkdir()
            write_variables(str(staging / _PREFIX))
            state.write(staging / _STATE)
        # For tf.train.latest_checkpoint.
        pointer = f'model_checkpoint_path: "{state.step}/{_PREFIX}"\n'
        atomic.write_text(self.folder / "checkpoint", pointer)

    def set_aside(self, step: int) -> None:
        """Take a damaged checkpoint out of use without destroying it."""
        (self.folder / str(step)).rename(self.folder / f"damaged-{step}-{time.time_ns()}")

    def collect(
        self, keep_max: int | None, every_hours: float | None, best: Collection[int]
    ) -> None:
        """Delete all but the newest `keep_max`, the `best`, and one for `every_hours`."""
        if not keep_max:
            return
        steps = self.steps()
        spaced = self._hours_apart(steps, every_hours) if every_hours else []
        kept = {*steps[-keep_max:], *best, *spaced}
        for step in steps:
            if step not in kept:
                atomic.discard(self.folder / str(step))

    def _hours_apart(self, steps: list[int], hours: float) -> list[int]:
        """Pick checkpoints that were saved at least `hours` apart, starting with the oldest."""
        spaced, due = [], 0.0
        for step in steps:
            with contextlib.suppress(OSError, LookupError):
                saved_at = self.read_state(step).saved_at
                if saved_at >= due:
                    spaced.append(step)
                    due = saved_at + hours * 3600
        return spaced
