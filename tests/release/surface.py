"""Describes the public surface: names, parameters, flags and settings."""

import dataclasses
import importlib
import inspect

from estimator_cls import __main__
from estimator_cls.config import Config
from estimator_cls.config.loading import flatten

# All of these modules' `__all__` is public.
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
        found |= {f"command {command} --{name}": [repr(flags[name].default)] for name in flags}
    found |= {f"setting {key}": [repr(value)] for key, value in flatten(Config()).items()}
    return dict(sorted(found.items()))
