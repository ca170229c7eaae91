"""What the client needs from a protocol."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from estimator_cls.predictors.status import invalid
from estimator_cls.serving.answers import Tensors

__all__ = ["Metadata", "ModelAddress", "SignatureTypes", "Transport"]


class ModelAddress(NamedTuple):
    name: str
    version: int | None
    label: str | None


class SignatureTypes(NamedTuple):
    """The type of each tensor, such as DT_FLOAT, by its name."""

    inputs: dict[str, str]
    outputs: dict[str, str]


class Metadata(NamedTuple):
    version: int
    signatures: dict[str, SignatureTypes]

    @classmethod
    def from_json(cls, version: int, signature_map: Mapping[str, Any]) -> Self:
        """From a SignatureDefMap in protobuf's JSON form."""

        def types(tensors: Mapping[str, Any]) -> dict[str, str]:
            return {name: tensor.get("dtype", "DT_INVALID") for name, tensor in tensors.items()}

        signatures = {
            name: SignatureTypes(types(entry.get("inputs", {})), types(entry.get("outputs", {})))
            for name, entry in signature_map["signature_def"].items()
            if not name.startswith("__")
        }
        return cls(version, signatures)

    def signature(self, name: str) -> SignatureTypes:
        if name not in self.signatures:
            raise invalid(
                f"Version {self.version} has no signature {name}. "
                f"It has: {', '.join(sorted(self.signatures))}"
            )
        return self.signatures[name]


class Transport(Protocol):
    """Each call is one attempt, and fails with a `ServingError`."""

    def predict(self, signature: str, inputs: Tensors) -> dict[str, np.ndarray]: ...

    def classify(
        self, signature: str, images: Sequence[bytes]
    ) -> list[list[tuple[str, float]]]: ...

    def metadata(self) -> Metadata: ...

    def status(self) -> dict[int, str]: ...

    def close(self) -> None: ...
