"""Chooses each stage's length, batch and rates, for a known network."""

import math

from estimator_cls.backbones.families.dinov2 import SMALL_WIDTH
from estimator_cls.backbones.network import Network
from estimator_cls.config.presets import HEAD_LEARNING_RATE
from estimator_cls.data.images.spec import ImageSpec
from estimator_cls.estimator.monitor import higher_is_better
from estimator_cls.metrics.registry import is_share
from estimator_cls.recipe.draft import Draft
from estimator_cls.recipe.evidence import Evidence
from estimator_cls.recipe.recipe import HEAD_BATCH, stage_names, tuned_by_hand

__all__ = ["StageChooser"]

_STEPS_PER_PENALTY = 80
_STEPS_PER_EVALUATION = 8
_PATIENCE = 10
# A tie spans one validation image, and not two.
_TIED_IMAGES = 1.5
# A forward and a backward pass cost about three forward passes.
_TRAINING_COST = 3
_SECONDS_BETWEEN_EXPORTS = 120
# About as long, in steps of the head.
_HEAD_STEPS_BETWEEN_EXPORTS = 100_000
# Fine-tuning from a solved head has about all of its gain after so many steps.
_STEPS_TO_CONVERGE = 110
# At 2.2 times the usual rate, a short stage ended with a higher validation loss again.
_MOST_HASTE = 1.5
# Of each image, where fine-tuning pays. The plain one counts too.
_MOST_VIEWS = 5
# Two epochs of three, or of five. Fine-tuning that pays has then halved the head's loss.
_PROBED_SHARE = 0.35
# The usual warm-up would last through the probe.
_PROBED_WARMUP_SHARE = 0.1
# On fewer validation images, chance would end the probe.
_FEWEST_PROBING_IMAGES = 50
# A student's epochs, as a multiple of fine-tuning's.
_STUDENT_LENGTH = 2
# Where an optimizer's usual rate is not Adam's.
_RATES = {"sgd": 0.01, "momentum": 0.01, "adagrad": 0.01, "adadelta": 1.0, "ftrl": 0.05}


