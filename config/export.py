"""The `export` section, which chooses the models that a run writes."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from estimator_cls.config.scopes import Scope
from estimator_cls.config.section import Names, Section
from estimator_cls.formats.registry import FILE_FORMATS

__all__ = ["ExportConfig"]

_SAVED_MODEL_EXPORTERS = ("best", "final", "latest")
_TensorName = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]*$")]


class ExportConfig(Section):
    """The SavedModels and converted files that a run writes."""

    exporters: Names = Field(
        ("best", "final"),
        description="`best`, with any of `final` and `latest`, and any format of file: "
        f"{', '.join(f'`{name}`' for name in FILE_FORMATS)}. "
        "Each format converts the best model when training ends.",
    )
    exports_to_keep: NonNegativeInt = Field(
        3, description="Versions that each exporter keeps; 0 keeps all."
    )
    best_every_steps: NonNegativeInt | None = Field(
        None,
        description="A new best waits until training is this far past the last export, or ends. "
        "Null keeps exporting to a small share of the run, or is 0 with `train.eval_every_steps`.",
    )
    best_margin: NonNegativeFloat | None = Field(
        None,
        description="Values of `train.monitor` within this of each other are a tie, which the "
        "lower loss wins. Null means one validation image in a measured run, and otherwise 0.",
    )
    tolerance: float = Field(
        1e-3, gt=0, description="How far an export's answers may be from the trainer's."
    )
    quantize: Literal["float16", "dynamic", "int8"] | None = Field(
        None, description="How converted files are made smaller. Null keeps float32."
    )
    max_accuracy_drop: float = Field(
        1.0,
        ge=0,
        description="A quantised file is refused if it loses more points than this of validation "
        "accuracy (mAP if multi-label).",
    )
    calibration_images: PositiveInt = Field(
        200, description="Training images from which `int8` takes the activations' ranges."
    )
    input_name: Annotated[_TensorName, Scope.TASK] = Field(
        "image_bytes", description="The default signature's input."
    )
    probabilities_name: Annotated[_TensorName, Scope.TASK] = Field(
        "probabilities", description="Its scores output."
    )
    class_ids_name: Annotated[_TensorName, Scope.TASK] = Field(
        "class_ids", description="Its class index output."
    )
    class_names_name: Annotated[_TensorName, Scope.TASK] = Field(
        "class_names", description="Its class name output."
    )

    @property
    def output_names(self) -> dict[str, str]:
        """Map the standard name of each default signature output to its configured name."""
        return {
            "probabilities": self.probabilities_name,
            "class_ids": self.class_ids_name,
            "class_names": self.class_names_name,
        }

    @field_validator("exporters")
    @classmethod
    def _known_exporters(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        known = (*_SAVED_MODEL_EXPORTERS, *FILE_FORMATS)
        if "best" not in names or not set(names) <= set(known):
            raise ValueError(f"expected best, with any of {', '.join(known[1:])}")
        return tuple(name for name in known if name in names)

    @model_validator(mode="after")
    def _distinct_outputs(self) -> Self:
        if len(set(self.output_names.values())) < len(self.output_names):
            raise ValueError("each output needs a name of its own")
        return self
