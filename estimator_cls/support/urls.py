"""URLs that are given as paths, such as `s3://bucket/photos`, and the names of their local copies.

A copy lies at `<area>/<scheme>+<bucket>/<key>` in the cache, so each tells where it came from.
"""

import hashlib
import re
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from estimator_cls.errors import InputError

__all__ = [
    "Location",
    "Url",
    "absolute",
    "as_location",
    "as_url",
    "copy_in",
    "is_missing",
    "local",
    "origin_of",
    "public_path",
    "resolved",
    "with_urls",
    "without_secrets",
]

# `Path` makes one slash of two. A single letter would be a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9_.-]+):/+(.*)", re.S)
_URL_IN_TEXT = re.compile(r"\b[A-Za-z][A-Za-z0-9_.-]{1,15}:/[^\s'\"<>]+")
_LOCAL = ("file", "local")
_WEB = ("http", "https")
# A password may have slashes in it. On the web, a port is none, and a name alone may be a token.
_PASSWORD = re.compile(r"^[^/:]*:[^@]*@([^/?]*@)?")
_WEB_PASSWORD = re.compile(r"^[^/?]*@|^[^/:]*:(?![0-9]+/)[^@]*@")
# A labelling tool may serve a file as `/files/?d=photo.png`, and that name is needed to find it.
_FILE_IN_QUERY = re.compile(r"d=[^&]*|\w+=[^&]*\.\w{2,4}(?=&|$)")
_HIDDEN_QUERY = re.compile(r"hidden-[0-9a-f]{8}\b")
_COPY = re.compile(r".*/estimator-cls-v1/(?:remote|working|outputs)/([\w.-]+)\+(.*)", re.S)
_areas: set[str] = set()


def _joined(scheme: str, rest: str) -> str:
    return f"{scheme}:{'///' if scheme in _LOCAL else '//'}{rest}"


class Url(str):
    """A place in a bucket or on the web. It is text, and names nothing on this disk."""

    __slots__ = ()

    def __truediv__(self, name: str | PurePosixPath) -> "Url":
        return Url(f"{self}/{name}")

    @property
    def name(self) -> str:
        """The part after the last slash."""
        return self.rpartition("/")[2]


# What a user may give as a path. Only a `Path` can be opened: a `Url` is fetched first.
Location: TypeAlias = Path | Url


def as_location(given: str | Path) -> Location:
    """Make a `Url` of a URL, and a `Path` of anything else, with its `~` expanded."""
    found = _URL.fullmatch(str(given))
    if not found:
        return Path(given).expanduser()
    scheme, rest = found.groups()
    return Url(_joined(scheme, PurePosixPath(rest).as_posix() if rest else ""))


def absolute(location: Location) -> Location:
    """Make a path absolute, so that it means the same from any folder. A URL does already."""
    return location.absolute() if isinstance(location, Path) else location


def resolved(location: Location) -> Location:
    """Make a path absolute and follow its links, so that two names of one place are equal."""
    return location.resolve() if isinstance(location, Path) else location


def local(location: Location) -> Path:
    """Return the path in a setting whose URL, if it had one, has been replaced by its copy."""
    if isinstance(location, Url):
        raise InputError(f"{location} must be on this machine here. Copy it, and give the copy.")
    return location


def is_missing(location: Location) -> bool:
    """Whether a local path does not exist. For a URL, that shows only when it is fetched."""
    return isinstance(location, Path) and not location.exists()


def _url_without_secrets(url: str) -> str:
    found = _URL.fullmatch(url)
    if not found:
        return url
    scheme = found[1].lower()
    if scheme in _LOCAL:
        return url
    rest = (_WEB_PASSWORD if scheme in _WEB else _PASSWORD).sub("***@", found[2])
    path, _, query = rest.partition("?")
    # Outside the web, a question mark without a value after it is a wildcard.
    if query and (scheme in _WEB or "=" in query) and not _HIDDEN_QUERY.match(query):
        file_name = _FILE_IN_QUERY.match(query) if path.endswith("/") else None
        # The digest keeps URLs apart that differ only in their queries.
        digest = hashlib.sha256(query.encode(errors="replace")).hexdigest()[:8]
        rest = f"{path}?{file_name[0] if file_name else f'hidden-{digest}'}"
    return url[: found.start(2)] + rest


def without_secrets(text: str) -> str:
    """Hide the password and the query, which may be a signature, of each URL in a name or cell."""
    if ":/" not in text:
        return text
    # A cell that is one URL may have spaces in its path.
    return _URL_IN_TEXT.sub(lambda url: _url_without_secrets(url[0]), _url_without_secrets(text))


def as_url(given: object) -> Url | None:
    """Return `given` as a URL, or None if it is not one. One that holds a secret is refused."""
    found = _URL.fullmatch(str(given)) if isinstance(given, str | Path) else None
    if not found:
        return None
    scheme, rest = found[1].lower(), found[2].rstrip("/")
    if without_secrets(str(given)) != str(given):
        raise InputError(
            f"A {scheme}:// URL has a password or a signature in it, which would be saved in logs "
            "and reports. Leave that out, and give it in the driver's environment variables."
        )
    if not rest or ".." in rest.split("/") or "::" in rest:
        raise InputError(f"Write {given} as {scheme}://bucket/path, without `..` or `::`.")
    return Url(_joined(scheme, rest))


def copy_in(area: Path, url: str) -> Path:
    """Name the place of a URL's copy in one of the cache's areas."""
    _areas.add(f"{area}/")
    scheme, _, rest = url.partition("://")
    return area / f"{scheme}+{rest.lstrip('/')}"


def origin_of(path: str | Path) -> Url | None:
    """Give the URL of which a local path is the copy, if it is one."""
    found = _COPY.fullmatch(str(path))
    return Url(_joined(*found.groups())) if found else None


def public_path(path: Location) -> Location:
    """Give the name by which users know a path: its URL, if it is a copy."""
    return origin_of(path) or path


def with_urls(text: str) -> str:
    """Put URLs in place of the local copies that a message names, and hide any URL's secrets."""
    for area in tuple(_areas):
        text = re.sub(rf"{re.escape(area)}([\w.-]+)\+", lambda found: _joined(found[1], ""), text)
    return _URL_IN_TEXT.sub(lambda url: _url_without_secrets(url[0]), text)
