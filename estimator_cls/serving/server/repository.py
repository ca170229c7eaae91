"""Finds versions on disk, loads them, and swaps them without a gap."""

import contextlib
import gc
import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from tensorflow_serving.apis.get_model_metadata_pb2 import SignatureDefMap

from estimator_cls.errors import InputError, RunError
from estimator_cls.predictors.edge_model import EdgeModel
from estimator_cls.predictors.graph_model import GraphModel
from estimator_cls.predictors.served_model import ServedModel
from estimator_cls.predictors.status import ServingError, StatusCode, invalid
from estimator_cls.runs.findings import Finding, blocking
from estimator_cls.runs.model_paths import edge_file_in, find_model
from estimator_cls.serving.server.metrics import Metrics
from estimator_cls.serving.server.options import ModelSource, ServerOptions
from estimator_cls.serving.transport import ModelAddress
from estimator_cls.serving.warmup import replay_warmup
from estimator_cls.storage.staging import fetch_versions
from estimator_cls.storage.store import Store
from estimator_cls.support.urls import Location, as_url, local

__all__ = ["Repository", "Servable"]

_log = logging.getLogger(__name__)


class Servable(NamedTuple):
    """A loaded version. A request that holds one can finish even if it is unloaded meanwhile."""

    name: str
    version: int
    model: ServedModel

    def signature_map(self) -> SignatureDefMap:
        """Return every signature of the graph, as a metadata reply carries them."""
        return SignatureDefMap(signature_def=dict(self.model.meta_graph.signature_def))


@dataclass(frozen=True)
class Version:
    """The state of one version, with its model if it is loaded or its error if it failed."""

    state: Literal["LOADING", "AVAILABLE", "END"]
    model: ServedModel | None = None
    code: StatusCode = StatusCode.OK
    error: str = ""
    failures: int = 0  # Since it was last selected.
    failed_at: float = 0.0
    files: frozenset[tuple[Path, int, int]] = frozenset()  # As they were when it failed.


