"""Runs a frozen network over a sample of the training images, to gather the `Evidence`."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
import pydantic
import tensorflow as tf

from estimator_cls.backbones.families.joined import Joined
from estimator_cls.backbones.network import Size
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.estimator.devices.startup import distribution_strategy
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.estimator.store import Store
from estimator_cls.features.extractor import Extractor, Pass, WideFeatures
from estimator_cls.models.classifier import Classifier
from estimator_cls.models.parts import get_classifier
from estimator_cls.models.spec import ModelSpec, Readout
from estimator_cls.recipe.evidence import (
    Evidence,
    candidates,
    compare_readouts,
    labels_of,
    sample_of,
    widest,
)
from estimator_cls.recipe.recipe import Recipe

__all__ = ["Trial", "best_size", "load_classifier"]


def load_classifier(recipe: Recipe, model: ModelSpec) -> Classifier:
    """Load the network as the estimator would, with its seed and on its devices."""
    strategy = distribution_strategy(recipe.config.session) or tf.distribute.get_strategy()
    with Store(strategy, recipe.config.train.seed).tracing():
        return get_classifier(model, fresh=True)


def _readouts(recipe: Recipe, model: ModelSpec, index: DataIndex) -> list[Readout]:
    counts = len(index.splits["train"]), len(index.class_names)
    return candidates(model.network, recipe.config.model, *counts)


class Trial:
    """A loaded network at one input size, and the `evidence` that a `sample` gives of it.

    Every trainer of a cluster takes part, and gets the chief's evidence.
    """

    def __init__(
        self,
        recipe: Recipe,
        model: ModelSpec,
        wide: WideFeatures,
        index: DataIndex,
        sample: Sequence[Example],
    ) -> None:
        self.model, self.sample = model, sample
        self._recipe, self.wide, self._index = recipe, wide, index
        config, readouts = recipe.config, _readouts(recipe, model, index)
        evidence = compare_readouts(
            self.features(sample, widest(readouts)),
            model.network.widths,
            readouts,
            labels_of(sample, len(index.class_names), index.task, config.data),
            model.image_size,
            penalty=config.train.ridge_penalty,
            may_tune=recipe.tunes and config.train.tune is not False,
        )
        # Unlike CPUs may round their way to different choices.
        chiefs = current_group().from_chief(dataclasses.asdict(evidence))
        self.evidence = pydantic.TypeAdapter(Evidence).validate_python(chiefs)

    @classmethod
    def load(cls, recipe: Recipe, size: Size, index: DataIndex, sample: Sequence[Example]) -> Self:
        """Load a draft recipe's network, and measure it at a size."""
        image = dataclasses.replace(recipe.model.image, height=size[0], width=size[1])
        readout = widest(_readouts(recipe, recipe.model, index))
        model = dataclasses.replace(recipe.model, image=image, readout=readout)
        extractor = Extractor(load_classifier(recipe, model), recipe.config)
        wide = WideFeatures([extractor], recipe.stages[-1].precision)
        return cls(recipe, model, wide, index, sample)

    def on(self, sample: Sequence[Example]) -> "Trial":
        """Measure the same network on other images."""
        if sample == self.sample:
            return self
        return Trial(self._recipe, self.model, self.wide, self._index, sample)

    def joined_to(self, first: "Trial") -> "Trial":
        """Measure another trial's network and this one together. They must take the same pixels."""
        network = Joined.of([first.model.network, self.model.network])
        wide = self.wide._replace(extractors=[*first.wide.extractors, *self.wide.extractors])
        model = dataclasses.replace(self.model, network=network)
        return Trial(self._recipe, model, wide, self._index, self.sample)

    @property
    def title(self) -> str:
        """The network and its input size, for the log."""
        sides = dict.fromkeys(self.model.image_size)
        return f"{self.model.network.name} at {'x'.join(map(str, sides))} px"

    def features(self, examples: Sequence[Example], readout: Readout) -> np.ndarray:
        """Get some training images' features."""
        return self.wide.read(examples, readout, f"Training features of {self.title}")

    def extractor(self) -> Extractor:
        """Make the extractor for the read-out that the evidence favours."""
        model = dataclasses.replace(self.model, readout=self.evidence.readout)
        extractor = self.wide.extractor_for(model)
        # The sample's features are at hand, so a larger training split need not compute them.
        wanted = Pass(extractor.classifier.full_depth, 0, self.wide.precision)
        extractor.rows(self.sample, wanted, "Training features")
        return extractor


def best_size(draft: Recipe, index: DataIndex) -> Trial:
    """Measure at each of a draft's trial sizes, until one shows that fine-tuning pays."""
    sample, (small, *larger) = sample_of(index.splits["train"]), draft.trial_sizes
    best = Trial.load(draft, small, index, sample)
    if not larger:
        return best
    reason = "it holds the images' pixels, and makes fine-tuning cheap"
    if not best.evidence.tuning_pays:
        both = best, Trial.load(draft, larger[0], index, sample)
        best, other = sorted(both, key=lambda trial: trial.evidence.loss)
        errors = f"{best.evidence.error:.1%} wrong, and {other.evidence.error:.1%}"
        reason = f"it fits better: {errors} at {other.model.image_size[0]} pixels"
    best.evidence = dataclasses.replace(best.evidence, why_size=reason)
    return best
