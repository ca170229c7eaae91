"""Numbered folders in a store, which has no rename to make one appear whole.

TensorFlow Serving takes a numbered folder for a version as soon as any file lies under it. If
`saved_model.pb` is missing, the load fails and is tried again, by default five times a minute
apart. If that file is there and the variables are not, the version loads and fails every request.
So the slow upload goes to a name that is no number, the store itself then copies the files into
place within seconds, and `saved_model.pb` comes last.
"""

import contextlib
import posixpath
import re
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from estimator_cls.errors import InputError
from estimator_cls.storage.store import Store, StoreError, in_parallel

__all__ = ["GRAPH", "abandoned", "is_last", "numbered_folder", "publish", "whole_folders"]

GRAPH = "saved_model.pb"
# Each is written last in its folder and deleted first, and so shows that the folder is whole.
_LAST = (GRAPH, "saved_model.pbtxt", "model.tflite", "model.onnx", "state.json")
_STAGING = "uploading-"
_ABANDONED_SECONDS = 24 * 3600


def numbered_folder(key: str) -> str:
    """Give the version's or checkpoint's folder in which a key lies, or "" if there is none."""
    found = re.match(r"((?:[^/]+/)*?[0-9]+)/", key)
    return found[1] if found else ""


def is_last(key: str) -> bool:
    """Whether a file is the one that shows its numbered folder to be whole."""
    folder, name = posixpath.split(key)
    return name in _LAST and folder == numbered_folder(key) != ""


def whole_folders(keys: Iterable[str], parent: str) -> dict[int, str]:
    """Find the whole numbered folders directly in `parent`, by their numbers, lowest first."""
    folders = (posixpath.split(posixpath.dirname(key)) for key in keys if is_last(key))
    own = sorted((int(name), name) for above, name in folders if above == parent)
    return {number: posixpath.join(parent, name) for number, name in own}


def publish(store: Store, local: Path, folder: str) -> None:
    """Upload the SavedModel in `local` as the version `folder`."""
    names = [file.relative_to(local).as_posix() for file in local.rglob("*") if file.is_file()]
    staging = posixpath.join(posixpath.dirname(folder), _STAGING + posixpath.basename(folder))

    def place(name: str) -> None:
        store.copy(f"{staging}/{name}", f"{folder}/{name}", local / name)

    try:
        list(in_parallel(lambda name: store.upload(local / name, f"{staging}/{name}"), names))
        list(in_parallel(place, [name for name in names if name != GRAPH]))
        place(GRAPH)
    except BaseException:
        # A server that restarts would find nothing to load in a highest version that is not whole.
        with contextlib.suppress(StoreError, InputError):
            store.delete([f"{folder}/{GRAPH}"])
            store.delete([f"{place}/{name}" for place in (folder, staging) for name in names])
        raise
    with contextlib.suppress(StoreError, InputError):  # A later upload clears what is left.
        store.delete([f"{staging}/{name}" for name in names])


def abandoned(keys: Collection[str], only_writer: bool) -> list[str]:
    """List what killed uploads have left. Unless we are the `only_writer`, it must be old."""
    whole, left = {numbered_folder(key) for key in keys if is_last(key)}, set()
    for key in keys:
        found = re.match(rf"((?:[^/]+/)*?){_STAGING}([0-9]+)/", key)
        if found and (only_writer or int(found[2]) < time.time() - _ABANDONED_SECONDS):
            folder = found[1] + found[2]
            left |= {found[0]} if folder in whole else {found[0], f"{folder}/"}
    return [key for key in keys if key.startswith(tuple(left))]
