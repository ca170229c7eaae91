"""The `session` section, which sets devices and threads."""

import re
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from estimator_cls.config.scopes import Outside, Scope
from estimator_cls.config.section import Section

__all__ = ["SessionConfig"]


class SessionConfig(Section):
    """Devices and threads. These take effect before TensorFlow starts."""

    gpu: str | None = Field(
        None,
        description="`0`, `0,1`, `all` or `none`. Indices count within `CUDA_VISIBLE_DEVICES`. "
        "Null takes the first GPU if there is one.",
    )
    require_gpu: bool = Field(False, description="Fail rather than fall back to the CPU.")
    memory_growth: bool = Field(True, description="Take GPU memory as it is needed.")
    memory_fraction: float | None = Field(
        None, gt=0, le=1, description="Take this share of each GPU's memory. Overrides growth."
    )
    intra_op_threads: NonNegativeInt = Field(
        0, le=4096, description="Threads within an op; 0 is automatic."
    )
    inter_op_threads: NonNegativeInt = Field(
        0, le=4096, description="Ops run at once; 0 is automatic."
    )
    allow_soft_placement: bool = Field(True, description="Run ops without a GPU kernel on the CPU.")
    log_device_placement: bool = Field(False, description="Print the device of every op.")
    xla: bool = Field(False, description="Let XLA compile training on GPUs. Exports never use it.")
    deterministic: Annotated[bool, Outside(Scope.MACHINE)] = Field(
        False,
        description="Use only GPU kernels that repeat their results, so that a resume is exact. "
        "They are slower.",
    )
    nccl: Annotated[bool, Outside(Scope.PER_HOST)] = Field(
        True, description="Sum the gradients of several hosts' GPUs with NCCL. False uses gRPC."
    )
    logical_cpus: PositiveInt = Field(
        1,
        le=4096,
        description="Split the CPU into this many devices, to try several replicas without GPUs.",
    )
    sync_batch_norm: Annotated[bool, Outside(Scope.MACHINE | Scope.PER_HOST)] = Field(
        False, description="BatchNorm learns from the whole batch, not from each device's share."
    )
    join_timeout_secs: PositiveFloat = Field(
        600.0, description="How long a task of a `TF_CONFIG` cluster waits for the others to start."
    )
    peer_timeout_secs: float = Field(
        60.0, ge=2, description="A task that is silent for this long is taken for dead."
    )

    @field_validator("gpu", mode="before")
    @classmethod
    def _normalise_gpu(cls, value: object) -> str | None:
        if value is None:
            return None
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        text = re.sub(r"\s*,\s*", ",", text.strip().lower())
        if text in ("all", "none"):
            return text
        if not re.fullmatch(r"[0-9]+(,[0-9]+)*", text):
            raise ValueError("expected indices such as 0 or 0,1, or all, or none")
        indices = [str(int(index)) for index in text.split(",")]
        if len(set(indices)) < len(indices):
            raise ValueError("a GPU is listed twice")
        return ",".join(indices)
