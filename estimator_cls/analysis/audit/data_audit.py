"""Runs an audit on the features that training caches."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from estimator_cls.analysis.audit.findings import AuditFindings, find_copies, with_feature_findings
from estimator_cls.analysis.audit.label_errors import Features
from estimator_cls.backbones.catalogue import DEFAULT_NETWORK, has_convolutions
from estimator_cls.config import Config, ModelConfig, load_config
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.loading import load_data
from estimator_cls.data.splits import hold_out
from estimator_cls.errors import InputError
from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.features.copies import Fingerprints
from estimator_cls.models.spec import ModelSpec, Readout
from estimator_cls.recipe.builder import RecipeBuilder
from estimator_cls.recipe.evidence import SAMPLED_IMAGES, candidates, widest
from estimator_cls.recipe.stats import dataset_stats, device_stats
from estimator_cls.runs.folder import RunFolder
from estimator_cls.training.data_source import load_index

if TYPE_CHECKING:
    from estimator_cls.features.extractor import Extractor
    from estimator_cls.models.saved_run import SavedRun

__all__ = [
    "audit_data",
    "audit_with_run",
    "cached_features",
    "has_published_start",
    "load_audited",
    "published_extractor",
]

_log = logging.getLogger(__name__)


def load_audited(config: Config) -> DataIndex:
    """Load the data with its own splits. Data that training would refuse can still be audited."""
    if config.data.path and not config.data.eval_path and not config.plugins.input:
        return load_data(config.data, cache_dir=config.project.cache_dir)
    return load_index(config)


def _as_trained(index: DataIndex, config: Config) -> Mapping[str, Sequence[Example]]:
    """The splits that `train` would make, on which the recipe and the cache's entries depend."""
    train = index.splits.get("train") or index.select("all")
    if "val" in index.splits:
        return {"train": train, "val": index.splits["val"]}
    try:
        train, val = hold_out(train, config.data.val_fraction, config.train.seed)
    except InputError:
        val = []
    return {"train": train, "val": val}


def _with_widest_readout(model: ModelSpec, images: int) -> ModelSpec:
    """Give a model the read-out that training measures on, if it measures on all `images`.

    Training, the report and the audit then all find each other's features in the cache.
    """
    if images > SAMPLED_IMAGES:
        return model
    readouts = candidates(model.network, ModelConfig(), images, len(model.class_names))
    return dataclasses.replace(model, readout=widest(readouts))


def cached_features(extractor: "Extractor", examples: Sequence[Example]) -> list[Features]:
    """Get the embeddings and, if the classifier pools more, each block's mean and deviation."""
    from estimator_cls.features.bank import FeatureBank

    classifier = extractor.classifier
    rows = FeatureBank(extractor, {"all": examples}, extractor.config.train).rows("all")
    *grid, width = classifier.shape_at(classifier.full_depth)
    columns, readout = [np.arange(width)], classifier.spec.readout
    if readout:
        pooled = Readout(readout.blocks, "mean" if readout.pooling == "mean" else "deviation")
        parts = dict.fromkeys([Readout(readout.blocks[-1:], "mean"), pooled])
        columns = [part.columns_in(readout, classifier.network.widths) for part in parts]
    # A WILDCAT head's features are whole maps, of which few fit in memory.
    step = max(2**24 // classifier.bytes_at(classifier.full_depth), 1)

    def features(read: np.ndarray, positions: np.ndarray) -> np.ndarray:
        result = np.empty((len(positions), len(read)), np.float32)
        for start in range(0, len(positions), step):
            taken = rows[positions[start : start + step]][..., read]
            result[start : start + step] = taken.mean(tuple(range(1, len(grid) + 1)))
        return result

    return [functools.partial(features, read) for read in columns]


def has_published_start(run: "SavedRun") -> bool:
    """Whether a run began with published weights, which have learnt none of its labels."""
    config = run.config
    is_custom = config.plugins.model_fn or run.model.network.users_own
    return bool(config.model.pretrained and not (is_custom or config.train.warm_start.path))


def published_extractor(
    config: Config, index: DataIndex, run: RunFolder | None = None
) -> "Extractor":
    """Load the network that `train` would start with on `index`, or that `run` did."""
    if not (config.model.network or config.plugins.architecture):
        config = load_config(overrides={"model.network": DEFAULT_NETWORK}, base=config)
    start_tensorflow(config.session, convolutions=has_convolutions(config.model.network))
    from estimator_cls.features.extractor import Extractor
    from estimator_cls.models.classifier import Classifier

    splits = _as_trained(index, config)
    stats = dataset_stats(dataclasses.replace(index, splits=splits))
    recipe = RecipeBuilder(config, stats, device_stats(), run).build()
    name = Path(recipe.model.network.name).name
    if not recipe.model.settings.pretrained or config.train.warm_start.path:
        raise InputError(
            f"{name} has no published weights here, and random features say little about labels. "
            "Leave --network out, or train it and pass the run as --model."
        )
    model = recipe.model
    if model.settings.head == "linear" and (recipe.trial_sizes or (run and model.readout)):
        model = _with_widest_readout(model, stats.train_count)
    return Extractor(Classifier(model), recipe.config)


def audit_data(
    config: Config, index: DataIndex, audited: DataIndex, run: RunFolder | None = None
) -> AuditFindings:
    """Audit a part of `index` on the features of its `published_extractor`."""
    extractor = published_extractor(config, index, run)
    features = cached_features(extractor, audited.select("all"))
    name = Path(extractor.classifier.network.name).name
    return with_feature_findings(find_copies(audited, Fingerprints(config)), features, name)


def audit_with_run(
    run: "SavedRun", config: Config, index: DataIndex, audited: DataIndex
) -> AuditFindings:
    """Audit on the run's own network, which needs no download. `config` names the cache."""
    from estimator_cls.features.extractor import Extractor
    from estimator_cls.models.classifier import Classifier

    config = run.config.model_copy(update={"project": config.project})
    with run.restored() as (classifier, *_):
        readout = run.model.readout
        if readout and readout.blocks[-1] == run.model.network.block_count:  # None was dropped.
            model = _with_widest_readout(run.model, len(_as_trained(index, config)["train"]))
            classifier = Classifier(model, blocks=classifier.blocks)
        features = cached_features(Extractor(classifier, config), audited.select("all"))
    name = f"this run's {Path(run.model.network.name).name}"
    return with_feature_findings(find_copies(audited, Fingerprints(config)), features, name)
