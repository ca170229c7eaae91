"""When a checkpoint or an evaluation is due."""

import math
import time

from estimator_cls.estimator.contract import EvalSpec, RunConfig, Stage

__all__ = ["Triggers"]

_DEFAULT_CHECKPOINT_SECS = 600


class Triggers:
    """Says when a checkpoint or an evaluation is due, by steps or by the clock."""

    def __init__(self, config: RunConfig, eval_spec: EvalSpec | None) -> None:
        self._config = config
        self._eval_spec = eval_spec
        self._eval_every: int | None = None
        self._saved_at = time.monotonic()
        self._evaluate_from = self._saved_at + (eval_spec.start_delay_secs if eval_spec else 0)

    def enter(self, stage: Stage, steps_per_epoch: int | None) -> None:
        """Switch to a new stage's interval between evaluations."""
        spec = self._eval_spec
        if not spec:
            return
        self._eval_every = stage.eval_every_steps or spec.every_steps
        if not self._eval_every and spec.every_epochs:
            if not steps_per_epoch:
                raise ValueError(
                    "every_epochs needs the length of an epoch, which this input does not "
                    "tell. Give TrainSpec steps_per_epoch, or use every_steps."
                )
            self._eval_every = math.ceil(spec.every_epochs * steps_per_epoch)

    def checkpoint_due(self, step: int) -> bool:
        """Whether to save at this step."""
        if every := self._config.save_checkpoints_steps:
            return step % every == 0
        seconds = self._config.save_checkpoints_secs or _DEFAULT_CHECKPOINT_SECS
        return time.monotonic() - self._saved_at >= seconds

    def evaluation_due(self, step: int, stage_start: int) -> bool:
        """Whether to evaluate at this step."""
        if not self._eval_spec or time.monotonic() < self._evaluate_from:
            return False
        if self._eval_every:
            return (step - stage_start) % self._eval_every == 0
        return self.checkpoint_due(step)

    def saved(self) -> None:
        """Start the clock to the next checkpoint."""
        self._saved_at = time.monotonic()

    def evaluated(self) -> None:
        """Record the time of an evaluation, from which the wait for the next one counts."""
        if self._eval_spec:
            self._evaluate_from = time.monotonic() + self._eval_spec.throttle_secs
