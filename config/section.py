"""What every config class shares: strict keys, validation on assignment, a default instance."""

from pathlib import Path
from typing import Annotated, Self, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    field_validator,
)

from estimator_cls.support.urls import Location, Url, as_location

__all__ = [
    "LARGEST_INTEGER",
    "LocalPath",
    "Names",
    "Probability",
    "Section",
    "Share",
    "UserPath",
    "split_names",
]

# TensorFlow's largest.
LARGEST_INTEGER = 2**63 - 1
_DEFAULTS: dict[type, "Section"] = {}


class Section(BaseModel):
    """The base of every config class, which refuses unknown keys and validates assignments."""

    model_config = ConfigDict(
        extra="forbid",
        validate_assignment=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )

    @field_validator("*")
    @classmethod
    def _not_huge(cls, value: object) -> object:
        items = value if isinstance(value, tuple) else [value]
        if any(isinstance(item, int) and abs(item) > LARGEST_INTEGER for item in items):
            raise ValueError(f"the largest whole number is {LARGEST_INTEGER:,}")
        return value

    @classmethod
    def get_default(cls) -> Self:
        """Return the process-wide instance, creating it on first use."""
        if cls not in _DEFAULTS:
            _DEFAULTS[cls] = cls()
        return cast(Self, _DEFAULTS[cls])

    def make_default(self) -> None:
        """Make this the instance that `get_default` returns."""
        _DEFAULTS[type(self)] = self

    def with_fallbacks(self, **values: object) -> Self:
        """Copy this section, filling in the fields that were left out or are null.

        Args:
            **values: The fallback for each field, by its name.

        Returns:
            The validated copy.

        Raises:
            pydantic.ValidationError: If a name is unknown, or a value does not suit its field.
        """
        chosen = {name: getattr(self, name) for name in self.model_fields_set}
        fallbacks = {name: value for name, value in values.items() if chosen.get(name) is None}
        return type(self)(**chosen | fallbacks)


def split_names(value: object) -> object:
    """Split text at its commas into a list of names, and leave any other value as it is."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value


def _reject_blank(value: object) -> object:
    if isinstance(value, str) and not value.strip():
        raise ValueError("the path is empty")
    return value


def _reject_url(path: Path) -> Path:
    location = as_location(path)
    if isinstance(location, Url):
        raise ValueError("it must be on this machine. Give a local folder")
    return location


Probability = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]
# A path or a URL. Either is first checked as a path, which gives one error for a wrong type.
UserPath = Annotated[
    Location,
    GetPydanticSchema(lambda _, schema_of: schema_of(Path)),
    BeforeValidator(_reject_blank),
    AfterValidator(as_location),
]
LocalPath = Annotated[Path, BeforeValidator(_reject_blank), AfterValidator(_reject_url)]
# A list, or text with commas between the items.
Names = Annotated[tuple[str, ...], BeforeValidator(split_names)]
