"""TensorFlow's checkpoint files, read and written by name."""

import contextlib
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from estimator_cls.support import atomic

__all__ = [
    "DAMAGE",
    "WILDCARDS",
    "amend_tensors",
    "read_tensors",
    "without_wildcards",
    "write_tensors",
]

# What reading a damaged checkpoint raises. A file that is cut short gives an IndexError.
DAMAGE = (OSError, LookupError, tf.errors.OpError)
WILDCARDS = "*?[\\"


@contextlib.contextmanager
def without_wildcards(folder: Path) -> Iterator[Path]:
    """Yield a path to `folder` that TensorFlow will not read as a pattern, like `photos [2024]`."""
    if not set(str(folder)) & set(WILDCARDS):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "link")
        link.symlink_to(folder.absolute())
        yield link


def write_tensors(prefix: str | Path, tensors: Mapping[str, tf.Variable | np.ndarray]) -> None:
    """Write tensors by name. That is much faster than `tf.train.Checkpoint`."""
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=[tf.convert_to_tensor(value) for value in tensors.values()],
    )


def _amendments(prefix: str | Path) -> dict[str, np.ndarray]:
    try:
        with open(f"{prefix}.fitted.npz", "rb") as file:
            return dict(np.load(file))
    except FileNotFoundError:
        return {}
    except (EOFError, ValueError, zipfile.BadZipFile) as error:
        raise tf.errors.DataLossError(None, None, f"{prefix}.fitted.npz is damaged") from error


def amend_tensors(prefix: str | Path, tensors: Mapping[str, tf.Variable | np.ndarray]) -> None:
    """Give some tensors new values in an extra file, which unlike a bundle appears atomically."""
    with atomic.replacing(f"{prefix}.fitted.npz") as temporary:
        np.savez(temporary, allow_pickle=False, **{**_amendments(prefix), **tensors})


def read_tensors(prefix: str | Path, *keys: str) -> dict[str, np.ndarray]:
    """The named tensors, or all of them in the order of their keys."""
    amended = _amendments(prefix)
    with without_wildcards(Path(prefix).parent) as folder:
        reader = tf.train.load_checkpoint(str(folder / Path(prefix).name))
        return {
            key: amended[key] if key in amended else reader.get_tensor(key)
            for key in keys or sorted(reader.get_variable_to_shape_map())
        }
