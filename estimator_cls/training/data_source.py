"""The examples that a config stands for: those of `--data`, an input plug-in or the demo."""

import contextlib
import functools
import hashlib
import inspect
import io
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from estimator_cls.config import Config
from estimator_cls.data.data_record import read_data_record
from estimator_cls.data.demo import write_digits
from estimator_cls.data.index import DataIndex
from estimator_cls.data.loading import load_training_data
from estimator_cls.data.memo import build_once, seal
from estimator_cls.data.readers import data_name
from estimator_cls.data.upgrade import as_first_read
from estimator_cls.errors import InputError, counted
from estimator_cls.plugins import call_plugin, load_plugin, plugin_errors, plugin_file
from estimator_cls.runs.findings import Finding
from estimator_cls.runs.folder import RunFolder, previous_run
from estimator_cls.support import atomic, cache
from estimator_cls.support.urls import Location, as_location, with_urls
from estimator_cls.training.held_out import as_recorded

__all__ = ["is_demo", "load_index", "reading_findings", "run_name", "split_source"]

_log = logging.getLogger(__name__)
_KEYS = {"path", "image", "label", "labels", "split", "group"}


def is_demo(config: Config) -> bool:
    """Whether the config names no data, and so means the digits demo."""
    return not config.data.path and not config.plugins.input


def run_name(config: Config) -> str:
    """The default name of the run folder, which follows the teacher's or the data's."""
    if teacher := config.train.teacher:
        run = RunFolder.containing(teacher)
        return f"{(run.path if run else teacher).name}-student"
    if config.data.path:
        return data_name(config.data.path)
    return (config.plugins.input or "demo").rpartition(":")[2]


def split_source(config: Config) -> RunFolder | None:
    """Find the earlier run whose images keep their side of a split that a new run draws."""
    teacher = config.train.teacher
    return previous_run(config) or (RunFolder.containing(teacher) if teacher else None)


def load_index(config: Config, run: RunFolder | None = None) -> DataIndex:
    """Load a config's examples, split as training splits them, or as a `run` has split them."""
    if run and run.started:
        as_in = run if run.split_file.exists() else None
    else:
        as_in = split_source(config)
    cache_dir = config.project.cache_dir
    if config.plugins.input:
        with plugin_errors(InputError):
            path = _plugged_in(config.plugins.input, config)
    else:
        path = config.data.path or write_digits(cache_dir)
    data = config.data.model_copy(update={"path": path})
    load = functools.partial(
        load_training_data, data, seed=config.train.seed, cache_dir=cache_dir, as_in=as_in
    )
    if not (run and run.started):
        return load()
    record = read_data_record(run.examples_file)
    with contextlib.suppress(InputError):  # A resume says what to do about a damaged label file.
        load = functools.partial(load, known_classes=run.read_labels())
    if record and record.readings is None:
        return as_recorded(as_first_read(run, data, cache_dir, load), run)
    return as_recorded(load(readings=record.readings or () if record else ()), run)


def reading_findings(index: DataIndex) -> Iterator[Finding]:
    """Yield a finding for each doubt about how the data was read, and one for its bad files."""
    for warning in index.layout.warnings:
        remedy = "`estimator-cls describe` shows how the data is read."
        yield Finding.of("data_layout", with_urls(warning), remedy)
    if bad := sum(item.bad for item in index.skipped):
        yield Finding.of(
            "bad_files",
            f"{counted(bad, 'file or row was', 'files or rows were')} unusable, and skipped.",
            "Repair or remove them; skipped.csv has the reasons.",
        )


def _plugged_in(reference: str, config: Config) -> Location:
    plugin = load_plugin(reference)
    place, _, name = reference.rpartition(":")
    file = plugin_file(place)
    code = file.read_bytes() if file else place.encode()
    facts = json.dumps([name, config.plugins.options, str(config.data.path)], sort_keys=True)
    key = hashlib.sha256(code + facts.encode()).hexdigest()[:32]
    entry = cache.entry(config.project.cache_dir, "inputs", key)
    folder = entry / "prepared"
    call = functools.partial(call_plugin, reference, config.plugins.options, path=config.data.path)

    if inspect.isclass(plugin):
        plugin = call(plugin)
        if not hasattr(plugin, "examples"):
            raise InputError(f"The input plug-in {reference} needs a method examples(folder).")

    def prepare(staging: Path) -> None:
        staging.mkdir()
        if hasattr(plugin, "prepare"):
            _log.info("Preparing the data of %s, once.", name)
            call(plugin.prepare, folder=staging)

    build_once(config.project.cache_dir, folder, prepare)
    given = call(getattr(plugin, "examples", plugin), folder=folder)
    if not isinstance(given, os.PathLike | Iterable):
        raise InputError(
            f"The input plug-in {reference} returned {given!r}. Return the data's path, or yield "
            "a dict for each example."
        )
    if isinstance(given, str | os.PathLike):
        path = as_location(os.fspath(given))
    else:
        rows = (_row(item, f"{reference}, example {at}", entry) for at, item in enumerate(given, 1))
        path = entry / f"{name}.jsonl"
        atomic.write_text(path, "".join(rows))
    seal(config.project.cache_dir, folder)  # The plug-in may have written there.
    return path


def _row(example: Any, where: str, entry: Path) -> str:
    keys = set(example) if isinstance(example, Mapping) else set()
    if keys - _KEYS or any(
        len(keys & pair) != 1 for pair in ({"path", "image"}, {"label", "labels"})
    ):
        raise InputError(
            f"{where}: expected a dict with path or image, label or labels, and perhaps split and "
            f"group, but got {sorted(map(str, keys)) or type(example).__name__}."
        )
    row = {k: str(example[k]) for k in keys & {"label", "split", "group"} if example[k] is not None}
    if "path" in keys:
        row["path"] = str(Path(example["path"]).absolute())
    else:
        content = _encoded(example["image"], where)
        row["path"] = f"images/{hashlib.sha256(content).hexdigest()[:32]}.img"
        file = entry / row["path"]
        if not file.exists() or file.read_bytes() != content:
            atomic.write_bytes(file, content)
    if "labels" not in keys:
        return json.dumps(row) + "\n"
    labels = [example["labels"]] if isinstance(example["labels"], str) else example["labels"]
    return json.dumps({**row, "labels": [str(label) for label in labels]}) + "\n"


def _encoded(image: object, where: str) -> bytes:
    if isinstance(image, bytes):
        return image
    pixels = np.asarray(image.convert("RGBA") if isinstance(image, Image.Image) else image)
    is_image = pixels.ndim >= 2 and pixels.shape[2:] in ((), (1,), (3,), (4,))
    if pixels.dtype != np.uint8 or not is_image:
        raise InputError(
            f"{where}: the image is {pixels.dtype} of shape {pixels.shape}. Give a file's bytes, "
            "or uint8 pixels of shape [height, width] or [height, width, 3]."
        )
    buffer = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(buffer, "PNG")
    return buffer.getvalue()
