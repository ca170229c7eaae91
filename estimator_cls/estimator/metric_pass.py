"""One pass over an evaluation input: sum first, divide once."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from estimator_cls.errors import InputError
from estimator_cls.estimator.callbacks import (
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
    running,
)
from estimator_cls.estimator.contract import Nest
from estimator_cls.estimator.distributed.worker_group import WorkerGroup
from estimator_cls.estimator.graphs import FIT, Graph

__all__ = ["run_evaluation"]

# For each batch, the tensors of one gathered metric.
_Batches = list[list[np.ndarray]]


def run_evaluation(
    graph: Graph,
    batches: Iterable[Nest],
    steps: int | None,
    hooks: Sequence[SessionRunHook],
    context: SessionRunContext,
    group: WorkerGroup,
    fit: bool = False,
) -> dict[str, float]:
    """Compute the metrics of `batches`. With `fit`, first run the spec's `evaluation_fit`.

    Each worker goes through its own shares at its own pace, and they meet once, at the end.
    """
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    gathered: dict[str, _Batches] = defaultdict(list)
    with running(hooks, context):
        for batch in itertools.islice(batches, steps):
            for hook in hooks:
                hook.before_run(context)
            shares = graph.run(batch)
            for share in shares:
                for name, pair in share["means"].items():
                    sums[name] += [float(part) for part in pair]
                for name, tensors in share["gathered"].items():
                    gathered[name].append([tensor.numpy() for tensor in tensors])
            examples = sum(int(share["examples"]) for share in shares)
            for hook in hooks:
                hook.after_run(context, SessionRunValues(_means(sums), examples))
            if context.stop_requested:
                break
    if group.size > 1:
        sums, gathered = _of_all_workers(group, sums, gathered, graph)
    if not sums:
        raise InputError("The evaluation input_fn gave no batches. Check its files and filters.")
    metrics = _means(sums)

    def computed(name: str) -> float | Mapping[str, float]:
        columns = zip(*gathered[name], strict=True)
        return graph.gathered[name](*(np.concatenate(column) for column in columns))

    if fit and FIT in gathered:
        computed(FIT)
    for name in [name for name in gathered if name != FIT]:
        result = computed(name)
        values = result if isinstance(result, Mapping) else {name: result}
        metrics |= {key: float(value) for key, value in values.items()}
    return {**metrics, "global_step": context.step}


def _of_all_workers(
    group: WorkerGroup, sums: dict[str, np.ndarray], gathered: dict[str, _Batches], graph: Graph
) -> tuple[dict[str, np.ndarray], dict[str, _Batches]]:
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for theirs in group.gather({name: pair.tolist() for name, pair in sums.items()}):
        for name, pair in theirs.items():
            totals[name] += pair
    columns_by_worker = {}
    for name in graph.gathered:
        arrays = [np.concatenate(column) for column in zip(*gathered[name], strict=True)]
        columns_by_worker[name] = [columns for columns in group.gather_arrays(arrays) if columns]
    return totals, columns_by_worker


def _means(sums: dict[str, np.ndarray]) -> dict[str, float]:
    return {
        name: float(total / count if count else np.nan) for name, (total, count) in sums.items()
    }
