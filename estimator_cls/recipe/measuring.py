"""Runs a frozen network over a sample of the training images, to gather the `Evidence`."""

import abc
import copy
import dataclasses
import functools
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
from estimator_cls.features.patches import judge_patch_classes
from estimator_cls.features.ridge import HeldOutFit, Labels, Ridge
from estimator_cls.models.classifier import Classifier
from estimator_cls.models.parts import get_classifier
from estimator_cls.models.spec import ModelSpec, Readout, standardisation
from estimator_cls.recipe.evidence import (
    Evidence,
    candidates,
    compare_readouts,
    labels_of,
    sample_of,
    widest,
    with_shots_grouped,
)
from estimator_cls.recipe.recipe import Recipe

__all__ = ["PatchTrial", "PooledTrial", "Trial", "cost_of", "first_trial", "load_classifier"]


def load_classifier(recipe: Recipe, model: ModelSpec) -> Classifier:
    """Load the network as the estimator would, with its seed and on its devices."""
    strategy = distribution_strategy(recipe.config.session) or tf.distribute.get_strategy()
    with Store(strategy, recipe.config.train.seed).tracing():
        return get_classifier(model, fresh=True)


def _readouts(recipe: Recipe, model: ModelSpec, index: DataIndex) -> list[Readout]:
    counts = len(index.splits["train"]), len(index.class_names)
    return candidates(model.network, recipe.config.model, *counts)


def cost_of(model: ModelSpec) -> float:
    """Estimate the GFLOP for one image. The blocks above those that the head reads never run."""
    network, blocks = model.network, model.read_blocks
    share = blocks[-1] / network.block_count if blocks else 1
    return network.gflops_at(model.image_size) * share


def _chiefs(evidence: Evidence) -> Evidence:
    """Take the chief's evidence, as unlike CPUs may round their way to different choices."""
    fields = current_group().from_chief(dataclasses.asdict(evidence))
    return pydantic.TypeAdapter(Evidence).validate_python(fields)


class Trial(abc.ABC):
    """A loaded network at one input size, and the `evidence` that a `sample` gives of its head.

    Every trainer of a cluster takes part, and gets the chief's evidence.
    """

    model: ModelSpec
    sample: Sequence[Example]
    evidence: Evidence

    @property
    def title(self) -> str:
        """The network and its input size, for the log."""
        sides = dict.fromkeys(self.model.image_size)
        return f"{self.model.network.name} at {'x'.join(map(str, sides))} px"

    @property
    def gflops(self) -> float:
        """The estimated cost of one image."""
        return cost_of(self.model)

    @property
    def tuning_pays(self) -> bool:
        """Whether fine-tuning is expected to gain much."""
        return False

    @abc.abstractmethod
    def on(self, sample: Sequence[Example]) -> Self:
        """Measure the same network on other images."""

    @abc.abstractmethod
    def embeddings(self, examples: Sequence[Example]) -> np.ndarray:
        """Get the one vector that stands for each of some training images."""

    @abc.abstractmethod
    def held_out(self, examples: Sequence[Example], labels: Labels) -> HeldOutFit:
        """Fit its head on some training images, and judge it on each when that is held out."""

    @abc.abstractmethod
    def extractor(self) -> Extractor:
        """Give the extractor for the head that the evidence favours."""


class PooledTrial(Trial):
    """A trial of the linear head, whose evidence also says which read-out suits it."""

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
        self.evidence = _chiefs(evidence)

    @classmethod
    def load(cls, recipe: Recipe, size: Size, index: DataIndex, sample: Sequence[Example]) -> Self:
        """Load a draft recipe's network, and measure it at a size."""
        image = dataclasses.replace(recipe.model.image, height=size[0], width=size[1])
        readout = widest(_readouts(recipe, recipe.model, index))
        model = dataclasses.replace(recipe.model, image=image, readout=readout)
        extractor = Extractor(load_classifier(recipe, model), recipe.config)
        wide = WideFeatures([extractor], recipe.stages[-1].precision)
        return cls(recipe, model, wide, index, sample)

    def on(self, sample: Sequence[Example]) -> Self:
        """Measure the same network on other images."""
        if sample == self.sample:
            return self
        return type(self)(self._recipe, self.model, self.wide, self._index, sample)

    def joined_to(self, first: "PooledTrial") -> "PooledTrial":
        """Measure another trial's network and this one together. They must take the same pixels."""
        network = Joined.of([first.model.network, self.model.network])
        wide = self.wide._replace(extractors=[*first.wide.extractors, *self.wide.extractors])
        model = dataclasses.replace(self.model, network=network)
        return PooledTrial(self._recipe, model, wide, self._index, self.sample)

    @property
    def tuning_pays(self) -> bool:
        """Whether fine-tuning is expected to gain much."""
        return self.evidence.tuning_pays

    def embeddings(self, examples: Sequence[Example]) -> np.ndarray:
        """Get the class token and the mean of the highest block that it reads."""
        return self.features(examples, Readout(self.evidence.readout.blocks[-1:], "mean"))

    def held_out(self, examples: Sequence[Example], labels: Labels) -> HeldOutFit:
        """Solve its read-out under the best penalty."""
        features = self.features(examples, self.evidence.readout)
        centre, scale = standardisation(features)
        features = (features - centre) * scale
        return Ridge(features @ features.T, labels).best()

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


