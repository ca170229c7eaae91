"""Hooks for `TrainSpec.hooks`. They work with any `model_fn`."""

from estimator_cls.hooks.early_stopping import (
    EarlyStoppingHook,
    GoodEnoughHook,
    ProbeHook,
    TimeLimitHook,
)
from estimator_cls.hooks.nan_guard import NanGuardHook, NanLossDuringTrainingError
from estimator_cls.hooks.progress import ProgressHook
from estimator_cls.hooks.scalars import MetricsFileHook, TensorBoardHook
from estimator_cls.hooks.tracking import MlflowHook

__all__ = [
    "EarlyStoppingHook",
    "GoodEnoughHook",
    "MetricsFileHook",
    "MlflowHook",
    "NanGuardHook",
    "NanLossDuringTrainingError",
    "ProbeHook",
    "ProgressHook",
    "TensorBoardHook",
    "TimeLimitHook",
]
