"""The scopes of a setting, which say who else follows it, and when it may change.

A field is tagged in its annotation, as in `Annotated[int, Scope.FIXED | Scope.TASK]`. The tag of a
section holds for every setting in it, except for those that are tagged `Outside` it.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

from estimator_cls.config.section import Section

__all__ = ["Outside", "Scope", "scoped_keys"]


class Scope(enum.Flag):
    """What is true of a setting. A setting without a tag is the run's alone, and may change."""

    # A run cannot resume with another value: its checkpoints or its best score would mean
    # something else.
    FIXED = enum.auto()
    # It belongs to the machine, so a later command does not take it from the run's saved config.
    MACHINE = enum.auto()
    # The tasks of a cluster may differ in it.
    PER_HOST = enum.auto()

    # A warm start takes it from the earlier run, unless it is stated.
    WARM_START = enum.auto()
    # It says what is to be learnt and how it is served, so a student takes it from its teacher.
    TASK = enum.auto()
    # It describes one data set, and says nothing about another.
    DATA_SOURCE = enum.auto()
    # It defines the network, so `shrink` keeps it when it fits a new head.
    NETWORK = enum.auto()
    # Given to `shrink`, it holds for each run that `shrink` trains.
    SHRINK_RUNS = enum.auto()
    # Given to `shrink`, it holds for the students that `shrink` trains.
    SHRINK_STUDENTS = enum.auto()

    # Only our own model_fn reads it, so it is refused beside the user's.
    OUR_MODEL_FN = enum.auto()
    # Only the `tune` stage reads it, so changing it asks for that stage.
    TUNING = enum.auto()
    # Changing it asks for gradient steps on the head, in place of the closed form.
    HEAD_STEPS = enum.auto()
    # It describes the gradient steps of whichever stage comes last.
    LAST_STAGE = enum.auto()


@dataclass(frozen=True)
class Outside:
    """A tag that takes a setting out of scopes that its section is in."""

    scopes: Scope


_NO_SCOPES = Scope(0)


def scoped_keys(
    section: type[Section], inherited: Scope = _NO_SCOPES
) -> Iterator[tuple[str, Scope]]:
    """Yield the dotted key of each setting under a section, with its scopes."""
    for name, field in section.model_fields.items():
        scopes = inherited
        for tag in field.metadata:
            if isinstance(tag, Scope):
                scopes |= tag
            elif isinstance(tag, Outside):
                scopes &= ~tag.scopes
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            for key, inner_scopes in scoped_keys(field.annotation, scopes):
                yield f"{name}.{key}", inner_scopes
        else:
            yield name, scopes
