"""The page at `/`, on which a person tries the served models. It is one self-contained file."""

import json

from estimator_cls.serving.server.repository import Repository
from estimator_cls.serving.transport import ModelAddress
from estimator_cls.support.scripted_page import scripted_page

__all__ = ["page_facts", "try_it_page"]


def try_it_page(repository: Repository) -> tuple[str, dict[str, str]]:
    """Make the page and its headers."""
    page, policy = scripted_page(__package__)
    headers = {"Content-Security-Policy": policy, "Cache-Control": "no-store"}
    names = json.dumps(repository.names()).replace("<", "\\u003c")
    return page.replace("/* models */", names), headers


def page_facts(repository: Repository, name: str, captures: bool) -> dict[str, object]:
    """Tell the page what no REST route tells of a model's newest version."""
    _, version, model = repository.servable(ModelAddress(name, None, None))
    return {
        "version": str(version),
        "classes": list(model.class_names) if model.is_classifier else [],
        "framing": model.info.get("preprocessing"),
        "good": model.info.get("good"),
        "captures": captures,
    }
