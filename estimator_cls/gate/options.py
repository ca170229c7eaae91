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
    """The settings of `validate_export`, which mirror the `validate` command's flags.

    Args:
        serving_version: The TensorFlow Serving release to check against, or an op list's path.
        tolerance: How far two float answers may differ.
        data: Labelled images to score the export on.
        split: The split of `data` to score. By default test, else val.
        min_metrics: The worst acceptable value by metric name, on `data` or else as recorded.
        baseline: The model in production. Worse metrics or other classes are refused.
        max_regression: How much worse than the baseline a metric may be.
        server: A live server to compare with over REST, as `http://host:8501`.
        grpc_server: A live server to compare with over gRPC, as `host:8500`.
        model_name: The model's name on that server.
        push_to: A folder in which to publish a passing export as the next version.
        skip: The names of checks to waive.
        min_images: On how many objects the figures must rest. By default 30, if any are judged.
        allow_new_classes: Let the export have more classes than the baseline.
        paired: Count a loss against the baseline only if a paired test shows it.
        max_doubt: With `paired`, the further loss in the main metric that must be ruled out.
        waive: The codes of blocking findings to accept.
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
