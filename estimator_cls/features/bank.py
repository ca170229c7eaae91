"""The frozen network's features of a data set, for training, folds, near shots and the audit."""

from collections.abc import Mapping, Sequence

import numpy as np

from estimator_cls.config import TrainConfig
from estimator_cls.data.index import Example
from estimator_cls.features.extractor import Extractor, Pass
from estimator_cls.features.shards import Rows

__all__ = ["FeatureBank"]

_TITLES = {"train": "Training features", "val": "Validation features", "test": "Test sample"}
# Features may be far wider than the embeddings in them, so few are read at a time.
_READ_BYTES = 16 * 2**20


class FeatureBank:
    """Gives the features of any split's images, and has each computed only once.

    Args:
        extractor: Runs the network, and keeps what it gives in the cache.
        splits: The examples, by the name of their split.
        train: The run's settings, which decide the precision of each split.
        tuning_depth: A depth at which fine-tuning may want the training and validation images. It
            is cached on the way to the head's input. 0 means none.
    """

    def __init__(
        self,
        extractor: Extractor,
        splits: Mapping[str, Sequence[Example]],
        train: TrainConfig,
        tuning_depth: int = 0,
    ) -> None:
        self.classifier = extractor.classifier
        self._extractor, self._splits, self._train = extractor, splits, train
        self._tuning_depth = tuning_depth

    def rows(
        self,
        split: str,
        positions: np.ndarray | None = None,
        *,
        depth: int | None = None,
        view: int = 0,
    ) -> Rows:
        """Look up a split's activations, which stay on disk until they are read.

        Args:
            split: The split's name.
            positions: Which of its images. The default is all.
            depth: After how many blocks. The default is the head's input.
            view: 0 for the images as they are, or the number of an augmented view.
        """
        examples = self._splits[split]
        if positions is not None:
            examples = [examples[at] for at in positions]
        top = self.classifier.full_depth
        wanted = Pass(depth or top, view, self._precision(split))
        title = _TITLES.get(split, "New features") + (f", augmented view {view}" if view else "")
        is_on_the_way = wanted.depth == top and split in ("train", "val")
        return self._extractor.rows(examples, wanted, title, self._tuning_depth * is_on_the_way)

    def features(self, split: str, positions: np.ndarray | None = None) -> np.ndarray:
        """Read what the head gets for a split's images."""
        rows = self.rows(split, positions)
        return rows[np.arange(len(rows))]

    def embeddings(self, split: str, positions: np.ndarray | None = None) -> np.ndarray:
        """Read the one vector that stands for each of a split's images."""
        head = self.classifier.head
        if positions is not None and not len(positions):
            return np.empty((0, head.embedding_width), np.float32)
        rows = self.rows(split, positions)
        step = max(_READ_BYTES // self.classifier.bytes_at(self.classifier.full_depth), 1)
        embeddings = np.empty((len(rows), head.embedding_width), np.float32)
        for start in range(0, len(rows), step):
            block = np.arange(start, min(start + step, len(rows)))
            embeddings[block] = head.embedding(rows[block])
        return embeddings

    def _precision(self, split: str) -> str:
        # In float32, validation gives the export's own numbers. Learnt images have no such numbers.
        is_scored = split == "val" and not self._train.learn_from_val
        return "float32" if is_scored else self._train.precision or "float32"
