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
import uuid
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from estimator_cls.errors import InputError
from estimator_cls.formats.registry import FILE_FORMATS
from estimator_cls.storage.store import DeniedError, Store, Stored, StoreError, in_parallel
from estimator_cls.support.records import RecordFormat

__all__ = [
    "GRAPH",
    "clear_killed_uploads",
    "is_last",
    "is_staged",
    "numbered_folder",
    "publish",
    "whole_folders",
]

GRAPH = "saved_model.pb"
# Each is written last in its folder and deleted first, and so shows that the folder is whole.
_PLAN_FORMAT = RecordFormat(lambda fields: dict[str, int](fields["sizes"]))
_LAST = (
    GRAPH,
    "saved_model.pbtxt",
    "state.json",
    *(record.file_name for record in FILE_FORMATS.values()),
)
# The first file of a staging folder. It lists the others, and so shows that they are ours.
_PLAN = "estimator-cls-upload.json"
_PLAN_KEY = re.compile(rf"(.*/|)uploading-([0-9]+)-[0-9a-f]+/{re.escape(_PLAN)}")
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
    numbered = sorted((int(name), name) for above, name in folders if above == parent)
    return {number: posixpath.join(parent, name) for number, name in numbered}


def is_staged(key: str) -> bool:
    """Whether a key lies in a folder from which a version is copied into place."""
    return bool(re.search(r"(^|/)uploading-[0-9]+[-/]", key))


def publish(store: Store, local: Path, folder: str) -> None:
    """Upload the SavedModel in `local` as the version `folder`."""
    files = (file for file in local.rglob("*") if file.is_file() and file != local / GRAPH)
    sizes = {file.relative_to(local).as_posix(): file.stat().st_size for file in files}
    parent, number = posixpath.split(folder)
    staging = posixpath.join(parent, f"uploading-{number}-{uuid.uuid4().hex[:12]}")

    def stage(name: str) -> None:
        store.upload(local / name, f"{staging}/{name}")

    def place(name: str) -> None:
        store.copy(f"{staging}/{name}", f"{folder}/{name}", sizes[name])

    is_half_placed = False
    try:
        store.write(f"{staging}/{_PLAN}", _PLAN_FORMAT.dumps({"sizes": sizes}))
        list(in_parallel(stage, list(sizes)))
        if store.file(f"{folder}/{GRAPH}"):
            raise StoreError(
                f"Another upload has taken the number of {store.url}/{folder}. "
                "Run the same command again."
            )
        is_half_placed = True
        list(in_parallel(place, list(sizes)))
        # An upload appears whole in every store, which a copy does not.
        store.upload(local / GRAPH, f"{folder}/{GRAPH}")
        is_half_placed = False
    finally:
        with contextlib.suppress(StoreError, DeniedError):  # A later upload clears what is left.
            # A server that restarts would find nothing to load in a highest version that is half.
            if is_half_placed and not store.file(f"{folder}/{GRAPH}"):
                store.delete([f"{folder}/{name}" for name in sizes])
            store.delete([f"{staging}/{name}" for name in sizes])
            store.delete([f"{staging}/{_PLAN}"])


def _planned_sizes(store: Store, plan_key: str) -> dict[str, int] | None:
    with contextlib.suppress(InputError):  # A later release's upload is left for it to clear.
        return _PLAN_FORMAT.loads(store.read(plan_key) or b"", plan_key)
    return None


def clear_killed_uploads(
    store: Store, listing: Mapping[str, Stored], ended: Collection[str] = ()
) -> None:
    """Delete the files that a killed `publish` had listed in its plan, and no others.

    An upload may still be going on, unless it is a day old or its version is among the `ended`.
    """
    for plan_key in listing:
        found = _PLAN_KEY.fullmatch(plan_key)
        if not found:
            continue
        staging, folder = posixpath.dirname(plan_key), found[1] + found[2]
        # A version's number is never lower than the time at which it was made.
        is_old = int(found[2]) < time.time() - _ABANDONED_SECONDS
        sizes = _planned_sizes(store, plan_key) if is_old or folder in ended else None
        if sizes is None:
            continue
        places = [staging] if f"{folder}/{GRAPH}" in listing else [folder, staging]
        planned = {f"{place}/{name}": size for place in places for name, size in sizes.items()}
        store.delete([key for key in planned.keys() & listing if listing[key].size == planned[key]])
        store.delete([plan_key])
