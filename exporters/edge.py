"""Exporters that turn the run's best SavedModel into a converted file when training ends."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

from estimator_cls.config import ExportConfig
from estimator_cls.conversion.checked_file import convert_export
from estimator_cls.data.index import DataIndex
from estimator_cls.errors import InputError, RunError
from estimator_cls.estimator.callbacks import Exporter, Metrics
from estimator_cls.estimator.estimator import Estimator
from estimator_cls.estimator.versions import latest_version, prune_versions, publish_version
from estimator_cls.formats.frozen_graph import FrozenGraph
from estimator_cls.formats.record import FileFormat
from estimator_cls.formats.registry import FILE_FORMATS, check_quantization
from estimator_cls.metrics.assessment import sample_of
from estimator_cls.runs.edge_files import Description
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_model
from estimator_cls.support import atomic

__all__ = ["EdgeExporter", "OnnxExporter", "TFLiteExporter"]

_log = logging.getLogger(__name__)


class EdgeExporter(Exporter):
    """Writes a file of any format, once its runtime has scored it on `data`'s validation split.

    `source` names the exporter, earlier in the list, whose newest version is converted. `graph_of`
    may give a graph to convert in that version's place. A file that is refused does not fail the
    run: the reason goes to `refused.txt`.
    """

    def __init__(
        self,
        file_format: FileFormat,
        data: DataIndex,
        config: ExportConfig | None = None,
        *,
        name: str | None = None,
        source: str = "best",
        graph_of: Callable[[Path], FrozenGraph] | None = None,
    ) -> None:
        super().__init__(name or file_format.name)
        self._format = file_format
        self._data = data
        self._config = config or ExportConfig()
        file_format.require_packages(writing=True)
        check_quantization(file_format, self._config.quantize)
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
                source, self._format, self._config, self._data, graph, run
            )
        except (RunError, InputError) as error:
            atomic.write_text(refusal, f"{error}\n")
            _log.warning("%s\nThe run's other results are not affected.", error)
            return None
        file_name = self._format.file_name
        version = publish_version(export_path, lambda to: (to / file_name).write_bytes(content))
        atomic.remove(refusal)
        prune_versions(export_path, self._config.exports_to_keep)
        _log.info("Exported and verified %s\n%s", version / file_name, comparison.table())
        return version

    def _is_converted(self, source: Path, export_path: Path) -> bool:
        with contextlib.suppress(InputError):
            newest, step = find_model(export_path).manifest(), read_manifest(source).step
            if isinstance(newest, Description) and self._has_current_test_figures(newest):
                return (newest.step, newest.quantize) == (step, self._config.quantize)
        return False

    def _has_current_test_figures(self, file: Description) -> bool:
        test = self._data.splits.get("test")
        if not (file.figures and test):
            return True
        current = sample_of("test", test, self._data.class_names)
        return current.fingerprint == file.figures.sample.fingerprint


class _OneFormatExporter(EdgeExporter):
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
        file_format = FILE_FORMATS[self._FORMAT]
        super().__init__(file_format, data, config, name=name, source=source, graph_of=graph_of)


class TFLiteExporter(_OneFormatExporter):
    """Writes `<version>/model.tflite`, once LiteRT has scored it on `data`'s validation split."""

    _FORMAT = "tflite"


class OnnxExporter(_OneFormatExporter):
    """Writes `<version>/model.onnx`, once ONNX Runtime has scored it on the validation split."""

    _FORMAT = "onnx"
