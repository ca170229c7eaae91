"""From labelled images to a verified TensorFlow Serving model.

The Estimator core's names are imported on first use, because most of them load TensorFlow.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from estimator_cls.errors import InputError, RunError
    from estimator_cls.estimator.callbacks import (
        Exporter,
        SessionRunContext,
        SessionRunHook,
        SessionRunValues,
    )
    from estimator_cls.estimator.contract import (
        EstimatorSpec,
        EvalSpec,
        FitResult,
        GatheredMetric,
        ModeKeys,
        RunConfig,
        Stage,
        TrainSpec,
    )
    from estimator_cls.estimator.devices.startup import distribution_strategy, start_tensorflow
    from estimator_cls.estimator.estimator import Estimator, train_and_evaluate
    from estimator_cls.estimator.receiver import ServingInputReceiver
    from estimator_cls.estimator.store import get_global_step, get_or_create, get_stage_steps

__all__ = [
    "Estimator",
    "EstimatorSpec",
    "EvalSpec",
    "Exporter",
    "FitResult",
    "GatheredMetric",
    "InputError",
    "ModeKeys",
    "RunConfig",
    "RunError",
    "ServingInputReceiver",
    "SessionRunContext",
    "SessionRunHook",
    "SessionRunValues",
    "Stage",
    "TrainSpec",
    "distribution_strategy",
    "get_global_step",
    "get_or_create",
    "get_stage_steps",
    "start_tensorflow",
    "train_and_evaluate",
]

# NumPy and SciPy each bring an OpenBLAS, whose idle threads spin for 2**28 cycles after every call.
# They take the cores from each other and from TensorFlow. Each reads this as it is imported.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")

# Searched in this order, so that a name that needs no TensorFlow does not load it.
_MODULES = [
    "errors",
    "estimator.devices.startup",
    "estimator.callbacks",
    "estimator.contract",
    "estimator.receiver",
    "estimator.store",
    "estimator.estimator",
]


def __getattr__(name: str) -> Any:
    for module_name in _MODULES if name in __all__ else ():
        module = importlib.import_module(f"{__name__}.{module_name}")
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
