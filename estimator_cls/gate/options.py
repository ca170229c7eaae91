"""The settings of a validation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from estimator_cls.data.index import DataIndex
from estimator_cls.serving.answers import TOLERANCE
from estimator_cls.serving.op_lists import DEFAULT_SERVING_VERSION

__all__ = ["ValidationOptions"]


@dataclass(frozen=True)
class ValidationOptions:
    """The settings of `validate_export`.

    Each field is the argument of `api.validate` with that name, but `data` is a loaded index.
    """

    serving_version: str = DEFAULT_SERVING_VERSION
    tolerance: float = TOLERANCE
    data: DataIndex | None = None
    split: str | None = None
    min_metrics: Mapping[str, float] = field(default_factory=dict)
    baseline: Path | None = None
    max_regression: float = 0.0
    server: str | None = None
    grpc_server: str | None = None
    model_name: str = "model"
    push_to: Path | None = None
    skip: frozenset[str] = frozenset()
    min_images: int | None = None
    allow_new_classes: bool = False
    paired: bool = False
    max_doubt: float = 0.05
    waive: frozenset[str] = frozenset()

    @property
    def judges_figures(self) -> bool:
        """Whether a check looks at the export's figures, which must then rest on enough images."""
        return bool(self.data or self.min_metrics or self.baseline or self.min_images)
