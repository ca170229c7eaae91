"""Describes the public surface: names, parameters, flags and settings.

surface.json holds the part of it that the release's manual shows. To break one of those promises on
purpose, edit its line there, and give the upgrade step in CHANGELOG.md.
"""

import dataclasses
import importlib
import inspect
import re

from estimator_cls import __main__
from estimator_cls.config import Config
from estimator_cls.config.loading import flatten

# The modules whose names the manual may show.
MODULES = [
    *("", ".api", ".config", ".hooks", ".exporters", ".serving"),
    *(".serving.server", ".serving.validation", ".data", ".data.inputs"),
]


def _parameters(function):
    def shown(parameter):
        plain = isinstance(parameter.default, str | int | float | tuple | None)
        required = parameter.default is parameter.empty
        default = "" if required else f"={parameter.default!r}" if plain else "=..."
        return f"{parameter.kind.name} {parameter.name}{default}"

    return [shown(parameter) for parameter in inspect.signature(function).parameters.values()]


def _ours(item):
    return (getattr(item, "__module__", None) or "").startswith("estimator_cls")


def _described(name, item):
    if inspect.isfunction(item):
        return {name: _parameters(item)}
    found = {name: []}
    if not (inspect.isclass(item) and _ours(item)):
        return found
    if dataclasses.is_dataclass(item):
        found |= {f"{name}.{field.name}": [] for field in dataclasses.fields(item)}
    for member in {key for kind in filter(_ours, item.__mro__) for key in vars(kind)}:
        if member == "__init__" or not member.startswith(("_", "model_")):
            value = getattr(item, member)
            found[f"{name}.{member}"] = _parameters(value) if inspect.isroutine(value) else []
    return found


def public_surface():
    """Each name, flag and setting, with its parameters or its default."""
    found = {}
    for ending in MODULES:
        module = importlib.import_module(f"estimator_cls{ending}")
        for name in module.__all__:
            found |= _described(f"{module.__name__}.{name}", getattr(module, name))
    convert = importlib.import_module("estimator_cls.data.convert")
    found |= _described(f"{convert.__name__}.to_servable", convert.to_servable)
    for command in __main__._COMMANDS:
        flags = importlib.import_module(f"estimator_cls.{command}")._command.flags
        found[f"command {command}"] = []
        for name in flags:
            has_default = flags[name].default not in (None, False, [], "")
            default = [f"default={flags[name].default!r}"] if has_default else []
            found[f"command {command} --{name}"] = default
    found |= {f"setting {key}": [f"default={value!r}"] for key, value in flatten(Config()).items()}
    return dict(sorted(found.items()))


def documented_surface(checkout):
    """The part of the public surface that a checkout's README and manual show."""
    pages = [checkout / "README.md", *checkout.glob("docs/*.md")]
    guides = "\n".join(page.read_text() for page in pages if page.name != "api.md")
    reference = (checkout / "docs/api.md").read_text()
    sections = dict(re.findall(r"(?ms)^### (\w+)$(.*?)(?=^##|\Z)", reference))

    def is_shown(entry):
        if entry.startswith(("command ", "setting ")):  # The reference lists them all.
            return True
        module = max((name for name in _module_names() if entry.startswith(f"{name}.")), key=len)
        name, _, member = entry.removeprefix(f"{module}.").partition(".")
        section = sections.get(name, "")
        if not (section or re.search(rf"\b{name}\b", guides)):
            return False
        if member == "__init__":  # Users get the API's results, and never construct them.
            return bool(section) and module != "estimator_cls.api"
        if not member or member.isupper() or re.search(rf"\.{member}\b", guides):
            return True
        return bool(section) and bool(re.search(rf"`{member}\b", section + guides))

    return {entry: details for entry, details in public_surface().items() if is_shown(entry)}


def _module_names():
    return [f"estimator_cls{ending}" for ending in (*MODULES, ".data.convert")]