class PatchTrial(Trial):
    """A trial of the head on patches. It leaves out the good parts' centres, which take longest."""

    def __init__(
        self, recipe: Recipe, extractor: Extractor, index: DataIndex, sample: Sequence[Example]
    ) -> None:
        self.model, self.sample = recipe.model, sample
        self._recipe, self._extractor, self._index = recipe, extractor, index
        # By the images and their groups.
        self._fits: dict[tuple[tuple[Example, ...], bytes], HeldOutFit] = {}

    @classmethod
    def load(
        cls, recipe: Recipe, index: DataIndex, sample: Sequence[Example], other: Trial | None = None
    ) -> Self:
        """Load a draft recipe's network, unless an `other` trial has it at the same size."""
        model = recipe.model
        if isinstance(other, PooledTrial) and other.model.image == model.image:
            classifier = Classifier(model, blocks=other.wide.extractors[0].classifier.blocks)
        else:
            classifier = load_classifier(recipe, model)
        return cls(recipe, Extractor(classifier, recipe.config), index, sample)

    @functools.cached_property
    def evidence(self) -> Evidence:  # type: ignore[override]
        """What the sample shows. A trial that loses on a probe is never asked."""
        index, sample, config = self._index, self.sample, self._recipe.config
        labels = labels_of(sample, len(index.class_names), index.task, config.data)
        fit = self.held_out(sample, with_shots_grouped(labels, [self.embeddings(sample)]))
        readout, penalty = Readout(self.model.read_blocks, "mean"), config.train.ridge_penalty or 0
        figures = penalty, fit.loss, fit.error
        return _chiefs(
            Evidence(self.model.image_size, readout, *figures, False, "", "", fit.unsolved)
        )

    @property
    def title(self) -> str:
        """The network, its input size and its head, for the log."""
        return f"the patches of {super().title}"

    def on(self, sample: Sequence[Example]) -> Self:
        """Measure the same network on other images."""
        trial = copy.copy(self)  # It shares the fits so far.
        trial.sample = sample
        vars(trial).pop("evidence", None)
        return trial

    def _patches(self, examples: Sequence[Example]) -> list[np.ndarray]:
        wanted = Pass(self._extractor.classifier.full_depth, 0, self._recipe.stages[-1].precision)
        rows = self._extractor.rows(examples, wanted, f"Training features of {self.title}")
        return [grid.reshape(-1, grid.shape[-1]) for grid in rows.views()]

    def embeddings(self, examples: Sequence[Example]) -> np.ndarray:
        """Average each image's patches."""
        return np.array([patches.mean(axis=0) for patches in self._patches(examples)])

    def held_out(self, examples: Sequence[Example], labels: Labels) -> HeldOutFit:
        """Fit each class's direction in several folds."""
        key = tuple(examples), labels.groups.tobytes()
        if key not in self._fits:
            penalty = self._recipe.config.train.ridge_penalty or 0
            self._fits[key] = judge_patch_classes(self._patches(examples), labels, penalty)
        return self._fits[key]

    def extractor(self) -> Extractor:
        """Give its own extractor."""
        return self._extractor


def first_trial(draft: Recipe, index: DataIndex) -> Trial:
    """Measure at each of a draft's trial sizes, until one shows that fine-tuning pays."""
    sample, (small, *larger) = sample_of(index.splits["train"]), draft.trial_sizes
    if draft.model.settings.head == "patches":
        return PatchTrial.load(draft, index, sample)
    best = PooledTrial.load(draft, small, index, sample)
    if not larger:
        return best
    reason = "it holds the images' pixels, and makes fine-tuning cheap"
    if not best.evidence.tuning_pays:
        both = best, PooledTrial.load(draft, larger[0], index, sample)
        best, other = sorted(both, key=lambda trial: trial.evidence.loss)
        errors = f"{best.evidence.error:.1%} wrong, and {other.evidence.error:.1%}"
        reason = f"it fits better: {errors} at {other.model.image_size[0]} pixels"
    best.evidence = dataclasses.replace(best.evidence, why_size=reason)
    return best
