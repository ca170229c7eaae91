"""The interface that the client's REST and gRPC transports share, and the types in it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from estimator_cls.predictors.status import invalid
from estimator_cls.runs.provenance import INIT_SIGNATURE
from estimator_cls.serving.answers import Tensors

__all__ = ["Metadata", "ModelAddress", "SignatureTypes", "Transport"]


class ModelAddress(NamedTuple):
    """The model that a request is for: its name, and optionally a version or a label."""

    name: str
    version: int | None
    label: str | None


class SignatureTypes(NamedTuple):
    """The type of each tensor, such as DT_FLOAT, by its name."""

    inputs: dict[str, str]
    outputs: dict[str, str]


class Metadata(NamedTuple):
    """A served version's number, its signatures, and the card that says where it came from."""

    version: int
    signatures: dict[str, SignatureTypes]
    card: str = ""

    @classmethod
    def from_json(cls, version: int, signature_map: Mapping[str, Any]) -> Self:
        """Build the metadata from a SignatureDefMap in protobuf's JSON form."""

        def types(tensors: Mapping[str, Mapping[str, object]]) -> dict[str, str]:
            return {name: str(info.get("dtype", "DT_INVALID")) for name, info in tensors.items()}

        signatures = {
            name: SignatureTypes(types(entry.get("inputs", {})), types(entry.get("outputs", {})))
            for name, entry in signature_map["signature_def"].items()
            if not name.startswith("__")
        }
        loader = signature_map["signature_def"].get(INIT_SIGNATURE, {})
        return cls(version, signatures, loader.get("method_name", ""))

    def signature(self, name: str) -> SignatureTypes:
        """Look a signature up by name, and raise `ServingError` if there is none."""
        if name not in self.signatures:
            raise invalid(
                f"Version {self.version} has no signature {name}. "
                f"It has: {', '.join(sorted(self.signatures))}"
            )
        return self.signatures[name]


class Transport(Protocol):
    """A connection to one model. Each call is one attempt, and fails with a `ServingError`."""

    def predict(self, signature: str, inputs: Tensors) -> dict[str, np.ndarray]:
        """Send a Predict request, and return the outputs by name."""

    def classify(self, signature: str, images: Sequence[bytes]) -> list[list[tuple[str, float]]]:
        """Send a Classify request, and return each image's (class, score) pairs."""

    def metadata(self) -> Metadata:
        """Ask which version answers, and what its signatures are."""

    def status(self) -> dict[int, str]:
        """Ask for the state of each version."""

    def close(self) -> None:
        """Close the connections."""
