"""The `train.warm_start` section, which takes initial weights from another model."""

from typing import Annotated

from pydantic import Field, field_validator

from estimator_cls.config.scopes import Scope
from estimator_cls.config.section import Names, Section, UserPath

__all__ = ["WarmStartConfig"]


class WarmStartConfig(Section):
    """Initial weights from another model. A checkpoint in the run folder wins over them."""

    path: Annotated[UserPath | None, Scope.OUR_MODEL_FN] = Field(
        None,
        description="A run folder (its best checkpoint), one of its checkpoints, a `.keras` or "
        "`.h5` file, or a TF1 checkpoint. It takes the place of the published weights.",
    )
    exclude: Names = Field((), description="Prefixes of the variables to leave as initialised.")
    name_map: dict[str, str] = Field(
        {},
        description="Scopes here, each with its name there. A `*` stands for the same text on "
        "both sides.",
    )
    from_moving_averages: bool | None = Field(
        None,
        description="Give each variable the value of its moving average there. Null means yes "
        "for a run that kept averages, since those are what it exported, and no otherwise.",
    )
    restore_moving_averages: bool = Field(
        False, description="Start this run's moving averages from those there."
    )

    @field_validator("name_map")
    @classmethod
    def _matching_stars(cls, names: dict[str, str]) -> dict[str, str]:
        for ours, theirs in names.items():
            if theirs.count("*") > ours.count("*"):
                raise ValueError(f"{theirs} has a * that {ours} lacks")
        return names
