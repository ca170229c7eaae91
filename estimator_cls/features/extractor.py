"""Runs the frozen part of a classifier over images, once.

It runs in TensorFlow, with float32 blocks fused by XLA. Another runtime would first take seconds to
convert the network, and LiteRT is slower than bfloat16.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from estimator_cls.config import Config
from estimator_cls.data.images.failures import naming_bad_images
from estimator_cls.data.index import Example
from estimator_cls.data.inputs import view_dataset
from estimator_cls.estimator.distributed.worker_group import WorkerGroup, current_group, share_of
from estimator_cls.features.shards import FeatureStore, Rows
from estimator_cls.models.classifier import Classifier
from estimator_cls.models.spec import ModelSpec, Readout
from estimator_cls.support import cache
from estimator_cls.support.batches import two_at_a_time
from estimator_cls.support.meter import metered

__all__ = ["Extractor", "Pass", "WideFeatures"]

_log = logging.getLogger(__name__)
# Raise it when the same weights and settings come to give other activations.
_FORMAT_VERSION = 1
_CPU_BATCH, _GPU_BATCH = 16, 64
# From all workers together.
_BYTES_PER_ROUND = 64 * 2**20
# For more images, the wider features cost more than tracing a graph for the narrower ones.
_MOST_WIDE_ROWS = 1000


@dataclasses.dataclass(frozen=True)
class Pass:
    """One way of running images through the frozen blocks. View 0 has no augmentation."""

    depth: int
    view: int = 0
    precision: str = "float32"


class WideFeatures(NamedTuple):
    """Extractors whose features in one `precision` hold those of any narrower read-out.

    Several stand for the joined network of theirs, in that order.
    """

    extractors: Sequence["Extractor"]
    precision: str

    def read(self, examples: Sequence[Example], readout: Readout, title: str) -> np.ndarray:
        """Get the examples' features under a read-out, and compute any that are missing."""
        parts: list[np.ndarray] = []
        below = 0
        for extractor in self.extractors:
            classifier, network = extractor.classifier, extractor.classifier.network
            blocks = [block - below for block in readout.blocks]
            inside = tuple(block for block in blocks if 0 < block <= network.block_count)
            below += network.block_count
            if not inside:
                continue
            assert classifier.spec.readout
            part = Readout(inside, readout.pooling)
            columns = part.columns_in(classifier.spec.readout, network.widths)
            rows = extractor.rows(examples, Pass(classifier.full_depth, 0, self.precision), title)
            parts.insert(0, rows[np.arange(len(examples))].take(columns, axis=1))
        return np.concatenate(parts, axis=1)

    def extractor_for(self, model: ModelSpec) -> "Extractor":
        """Make a model's extractor on the same blocks. For a few images, it reads from here."""
        blocks = [block for each in self.extractors for block in each.classifier.blocks]
        return Extractor(Classifier(model, blocks=blocks), self.extractors[0].config, self)


