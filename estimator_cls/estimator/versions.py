"""Folders of numbered exports, as TensorFlow Serving polls them."""

import errno
import re
import stat
import time
from collections.abc import Callable
from pathlib import Path

from estimator_cls.support import atomic

__all__ = ["exports_folder", "latest_version", "list_versions", "prune_versions", "publish_version"]


def exports_folder(model_dir: str | Path) -> Path:
    """The folder in which each exporter has a folder of versions."""
    return Path(model_dir) / "export"


def _numbered(base: Path) -> dict[int, Path]:
    entries = base.iterdir() if base.is_dir() else ()
    found = {int(entry.name): entry for entry in entries if re.fullmatch("[0-9]+", entry.name)}
    return dict(sorted(found.items()))


def list_versions(base: str | Path) -> list[int]:
    """The version numbers in `base`, lowest first."""
    return list(_numbered(Path(base)))


def latest_version(base: str | Path) -> Path | None:
    """The folder of the highest version in `base`, if there is one."""
    return next(reversed(_numbered(Path(base)).values()), None)


def _follow_umask(folder: Path) -> None:
    """Give every file the umask's permissions, so that another user's server can read it."""
    folder_mode = stat.S_IMODE(folder.stat().st_mode)  # Made by mkdir, so it shows the umask.
    for entry in folder.rglob("*"):
        if not entry.is_symlink():
            entry.chmod(folder_mode if entry.is_dir() else folder_mode & 0o666)


def publish_version(base: str | Path, write: Callable[[Path], object]) -> Path:
    """Have `write` fill an empty folder that the server ignores, then give it the next number.

    Numbers are Unix times, as under tf.estimator, so that the number of a version that was
    deleted for a rollback is not used again. They grow even if the clock goes back.
    """
    base = Path(base)
    staging = atomic.temporary_path(base)
    staging.mkdir(parents=True)
    try:
        mode = staging.stat().st_mode
        write(staging)
        staging.chmod(mode)  # Copying a tree into it also copies the source's mode.
        _follow_umask(staging)
        atomic.sync(staging)
        while True:
            number = max([int(time.time()), *(version + 1 for version in list_versions(base))])
            try:
                return staging.rename(base / str(number))
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):  # Else we lost a race.
                    raise
    finally:
        atomic.remove(staging)


def prune_versions(base: str | Path, keep: int | None) -> None:
    """Delete all but the newest `keep` versions. None or 0 keeps all."""
    for version in list(_numbered(Path(base)).values())[:-keep] if keep else []:
        atomic.discard(version)
