"""Dynamic loss scaling skips each step whose gradients overflow. This reports those steps."""

import logging
from collections.abc import Mapping

import keras
import tensorflow as tf

from estimator_cls.errors import RunError

__all__ = ["SkippedSteps", "loss_scale_state", "scales_loss"]

_log = logging.getLogger(__name__)
# Gradients that overflow unscaled have another cause, and a scale near 0 would never recover.
_LOWEST_SCALE = 1.0
# Far more halvings than it takes to get from any workable scale to the lowest.
_MOST_IN_A_ROW = 50
_REMEDY = "Lower the learning rate, or train in float32 (--set train.precision=float32)"


def scales_loss(optimizer: keras.Optimizer) -> bool:
    """Whether `optimizer` adjusts a loss scale as it goes."""
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def loss_scale_state(optimizer: keras.Optimizer, updates_before: tf.Tensor) -> dict[str, tf.Tensor]:
    """Trace what a step did under a `LossScaleOptimizer`. Call it after the update."""
    optimizer.dynamic_scale.assign(tf.maximum(optimizer.dynamic_scale.value, _LOWEST_SCALE))
    updates = tf.convert_to_tensor(optimizer.iterations)
    return {
        "scale": tf.convert_to_tensor(optimizer.dynamic_scale),
        "updates": updates,
        "skipped": tf.equal(updates, updates_before),
    }


class SkippedSteps:
    """Logs one stage's skipped steps, and fails a stage that learns nothing because of them."""

    def __init__(self) -> None:
        self._in_a_row = 0
        self._state: Mapping[str, float] = {}

    def record(self, step: int, state: Mapping[str, float]) -> dict[str, float]:
        """Take in a step's `loss_scale_state`, and return the values that hooks get of it."""
        if not state:
            return {}
        if not state["skipped"]:
            self._log_skipped(step - 1)
        self._state = state
        self._in_a_row += int(state["skipped"])
        if self._in_a_row >= _MOST_IN_A_ROW:
            raise RunError(
                f"The gradients were not finite in {self._in_a_row} steps in a row, up to step "
                f"{step}, so none of those was applied. {_REMEDY}."
            )
        return {"loss_scale": state["scale"], "skipped_steps": state["skipped"]}

    def end_stage(self, step: int, needs_update: bool) -> None:
        """Raise `RunError` if the stage `needs_update` and its optimizer has never applied one."""
        self._log_skipped(step)
        if needs_update and self._state and not self._state["updates"]:
            raise RunError(
                f"No step was applied up to step {step}: the gradients overflowed in each, so the "
                f"weights are unchanged. {_REMEDY}, or give the loss scale more steps to settle."
            )

    def _log_skipped(self, last: int) -> None:
        if count := self._in_a_row:
            _log.info(
                "Skipped %s: the gradients overflowed. The loss scale is now %g.",
                f"step {last}" if count == 1 else f"steps {last - count + 1} to {last}",
                self._state["scale"],
            )
        self._in_a_row = 0
