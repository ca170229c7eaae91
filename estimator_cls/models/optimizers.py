"""The optimizer of the `tune` stage, and how each kind takes its weight decay."""

from collections.abc import Sequence

import keras

from estimator_cls.compat.keras_internals import FusedAdam, scale_rates
from estimator_cls.config import PluginsConfig
from estimator_cls.config.tuning import OptimizerConfig
from estimator_cls.models.schedules import TuneSchedule
from estimator_cls.models.spec import TuneStage
from estimator_cls.plugins import build_plugin

__all__ = ["build_optimizer", "l2_coefficient"]

_ADAMW_DECAY = 0.01
_L2 = 4e-5


def _is_adamw(stage: TuneStage, plugins: PluginsConfig) -> bool:
    return not plugins.optimizer and stage.optimizer.name in (None, "adamw")


def l2_coefficient(stage: TuneStage, plugins: PluginsConfig) -> float:
    """What half the kernels' sum of squares is multiplied by, in the loss."""
    if _is_adamw(stage, plugins):
        return 0.0
    if stage.weight_decay is None:
        return 0.0 if plugins.optimizer else _L2
    return stage.weight_decay


def _named(settings: OptimizerConfig, rate: TuneSchedule) -> keras.Optimizer:
    kinds, epsilon, rho = keras.optimizers, settings.epsilon, settings.rho
    start = settings.initial_accumulator_value
    match settings.name:
        case "sgd":
            return kinds.SGD(rate)
        case "momentum":
            return kinds.SGD(rate, settings.momentum, settings.nesterov)
        case "rmsprop":
            return kinds.RMSprop(rate, 0.9 if rho is None else rho, settings.momentum, epsilon)
        case "adagrad":
            return kinds.Adagrad(rate, start, epsilon)
        case "adadelta":
            return kinds.Adadelta(rate, 0.95 if rho is None else rho, epsilon)
        case "ftrl":
            return kinds.Ftrl(rate, settings.learning_rate_power, start, settings.l1, settings.l2)
    return FusedAdam(rate, settings.beta_1, settings.beta_2, epsilon)


def build_optimizer(
    stage: TuneStage,
    plugins: PluginsConfig,
    rate: TuneSchedule,
    factors: Sequence[tuple[keras.Variable, float]],
) -> keras.Optimizer:
    """Build the optimizer. `factors` has each variable to train, with its multiple of `rate`."""
    settings = stage.optimizer
    if plugins.optimizer:
        optimizer = build_plugin(plugins.optimizer, keras.Optimizer, plugins, learning_rate=rate)
    else:
        optimizer = _named(settings, rate)
    if settings.clip_norm or settings.clip_value:
        optimizer.global_clipnorm, optimizer.clipvalue = settings.clip_norm, settings.clip_value
    decay = _ADAMW_DECAY if stage.weight_decay is None else stage.weight_decay
    scale_rates(optimizer, factors, decay if _is_adamw(stage, plugins) else 0.0)
    underflows = stage.precision == "float16"
    return keras.optimizers.LossScaleOptimizer(optimizer) if underflows else optimizer
