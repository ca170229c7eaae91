"""Workers each compute a share of the cached features, and each needs all of them."""

from collections.abc import Sequence

import numpy as np

from estimator_cls.data.index import Example
from estimator_cls.estimator.distributed.worker_group import WorkerGroup
from estimator_cls.models.features.shards import FeatureStore

__all__ = ["exchange_rows", "held_by_none"]

# From all workers together.
_BYTES_PER_ROUND = 64 * 2**20


def _holdings(group: WorkerGroup, store: FeatureStore, examples: Sequence[Example]) -> np.ndarray:
    """Find which worker has which example, as bool [workers, examples]."""
    own = np.array([example.digest in store for example in examples], bool)
    return np.stack([held for (held,) in group.gather_arrays([own])])


def held_by_none(
    group: WorkerGroup, store: FeatureStore, examples: Sequence[Example]
) -> np.ndarray:
    """The positions of the examples that are in no worker's cache."""
    return np.flatnonzero(~_holdings(group, store, examples).any(axis=0))


def exchange_rows(group: WorkerGroup, store: FeatureStore, examples: Sequence[Example]) -> None:
    """Send over the network only what a shared cache folder has not delivered."""
    if group.size == 1:
        return
    group.meet()
    store.refresh()
    held = _holdings(group, store, examples)
    lacked, senders = ~held.all(axis=0), held.argmax(axis=0)
    queues = [np.flatnonzero(lacked & (senders == rank)) for rank in range(group.size)]
    count = max(_BYTES_PER_ROUND // (group.size * 4 * int(np.prod(store.shape))), 1)
    with store.adding(int(lacked.sum())) as add:
        for start in range(0, max(map(len, queues)), count):
            parts = [queue[start : start + count] for queue in queues]
            own = [examples[at].digest for at in parts[group.rank]]
            sent = group.gather_arrays([store.rows(own)[np.arange(len(own))]] if own else [])
            for part, arrays in zip(parts, sent, strict=True):
                if (new := ~held[group.rank, part]).any():
                    add([examples[at].digest for at in part[new]], arrays[0][new])
