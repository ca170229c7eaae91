"""Fails a run whose numbers have blown up, before they can be saved or exported."""

import math
from typing import NoReturn

import numpy as np

from estimator_cls.errors import RunError
from estimator_cls.estimator.callbacks import (
    Metrics,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)

__all__ = ["NanGuardHook", "NanLossDuringTrainingError"]


class NanLossDuringTrainingError(RunError):
    """The loss or a variable is no longer finite."""


def _fail(what: str, run_context: SessionRunContext) -> NoReturn:
    raise NanLossDuringTrainingError(
        f"Training diverged: {what} is not finite at step {run_context.step}. Any earlier "
        "checkpoints and exports are intact. Lower the learning rate and run again."
    )


class NanGuardHook(SessionRunHook):
    """Raises `NanLossDuringTrainingError` when the loss or a variable is not finite.

    List it first, so that no other hook acts on a diverged step.
    """

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        """Check the step's loss."""
        if not math.isfinite(run_values.results["loss"]):
            _fail("the loss", run_context)

    def after_evaluation(self, run_context: SessionRunContext, metrics: Metrics) -> None:
        """Check the validation loss."""
        if not math.isfinite(metrics["loss"]):
            _fail("the validation loss", run_context)

    def before_checkpoint(self, run_context: SessionRunContext) -> None:
        """Check every variable."""
        # A step's loss is taken before its update, so it cannot vouch for the new weights.
        for variable in run_context.variables():
            value = np.asarray(variable.numpy())
            if value.dtype.kind == "f" and not np.isfinite(value).all():
                _fail(f"the variable {getattr(variable, 'path', variable.name)}", run_context)
