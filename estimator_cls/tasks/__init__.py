"""What a model is asked to do. A task owns its targets, its loss, its decision and its metrics."""

from estimator_cls.tasks.multi_label import MultiLabel
from estimator_cls.tasks.single_label import SingleLabel
from estimator_cls.tasks.task import Cutoffs, Task

__all__ = ["MULTI_LABEL", "SINGLE_LABEL", "Cutoffs", "Task", "task_of"]

SINGLE_LABEL, MULTI_LABEL = SingleLabel(), MultiLabel()


def task_of(multi_label: bool | None) -> Task:
    """Find the task that the `multi_label` of a data set, a config or a manifest stands for."""
    return MULTI_LABEL if multi_label else SINGLE_LABEL
