"""The `train.optimizer` and `train.schedule` sections, which steer fine-tuning."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from estimator_cls.config.scopes import Scope
from estimator_cls.config.section import Section

__all__ = ["OptimizerConfig", "ScheduleConfig"]


def _at_most_one(section: Section, *names: str) -> None:
    given = [name for name in names if getattr(section, name) is not None]
    if len(given) > 1:
        raise ValueError(f"give {given[0]} or {given[1]}, and set the other to null")


class OptimizerConfig(Section):
    """The optimizer of the `tune` stage. Each one reads only its own settings."""

    name: Annotated[
        Literal["sgd", "momentum", "adam", "adamw", "rmsprop", "adagrad", "adadelta", "ftrl"]
        | None,
        Scope.FIXED,
    ] = Field(None, description="Null means AdamW.")
    momentum: float = Field(0.9, ge=0, lt=1, description="For `momentum` and `rmsprop`.")
    nesterov: bool = Field(False, description="For `momentum`.")
    beta_1: float = Field(0.9, ge=0, lt=1, description="For `adam` and `adamw`.")
    beta_2: float = Field(0.999, ge=0, lt=1, description="For `adam` and `adamw`.")
    epsilon: PositiveFloat = Field(
        1e-7, description="For `adam`, `adamw`, `rmsprop`, `adagrad` and `adadelta`."
    )
    rho: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="The decay of squared gradients. Null: 0.9 for `rmsprop`, 0.95 for `adadelta`.",
    )
    initial_accumulator_value: NonNegativeFloat = Field(
        0.1, description="For `adagrad` and `ftrl`."
    )
    learning_rate_power: float = Field(-0.5, le=0, description="For `ftrl`.")
    l1: NonNegativeFloat = Field(0.0, description="For `ftrl`.")
    l2: NonNegativeFloat = Field(0.0, description="For `ftrl`.")
    clip_norm: PositiveFloat | None = Field(
        None, description="Scale the whole batch's gradients down to this global norm."
    )
    clip_value: PositiveFloat | None = Field(
        None, description="Limit each element of the whole batch's gradients to this size."
    )

    @model_validator(mode="after")
    def _one_clip(self) -> Self:
        _at_most_one(self, "clip_norm", "clip_value")
        return self


class ScheduleConfig(Section):
    """The learning rate over the `tune` stage: a linear warm-up, and then the decay."""

    name: Literal["fixed", "exponential", "polynomial", "cosine"] | None = Field(
        None, description="Null means cosine."
    )
    decay_steps: PositiveInt | None = Field(
        None,
        description="The period of `exponential`, or the length of the other decays. Null means "
        "two epochs for `exponential`, and the rest of the stage for the others.",
    )
    decay_epochs: PositiveFloat | None = Field(None, description="`decay_steps`, in epochs.")
    decay_rate: float = Field(
        0.94, gt=0, le=1, description="For `exponential`: each period's factor."
    )
    staircase: bool = Field(
        True, description="For `exponential`: fall once a period, not smoothly."
    )
    power: PositiveFloat = Field(1.0, description="For `polynomial`.")
    end_rate: NonNegativeFloat = Field(0.0, description="The rate that no decay goes below.")
    warmup_steps: int | None = Field(
        None,
        ge=0,
        description="Null means a tenth of the stage for cosine, or three tenths if tuning starts "
        "from a blank head, and none for the others.",
    )
    warmup_epochs: NonNegativeFloat | None = Field(None, description="`warmup_steps`, in epochs.")

    @model_validator(mode="after")
    def _one_unit(self) -> Self:
        _at_most_one(self, "decay_steps", "decay_epochs")
        _at_most_one(self, "warmup_steps", "warmup_epochs")
        return self
