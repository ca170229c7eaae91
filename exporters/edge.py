"""Exporters that turn the run's best SavedModel into a TFLite or ONNX file when training ends."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

from estimator_cls.config import ExportConfig
from estimator_cls.data.index import DataIndex
from estimator_cls.errors import InputError, RunError
from estimator_cls.estimator.callbacks import Exporter, Metrics
from estimator_cls.estimator.estimator import Estimator
from estimator_cls.estimator.versions import latest_version, prune_versions, publish_version
from estimator_cls.formats.conversion import convert_export
from estimator_cls.formats.frozen_graph import FrozenGraph
from estimator_cls.metrics.assessment import sample_of
from estimator_cls.runs.edge_files import Description, require_packages
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_model
from estimator_cls.support import atomic

__all__ = ["OnnxExporter", "TFLiteExporter"]

_log = logging.getLogger(__name__)


class _EdgeExporter(Exporter):
    _FORMAT: ClassVar[str]

    def __init__(
        self,
        data: DataIndex,
        config: ExportConfig | None = None,
        *,
        name: str | None = None,
        source: str = "best",
        graph_of: Callable[[Path], FrozenGraph] | None = None,
    ) -> None:
        """`source` names the exporter, earlier in the list, whose newest version is converted.

        `graph_of` may give a graph to convert in that version's place. A file that is refused does
        not fail the run: the reason goes to `refused.txt`.
        """
        super().__init__(name or self._FORMAT)
        require_packages(self._FORMAT, writing=True)
        self._data = data
        self._config = config or ExportConfig()
        self._source = source
        self._graph_of = graph_of

    def begin(self, exporters: Sequence[Exporter]) -> None:
        if self._source not in [other.name for other in exporters[: exporters.index(self)]]:
            raise ValueError(f"List the exporter {self._source!r} before {self.name!r}.")

    def export(
        self,
        estimator: Estimator,
        export_path: Path,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> Path | None:
        source = latest_version(export_path.with_name(self._source))
        if not is_the_final_export or source is None or self._is_converted(source, export_path):
            return None
        run = RunFolder(Path(estimator.model_dir))
        refusal = run.refusal_file(self.name)
        try:
            graph = self._graph_of(source) if self._graph_of else None
            content, comparison = convert_export(
                source, self._FORMAT, self._config, self._data, graph, run
            )
        except (RunError, InputError) as error:
            atomic.write_text(refusal, f"{error}\n")
            _log.warning("%s\nThe run's other results are not affected.", error)
            return None
        file_name = f"model.{self._FORMAT}"
        version = publish_version(export_path, lambda to: (to / file_name).write_bytes(content))
        atomic.remove(refusal)
        prune_versions(export_path, self._config.exports_to_keep)
        _log.info("Exported and verified %s\n%s", version / file_name, comparison.table())
        return version

    def _is_converted(self, source: Path, export_path: Path) -> bool:
        with contextlib.suppress(InputError):
            made, wanted = find_model(export_path).manifest(), read_manifest(source).step
            if isinstance(made, Description) and self._has_present_figures(made):
                return (made.step, made.quantize) == (wanted, self._config.quantize)
        return False

    def _has_present_figures(self, file: Description) -> bool:
        if not (file.figures and (test := self._data.splits.get("test"))):
            return True
        present = sample_of("test", test, self._data.class_names)
        return present.fingerprint == file.figures.sample.fingerprint


class TFLiteExporter(_EdgeExporter):
    """Writes `<version>/model.tflite`, once LiteRT has scored it on `data`'s validation split."""

    _FORMAT = "tflite"


class OnnxExporter(_EdgeExporter):
    """Writes `<version>/model.onnx`, once ONNX Runtime has scored it on the validation split."""

    _FORMAT = "onnx"
