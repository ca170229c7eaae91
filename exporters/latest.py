"""Exporters that write the weights just evaluated."""

from pathlib import Path

from estimator_cls.estimator.callbacks import Metrics
from estimator_cls.estimator.estimator import Estimator
from estimator_cls.exporters.saved_model import SavedModelExporter

__all__ = ["FinalExporter", "LatestExporter"]


class LatestExporter(SavedModelExporter):
    """Exports after every evaluation."""

    _FINAL_ONLY = False

    def export(
        self,
        estimator: Estimator,
        export_path: Path,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> Path | None:
        """Publish the checkpoint, if it is due and has not been published."""
        if self._FINAL_ONLY and not is_the_final_export:
            return None
        return self._publish(estimator, export_path, checkpoint_path, eval_result)


class FinalExporter(LatestExporter):
    """Exports the last weights when training ends, whether by its steps, its input or a hook."""

    _FINAL_ONLY = True
