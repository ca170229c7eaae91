"""Fills the templates. Every value is escaped, and a page needs no other file."""

import functools

import jinja2

from estimator_cls.data.images.pictures import thumbnail_url
from estimator_cls.errors import counted

__all__ = ["render"]


def _percent(share: float | None) -> str:
    return "\N{EN DASH}" if share is None or share != share else f"{share:.1%}"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("estimator_cls.analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": _percent,
        "counted": counted,
        "number": "{:,}".format,
        "thumbnail": thumbnail_url,
    }
    return environment


def render(template: str, **values: object) -> str:
    """Fill a template, and return the page."""
    return _environment().get_template(f"{template}.html").render(**values)
