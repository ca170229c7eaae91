"""The base classes of hooks and exporters, and what a hook is told."""

import abc
import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import keras

    from estimator_cls.estimator.estimator import Estimator

__all__ = [
    "Exporter",
    "Metrics",
    "SessionRunContext",
    "SessionRunHook",
    "SessionRunValues",
    "Stateful",
    "by_state_key",
    "running",
]

# An evaluation's results by name, with its `global_step`.
Metrics = Mapping[str, float]


class Stateful:
    """A hook or an exporter, whose state is saved with each checkpoint."""

    def get_state(self) -> dict[str, Any]:
        """What to remember across a restart, as JSON values."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what `get_state` gave. A new run passes an empty dict."""

    @property
    def best_step(self) -> int | None:
        """The step of the best checkpoint so far, which is then never deleted."""
        return None

    @property
    def _kept_steps(self) -> list[int | None]:
        return [self.best_step]

    @property
    def _state_key(self) -> str:
        return type(self).__name__


def by_state_key(members: Iterable[Stateful]) -> dict[str, Stateful]:
    """Give each hook or exporter a unique key: its class's or exporter's name, and a count.

    Checkpoints store state under these keys, so renaming a hook's class loses its state.
    """
    seen: Counter[str] = Counter()
    keyed = {}
    for member in members:
        seen[member._state_key] += 1
        keyed[f"{member._state_key}:{seen[member._state_key]}"] = member
    return keyed


@dataclass
class SessionRunContext:
    """Where a run stands. `step` is the number of training steps completed."""

    model_dir: Path
    step: int = 0
    stage: str = "train"
    stage_start: int = 0
    stage_end: int | None = None
    # True if the run had finished, and goes on because it was given more steps.
    continued: bool = False
    variables: Callable[[], list["keras.Variable"]] = field(default=list, repr=False)
    # The latest metrics of each of `EvalSpec.other_inputs`.
    other_evaluations: dict[str, dict[str, float]] = field(default_factory=dict)
    # The step of the last evaluation that the hooks have been told of.
    evaluated_step: int = 0
    is_chief: bool = True
    stop_requested: bool = False
    stage_end_requested: bool = False
    # True in a stage that is one fit, rather than training steps.
    is_fit: bool = False

    def request_stop(self) -> None:
        """End the run after this step, with a last evaluation, checkpoint and export."""
        self.stop_requested = True

    def request_stage_end(self) -> None:
        """Go on to the next stage after this step. In the last stage, this ends the run."""
        self.stage_end_requested = True


@dataclass(frozen=True)
class SessionRunValues:
    """One step's `loss` and training metrics, and the number of examples in its batch."""

    results: Mapping[str, float]
    examples: int


class SessionRunHook(Stateful):
    """The base class of hooks. Override any method; they are in the order of their first call.

    In a cluster a hook runs on every trainer, and a request from one holds for all.
    """

    # Set this in a hook that writes or prints.
    chief_only = False

    def begin(self) -> None:
        """Called before anything is traced."""

    def after_restore(self, run_context: SessionRunContext) -> None:
        """Called when the step and the hook's state are known, on a new run too."""

    def before_run(self, run_context: SessionRunContext) -> None:
        """Called before each step."""

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        """Called after each step."""

    def after_evaluation(self, run_context: SessionRunContext, metrics: Metrics) -> None:
        """Called after each evaluation under `train_and_evaluate`, before its checkpoint.

        With an evaluator task the call comes later, and the context has the evaluated step.
        """

    def before_checkpoint(self, run_context: SessionRunContext) -> None:
        """Called before each checkpoint. Raising an error keeps it from being saved."""

    def after_checkpoint(self, run_context: SessionRunContext) -> None:
        """Called after each checkpoint, before the exports."""

    def end(self, run_context: SessionRunContext) -> None:
        """Called after the last step and export, unless the run failed."""

    def close(self) -> None:
        """Called when training is over, even if it failed. Release files and the terminal here."""

    def after_report(self, summary: Mapping[str, Any], report: Path) -> None:
        """Called last of all by `train`, on the chief alone, unless the run failed.

        Args:
            summary: The content of `summary.json`, with the test scores and the findings.
            report: The run's `report.html`. Its exports are complete too.
        """


class Exporter(Stateful, abc.ABC):
    """The base class of exporters, which write under `<model_dir>/export/<name>`."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise ValueError(f"An exporter's name is a folder's name, like 'best', not {name!r}.")
        self._name = name

    @property
    def name(self) -> str:
        """The name of its folder."""
        return self._name

    def begin(self, exporters: Sequence["Exporter"]) -> None:
        """Called before training, with all of the run's exporters, whose files it may reuse."""

    def after_evaluation(self, eval_result: Metrics) -> None:
        """Update what is remembered. The checkpoint, which saves that state, comes next."""

    @abc.abstractmethod
    def export(
        self,
        estimator: "Estimator",
        export_path: Path,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> Path | None:
        """Export, or not. If the run dies in here, the restarted run makes the same call again.

        Args:
            estimator: The estimator that is training.
            export_path: This exporter's folder of versions.
            checkpoint_path: The prefix of the checkpoint that was just saved.
            eval_result: Its metrics, with `global_step`.
            is_the_final_export: Whether training has ended.

        Returns:
            The new version's folder, or None.
        """

    def close(self) -> None:
        """Called after training, even if it failed."""

    @property
    def _state_key(self) -> str:
        return f"exporter {self.name}"


@contextlib.contextmanager
def running(hooks: Sequence[SessionRunHook], context: SessionRunContext) -> Iterator[None]:
    """Give the hooks the calls that come before and after a loop."""
    with contextlib.ExitStack() as stack:
        for hook in hooks:
            stack.callback(hook.close)
            hook.begin()
        for hook in hooks:
            hook.after_restore(context)
        yield
        for hook in hooks:
            hook.end(context)