class Repository:
    """The models being served and their versions, kept in step with the folders on disk.

    One thread at a time calls `configure` and `poll`; any thread may look versions up.
    Lookups take no lock: each change replaces a whole dict, so they see it before or after.
    """

    def __init__(self, options: ServerOptions, metrics: Metrics) -> None:
        self._options = options
        self._metrics = metrics
        self._sources: dict[str, ModelSource] = {}
        self._versions: dict[str, dict[int, Version]] = {}
        self._unreadable: Location | None = None

    def configure(self, sources: Sequence[ModelSource]) -> None:
        """Replace the list of models. The next `poll` loads and unloads to match."""
        for source in sources:
            self._check_source(source)
        self._sources = {source.name: source for source in sources}

    def poll(self) -> None:
        """Bring the loaded versions in line with the folders."""
        listings: dict[str, dict[int, Path]] = {name: {} for name in self._versions}
        for source in self._sources.values():
            try:
                found = _list(source)
            except (OSError, InputError, RunError) as error:
                # An unmounted volume must not unload anything.
                reason = getattr(error, "strerror", None) or str(error).rstrip(".")
                if self._unreadable != source.base_path:
                    _log.warning("Cannot list %s: %s.", source.base_path, reason)
                self._unreadable = source.base_path
                return
            listings[source.name] = {number: found[number] for number in source.select(found)}
        self._unreadable = None
        for name, selected in listings.items():
            for number, path in selected.items():
                if self._should_load(name, number, path):
                    self._load(name, number, path)
            self._retire(name, selected)

    def waiting_for(self) -> list[ModelSource]:
        """List the models that have no loaded version."""
        return [source for name, source in self._sources.items() if not self._loaded(name)]

    def names(self) -> list[str]:
        """List the models that are configured."""
        return list(self._sources)

    def knows(self, name: str) -> bool:
        """Tell whether a model of this name is configured."""
        return name in self._sources

    def versions(self, name: str) -> dict[int, Version]:
        """Return every version of a model seen so far, highest first."""
        return dict(sorted(self._versions.get(name, {}).items(), reverse=True))

    def servable(self, address: ModelAddress) -> Servable:
        """Find the loaded version that a request asks for: by default, the highest."""
        name, version, label = address
        if label is not None:
            source = self._sources.get(name)
            version = source.labels.get(label) if source else None
            if version is None:
                raise invalid(f"Unrecognized servable version label: {label}")
        loaded = self._loaded(name)
        number = max(loaded, default=None) if version is None else version
        if number is None or number not in loaded:
            wanted = f"Latest({name})" if version is None else f"Specific({name}, {version})"
            raise ServingError(StatusCode.NOT_FOUND, f"Servable not found for request: {wanted}")
        return Servable(name, number, loaded[number])

    def close(self) -> None:
        """Drop every version, so that its memory can be freed."""
        self._versions = {}

    def _loaded(self, name: str) -> dict[int, ServedModel]:
        versions = self._versions.get(name, {})
        return {number: entry.model for number, entry in versions.items() if entry.model}

    def _set(self, name: str, number: int, entry: Version) -> None:
        versions = {**self._versions.get(name, {}), number: entry}
        self._versions = {**self._versions, name: versions}

    def _check_source(self, source: ModelSource) -> None:
        before = self._sources.get(source.name)
        url = as_url(source.base_path)
        if url and not before:
            Store(url).listing(1)  # A missing driver or wrong credentials will not mend themselves.
        if before and before.base_path != source.base_path:
            raise InputError(f"Model {source.name}: restart the server to change its base_path.")
        if not (url or source.is_version) and _is_one_version(local(source.base_path)):
            raise InputError(
                f"{source.base_path} is one version, but a base path holds numbered versions. "
                "Give its parent folder, or use --model."
            )
        for label, number in source.labels.items():
            moved = before is not None and before.labels.get(label, number) != number
            excused = self._options.allow_labels_for_unavailable_versions and not moved
            if not excused and number not in self._loaded(source.name):
                remedy = (
                    "Load the version first."
                    if moved
                    else "Pass --allow_version_labels_for_unavailable_models."
                )
                raise InputError(
                    f"Model {source.name}: the label {label} points at version {number}, "
                    f"which is not available. {remedy}"
                )

    def _should_load(self, name: str, number: int, path: Path) -> bool:
        entry = self._versions.get(name, {}).get(number)
        if entry is None or not entry.failures:
            return entry is None or entry.model is None
        due = time.monotonic() - entry.failed_at >= self._options.load_retry_seconds
        # Changed files usually mean that the folder was still being copied.
        return (due and entry.failures <= self._options.load_retries) or _files(path) != entry.files

    def _load(self, name: str, number: int, path: Path) -> None:
        before = self._versions.get(name, {}).get(number, Version("END"))
        self._set(name, number, Version("LOADING"))
        files = _files(path)
        try:
            file = edge_file_in(path)
            model = EdgeModel(file) if file else GraphModel(path)
            if self._options.warmup:
                started = time.perf_counter()
                replay_warmup(model, path)
                micros = (time.perf_counter() - started) * 1e6
                printable_path = bytes(path).decode(errors="backslashreplace")
                self._metrics.warmup_latency.labels(printable_path, "OK").observe(micros)
        except Exception as error:  # Whatever is wrong with this version, the others go on.
            code = error.code if isinstance(error, ServingError) else StatusCode.UNKNOWN
            failed = Version(
                "END", None, code, str(error), before.failures + 1, time.monotonic(), files
            )
            self._set(name, number, failed)
            _log.warning("%s version %d failed to load: %s", name, number, error)
        else:
            self._set(name, number, Version("AVAILABLE", model))
            _log.info("%s version %d is available", name, number)
            for finding in blocking(_findings(path)):
                _log.warning("The gate refuses %s version %d. %s", name, number, finding)

    def _retire(self, name: str, selected: dict[int, Path]) -> None:
        loaded = set(self._loaded(name))
        leaving = sorted(loaded - set(selected))
        if selected and not loaded & set(selected):
            leaving = leaving[:-1]  # Its replacement is broken, so the highest goes on serving.
        for number in leaving:
            # Not closed here: the session is freed when the last request lets go of it.
            self._set(name, number, Version("END"))
            _log.info("%s version %d is unloaded", name, number)
        for number, entry in self._versions.get(name, {}).items():
            if entry.failures and number not in selected:
                self._set(name, number, replace(entry, failures=0))
        if leaving:
            gc.collect()  # A graph is full of reference cycles, and may hold folded weights.


def _findings(version: Path) -> list[Finding]:
    try:
        return find_model(version).manifest().findings
    except InputError:  # Another program's SavedModel has no manifest.
        return []


def _is_one_version(path: Path) -> bool:
    return (path / "saved_model.pb").exists() or edge_file_in(path) is not None


def _list(source: ModelSource) -> dict[int, Path]:
    if source.is_version:
        number = _version_number(source.base_path.name)
        return {1 if number is None else number: local(source.base_path)}
    if url := as_url(source.base_path):
        return fetch_versions(url, None, source.select)
    folders = sorted(local(source.base_path).iterdir())
    entries = ((_version_number(path.name), path) for path in folders)
    return {number: path for number, path in entries if number is not None}


def _version_number(name: str) -> int | None:
    return int(name) if re.fullmatch("-?[0-9]+", name) and abs(int(name)) < 2**63 else None


def _files(folder: Path) -> frozenset[tuple[Path, int, int]]:
    found = set()
    with contextlib.suppress(OSError):  # It may be changing under us; the next poll looks again.
        for path in (folder, *folder.rglob("*")):
            stat = path.stat()
            found.add((path, stat.st_size, stat.st_ctime_ns))
    return frozenset(found)
