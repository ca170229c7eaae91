"""Records a run in MLflow."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from estimator_cls.errors import InputError, one_line
from estimator_cls.estimator.callbacks import Metrics, SessionRunContext, SessionRunHook
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_export
from estimator_cls.support.urls import without_secrets

__all__ = ["MlflowHook"]

_log = logging.getLogger(__name__)


class MlflowHook(SessionRunHook):
    """Logs each evaluation, and at the end the model's id, recipe, test scores and report.

    A resumed run goes on in the same MLflow run. Once training has begun, a store that fails is
    only warned of.

    Args:
        experiment: Its name, which is made if need be. The default is `MLFLOW_EXPERIMENT_NAME`,
            or else estimator-cls.
        tracking_uri: The store. The default is MLflow's own, which `MLFLOW_TRACKING_URI` sets.
    """

    chief_only = True

    def __init__(self, experiment: str | None = None, tracking_uri: str | None = None) -> None:
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "estimator-cls")
        self._tracking_uri = tracking_uri
        # The MLflow run that a checkpoint remembers, and the one that is being written to.
        self._saved_id = self._run_id = ""
        self._status = "FAILED"

    def get_state(self) -> dict[str, Any]:
        return {"run_id": self._run_id}

    def set_state(self, state: dict[str, Any]) -> None:
        self._saved_id = state.get("run_id", "")

    def after_restore(self, run_context: SessionRunContext) -> None:
        """Start the MLflow run or take it up again. A store that cannot be used fails now."""
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        try:
            import mlflow
        except ImportError as error:
            raise InputError("MlflowHook needs MLflow: pip install mlflow.") from error
        try:
            self._client = client = mlflow.MlflowClient(self._tracking_uri)
            found = client.get_experiment_by_name(self._experiment)
            experiment = (
                found.experiment_id if found else client.create_experiment(self._experiment)
            )
            same = f"attributes.run_id = '{self._saved_id}'"
            if self._saved_id and client.search_runs([experiment], same):
                client.update_run(self._saved_id, "RUNNING")
                self._run_id = self._saved_id
            else:
                started = client.create_run(experiment, run_name=run_context.model_dir.name)
                self._run_id = started.info.run_id
        except Exception as error:  # Each kind of store raises its own.
            raise InputError(
                f"MLflow's store cannot be used: {without_secrets(one_line(error, 400))} "
                "Check MLFLOW_TRACKING_URI."
            ) from error

    def after_evaluation(self, run_context: SessionRunContext, metrics: Metrics) -> None:
        """Log the validation metrics."""
        self._log_metrics("val", metrics, run_context.step)

    def end(self, run_context: SessionRunContext) -> None:
        """Note that training has not failed."""
        self._status = "FINISHED"

    def close(self) -> None:
        """Mark the MLflow run as finished or failed."""
        if self._run_id:
            with self._tolerating_failure():
                self._client.set_terminated(self._run_id, self._status)

    def after_report(self, summary: Mapping[str, Any], report: Path) -> None:
        """Log what only the run's end has."""
        manifest = read_manifest(find_export(report.parent))
        self._log_metrics("test", summary.get("test") or {}, manifest.step)
        tags = {
            "model_id": manifest.id,
            "export": summary["best"]["export"],
            "data_fingerprint": manifest.origin and manifest.origin.data_fingerprint,
            "findings": ", ".join(finding.code for finding in manifest.findings) or "none",
        }
        with self._tolerating_failure():
            for name, text in tags.items():
                self._client.set_tag(self._run_id, name, text)
            for file in (report, report.with_name("summary.json")):
                self._client.log_artifact(self._run_id, str(file))
            # A parameter cannot change, and a run that is given more steps has another recipe.
            logged = self._client.get_run(self._run_id).data.params
            for key, value in (manifest.origin.recipe if manifest.origin else {}).items():
                if key not in logged:
                    self._client.log_param(self._run_id, key, value)

    def _log_metrics(self, split: str, metrics: Metrics, step: int) -> None:
        with self._tolerating_failure():
            for name, value in metrics.items():
                # A class's own metrics have its name in theirs, and MLflow refuses most signs.
                if name != "global_step" and ":" not in name:
                    self._client.log_metric(self._run_id, f"{split}/{name}", value, step=step)

    @contextlib.contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = without_secrets(one_line(error, 400))
            _log.warning("MLflow has missed something, which the run's folder has: %s", reason)
