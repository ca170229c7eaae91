"""Reads the variables of an earlier run, a Keras file or a TF1 checkpoint, by name."""

import io
import zipfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import tensorflow as tf

from estimator_cls.errors import InputError, one_line
from estimator_cls.estimator.checkpoints.tensor_files import read_tensors
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.model_paths import find_checkpoint

__all__ = ["Weights", "numbered", "read_weights"]

_AVERAGE = "/ExponentialMovingAverage"


@dataclass(frozen=True)
class Weights:
    """Another model's variables by name, and their moving averages."""

    values: dict[str, np.ndarray]
    averages: dict[str, np.ndarray] = field(default_factory=dict)
    # Known for a run's checkpoint only.
    class_names: list[str] | None = None


def numbered(names: Iterable[str]) -> list[str]:
    """Make names distinct. Keras allows two variables one path, so the second becomes `path-2`."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(f"{name}-{seen[name]}" if seen[name] > 1 else name)
    return distinct


def read_weights(path: Path) -> Weights:
    """Read a run's checkpoint, a Keras file or a TF1 checkpoint."""
    try:
        if path.suffix in (".keras", ".h5", ".hdf5") and path.is_file():
            return Weights(_keras_file(path))
        if RunFolder.containing(path):
            return _run_checkpoint(*find_checkpoint(path))
        return _tf1_checkpoint(path)
    except (OSError, LookupError, zipfile.BadZipFile, tf.errors.OpError) as error:
        reason = one_line(error, 200)
        raise InputError(
            f"train.warm_start.path: cannot read {path} ({reason}). Copy it again, or give another."
        ) from error


def _run_checkpoint(run: RunFolder, prefix: str) -> Weights:
    found: dict[str, list[tuple[str, np.ndarray]]] = {"classifier": [], "averages": []}
    for key, value in read_tensors(prefix).items():
        owner, *place = key.split("/", 2)
        if owner in found:
            found[owner].append((place[1].removesuffix(":0"), value))
    names, values = zip(*found["classifier"], strict=True)
    named = dict(zip(numbered(names), values, strict=True))
    return Weights(named, dict(found["averages"]), list(run.read_labels()))


def _tf1_checkpoint(path: Path) -> Weights:
    if path.is_dir():
        indexes = sorted(path.glob("*.index"), key=lambda index: index.stat().st_mtime)
        newest = tf.train.latest_checkpoint(str(path)) or (indexes and indexes[-1])
        path = Path(newest) if newest else path
    if path.suffix in (".index", ".meta") or path.suffix.startswith(".data-"):
        path = path.with_suffix("")
    if not (path.is_file() or Path(f"{path}.index").exists()):
        raise InputError(
            f"train.warm_start.path: there are no weights at {path}. Give a run folder, one of its "
            "checkpoints, a .keras or .h5 file, or a TF1 checkpoint."
        )
    tensors = read_tensors(path)
    averages = {k.removesuffix(_AVERAGE): v for k, v in tensors.items() if k.endswith(_AVERAGE)}
    return Weights({k: v for k, v in tensors.items() if not k.endswith(_AVERAGE)}, averages)


def _keras_file(path: Path) -> dict[str, np.ndarray]:
    """Read variables by layer path, and by each unique end of it, as a network may be nested."""
    import h5py

    source: Path | io.BytesIO = path
    if path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            source = io.BytesIO(archive.read("model.weights.h5"))
    paths: list[tuple[list[str], np.ndarray]] = []

    def visit(name: str, item: h5py.HLObject) -> None:
        parts = name.removesuffix(":0").split("/")
        if not isinstance(item, h5py.Dataset) or parts[0].startswith("optimizer"):
            return
        if parts[-2:-1] == ["vars"]:  # Keras 3 numbers a layer's variables, and notes its name.
            owners = (file.get("/".join([*parts[:n], "vars"])) for n in range(1, len(parts) - 1))
            layers = [o.attrs["name"] for o in owners if o is not None and "name" in o.attrs]
            parts = [*layers, parts[-1]]
        paths.append((parts, np.asarray(item)))

    with h5py.File(source, "r") as file:
        file.visititems(visit)
    ends = [("/".join(parts[n:]), value) for parts, value in paths for n in range(len(parts) - 1)]
    counts = Counter(name for name, _ in ends)
    return {name: value for name, value in ends if counts[name] == 1}
