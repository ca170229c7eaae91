"""Chooses the network, and the weights that it starts from."""

from pathlib import Path

from estimator_cls.backbones.catalogue import DEFAULT_NETWORK, cannot_simulate, has_convolutions
from estimator_cls.backbones.lookup import network_of
from estimator_cls.backbones.network import Network
from estimator_cls.config import Config
from estimator_cls.config.loading import settings_in
from estimator_cls.config.presets import PRESETS
from estimator_cls.config.scopes import Scope
from estimator_cls.errors import InputError
from estimator_cls.recipe.draft import Draft
from estimator_cls.recipe.patch_choices import has_few_defects
from estimator_cls.recipe.stats import DatasetStats
from estimator_cls.runs.folder import RunFolder
from estimator_cls.support.urls import local

__all__ = ["choose_network", "follow_warm_start", "needs_convolutions", "rivals_of"]


def _learns_from_scratch(config: Config, data: DatasetStats) -> bool:
    is_enough = data.simple or (data.small_and_many and config.train.preset == "fast")
    return is_enough and not config.data.good


def needs_convolutions(config: Config, data: DatasetStats) -> bool:
    """Whether the plan's network may have any. It must be known before TensorFlow starts."""
    train = config.train
    if (
        config.model.network
        or config.plugins.architecture
        or config.plugins.model_fn
        or train.warm_start.path
        or train.teacher
    ):
        return has_convolutions(config.model.network)
    rivals = () if has_few_defects(config, data) else rivals_of(config)
    return _learns_from_scratch(config, data) or any(map(has_convolutions, rivals))


def rivals_of(request: Config) -> tuple[str, ...]:
    """List the networks to try besides the default, unless the request is made for one network."""
    model = request.model
    for_one = model.network, model.weights, model.pooled_blocks, model.pixel_mean, model.pixel_std
    return () if any(for_one) else PRESETS[request.train.preset].contest.rivals


def follow_warm_start(draft: Draft) -> RunFolder | None:
    """Take the network from the run that is warm-started from, if any, and return that run."""
    model, plugins = draft.config.model, draft.config.plugins
    given = draft.config.train.warm_start.path
    if not given:
        return None
    path = local(given)
    if not (path.exists() or Path(f"{path}.index").exists()):
        raise InputError(f"There is no {path} to warm-start from. Check the path.")
    run = RunFolder.containing(path)
    if not run or plugins.architecture:
        return None
    earlier = run.read_config()
    if model.network in (None, earlier.model.network):
        for key, value in settings_in(earlier, Scope.WARM_START).items():
            if value not in (None, "patches"):  # That head is fitted anew, and takes no steps.
                is_shown = key in ("model.network", "model.image_size")
                draft.choose(key, value, "as in the warm start" if is_shown else "")
        if earlier.plugins.architecture and not model.network:
            plugins.architecture = earlier.plugins.architecture
            plugins.options = earlier.plugins.options | plugins.options
    return run


def choose_network(draft: Draft, earlier: RunFolder | None) -> Network:
    """Choose the network and its weights. An `earlier` run on it has its record."""
    config = draft.config
    if not (config.plugins.architecture or config.plugins.model_fn):
        draft.choose("model.network", *_default_network(draft))
    network = network_of(config, earlier)
    if config.train.quant and network.transformer:
        raise cannot_simulate(network.name, "it is a transformer")
    if config.model.network:
        config.model.network = network.name  # A folder's or a file's path is now absolute.
    _choose_weights(draft, network)
    return network


def _default_network(draft: Draft) -> tuple[str, str]:
    """Return the name of the network for a request that names none, and the reason."""
    train, data = draft.config.train, draft.data
    if draft.evidence and draft.evidence.network:
        return draft.evidence.network, draft.evidence.why_network
    if train.teacher:
        return "resnet18_stage3", "a student of 3 MB in 8 bits"
    thorough = draft.device.gpus or train.preset == "accurate"
    if _learns_from_scratch(draft.config, data) and not thorough:
        reason = f"{data.train_count:,} small images are enough to learn from scratch"
        reason += ": a linear model on their pixels gets most right" if data.simple else ""
        return "small_cnn", reason
    return DEFAULT_NETWORK, "its frozen features need few examples"


def _choose_weights(draft: Draft, network: Network) -> None:
    model = draft.config.model
    weights_given = bool(model.weights or draft.config.train.warm_start.path)
    if not (network.has_published_weights or weights_given):
        model.pretrained = False
    pretrained = draft.choose("model.pretrained", weights_given or not network.users_own)
    if model.weights and not pretrained:
        raise InputError("model.weights is set, but model.pretrained is false. Drop one.")
    if not network.users_own:
        draft.choose("model.batch_norm_momentum", 0.9)
    draft.choose("model.dropout", 0.0 if pretrained else 0.1)
