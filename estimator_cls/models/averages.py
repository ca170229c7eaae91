"""An exponential moving average of the weights that a run changes."""

from collections.abc import Sequence

import keras
import tensorflow as tf

__all__ = ["MovingAverages", "average_decay"]


def average_decay(decay: float, steps_done: tf.Tensor, warm_up: bool) -> tf.Tensor:
    """The decay at a step. With `warm_up` it is lower at first, to forget the start quickly."""
    steps = tf.cast(steps_done, tf.float32)
    return tf.minimum(decay, (1 + steps) / (10 + steps)) if warm_up else decay


class MovingAverages:
    """The averages of some weights, as `variables` that are checkpointed under the same names."""

    def __init__(self, weights: Sequence[tuple[str, keras.Variable]]) -> None:
        self.variables = [
            tf.Variable(weight.numpy(), trainable=False, name=name) for name, weight in weights
        ]
        self.names = [name for name, _ in weights]
        self._pairs = list(zip((weight for _, weight in weights), self.variables, strict=True))

    def update(self, decay: tf.Tensor) -> None:
        """Move each average towards its weight."""
        for weight, average in self._pairs:
            average.assign_add((1 - decay) * (weight.value - average))

    def reset(self) -> None:
        """Set each average to its weight."""
        for weight, average in self._pairs:
            average.assign(weight.value)

    def in_place_of_weights(self) -> keras.StatelessScope:
        """A context in which the network reads the averages."""
        return keras.StatelessScope(self._pairs)
