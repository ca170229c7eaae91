"""Puts together a served page that has a script, from its package's files and those all share."""

import base64
import functools
import hashlib
from importlib import resources

__all__ = ["scripted_page"]


def _text(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text("utf-8")


@functools.cache
def scripted_page(package: str) -> tuple[str, str]:
    """Put the script and the styles into `page.html`, and make a policy that allows just those."""
    style, script = (
        _text(__package__, f"scripted_page.{kind}") + _text(package, f"page.{kind}")
        for kind in ("css", "js")
    )
    digests = (hashlib.sha256(text.encode()).digest() for text in (style, script))
    policy = (
        "default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'; connect-src 'self'; "
        "img-src 'self' blob: data:; base-uri 'none'; form-action 'none'"
    ).format(*(base64.b64encode(digest).decode() for digest in digests))
    page = _text(package, "page.html")
    return page.replace("/* style */", style).replace("/* script */", script), policy
