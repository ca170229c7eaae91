"""The budgets of the presets, which the training plan applies to the data and the device."""

from dataclasses import dataclass

__all__ = ["HEAD_LEARNING_RATE", "PRESETS", "ContestRules", "Preset"]

# Adam's peak rate on centred and scaled features.
HEAD_LEARNING_RATE = 0.02
# Fewer training images get as much time as this many.
_FEW_IMAGES = 600


@dataclass(frozen=True)
class ContestRules:
    """Which networks a run tries besides the default one, and what it takes for one to win."""

    rivals: tuple[str, ...]
    # They are tried if the default one gets more than this share of held-out images wrong.
    error_to_mend: float
    # How many of them see the whole sample. Two are also tried joined.
    finalists: int
    # By how many standard errors a rival's loss must be lower.
    standard_errors: float


@dataclass(frozen=True)
class Preset:
    """The image sizes, epochs and time that one value of `train.preset` allows."""

    # The input side of a network that has a `cheap_side`. Its cost goes with the square of this.
    cpu_image_size: int
    gpu_image_size: int
    # The most epochs, from published weights and from random ones.
    tune_epochs: int
    scratch_epochs: int
    # On a CPU, the epochs of a run that has measured that tuning pays, if they are enough steps.
    measured_epochs: int
    # The estimated training time that fewer epochs are chosen to stay within.
    seconds: float
    # A run that measures may try large networks, so its time also goes with the training images.
    seconds_per_image: float
    # On a CPU: the share of blocks to unfreeze, and in a run that measures nothing, the head's
    # validation score that makes unfreezing not worth its time.
    cpu_unfreeze_share: float
    good_enough: float
    contest: ContestRules
    # A run looks more closely at photos that it would shrink by more than this factor.
    harmless_shrinking: float
    # Whether the network sees up to an image's edges, in place of its own central crop. Networks
    # can be joined only if they take the same pixels.
    keeps_edges: bool = False

    def measured_seconds(self, train_count: int) -> float:
        """The estimated time within which a run that measures plans its search and its tuning."""
        return min(self.seconds, self.seconds_per_image * max(train_count, _FEW_IMAGES))


_FAST_RULES = ContestRules(("mobilenet_v3_timm",), 0.05, 1, 1)
_BALANCED_RULES = ContestRules(("convnext_tiny",), 0.05, 1, 1)
_ACCURATE_RULES = ContestRules(("convnext_tiny", "siglip2_base", "dinov2_base"), 0, 2, 0)
PRESETS = {
    "fast": Preset(112, 168, 3, 15, 3, 150, 1.0, 0.2, 0.7, _FAST_RULES, 3.4),
    "balanced": Preset(168, 224, 5, 30, 3, 600, 1.0, 0.25, 0.9, _BALANCED_RULES, 2.3),
    "accurate": Preset(
        224, 224, 8, 60, 8, 3600, 1.4, 0.25, 1.0, _ACCURATE_RULES, 1, keeps_edges=True
    ),
}
