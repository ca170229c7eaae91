"""Restores, saves and deletes a run's checkpoints, with the state of its hooks and exporters."""

import dataclasses
import logging
from collections.abc import Iterable
from pathlib import Path

from estimator_cls.errors import InputError, RunError
from estimator_cls.estimator.callbacks import Stateful, by_state_key
from estimator_cls.estimator.checkpoints.state import TrainingState
from estimator_cls.estimator.checkpoints.tensor_files import DAMAGE, read_tensors
from estimator_cls.estimator.runtime import Runtime

__all__ = ["CheckpointManager"]

_log = logging.getLogger(__name__)


class CheckpointManager:
    """Restores the newest checkpoint that can be read, on every trainer. Only the chief writes.

    `state` is that checkpoint's, or a new run's. The training loop changes it as it goes.
    """

    def __init__(self, runtime: Runtime, callbacks: Iterable[Stateful], stages: list[str]) -> None:
        self._runtime, self._checkpoints, self._group = runtime, runtime.checkpoints, runtime.group
        self._callbacks = by_state_key(callbacks)
        self.state = self._restore() or TrainingState(stage=stages[0])
        if self.state.stage not in stages:
            raise InputError(
                f"{runtime.model_dir} is in the stage {self.state.stage!r}, but this run's stages "
                f"are {stages}. Keep the names, or use another folder."
            )
        for key, callback in self._callbacks.items():
            callback.set_state(self.state.callbacks.get(key, {}))

    def save(self) -> None:
        """Save the variables and the state at this step, and delete what is no longer needed."""
        if not self._group.is_chief:
            return
        runtime, config, state = self._runtime, self._runtime.config, self._current_state()
        self._checkpoints.save(state, runtime.store.save)
        # An evaluator task adds what it fits to the checkpoint, which then differs from memory.
        remote = self._group.task.has_evaluator
        runtime.loaded = None if remote else self._checkpoints.prefix(state.step)
        needed = [step for callback in self._callbacks.values() for step in callback._kept_steps]
        self._checkpoints.collect(
            config.keep_checkpoint_max,
            config.keep_checkpoint_every_n_hours,
            [step for step in (*needed, state.requested_step) if step is not None],
        )

    def save_state(self) -> None:
        """Rewrite the state of this step's checkpoint, whose variables stay as they are."""
        if self._group.is_chief:
            self._checkpoints.update_state(self._current_state())

    def load_best(self) -> None:
        """Load the variables of the best checkpoint so far, and keep counting from this step."""
        steps = [c.best_step for c in self._callbacks.values() if c.best_step is not None]
        if best := self._group.from_chief(steps):
            self._runtime.load(self._checkpoints.prefix(best[0]))
            self._runtime.store.global_step.assign(self.state.step)
            self._runtime.loaded = None

    def _current_state(self) -> TrainingState:
        self.state.callbacks |= {
            key: callback.get_state() for key, callback in self._callbacks.items()
        }
        return self.state

    def _restore(self) -> TrainingState | None:
        group, checkpoints = self._group, self._checkpoints
        state = self._newest_sound() if group.is_chief else None
        fields = group.from_chief(dataclasses.asdict(state) if state else None)
        needed = Path(checkpoints.prefix(fields["step"])).parent if fields else checkpoints.folder
        found = group.gather(needed.exists())
        if False in found:
            raise InputError(
                f"The run folder is not shared: {group.task.describe(found.index(False))} does not "
                "see the chief's checkpoints. Give every task one --model_dir, on a disk that all "
                "share."
            )
        if not fields:
            return None
        self._runtime.load(checkpoints.prefix(fields["step"]))
        return TrainingState(**fields)

    def _newest_sound(self) -> TrainingState | None:
        checkpoints, steps = self._checkpoints, self._checkpoints.steps()
        for position, step in enumerate(reversed(steps)):
            try:
                state = checkpoints.read_state(step)
                if not Path(f"{checkpoints.prefix(step)}.index").exists():
                    raise LookupError("its index is missing")
                self._runtime.load(checkpoints.prefix(step))
            except DAMAGE:
                _log.warning("The checkpoint of step %d is damaged.", step)
                continue
            for damaged in steps[len(steps) - position :]:
                checkpoints.set_aside(damaged)
            if position:
                message = "Resuming from step %d instead. %s keeps the rest as damaged-*."
                _log.warning(message, step, checkpoints.folder)
            self._drop_damaged_request(state)
            return state
        if steps:
            raise RunError(
                f"No checkpoint in {checkpoints.folder} can be read. "
                "Restore one from a backup, or start again in another folder."
            )
        return None

    def _drop_damaged_request(self, state: TrainingState) -> None:
        """Cancel the evaluation of a damaged checkpoint, which would fail at every restart."""
        step = state.requested_step
        if not step or step == state.step:
            return
        try:
            self._checkpoints.read_state(step)
            read_tensors(self._checkpoints.prefix(step))
        except (*DAMAGE, ValueError):
            _log.warning("The checkpoint of step %d is damaged, and goes unevaluated.", step)
            state.requested_step = None
            self._checkpoints.update_state(state)
