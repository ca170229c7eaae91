"""The `plugins` section, which names the user's own code."""

import json
from collections.abc import Callable
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from estimator_cls.config.scopes import Scope
from estimator_cls.config.section import Section, split_names

__all__ = ["PLUGIN_KEYS", "PluginsConfig", "plugin_references", "with_locations"]


def _check_reference(text: str) -> str:
    place, _, name = text.strip().rpartition(":")
    module = all(part.isidentifier() for part in place.split("."))
    if not name.isidentifier() or not (place.endswith(".py") or module):
        raise ValueError("expected file.py:name or module:name")
    return text.strip()


def _typed(value: object) -> object:
    """Turn text into numbers and bools, since the options have no field to give them a type."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_typed(item) for item in value]
    if value in ("True", "False"):
        return value == "True"
    if not isinstance(value, str | bytes | bytearray):
        return value
    try:
        parsed = json.loads(value, parse_constant=str)
    except ValueError:
        return value
    return parsed if isinstance(parsed, int | float) else value


def with_locations(value: object, relocate: Callable[[str], str]) -> object:
    """Apply `relocate` to the part before the colon of each name in a plug-in key's value."""
    if isinstance(value, list | tuple):
        return tuple(with_locations(item, relocate) for item in value)
    if not isinstance(value, str) or ":" not in value:
        return value
    place, _, name = value.strip().rpartition(":")
    return f"{relocate(place)}:{name}"


_Reference = Annotated[str, AfterValidator(_check_reference)]
_References = Annotated[tuple[_Reference, ...], BeforeValidator(split_names)]


class PluginsConfig(Section):
    """[Your own code](models.md#plug-ins), each piece as `file.py:name` or `module:name`."""

    input: Annotated[_Reference | None, Scope.TASK | Scope.DATA_SOURCE] = Field(
        None, description="Lists, and may fetch, the examples."
    )
    architecture: Annotated[_Reference | None, Scope.FIXED | Scope.NETWORK | Scope.OUR_MODEL_FN] = (
        Field(None, description="Builds the network.")
    )
    model_fn: Annotated[_Reference | None, Scope.FIXED] = Field(
        None, description="Takes the place of the network, the objective and the optimizer."
    )
    objective: Annotated[_Reference | None, Scope.FIXED | Scope.NETWORK | Scope.OUR_MODEL_FN] = (
        Field(None, description="Gives the loss, and metrics.")
    )
    optimizer: Annotated[_Reference | None, Scope.FIXED | Scope.OUR_MODEL_FN | Scope.TUNING] = (
        Field(None, description="Builds the optimizer.")
    )
    hooks: _References = Field((), description="Each builds a hook.")
    exporters: _References = Field((), description="Each builds an exporter.")
    options: Annotated[
        dict[str, JsonValue], BeforeValidator(_typed), Scope.TASK | Scope.DATA_SOURCE
    ] = Field({}, description="Any values, for the plug-ins to read.")


# The settings that name code.
PLUGIN_KEYS = tuple(f"plugins.{name}" for name in PluginsConfig.model_fields if name != "options")


def plugin_references(plugins: PluginsConfig) -> list[str]:
    """List every `file.py:name` or `module:name` that the section holds."""
    single = [plugins.input, plugins.architecture, plugins.model_fn]
    single += [plugins.objective, plugins.optimizer]
    return [*filter(None, single), *plugins.hooks, *plugins.exporters]
