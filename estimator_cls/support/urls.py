"""Paths that are URLs, such as `s3://bucket/photos`, and the names of their local copies.

A copy lies at `<area>/<scheme>+<bucket>/<key>` in the cache, so each tells where it came from.
"""

import hashlib
import re
from pathlib import Path, PosixPath
from typing import Self

from estimator_cls.errors import InputError

__all__ = [
    "UrlPath",
    "as_path",
    "as_url",
    "copy_in",
    "origin_of",
    "public_path",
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


class UrlPath(PosixPath):
    """A URL where a path is expected. It prints as the URL, and names nothing on this disk."""

    def __str__(self) -> str:
        text = super().__str__()
        return _joined(*found.groups()) if (found := _URL.fullmatch(text)) else text

    def absolute(self) -> Self:
        """Return it as it is."""
        return self

    def resolve(self, strict: bool = False) -> Self:
        """Return it as it is."""
        return self


def as_path(given: str | Path) -> Path:
    """Make a `UrlPath` of a URL, and expand the `~` of any other path."""
    return UrlPath(given) if _URL.fullmatch(str(given)) else Path(given).expanduser()


def _url_without_secrets(url: str) -> str:
    found = _URL.fullmatch(url)
    if not found or (scheme := found[1].lower()) in _LOCAL:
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


def as_url(given: object) -> str | None:
    """Give the URL that a path was written as, if it was. One that holds a secret is refused."""
    if not isinstance(given, str | Path) or not (found := _URL.fullmatch(str(given))):
        return None
    scheme, rest = found[1].lower(), found[2].rstrip("/")
    if without_secrets(str(given)) != str(given):
        raise InputError(
            f"A {scheme}:// URL has a password or a signature in it, which would be saved in logs "
            "and reports. Leave that out, and give it in the driver's environment variables."
        )
    if not rest or ".." in rest.split("/") or "::" in rest:
        raise InputError(f"Write {given} as {scheme}://bucket/path, without `..` or `::`.")
    return _joined(scheme, rest)


def copy_in(area: Path, url: str) -> Path:
    """Name the place of a URL's copy in one of the cache's areas."""
    _areas.add(f"{area}/")
    scheme, _, rest = url.partition("://")
    return area / f"{scheme}+{rest.lstrip('/')}"


def origin_of(path: str | Path) -> str | None:
    """Give the URL of which a local path is the copy, if it is one."""
    return _joined(*found.groups()) if (found := _COPY.fullmatch(str(path))) else None


def public_path(path: Path) -> Path:
    """Give the name by which users know a path: its URL, if it is a copy."""
    return UrlPath(url) if (url := origin_of(path)) else path


def with_urls(text: str) -> str:
    """Put URLs in place of the local copies that a message names, and hide any URL's secrets."""
    for area in tuple(_areas):
        text = re.sub(rf"{re.escape(area)}([\w.-]+)\+", lambda found: _joined(found[1], ""), text)
    return _URL_IN_TEXT.sub(lambda url: _url_without_secrets(url[0]), text)
