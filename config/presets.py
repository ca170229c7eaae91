"""The budgets of the presets, which the training plan applies to the data and the device."""

from dataclasses import dataclass

__all__ = ["HEAD_LEARNING_RATE", "PRESETS", "Preset"]

# Adam's peak rate on centred and scaled features.
HEAD_LEARNING_RATE = 0.02


@dataclass(frozen=True)
class Preset:
    """The image sizes, epochs and time that one value of `train.preset` allows."""

    # The input side of a network that has a `cheap_side`. Its cost goes with the square of this.
    cpu_image_size: int
    gpu_image_size: int
    # The most epochs, from published weights and from random ones.
    tune_epochs: int
    scratch_epochs: int
    # The estimated training time that fewer epochs are chosen to stay within.
    seconds: float
    # On a CPU: the share of blocks to unfreeze, and in a run that measures nothing, the head's
    # validation score that makes unfreezing not worth its time.
    cpu_unfreeze_share: float
    good_enough: float


PRESETS = {
    "fast": Preset(112, 168, 3, 15, 150, 0.2, 0.7),
    "balanced": Preset(168, 224, 5, 30, 600, 0.25, 0.9),
    "accurate": Preset(224, 224, 8, 60, 3600, 0.25, 1.0),
}
