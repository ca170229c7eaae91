"""The base of the exporters that write verified SavedModels."""

import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from estimator_cls.errors import InputError
from estimator_cls.estimator.callbacks import Exporter, Metrics
from estimator_cls.estimator.estimator import Estimator
from estimator_cls.estimator.receiver import ReceiverFn
from estimator_cls.estimator.signatures import Signatures
from estimator_cls.estimator.versions import latest_version, prune_versions, publish_version
from estimator_cls.runs.manifest import Manifest, read_manifest, write_labels
from estimator_cls.runs.provenance import model_id, record_manifest
from estimator_cls.serving.answers import TOLERANCE
from estimator_cls.serving.verification import Verifier

__all__ = ["SavedModelExporter"]

_log = logging.getLogger(__name__)


class SavedModelExporter(Exporter):
    """The base of the exporters that write SavedModels, each verified before it appears.

    Args:
        name: The name of its folder under `<model_dir>/export`.
        serving_input_receiver_fn: Returns the signatures.
        assets_extra: Files to copy, by their names under `assets.extra/`.
        exports_to_keep: How many versions to keep. None or 0 keeps all.
        labels: The class names, for `assets.extra/labels.txt`.
        model_info: Notes for the manifest, or a function from the checkpoint's path to them.
        tolerance: How far the export's answers may be from the trainer's.
        verifier: One to use, under its own tolerance, which the caller is to close.
        assess: Gives the manifest with its findings, from the checkpoint's path and the manifest.
    """

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: ReceiverFn,
        assets_extra: Mapping[str, str | Path] | None = None,
        *,
        exports_to_keep: int | None = 5,
        labels: Sequence[str] | None = None,
        model_info: Mapping[str, object] | Callable[[str], Mapping[str, object]] | None = None,
        tolerance: float = TOLERANCE,
        verifier: Verifier | None = None,
        assess: Callable[[str, Manifest], Manifest] | None = None,
    ) -> None:
        super().__init__(name)
        if not callable(serving_input_receiver_fn):
            raise TypeError(f"The exporter {name!r} needs a serving_input_receiver_fn to call.")
        if (exports_to_keep or 0) < 0:
            raise ValueError("exports_to_keep cannot be negative. None keeps every version.")
        self._receiver_fn = serving_input_receiver_fn
        self._assets_extra = assets_extra
        self._exports_to_keep = exports_to_keep
        self._labels = labels
        self._model_info = model_info or {}
        self._tolerance = tolerance
        self._assess = assess
        self._verifier, self._owns_verifier = verifier or Verifier(tolerance), not verifier
        # The run's exporters that write the same files from the same weights, this one included.
        self._alike = [self]

    def begin(self, exporters: Sequence[Exporter]) -> None:
        """Find the exporters that write the same files, to share versions and a session with."""
        self._alike = [
            exporter
            for exporter in exporters
            if isinstance(exporter, SavedModelExporter) and exporter._recipe() == self._recipe()
        ]
        first = self._alike[0]
        self._verifier, self._owns_verifier = first._verifier, first._owns_verifier

    def close(self) -> None:
        """Close the sessions that verify the exports."""
        if self._owns_verifier:
            self._verifier.close()

    def export_checkpoint(
        self, estimator: Estimator, export_path: Path, checkpoint_path: str, metrics: Metrics
    ) -> Path:
        """Write a new version outside training, and delete none. `metrics` has `global_step`."""
        manifest = self._manifest(checkpoint_path, metrics)
        return self._write(estimator, export_path, checkpoint_path, manifest)

    def _manifest(self, checkpoint_path: str, metrics: Metrics) -> Manifest:
        info = self._model_info
        manifest = Manifest(
            id=model_id(checkpoint_path),
            step=int(metrics["global_step"]),
            metrics={name: value for name, value in metrics.items() if name != "global_step"},
            model=dict(info(checkpoint_path) if callable(info) else info),
        )
        return self._assess(checkpoint_path, manifest) if self._assess else manifest

    def _published(self, export_path: Path) -> Manifest | None:
        """The manifest of the newest version: the disk, not memory, says what has been exported."""
        version = latest_version(export_path)
        try:
            return read_manifest(version) if version else None
        except InputError:
            return None

    def _publish(
        self, estimator: Estimator, export_path: Path, checkpoint_path: str, metrics: Metrics
    ) -> Path | None:
        manifest = self._manifest(checkpoint_path, metrics)
        version = None
        newest = self._published(export_path)
        if newest is None or newest.step != manifest.step:
            if twin := self._twin(export_path, manifest):
                version = publish_version(
                    export_path, lambda folder: shutil.copytree(twin, folder, dirs_exist_ok=True)
                )
            else:
                version = self._write(estimator, export_path, checkpoint_path, manifest)
            _log.info("Exported and verified step %d: %s", manifest.step, version)
        prune_versions(export_path, self._exports_to_keep)
        return version

    def _write(
        self, estimator: Estimator, export_path: Path, checkpoint_path: str, manifest: Manifest
    ) -> Path:
        def finish(folder: Path, signatures: Signatures) -> None:
            if self._labels is not None:
                write_labels(folder, self._labels)
            record_manifest(folder, manifest)
            self._verifier.record_and_verify(folder, signatures)

        return Path(
            estimator.export_saved_model(
                export_path,
                self._receiver_fn,
                self._assets_extra,
                checkpoint_path=checkpoint_path,
                before_publish=finish,
            )
        )

    def _twin(self, export_path: Path, manifest: Manifest) -> Path | None:
        """A version that another exporter of this run has made, and verified, of the same thing."""
        for exporter in self._alike:
            folder = export_path.with_name(exporter.name)
            if self._published(folder) == manifest:
                return latest_version(folder)
        return None

    def _recipe(self) -> tuple[object, ...]:
        return self._receiver_fn, self._assets_extra, self._labels, self._tolerance
