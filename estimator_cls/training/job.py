"""A run whose recipe has been chosen: all that it takes to fit a model and to publish it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from estimator_cls.data.index import DataIndex, Example
from estimator_cls.features.bank import FeatureBank
from estimator_cls.features.extractor import Extractor
from estimator_cls.models.classifier import Classifier
from estimator_cls.models.parts import get_classifier
from estimator_cls.models.spec import HeadStage, StageSchedule
from estimator_cls.recipe.recipe import Recipe
from estimator_cls.runs.folder import RunFolder

__all__ = ["Job"]

_log = logging.getLogger(__name__)


@dataclass
class Job:
    """The folder, the recipe and the images of one run."""

    run: RunFolder
    recipe: Recipe
    index: DataIndex
    # The value of `time.monotonic` from which `train.time_budget` counts.
    started_at: float = 0.0
    # Has the network, if that was loaded to look at the images. Training goes on with it.
    extractor: Extractor | None = None
    # A student's images that only its teacher labels.
    unlabelled: Sequence[Example] = ()

    def classifier(self, fresh: bool) -> Classifier:
        """Get the estimator's classifier, inside a function that the estimator calls.

        A `fresh` run has no checkpoint, and so loads its first weights.
        """
        blocks = self.extractor.classifier.blocks if self.extractor else ()
        return get_classifier(self.recipe.model, fresh, blocks)

    def bank(self, classifier: Classifier) -> FeatureBank:
        """Open the bank of the run's features, on `classifier` unless a network is loaded."""
        train = self.recipe.config.train
        self.extractor = self.extractor or Extractor(classifier, self.recipe.config)
        # It may have been made for a draft, whose augmentation was not settled.
        self.extractor.config = self.recipe.config
        return FeatureBank(self.extractor, self.index.splits, train, self._tuning_depth(classifier))

    def cached_depth(self, classifier: Classifier, stage: StageSchedule) -> int:
        """How many blocks a stage takes from the cache. It is 0 if it must run them all."""
        config, splits = self.recipe.config, self.index.splits
        if self.recipe.model.simulates_int8:
            return 0  # Frozen blocks are rounded too, under ranges that keep changing.
        if config.train.teacher:
            return 0  # A student sees each image augmented anew in every epoch.
        depth = classifier.frozen_depth(stage)
        if depth <= classifier.last_start:
            return 0
        rows = (1 + stage.cached_views) * len(splits["train"]) + len(splits["val"])
        is_too_large = rows * classifier.bytes_at(depth) > config.project.cache_size_gb * 2**30
        if is_too_large and not isinstance(stage, HeadStage):
            _log.debug("The frozen blocks' output exceeds project.cache_size_gb; recomputing it.")
            return 0
        return depth

    def _tuning_depth(self, classifier: Classifier) -> int:
        """Return the depth whose features a later `tune` stage reads, or 0 not to cache them."""
        train = self.recipe.config.train
        if len(self.recipe.stages) == 1 or train.tune is False:
            return 0
        depth = self.cached_depth(classifier, self.recipe.stages[-1])
        size = len(self.index.splits["train"]) * classifier.bytes_at(depth)
        is_cheap = size <= train.feature_memory_mb * 2**20
        return depth if is_cheap and depth < classifier.full_depth else 0
