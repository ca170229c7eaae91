"""From `--network`, or an architecture plug-in, to the network's record."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic

from estimator_cls.backbones.catalogue import FAMILIES, NETWORKS, listed_network
from estimator_cls.backbones.checkpoint import CheckpointNetwork
from estimator_cls.backbones.families.users_models import FileModel, PluginModel
from estimator_cls.backbones.hub import describe_preset, preset_architecture
from estimator_cls.backbones.network import Network, Triple
from estimator_cls.backbones.preset import PresetNetwork
from estimator_cls.config import Config
from estimator_cls.errors import InputError, did_you_mean
from estimator_cls.runs import upgrade
from estimator_cls.runs.folder import RunFolder
from estimator_cls.support.records import Fields, RecordFormat

__all__ = ["find_network", "network_name", "network_of", "save_network"]


def network_name(name: str) -> str:
    """Return the name as a run saves it, which for a folder or a file is its absolute path."""
    if listed_network(name) or name.startswith("hf://"):
        return name
    path = Path(name).expanduser()
    if (path / "config.json").is_file() or (path.suffix == ".keras" and path.is_file()):
        return str(path.absolute())
    hint = f" Did you mean hf://{name}?" if name.count("/") == 1 else did_you_mean(name, NETWORKS)
    hint = " There is no such file." if path.suffix == ".keras" else hint
    raise InputError(
        f"Unknown network {name!r}.{hint} "
        "--network takes a name that `estimator-cls networks` lists, hf://owner/name, a downloaded "
        "preset's folder, or a .keras file."
    )


def _family_of(architecture: Mapping[str, Any]) -> type[PresetNetwork]:
    for family in FAMILIES:
        if issubclass(family, PresetNetwork) and family.recognises(architecture):
            return family
    return PresetNetwork


def _preset_record(fields: Mapping[str, Any], by_keras_hub: bool) -> PresetNetwork:
    """Make a preset's record in the family that recognises its architecture."""
    for each in () if by_keras_hub else FAMILIES:
        if issubclass(each, CheckpointNetwork) and each.takes(fields["architecture"]):
            described = each.with_layout(
                fields["architecture"], fields["source"], fields["revision"]
            )
            fields = {**fields, "architecture": described}
    family = _family_of(fields["architecture"])
    traits = family.traits(fields["architecture"], fields["image_size"])
    return pydantic.TypeAdapter(family).validate_python({**fields, **traits})


def find_network(name: str, weights: Path | None = None, by_keras_hub: bool = False) -> Network:
    """Look up or describe a network. A preset's folder as `weights` takes the hub's place.

    `by_keras_hub` leaves aside the families that we build ourselves.
    """
    name = network_name(name)
    if name.endswith(".keras"):
        return FileModel.describe(name)
    if weights and weights.suffix == ".safetensors":
        weights = weights.parent
    folder = str(weights.absolute()) if weights and weights.is_dir() else None
    listed = listed_network(name)
    if listed is None:
        source = folder or name
        fields = {"name": name, "source": source, **describe_preset(source)}
        if twins := [each for each in NETWORKS.values() if each.source == name]:
            fields["licence"] = twins[0].licence
        return _preset_record(fields, by_keras_hub)
    if folder and isinstance(listed, PresetNetwork):
        local = {"source": folder, "revision": None, "architecture": preset_architecture(folder)}
        return _preset_record(dataclasses.asdict(listed) | local, by_keras_hub)
    return listed


def _saved_record(fields: Fields) -> Network:
    return pydantic.TypeAdapter(_family_of(dict(fields["architecture"]))).validate_python(fields)


_FORMAT = RecordFormat(_saved_record, version=2, upgrades={1: upgrade.network_from_1})


def save_network(network: Network, run: RunFolder) -> None:
    """Record a preset in its run, which can then rebuild it with neither the hub nor its folder."""
    if isinstance(network, PresetNetwork):
        _FORMAT.write(run.network_file, dataclasses.asdict(network))


def _named_network(name: str, weights: Path | None, run: RunFolder | None) -> Network:
    remedy = "Delete it, and the network is described again from its source."
    saved = _FORMAT.read(run.network_file, remedy) if run else None
    if saved and saved.name == name:
        return saved
    if run and not saved and not listed_network(name):
        earlier = run.read_config()
        # It kept no record, loaded every preset with keras-hub, and knew one prefix token.
        if earlier.model.network == name and upgrade.is_of_first_release(earlier):
            network = find_network(name, weights, by_keras_hub=True)
            return dataclasses.replace(network, prefix_tokens=1)
    return find_network(name, weights)


def _from_zero_to_one(values: Triple) -> Triple:
    red, green, blue = values
    return red / 255, green / 255, blue / 255


def network_of(config: Config, run: RunFolder | None = None) -> Network:
    """Return the network that `config` names: as `run` recorded it, if that run used the same."""
    model = config.model
    plugin = config.plugins.architecture or config.plugins.model_fn
    if plugin and model.network:
        raise InputError(
            f"Both --network {model.network} and plugins.architecture name a network. Keep one."
        )
    if plugin:
        network: Network = PluginModel(Path(plugin).name, plugin)
    else:
        # A command that only opens a trained run does not fetch the weights that it began with.
        weights = model.weights if isinstance(model.weights, Path) else None
        network = _named_network(model.network or "", weights, run)
    if (model.pixel_mean or model.pixel_std) and len(network.parts) > 1:
        raise InputError(
            f"Each part of {network.name} scales the pixels in its own way. Drop model.pixel_mean "
            "and model.pixel_std."
        )
    if model.pixel_mean:
        network = dataclasses.replace(network, mean=_from_zero_to_one(model.pixel_mean))
    if model.pixel_std:
        network = dataclasses.replace(network, std=_from_zero_to_one(model.pixel_std))
    return network
