"""Chooses each stage's length, batch and rates, for a known network."""

import math
from collections.abc import Callable

from estimator_cls.backbones.catalogue import Network
from estimator_cls.config import Config
from estimator_cls.config.presets import HEAD_LEARNING_RATE, PRESETS
from estimator_cls.estimator.monitor import higher_is_better
from estimator_cls.metrics.registry import is_share
from estimator_cls.recipe.evidence import Evidence
from estimator_cls.recipe.plan import HEAD_BATCH, stage_names, tuned_by_hand
from estimator_cls.recipe.stats import DatasetStats, DeviceStats

__all__ = ["StageChooser"]

_STEPS_PER_PENALTY = 80
_STEPS_PER_EVALUATION = 8
_PATIENCE = 10
# A tie spans one validation image, and not two.
_TIED_IMAGES = 1.5
# A forward and a backward pass cost about three forward passes.
_TRAINING_COST = 3
_SECONDS_BETWEEN_EXPORTS = 120
# A student's epochs, as a multiple of fine-tuning's.
_STUDENT_LENGTH = 2
# Where an optimizer's usual rate is not Adam's.
_RATES = {"sgd": 0.01, "momentum": 0.01, "adagrad": 0.01, "adadelta": 1.0, "ftrl": 0.05}


class StageChooser:
    """Fills in `config` through `choose`, which is the `PlanBuilder`'s."""

    def __init__(
        self,
        config: Config,
        choose: Callable[..., None],
        network: Network,
        gflops_per_image: float,
        data: DatasetStats,
        device: DeviceStats,
    ) -> None:
        self._config, self._choose, self._stages = config, choose, stage_names(config)
        self._network, self._gflops_per_image = network, gflops_per_image
        self._data, self._device = data, device
        self._preset = PRESETS[config.train.preset]
        self._length_given = bool(config.train.epochs or config.train.max_steps)

    def choose_all(self, evidence: Evidence | None) -> None:
        """Choose each stage's settings, the patience, and how far apart the exports are."""
        if evidence:
            self._follow(evidence)
        if self._config.train.teacher:
            self._plan_student()
        self._choose("train.cached_views", 2 if "tune" in self._stages else 0)
        if "head" in self._stages:
            self._plan_head()
        if "tune" in self._stages:
            self._plan_tuning()
        # A falling rate brings its gains at the end, so a schedule of our choosing is run out.
        self._choose("train.patience", _PATIENCE if self._length_given else 0)
        self._space_exports()

    def _follow(self, evidence: Evidence) -> None:
        train, monitor = self._config.train, self._config.train.monitor or ""
        if is_share(monitor):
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
                self._choose("train.cached_views", 4)
                self._choose("train.layer_decay", 1.0)
            self._choose("train.backbone_rate_factor", 0.1)
        if self._length_given or train.good_enough is not None:
            return
        self._choose_share()
        if train.time_budget and self._affordable_epochs() < 1:
            self._choose("train.tune", False, "the time budget leaves no room for it")
        elif evidence.error and not evidence.tuning_pays and (spare := self._time_to_spare()):
            self._choose("train.tune", True, f"it may gain little, but {spare}")
        else:
            self._choose("train.tune", evidence.tuning_pays, evidence.why_tuning)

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
        """Say why fine-tuning is worth trying even for a small gain, if it is."""
        if self._device.gpus:
            return "a GPU makes it cheap"
        if self._config.train.time_budget:
            return "there is a time budget"
        return "the preset spends the time" if self._preset.good_enough == 1 else ""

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
        a_share = is_share(monitor := train.monitor or "") and higher_is_better(monitor)
        decided = self._length_given or train.tune is not None
        if decided or tuned_by_hand(self._config) or not a_share:
            return  # Null: fine-tuning follows, unless `train.tune` is false.
        if train.time_budget and self._affordable_epochs() < 1:
            enough, reason = 0.0, "the time budget leaves no room for it"
        elif spare := self._time_to_spare():
            enough, reason = 1.0, spare
        else:
            enough, reason = self._preset.good_enough, "it takes several times as long"
        self._choose("train.good_enough", enough, f"fine-tuning follows only below this; {reason}")

    def _seconds_per_image(self) -> float:
        train = self._config.train
        share = 0.001 if train.trainable == ("head",) else train.unfreeze_share or 1.0
        passes = share * _TRAINING_COST + (1 - share if train.teacher else 0)  # It caches nothing.
        return self._gflops_per_image * passes / self._device.gflops

    def _plan_tuning(self) -> None:
        count, device = self._data.train_count, self._device
        pretrained, transformer = self._config.model.pretrained, self._network.transformer
        batch = 32 if pretrained else 64
        batch *= 2 * device.gpus if device.gpus and count > 5000 else 1
        self._choose("train.batch_size", min(batch, count))
        train = self._config.train
        rate = _RATES.get(train.optimizer.name or "", 1e-3 if pretrained or transformer else 4e-3)
        self._choose("train.learning_rate", rate)
        own_optimizer = train.optimizer.name or self._config.plugins.optimizer
        if own_optimizer and train.trainable != ("auto",):
            # Whoever brings an optimizer's settings expects its rate on every layer.
            self._choose("train.backbone_rate_factor", 1.0)
            self._choose("train.layer_decay", 1.0)
        # Without BatchNorm to steady it, a pretrained network forgets what it knew at that rate.
        gentle = 0.05 if transformer else 0.1 if "head" in self._stages else 1.0
        self._choose("train.backbone_rate_factor", gentle if pretrained else 1.0)
        self._choose("train.layer_decay", 0.85 if pretrained else 1.0)
        self._choose_length()

    def _affordable_epochs(self) -> int:
        train, data = self._config.train, self._data
        seconds = train.time_budget or self._preset.seconds
        if train.time_budget and train.unfreeze_share:  # The cached views come out of it too.
            views = 1 + (train.cached_views or 0)
            passes = data.train_count * views + data.val_count
            seconds -= passes * self._gflops_per_image / self._device.gflops
        return int(seconds / (data.train_count * self._seconds_per_image()))

    def _choose_length(self) -> None:
        train, preset = self._config.train, self._preset
        # A few dozen images still need more than a handful of steps, and of steps to judge by.
        per_step = (train.batch_size or 1) * train.accumulation_steps
        steps_per_epoch = math.ceil(self._data.train_count / per_step)
        stretch = math.ceil(_STEPS_PER_EVALUATION / steps_per_epoch)
        self._choose("train.eval_every_epochs", stretch)
        if train.max_steps:
            return
        wanted = preset.tune_epochs if self._config.model.pretrained else preset.scratch_epochs
        if train.teacher:  # Its targets keep it from overfitting, so it goes on gaining.
            images = 1 + self._data.unlabelled_count / self._data.train_count
            wanted = math.ceil(max(wanted, _STUDENT_LENGTH * preset.tune_epochs) * images)
        wanted, affordable = wanted * stretch, max(self._affordable_epochs(), 1)
        if train.tune is False:  # Unless the run is continued, no user need hear of them.
            self._choose("train.epochs", min(wanted, affordable))
        elif wanted <= affordable:
            self._choose("train.epochs", wanted, "the preset's length for this many images")
        else:
            seconds = train.time_budget or preset.seconds
            self._choose("train.epochs", affordable, f"to stay near an estimated {seconds:g} s")

    def _space_exports(self) -> None:
        train = self._config.train
        if train.eval_every_steps:
            steps = 0
        elif "tune" in self._stages:
            per_step = (train.batch_size or 1) * self._seconds_per_image()
            steps = (train.head_steps or 0) + math.ceil(_SECONDS_BETWEEN_EXPORTS / per_step)
        else:
            steps = 100_000  # About two minutes of the head's steps.
        self._choose("export.best_every_steps", steps)
