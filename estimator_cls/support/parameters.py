"""Reads a function's parameters from its signature and from the `Args:` of its docstring."""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from types import UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin

__all__ = ["Parameter", "parameters_of"]


class Parameter(NamedTuple):
    """One parameter of a function."""

    name: str
    # bool, int, float or str. For a list, the type of its items.
    value_type: type
    is_list: bool
    is_required: bool
    # None if it is required.
    default: Any
    description: str


def parameters_of(function: Callable[..., object]) -> list[Parameter]:
    """List a function's parameters in order. One that the docstring omits has no description."""
    descriptions = _descriptions(inspect.getdoc(function) or "")
    parameters = []
    for name, declared in inspect.signature(function).parameters.items():
        value_type, is_list = _value_type(declared.annotation)
        is_required = declared.default is declared.empty
        default = None if is_required else declared.default
        description = descriptions.get(name, "")
        parameters.append(Parameter(name, value_type, is_list, is_required, default, description))
    return parameters


def _descriptions(docstring: str) -> dict[str, str]:
    section = docstring.partition("Args:\n")[2].partition("\n\n")[0]
    unwrapped = re.sub(r"\n {8}", " ", section)
    return dict(re.findall(r"(?m)^ {4}(\w+): (.*)", unwrapped))


def _value_type(annotation: object) -> tuple[type, bool]:
    """Return the plain type that an annotation allows, and whether it allows a list of those."""
    is_union = get_origin(annotation) in (Union, UnionType)
    allowed = get_args(annotation) if is_union else (annotation,)
    for choice in allowed:
        if get_origin(choice) in (Sequence, Iterable):
            return _value_type(get_args(choice)[0])[0], True
    return next((plain for plain in (bool, int, float) if plain in allowed), str), False