class StageChooser:
    """Fills in the draft's settings for the stages, once its network and head are chosen."""

    def __init__(
        self, draft: Draft, network: Network, gflops_per_image: float, monitor: str
    ) -> None:
        self._config, self._choose, self._evidence = draft.config, draft.choose, draft.evidence
        self._data, self._device, self._preset = draft.data, draft.device, draft.preset
        self._network, self._gflops_per_image, self._monitor = network, gflops_per_image, monitor
        self._stages = stage_names(draft.config)
        self._length_given = bool(draft.config.train.epochs or draft.config.train.max_steps)

    def choose_all(self) -> None:
        """Choose each stage's settings, the patience, and how far apart the exports are."""
        if self._evidence:
            self._follow(self._evidence)
        if self._config.train.teacher:
            self._plan_student()
        self._choose("train.cached_views", self._cached_views())
        if "head" in self._stages:
            self._plan_head()
        steps_between_exports = _HEAD_STEPS_BETWEEN_EXPORTS
        if "tune" in self._stages:
            batch_size = self._plan_tuning()
            self._choose_length(batch_size)
            if self._evidence and self._config.train.tune_probe:
                warmup = _PROBED_WARMUP_SHARE * (self._config.train.epochs or 0)
                self._choose("train.schedule.warmup_epochs", round(warmup, 2))
            steps_between_exports = self._steps_between_exports(batch_size)
        # A falling rate brings its gains at the end, so a schedule of our choosing is run out.
        self._choose("train.patience", _PATIENCE if self._length_given else 0)
        if self._config.train.eval_every_steps:
            steps_between_exports = 0
        self._choose("export.best_every_steps", steps_between_exports)

    def _follow(self, evidence: Evidence) -> None:
        train = self._config.train
        if is_share(self._monitor):
            self._choose("export.best_margin", round(_TIED_IMAGES / self._data.val_count, 6))
        if "tune" not in self._stages:
            return
        if evidence.tuning_pays:
            # The blocks have something new to learn, so they get a rate that would otherwise
            # make them forget, and more and smaller steps.
            if not self._device.gpus:
                share = self._network.block_count / 3 / (evidence.readout.blocks[-1] + 1)
                self._choose("train.unfreeze_share", round(min(share, 1.0), 2))
                self._choose("train.batch_size", min(16, self._data.train_count))
                self._choose("train.layer_decay", 1.0)
            # Adam moves every weight by about the rate, so a wider layer's output moves further.
            # The rates were chosen on the small DINOv2.
            widening = max(self._network.widths) / SMALL_WIDTH if self._network.transformer else 1
            factor = 0.1 * self._haste() / max(widening, 1)
            self._choose("train.backbone_rate_factor", round(factor, 3))
        if self._length_given or train.good_enough is not None:
            return
        self._choose_share()
        spare = self._time_to_spare()
        was_open = train.tune is None
        if train.time_budget and self._affordable_epochs() < 1:
            self._choose("train.tune", False, "the time budget leaves no room for it")
        elif evidence.error and not evidence.tuning_pays and spare:
            self._choose("train.tune", True, f"it may gain little, but {spare}")
        else:
            self._choose("train.tune", evidence.tuning_pays, evidence.why_tuning)
        can_judge = self._data.val_count >= _FEWEST_PROBING_IMAGES
        if was_open and train.tune and can_judge and not self._device.gpus:
            self._choose("train.tune_probe", _PROBED_SHARE)

    @property
    def _pays_on_a_cpu(self) -> bool:
        return bool(self._evidence and self._evidence.tuning_pays and not self._device.gpus)

    def _cached_views(self) -> int:
        if "tune" not in self._stages:
            return 0
        if not self._pays_on_a_cpu:
            return 2
        # The plain view takes one epoch, and no view is worth computing that no epoch reads.
        epochs = _MOST_VIEWS if self._length_given else self._converging_epochs()
        return min(epochs, _MOST_VIEWS) - 1

    def _steps_per_epoch(self, batch_size: int) -> int:
        per_step = batch_size * self._config.train.accumulation_steps
        return math.ceil(self._data.train_count / per_step)

    def _converging_epochs(self) -> int:
        steps_per_epoch = self._steps_per_epoch(self._config.train.batch_size or 1)
        return max(self._preset.measured_epochs, math.ceil(_STEPS_TO_CONVERGE / steps_per_epoch))

    def _haste(self) -> float:
        """By what factor the blocks' rate rises, to get as far in fewer epochs than usual."""
        if self._length_given or not self._pays_on_a_cpu:
            return 1.0
        return min(max(self._preset.tune_epochs / self._converging_epochs(), 1), _MOST_HASTE)

    def _plan_student(self) -> None:
        self._choose("train.cached_views", 0)  # It sees each image augmented anew in every epoch.
        if self._config.model.pretrained and not self._network.transformer:
            # The first blocks find edges. They take much of the time, and would change little.
            self._choose("train.unfreeze_share", 1.0 if self._device.gpus else 0.6)
            self._choose("train.batch_size", min(16, self._data.train_count))
            self._choose("train.learning_rate", 5e-3)
            self._choose("train.backbone_rate_factor", 0.3)
            self._choose("train.layer_decay", 0.9)

    def _time_to_spare(self) -> str:
        """Return the reason to try fine-tuning even for a small gain, or "" if there is none."""
        if self._device.gpus:
            return "a GPU makes it cheap"
        return "there is a time budget" if self._config.train.time_budget else ""

    def _choose_share(self) -> None:
        share = 1.0 if self._device.gpus else self._preset.cpu_unfreeze_share
        self._choose("train.unfreeze_share", share)

    def _plan_head(self) -> None:
        train, count = self._config.train, self._data.train_count
        batch = HEAD_BATCH[self._config.model.head]
        span = max(_STEPS_PER_PENALTY, 3 * math.ceil(count / batch))
        steps = 1 if train.ridge_penalty else span * len(train.head_penalties)
        # Settings that only `tune` uses must not be left without a step.
        limit = math.ceil((train.max_steps or 0) / (2 if tuned_by_hand(self._config) else 1))
        self._choose("train.head_steps", min(steps, limit or steps))
        if train.trainable == ("head",):
            # Whoever counts in epochs expects many steps in each.
            self._choose("train.batch_size", min(32 if train.epochs else batch, count))
            self._choose("train.learning_rate", HEAD_LEARNING_RATE)
            return
        self._choose_share()
        is_score = is_share(self._monitor) and higher_is_better(self._monitor)
        decided = self._length_given or train.tune is not None
        if decided or tuned_by_hand(self._config) or not is_score:
            return  # Null: fine-tuning follows, unless `train.tune` is false.
        if train.time_budget and self._affordable_epochs() < 1:
            enough, reason = 0.0, "the time budget leaves no room for it"
        elif self._time_to_spare():
            enough, reason = 1.0, self._time_to_spare()
        else:
            enough, reason = self._preset.good_enough, "it takes several times as long"
        self._choose("train.good_enough", enough, f"fine-tuning follows only below this; {reason}")

    def _seconds_per_image(self) -> float:
        train = self._config.train
        share = 0.001 if train.trainable == ("head",) else train.unfreeze_share or 1.0
        passes = share * _TRAINING_COST + (1 - share if train.teacher else 0)  # It caches nothing.
        return self._gflops_per_image * passes / self._device.gflops

    def _plan_tuning(self) -> int:
        """Choose the batch and the rates of the `tune` stage, and return the batch size."""
        count, device = self._data.train_count, self._device
        pretrained, transformer = self._config.model.pretrained, self._network.transformer
        batch = 32 if pretrained else 64
        batch *= 2 * device.gpus if device.gpus and count > 5000 else 1
        if self._evidence:  # It may have chosen a large input.
            batch = ImageSpec(*self._evidence.image_size).batch_size(batch)
        batch = self._choose("train.batch_size", min(batch, count))
        train = self._config.train
        rate = _RATES.get(train.optimizer.name or "", 1e-3 if pretrained or transformer else 4e-3)
        self._choose("train.learning_rate", rate)
        named_optimizer = train.optimizer.name or self._config.plugins.optimizer
        if named_optimizer and train.trainable != ("auto",):
            # Whoever brings an optimizer's settings expects its rate on every layer.
            self._choose("train.backbone_rate_factor", 1.0)
            self._choose("train.layer_decay", 1.0)
        # Without BatchNorm to steady it, a pretrained network forgets what it knew at that rate.
        gentle = 0.05 if transformer else 0.1 if "head" in self._stages else 1.0
        self._choose("train.backbone_rate_factor", gentle if pretrained else 1.0)
        self._choose("train.layer_decay", 0.85 if pretrained else 1.0)
        return batch

    def _planned_seconds(self) -> float:
        preset, count = self._preset, self._data.train_count
        usual = preset.measured_seconds(count) if self._evidence else preset.seconds
        return self._config.train.time_budget or usual

    def _affordable_epochs(self) -> int:
        train, data, seconds = self._config.train, self._data, self._planned_seconds()
        if self._evidence:
            seconds -= self._evidence.search_gflop / self._device.gflops
        if train.time_budget and train.unfreeze_share:  # The cached views come out of it too.
            views = 1 + (train.cached_views or 0)
            passes = data.train_count * views + data.val_count
            seconds -= passes * self._gflops_per_image / self._device.gflops
        return int(seconds / (data.train_count * self._seconds_per_image()))

    def _choose_length(self, batch_size: int) -> None:
        train, preset = self._config.train, self._preset
        # A few dozen images still need more than a handful of steps, and of steps to judge by.
        steps_per_epoch = self._steps_per_epoch(batch_size)
        has_much_to_learn = self._evidence and self._evidence.tuning_pays
        stretch = math.ceil(
            _STEPS_PER_EVALUATION * (2 if has_much_to_learn else 1) / steps_per_epoch
        )
        self._choose("train.eval_every_epochs", stretch)
        if train.max_steps:
            return
        wanted = preset.tune_epochs if self._config.model.pretrained else preset.scratch_epochs
        if train.teacher:  # Its targets keep it from overfitting, so it goes on gaining.
            images = 1 + self._data.unlabelled_count / self._data.train_count
            wanted = math.ceil(max(wanted, _STUDENT_LENGTH * preset.tune_epochs) * images)
        wanted, affordable = wanted * stretch, max(self._affordable_epochs(), 1)
        if self._pays_on_a_cpu:
            wanted = min(wanted, self._converging_epochs())
        if train.tune is False:  # Unless the run is continued, no user need hear of them.
            self._choose("train.epochs", min(wanted, affordable))
        elif wanted <= affordable:
            self._choose("train.epochs", wanted, "the preset's length for this many images")
        else:
            seconds = self._planned_seconds()
            self._choose("train.epochs", affordable, f"to stay near an estimated {seconds:g} s")

    def _steps_between_exports(self, batch_size: int) -> int:
        seconds_per_step = batch_size * self._seconds_per_image()
        tuning_steps = math.ceil(_SECONDS_BETWEEN_EXPORTS / seconds_per_step)
        return (self._config.train.head_steps or 0) + tuning_steps
