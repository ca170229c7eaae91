"""One writer for a folder, and one message for a full or read-only disk."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from estimator_cls.errors import InputError, RunError
from estimator_cls.support import atomic

__all__ = ["disk_problem", "explaining_disk_errors", "locked"]

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _code_of(error: BaseException) -> int | None:
    codes = (*_FULL, errno.EROFS)
    if isinstance(error, OSError) and error.errno:
        return error.errno if error.errno in codes else None
    # TensorFlow and shutil.copytree keep only the system's words.
    if code := next((code for code in codes if os.strerror(code) in str(error)), None):
        return code
    # NumPy keeps not even those.
    short_write = isinstance(error, OSError) and " requested and " in str(error)
    return errno.ENOSPC if short_write else None


def disk_problem(error: BaseException, folder: Path) -> RunError | None:
    """Return a clear error if a full or read-only disk caused `error`, and otherwise None."""
    code = None if isinstance(error, InputError | RunError) else _code_of(error)
    if code is None:
        return None
    place = error.filename if isinstance(error, OSError) and error.filename else folder
    place = str(place).partition(f"/{atomic.PARTIAL}")[0]  # That name is gone by now.
    remedy = "Free some space there" if code in _FULL else "Make it writable"
    return RunError(
        f"Cannot write to {place}: {os.strerror(code)}. What was written before is intact. "
        f"{remedy}, and the same command resumes."
    )


@contextlib.contextmanager
def explaining_disk_errors(folder: Path) -> Iterator[None]:
    """Turn a full or read-only disk into a `RunError` that names the place and the remedy."""
    try:
        yield
    except Exception as error:
        if problem := disk_problem(error, folder):
            raise problem from error
        raise


@contextlib.contextmanager
def locked(folder: Path, activity: str = "training in", name: str = "") -> Iterator[None]:
    """Create and lock `folder`. The kernel drops the lock when its holder dies.

    Folders that this made are removed again if they stay empty. `name` is for the message.
    """
    busy = (
        f"Another process is {activity} {name or folder}. Wait for it to end, or choose another "
        "--model_dir."
    )
    try:
        made = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(
            f"Cannot use {folder} as a folder: {error.strerror}. Choose another --model_dir."
        ) from error
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(busy) from error
        except OSError:
            pass  # Some network file systems cannot lock a folder; training there still works.
        if not (folder.exists() and os.path.samestat(os.fstat(descriptor), folder.stat())):
            raise InputError(busy)  # Its last holder has just removed it.
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                for path in made:
                    path.rmdir()
