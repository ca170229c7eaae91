"""One rule for the JSON files that we store: how they are versioned, upgraded and found damaged."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

from estimator_cls.errors import InputError, check_format_version
from estimator_cls.support import atomic

__all__ = ["Fields", "RecordFormat"]

_Record = TypeVar("_Record")
Fields: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class RecordFormat(Generic[_Record]):
    """A kind of stored JSON object, whose `format_version` says how to read the other fields.

    Attributes:
        parse: Makes the record from the fields of the present version. Whatever error it raises
            about them counts as damage.
        version: The version that is written. Raise it with any change to the fields.
        upgrades: By version, what turns that version's fields into the next one's, if they differ.
    """

    parse: Callable[[Fields], _Record]
    version: int = 1
    upgrades: Mapping[int, Callable[[Fields], Fields]] = field(default_factory=dict)

    def dumps(self, fields: Mapping[str, object]) -> bytes:
        """Encode a record's fields under the present version, as one line of ASCII."""
        return f"{json.dumps({'format_version': self.version, **fields})}\n".encode()

    def write(self, path: Path, fields: Mapping[str, object]) -> None:
        """Store a record atomically."""
        atomic.write_bytes(path, self.dumps(fields))

    def loads(self, content: bytes, place: object) -> _Record | None:
        """Parse a record, or return None if it is damaged. `place` names it in an error.

        Raises:
            InputError: A later release wrote it.
        """
        try:
            fields = dict(json.loads(content))
            found = fields["format_version"]
        except (LookupError, TypeError, ValueError):
            return None
        check_format_version(place, found, self.version)
        try:
            for version in range(int(found), self.version):
                fields = self.upgrades.get(version, dict)(fields)
            return self.parse(fields)
        except (AttributeError, LookupError, TypeError, ValueError):
            return None

    def read(self, path: Path, remedy: str = "") -> _Record | None:
        """Read a record. One that is missing is None, as is a damaged one that has no `remedy`.

        Raises:
            InputError: A later release wrote it, or it is damaged and the user must act.
        """
        try:
            record = self.loads(path.read_bytes(), path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            record = None
        if record is None and remedy:
            raise InputError(f"{path} is damaged. {remedy}")
        return record
