"""The learning rate over each kind of stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import keras
import tensorflow as tf

from estimator_cls.config.tuning import ScheduleConfig

__all__ = ["HeadSchedule", "TuneSchedule"]

_COSINE_WARMUP_SHARE, _SOFT_HEAD_WARMUP_SHARE = 0.1, 0.3
_EPOCHS_PER_DECAY = 2


def _cosine(step: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    """Fall from 1 to 0. It is taken mid-step, so that the last step's rate is not 0."""
    done = (tf.cast(step, tf.float32) + 0.5) / tf.cast(steps, tf.float32)
    return 0.5 + 0.5 * tf.cos(math.pi * tf.clip_by_value(done, 0.0, 1.0))


@dataclass
class TuneSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """A linear warm-up, and then a decay that counts its steps from the warm-up's end."""

    settings: ScheduleConfig
    peak: float
    steps: int
    steps_per_epoch: int
    # A softened head needs longer before its gradients are worth following.
    soft_head: bool = False

    def _length(self, steps: int | None, epochs: float | None, default: float) -> float:
        if steps is not None:
            return steps
        return default if epochs is None else epochs * self.steps_per_epoch

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        settings, name = self.settings, self.settings.name or "cosine"
        share = _SOFT_HEAD_WARMUP_SHARE if self.soft_head else _COSINE_WARMUP_SHARE
        usual = share * self.steps if name == "cosine" else 0
        warmup = self._length(settings.warmup_steps, settings.warmup_epochs, usual)
        step = tf.cast(step, tf.float32)
        if not warmup:
            return self._decayed(name, step, self.steps)
        rising = tf.minimum((step + 0.5) / warmup, 1.0)
        return rising * self._decayed(name, step - warmup, max(self.steps - warmup, 1))

    def _decayed(self, name: str, step: tf.Tensor, steps_left: float) -> tf.Tensor:
        settings, end = self.settings, min(self.settings.end_rate, self.peak)
        usual = _EPOCHS_PER_DECAY * self.steps_per_epoch if name == "exponential" else steps_left
        length = self._length(settings.decay_steps, settings.decay_epochs, usual)
        done = tf.maximum(step, 0.0) / length
        if name == "fixed":
            return tf.constant(self.peak, tf.float32)
        if name == "exponential":
            periods = tf.floor(done) if settings.staircase else done
            return tf.maximum(self.peak * settings.decay_rate**periods, end)
        if name == "polynomial":
            return end + (self.peak - end) * (1 - tf.minimum(done, 1.0)) ** settings.power
        return end + (self.peak - end) * _cosine(step, length)


@dataclass
class HeadSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """Fits the head under each L2 penalty in turn, each time from the last one's solution.

    With an evaluation after each, the best exporter chooses the penalty on validation data.
    """

    peak: float
    steps: int
    penalties: Sequence[float]

    def _level(self, step: tf.Tensor) -> tuple[tf.Tensor, int]:
        span = math.ceil(self.steps / len(self.penalties))
        return tf.minimum(tf.cast(step, tf.int32) // span, len(self.penalties) - 1), span

    def penalty(self, step: tf.Tensor) -> tf.Tensor:
        """The L2 penalty in force at a step."""
        return tf.gather(tf.constant(self.penalties, tf.float32), self._level(step)[0])

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        level, span = self._level(step)
        length = tf.minimum(span, self.steps - level * span)
        return self.peak * _cosine(tf.cast(step, tf.int32) - level * span, length)