class Extractor:
    """Computes activations, or finds them in the cache.

    An entry's key covers the weights, the preprocessing and the pass, and a row's the image.
    `config` names the cache, and decides the augmented views.
    """

    def __init__(
        self, classifier: Classifier, config: Config, wider: WideFeatures | None = None
    ) -> None:
        self.classifier, self._spec, self.config = classifier, classifier.spec.image, config
        self._wider = wider
        self._on_gpu = bool(tf.config.list_logical_devices("GPU"))
        self._batch_size = self._spec.batch_size(_GPU_BATCH if self._on_gpu else _CPU_BATCH)
        self._store = functools.cache(self._open_store)
        self._function = functools.cache(self._trace)
        # By each block's id. Hashing a large network takes a second, so it is done once.
        self.block_digests: dict[int, str] = {}
        for extractor in wider.extractors if wider else ():
            self.block_digests |= extractor.block_digests

    def rows(self, examples: Sequence[Example], wanted: Pass, title: str, via: int = 0) -> Rows:
        """Get the examples' activations. Any that have to be made are also kept at depth `via`."""
        store, group = self._store(wanted), current_group()
        distinct = list({example.digest: example for example in examples}.values())
        missing = [distinct[at] for at in _held_by_none(group, store, distinct)]
        share = missing[share_of(len(missing), group.rank, group.size)]
        wider, top, readout = self._wider, self.classifier.full_depth, self.classifier.spec.readout
        # The wider features hold nothing at depth `via`, which would take a second pass.
        is_few = missing and len(distinct) <= _MOST_WIDE_ROWS and not via
        if wider and readout and is_few and wanted == Pass(top, 0, wider.precision):
            features = wider.read(missing, readout, title)
            with store.adding(len(missing)) as add:
                add([example.digest for example in missing], features)
        elif share:
            started = time.monotonic()
            self._extract(share, wanted, title, (via, wanted.depth) if via else (wanted.depth,))
            _log.info("%s: %d computed in %.1f s.", title, len(share), time.monotonic() - started)
        _exchange_rows(group, store, distinct)
        return store.rows([example.digest for example in examples])

    def _extract(
        self, examples: list[Example], wanted: Pass, title: str, depths: tuple[int, ...]
    ) -> None:
        batches = view_dataset(
            examples,
            spec=self._spec,
            config=self.config.data,
            batch_size=self._batch_size,
            seed=self.config.train.seed,
            view=wanted.view,
        )
        function = self._function(depths, wanted.precision)
        digests = (example.digest for example in examples)
        with naming_bad_images(examples, self._spec), contextlib.ExitStack() as stack:
            stores = [self._store(dataclasses.replace(wanted, depth=depth)) for depth in depths]
            adders = [stack.enter_context(store.adding(len(examples))) for store in stores]
            outputs = two_at_a_time(function, metered(batches, len(examples), title))
            for activations in outputs:
                batch = list(itertools.islice(digests, len(activations[0])))
                for add, values in zip(adders, activations, strict=True):
                    add(batch, values.numpy())

    def _trace(
        self, depths: tuple[int, ...], precision: str
    ) -> Callable[[tf.Tensor], list[tf.Tensor]]:
        def extract(x: tf.Tensor) -> list[tf.Tensor]:
            outputs = []
            with self.classifier.computing_in(precision):
                for start, stop in itertools.pairwise((0, *depths)):
                    x = self.classifier.run(x, start, stop)
                    outputs.append(tf.cast(x, tf.float32))
            return outputs

        images = tf.TensorSpec((None, *self.classifier.shape_at(0)))
        return tf.function(extract, autograph=False).get_concrete_function(images)

    def _block_digest(self, depth: int) -> str:
        block = self.classifier.blocks[depth]
        if id(block) not in self.block_digests:
            digest = hashlib.sha256()
            for variable in block.weights:
                digest.update(np.ascontiguousarray(variable.numpy()).data)
            self.block_digests[id(block)] = digest.hexdigest()
        return self.block_digests[id(block)]

    def _behaviour(self, depth: int) -> str:
        """Hash what a user's model computes, which can change while its name and weights stay."""
        noise = np.random.default_rng(0).uniform(0, 255, (1, *self.classifier.shape_at(0)))
        activations = self.classifier.run(tf.constant(noise, tf.float32), 0, depth)
        return hashlib.sha256(np.ascontiguousarray(activations).data).hexdigest()

    def _open_store(self, wanted: Pass) -> FeatureStore:
        network, settings = self.classifier.network, self.classifier.spec.settings
        readout = self.classifier.spec.readout
        facts = [
            _FORMAT_VERSION,
            [network.mean, network.std, network.bgr, settings.batch_norm_epsilon],
            self._behaviour(wanted.depth) if network.users_own else network.name,
            self.classifier.shape_at(wanted.depth),
            [self._block_digest(depth) for depth in range(wanted.depth)],
            dataclasses.asdict(self._spec),
            dataclasses.asdict(wanted),
            [self.config.train.seed, self.config.data.augment.model_dump()]
            if wanted.view
            else None,
            *([dataclasses.astuple(readout)] if readout else []),
            # Entries without this mark took every token but the first for a patch.
            *([network.prefix_tokens] if network.prefix_tokens != 1 else []),
            *([settings.head] if settings.head == "patches" else []),
            *([settings.tile_size] if settings.tile_size else []),
            # A GPU's entries without this mark may have been rounded to TF32.
            *(["no TF32"] if self._on_gpu else []),
        ]
        key = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
        folder = cache.entry(self.config.project.cache_dir, "features", key)
        return FeatureStore(folder, self.classifier.shape_at(wanted.depth))


def _holdings(group: WorkerGroup, store: FeatureStore, examples: Sequence[Example]) -> np.ndarray:
    """Find which worker has which example, as bool [workers, examples]."""
    here = np.array([example.digest in store for example in examples], bool)
    return np.stack([held for (held,) in group.gather_arrays([here])])


def _held_by_none(
    group: WorkerGroup, store: FeatureStore, examples: Sequence[Example]
) -> np.ndarray:
    """The positions of the examples that are in no worker's cache."""
    return np.flatnonzero(~_holdings(group, store, examples).any(axis=0))


def _exchange_rows(group: WorkerGroup, store: FeatureStore, examples: Sequence[Example]) -> None:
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
            digests = [examples[at].digest for at in parts[group.rank]]
            sent = group.gather_arrays(
                [store.rows(digests)[np.arange(len(digests))]] if digests else []
            )
            for part, arrays in zip(parts, sent, strict=True):
                new = ~held[group.rank, part]
                if new.any():
                    add([examples[at].digest for at in part[new]], arrays[0][new])
