"""Runs the frozen network over a sample of the training images, to gather the `Evidence`."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pydantic
import tensorflow as tf

from estimator_cls.data.index import DataIndex
from estimator_cls.estimator.devices.startup import distribution_strategy
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.estimator.store import Store
from estimator_cls.features.extractor import Extractor, Pass
from estimator_cls.models.classifier import Classifier
from estimator_cls.models.parts import get_classifier
from estimator_cls.models.spec import ModelSpec
from estimator_cls.recipe.evidence import (
    Evidence,
    candidates,
    compare_readouts,
    labels_of,
    sample_of,
    widest,
)
from estimator_cls.recipe.recipe import Recipe

__all__ = ["Measured", "load_classifier", "measure"]


class Measured(NamedTuple):
    """The evidence, and the extractor for the size and the read-out that it favours."""

    evidence: Evidence
    extractor: Extractor


def measure(recipe: Recipe, index: DataIndex) -> Measured:
    """Measure at each of the recipe's trial sizes, until one shows that fine-tuning pays.

    Every trainer of a cluster takes part, and gets the chief's evidence.
    """
    small, *larger = recipe.trial_sizes
    first = _measure_at(recipe, index, small)
    if not larger:
        return first
    if first.evidence.tuning_pays:
        return _explained(first, "it holds the images' pixels, and makes fine-tuning cheap")
    both = first, _measure_at(recipe, index, larger[0])
    best, other = sorted(both, key=lambda measured: measured.evidence.loss)
    errors = f"{best.evidence.error:.1%} wrong, and {other.evidence.error:.1%}"
    return _explained(best, f"it fits better: {errors} at {other.evidence.image_size[0]} pixels")


def _explained(measured: Measured, why_size: str) -> Measured:
    return measured._replace(evidence=dataclasses.replace(measured.evidence, why_size=why_size))


def load_classifier(recipe: Recipe, model: ModelSpec) -> Classifier:
    """Load the network as the estimator would, with its seed and on its devices."""
    strategy = distribution_strategy(recipe.config.session) or tf.distribute.get_strategy()
    with Store(strategy, recipe.config.train.seed).tracing():
        return get_classifier(model, fresh=True)


def _measure_at(recipe: Recipe, index: DataIndex, size: tuple[int, int]) -> Measured:
    config, train, classes = recipe.config, index.splits["train"], len(index.class_names)
    network, sample = recipe.model.network, sample_of(train)
    readouts = candidates(network.widths, config.model, len(train), classes)
    image = dataclasses.replace(recipe.model.image, height=size[0], width=size[1])
    model = dataclasses.replace(recipe.model, image=image, readout=widest(readouts))
    wide, precision = Extractor(load_classifier(recipe, model), config), recipe.stages[-1].precision

    wanted = Pass(wide.classifier.full_depth, 0, precision)
    rows = wide.rows(sample, wanted, f"Training features at {size[0]} px")
    pooled = rows[np.arange(len(sample))]
    labels = labels_of(sample, classes, index.task, config.data)
    may_tune = recipe.tunes and config.train.tune is not False
    evidence = compare_readouts(
        pooled, network.widths, readouts, labels, size, penalty=config.train.ridge_penalty, may_tune=may_tune
    )
    # Unlike CPUs may round their way to different choices.
    chiefs = current_group().from_chief(dataclasses.asdict(evidence))
    evidence = pydantic.TypeAdapter(Evidence).validate_python(chiefs)

    # The sample's chosen features are at hand, so a larger training split need not compute them.
    narrow = wide.narrowed(evidence.readout, precision)
    narrow.rows(sample, Pass(narrow.classifier.full_depth, 0, precision), "Training features")
    return Measured(evidence, narrow)
