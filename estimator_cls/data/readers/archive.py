"""Unpacking a .zip or .tar once into the cache. Only plain files and folders are ever made."""

import errno
import functools
import io
import json
import logging
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from estimator_cls.data.index import Skipped
from estimator_cls.data.listing import printable
from estimator_cls.data.memo import build_once, stamp_of
from estimator_cls.data.readers.files import DEEPEST, is_clutter
from estimator_cls.data.sources import digest_of, read_head
from estimator_cls.errors import InputError
from estimator_cls.support import cache

__all__ = ["ARCHIVE_SUFFIXES", "is_archive", "unpack"]

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_FORMAT_VERSION = 3
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, ValueError)
_ENCRYPTED = 0x1
_log = logging.getLogger(__name__)


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None
    """None for a folder. The call gives None for what has no content, such as a device."""


def is_archive(path: Path) -> bool:
    """Tell whether a file is a zip or tar archive, by its content or its name."""
    head = read_head(path, 262)
    by_content = head.startswith(b"PK\x03\x04") or head[257:] == b"ustar"
    return by_content or path.name.lower().endswith(ARCHIVE_SUFFIXES)


def unpack(path: Path, cache_dir: Path | None, encoding: str | None) -> tuple[Path, list[Skipped]]:
    """Unpack an archive into the cache, and return its folder and the members left out.

    `encoding` is that of the names in a zip file that are not UTF-8.
    """
    key = ascii((_FORMAT_VERSION, str(path.resolve()), stamp_of(path), encoding))
    entry = cache.entry(cache_dir, "archives", digest_of(key.encode()))
    build_once(cache_dir, entry, functools.partial(_extract, path, encoding))
    skipped = json.loads((entry / "skipped.json").read_text())
    return entry / "files", [Skipped(name, reason) for name, reason in skipped]


def _is_zip(path: Path) -> bool:
    head = read_head(path, 262)
    return head.startswith(b"PK") and head[257:] != b"ustar"


def _extract(path: Path, encoding: str | None, folder: Path) -> None:
    """Unpack into `folder / "files"`, and list the members that were left out beside it."""
    _log.info("Unpacking %s into the cache.", path)
    target = folder / "files"
    target.mkdir(parents=True)
    room = shutil.disk_usage(target).free
    skipped = []
    try:
        for member in _zip_members(path, encoding) if _is_zip(path) else _tar_members(path):
            room = room - member.size
            if room < 0:
                raise InputError(
                    f"{path} unpacks to more than the free space in {target.parents[2]}. "
                    "Choose a larger disk with --cache_dir."
                )
            if reason := _place(member, target):
                skipped.append((printable(member.name), reason))
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(
            f"The names in {path} are not {encoding or 'UTF-8'}. Give the code page of the machine "
            "that packed it, as in --set data.archive_encoding=gbk. That is for Chinese Windows; "
            "Japanese has cp932, Korean cp949, Russian cp866, and Western Europe cp850."
        ) from error
    except (*_DAMAGE, OSError) as error:
        if getattr(error, "errno", None):  # The disk's fault, not the archive's.
            raise
        reason = str(error).splitlines()[0].rstrip(":")
        raise InputError(
            f"{path} is a truncated or damaged archive ({reason}). Download or pack it again."
        ) from error
    (folder / "skipped.json").write_text(json.dumps(skipped))


def _place(member: _Member, target: Path) -> str | None:
    """Write one member below `target`, or give the reason not to."""
    name = member.name.replace("\\", "/")
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or (parts and parts[0].endswith(":")):
        return "its path leads out of the archive"
    if not parts or any(map(is_clutter, parts)):
        return None
    if len(parts) > DEEPEST:
        return f"it lies more than {DEEPEST} levels deep"
    path = target.joinpath(*parts)
    try:
        if member.open is None or name.endswith("/"):
            path.mkdir(parents=True, exist_ok=True)
            return None
        path.parent.mkdir(parents=True, exist_ok=True)
        content = member.open()
        if content is None:
            return "not a file, or a link that leads to no file in the archive"
        with content, path.open("xb") as file:
            shutil.copyfileobj(content, file)
    except (FileExistsError, NotADirectoryError):
        return "its name is in the archive twice"
    except (zipfile.BadZipFile, NotImplementedError) as error:  # The other members are sound.
        path.unlink(missing_ok=True)
        return f"cannot be unpacked: {error}"
    except OSError as error:
        if error.errno not in (errno.ENAMETOOLONG, errno.EILSEQ):
            raise
        return f"its name does not suit this file system: {error.strerror}"
    return None


def _zip_members(path: Path, encoding: str | None) -> Iterator[_Member]:
    # macOS and Linux write UTF-8 without saying so.
    with zipfile.ZipFile(path, metadata_encoding=encoding or "utf-8") as archive:
        for info in archive.infolist():
            if info.flag_bits & _ENCRYPTED:
                raise InputError(f"{path} needs a password. Unpack it, and pass the folder.")
            opener = None if info.is_dir() else functools.partial(archive.open, info)
            yield _Member(info.filename, info.file_size, opener)


def _tar_members(path: Path) -> Iterator[_Member]:
    with tarfile.open(path) as archive:

        def content(info: tarfile.TarInfo) -> IO[bytes] | None:
            """Open a member. A link gives the content of the member that it names."""
            try:
                return archive.extractfile(info)
            except (KeyError, RecursionError):
                return None

        for info in archive:
            opener = None if info.isdir() else functools.partial(content, info)
            linked = content(info) if info.islnk() or info.issym() else None
            yield _Member(info.name, linked.seek(0, io.SEEK_END) if linked else info.size, opener)
        # tarfile takes a cut or damaged header for the end, which is really a block of zeros.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it ends too soon")
        while archive.fileobj.read(2**20):  # A compressed file's checksum comes last.
            pass
