"""What a run still has to do, and how a finished one gets back files that it has lost."""

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from estimator_cls.config import Config
from estimator_cls.data.index import DataIndex
from estimator_cls.data.layout import some
from estimator_cls.metrics.assessment import sample_of
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import LABELS_FILE, MANIFEST_FILE, read_manifest
from estimator_cls.support import atomic
from estimator_cls.support.checksums import checksum_of
from estimator_cls.support.records import RecordFormat
from estimator_cls.training import resume

__all__ = ["WorkLeft", "missing_or_damaged_files", "reopen", "work_left", "write_checksums"]

_log = logging.getLogger(__name__)
_CHECKSUMS = RecordFormat(lambda fields: dict[str, str](fields["crc32"]))


@dataclass(frozen=True)
class WorkLeft:
    """What a training command finds to do in a run folder."""

    # Whether there are steps to take, or files to write.
    is_unfinished: bool = False
    # The files that are missing or damaged, although training has ended.
    damaged_files: Sequence[Path] = ()
    # Whether the run is finished and whole, but was scored on other test images.
    new_test_images: bool = False

    @property
    def is_nothing(self) -> bool:
        """Whether the command can leave the run as it is."""
        return not (self.is_unfinished or self.new_test_images)


def work_left(
    run: RunFolder, config: Config, index: DataIndex, changes: Collection[str], retests: bool
) -> WorkLeft:
    """Look at a run, whose settings with the keys in `changes` the command would change."""
    damaged = missing_or_damaged_files(run, config) if resume.has_ended(run) else []
    if damaged or not resume.is_finished(run, config, len(index.splits["train"]), changes):
        return WorkLeft(is_unfinished=True, damaged_files=damaged)
    if retests and _has_new_test_images(run, index):
        _log.info("%s has finished, but its test images have changed. Scoring those.", run.path)
        return WorkLeft(new_test_images=True)
    return WorkLeft()


def _settled_files(run: RunFolder, config: Config) -> Iterator[Path]:
    """The files that nothing changes once the run has ended. Users may edit the others."""
    yield from (run.summary_file, run.labels_file, run.skipped_file, run.answers_file)
    yield from (run.metrics_file, run.examples_file, run.split_file, run.trained_on_file)
    yield from (run.network_file, run.packages_file, run.held_out_file)
    if newest := run.checkpoints.latest():
        yield from Path(newest).parent.glob("model.ckpt.*")
    for version in filter(None, map(run.newest_export, config.export.exporters)):
        yield from (version / name for name in ("saved_model.pb", MANIFEST_FILE, LABELS_FILE))
        yield from (*version.glob("variables/*"), *version.glob("model.*"))


def write_checksums(run: RunFolder, config: Config) -> None:
    """Record the finished run's files. It is the last thing that a run writes."""
    files = (file for file in _settled_files(run, config) if file.exists())
    sums = {str(file.relative_to(run.path)): checksum_of(file) for file in files}
    _CHECKSUMS.write(run.checksums_file, {"crc32": sums})


def _changed_files(run: RunFolder) -> list[Path]:
    """List the files whose checksums have changed, or none if the record cannot be read."""
    recorded = _CHECKSUMS.read(run.checksums_file) or {}
    files = {run.path / name: checksum for name, checksum in recorded.items()}
    return [file for file, checksum in files.items() if checksum_of(file) != checksum]


def _is_whole_page(path: Path) -> bool:
    text = path.read_bytes() if path.is_file() else b""
    return text.rstrip().endswith(b"</html>") and b"\0" not in text


def missing_or_damaged_files(run: RunFolder, config: Config) -> list[Path]:
    """List the files that a finished run should have, and that are missing or damaged."""
    summary, found = run.read_summary(), _changed_files(run)
    if not {"steps", "best"} <= summary.keys():
        found.append(run.summary_file)
    pages = [run.report_file, *([run.comparison_file] if "comparison" in summary else [])]
    found += [page for page in pages if not _is_whole_page(page)]
    found += [
        run.exports / name
        for name in config.export.exporters
        if not (run.newest_export(name) or run.refusal_file(name).exists())
    ]
    # A kill just before the record may also have cut the comparison off.
    if run.split_file.exists() and not run.checksums_file.exists():
        found.append(run.checksums_file)
    return list(dict.fromkeys(found))


def _has_new_test_images(run: RunFolder, index: DataIndex) -> bool:
    """Whether the best export was scored on other test images, or other labels, than these."""
    test, export = index.splits.get("test"), run.newest_export()
    figures = read_manifest(export).figures if export else None
    if not (test and figures):
        return False
    return sample_of("test", test, index.class_names).fingerprint != figures.sample.fingerprint


def reopen(run: RunFolder, work: WorkLeft) -> None:
    """Get a run that has ended ready to write its files again. Nothing damaged is deleted."""
    damaged = work.damaged_files
    if damaged:
        names = dict.fromkeys("/".join(file.relative_to(run.path).parts[:2]) for file in damaged)
        _log.info(
            "Completing %s, where these are missing or damaged: %s.", run.path, some(names, 9)
        )
    if run.metrics_file in damaged:
        _log.warning("%s is damaged and cannot be made again.", run.metrics_file)
    inside = [file.relative_to(run.exports) for file in damaged if file.is_relative_to(run.exports)]
    for version in {run.exports.joinpath(*file.parts[:2]) for file in inside if file.parts[1:]}:
        if version.exists():
            aside = version.rename(version.with_name(f"damaged-{version.name}-{time.time_ns()}"))
            _log.warning("%s is damaged, and is exported again. It is now %s.", version, aside.name)
    state = run.checkpoints.newest_state()
    if state and state.stop_reason and (damaged or work.new_test_images):
        state.exports_due = True  # Each exporter then writes what its folder lacks.
        run.checkpoints.update_state(state)
    atomic.remove(run.checksums_file)
