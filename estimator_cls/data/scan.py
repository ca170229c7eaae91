"""The parallel, cached scan: every image is decoded once before anything relies on it."""

import functools
import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.data.convert import reads_heic
from estimator_cls.data.images.probe import Probe, probe_all
from estimator_cls.data.images.scientific import Traits
from estimator_cls.data.index import Source
from estimator_cls.data.memo import Memo, stamp_of
from estimator_cls.data.sampling import spread
from estimator_cls.errors import counted
from estimator_cls.support.meter import metered
from estimator_cls.support.urls import Location

__all__ = ["scan", "worker_count"]

_CHUNK = 64
# Threads start at once, but take turns at Pillow's Python code, which is most of the work on a
# small image. From this many images on, processes repay their start-up.
_PROCESSES_FROM = 8000
_log = logging.getLogger(__name__)


def worker_count(config: DataConfig) -> int:
    """Return `config.threads`, or if that is 0, the number of usable cores up to 16."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return config.threads or min(cores or 1, 16)


def scan(
    sources: Iterable[Source],
    origin: Location,
    config: DataConfig,
    cache_dir: Path | None,
    most: int | None = None,
) -> dict[Source, Probe]:
    """Probe each source that is new or has changed since `origin` was last scanned.

    With `most`, only that many are probed, evenly spread, and the rest are not in the result.
    """
    memo = Memo(cache_dir, "scans", str(origin), config.max_megapixels, config.bands, reads_heic())
    remembered = memo.read() or {}
    stamp = functools.lru_cache(maxsize=1)(stamp_of)  # Records come many to a file.
    found: dict[Source, Probe] = {}
    keys: dict[Source, str] = {}
    for source in sources:
        try:
            key = f"{source.path}|{source.offset}|{source.raw_shape}|{stamp(source.path)}"
        except (FileNotFoundError, NotADirectoryError, ValueError):
            found[source] = Probe(fault="file not found")
        except OSError as error:
            found[source] = Probe(fault=f"cannot be read: {error.strerror}")
        else:
            keys[source] = key
            if key in remembered:
                probe = Probe(*remembered[key])
                found[source] = probe._replace(traits=probe.traits and Traits(*probe.traits))

    fresh = [source for source in keys if source not in found]
    fresh = [fresh[at] for at in spread(len(fresh), most)] if most else fresh
    if fresh:
        _log.info("Checking %s.", counted(len(fresh), "image"))
        try:
            found.update(zip(fresh, _probe_in_parallel(fresh, config), strict=True))
        finally:  # Even an interrupted scan shortens the next one.
            # No fault is kept: a decoder that runs out of memory may call the file damaged.
            done = (source for source in keys if source in found and not found[source].fault)
            memo.write({keys[source]: found[source] for source in done})
    return found


def _executor(count: int, workers: int) -> Executor:
    if count < _PROCESSES_FROM or workers == 1:
        return ThreadPoolExecutor(workers)
    # Unlike multiprocessing, loky neither forks a process that may hold TensorFlow's threads nor
    # runs the user's script again. The time-out ends workers whose parent was killed.
    from joblib.externals.loky import ProcessPoolExecutor

    return ProcessPoolExecutor(workers, timeout=10)


def _probe_in_parallel(sources: list[Source], config: DataConfig) -> Iterator[Probe]:
    workers = worker_count(config)
    chunks = [sources[start : start + _CHUNK] for start in range(0, len(sources), _CHUNK)]
    with _executor(len(sources), workers) as pool:
        futures = [
            pool.submit(probe_all, chunk, config.max_megapixels, config.bands) for chunk in chunks
        ]
        try:
            for probes in metered(map(Future.result, futures), len(sources), "Checking"):
                yield from probes
        finally:
            for future in futures:
                future.cancel()
