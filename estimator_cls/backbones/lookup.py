"""From `--network`, or an architecture plug-in, to the network's record."""

import dataclasses
import json
import re
import zipfile
from pathlib import Path

import pydantic

from estimator_cls.backbones.catalogue import NETWORKS, Network
from estimator_cls.backbones.hub import describe_preset, preset_architecture
from estimator_cls.config import Config
from estimator_cls.errors import InputError, check_format_version, did_you_mean
from estimator_cls.runs.folder import RunFolder
from estimator_cls.support import atomic

__all__ = ["find_network", "network_name", "network_of", "save_network"]

_FORMAT_VERSION = 1
# A user's model gets pixels from 0 to 255, as Keras's own loaders give them.
_USERS_OWN = Network("", "", "plugin", mean=(0, 0, 0), std=(1 / 255,) * 3, resize_method="bilinear")


def network_name(name: str) -> str:
    """The name as a run saves it: a folder's or a file's is absolute."""
    if name in NETWORKS or name.startswith("hf://"):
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


def find_network(name: str, weights: Path | None = None) -> Network:
    """Look up or describe a network. A preset's folder as `weights` takes the hub's place."""
    name = network_name(name)
    if name.endswith(".keras"):
        size = _input_size(name)
        return dataclasses.replace(_USERS_OWN, name=name, source=name, kind="file", only_size=size)
    listed = NETWORKS.get(name)
    folder = weights and (weights.parent if weights.suffix == ".safetensors" else weights)
    if not (folder and folder.is_dir()) or (listed and listed.kind != "preset"):
        return listed or Network(name, name, **describe_preset(name))
    source = str(folder.absolute())
    if not listed:
        return Network(name, source, **describe_preset(source))
    architecture = preset_architecture(source)
    return dataclasses.replace(listed, source=source, revision=None, architecture=architecture)


def save_network(network: Network, run: RunFolder) -> None:
    """Record a preset in its run, which can then rebuild it with neither the hub nor its folder."""
    if network.kind == "preset":
        fields = {"format_version": _FORMAT_VERSION, **dataclasses.asdict(network)}
        atomic.write_json(run.network_file, fields)


def _saved_network(run: RunFolder, name: str | None) -> Network | None:
    if not (file := run.network_file).exists():
        return None
    try:
        fields = dict(json.loads(file.read_bytes()))
        version = fields.pop("format_version")
        network = pydantic.TypeAdapter(Network).validate_python(fields)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{file} is damaged. Delete it, and the network is described again from its source."
        ) from error
    check_format_version(file, version, _FORMAT_VERSION)
    return network if network.name == name else None


def _input_size(file: str) -> tuple[int, int] | None:
    try:
        with zipfile.ZipFile(file) as archive:
            layout = json.dumps(json.loads(archive.read("config.json")))
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise InputError(f"{file} is not a Keras 3 model. Write it with model.save().") from error
    sides = re.search(r'"batch_shape": \[\w+, (\w+), (\w+), ', layout)
    return (int(sides[1]), int(sides[2])) if sides and "null" not in sides.groups() else None


def network_of(config: Config, run: RunFolder | None = None) -> Network:
    """The network that `config` names: as `run` recorded it, if that run used the same."""
    model = config.model
    if not (reference := config.plugins.architecture or config.plugins.model_fn):
        saved = run and _saved_network(run, model.network)
        network = saved or find_network(model.network or "", model.weights)
    elif model.network:
        raise InputError(
            f"Both --network {model.network} and plugins.architecture name a network. Keep one."
        )
    else:
        network = dataclasses.replace(_USERS_OWN, name=Path(reference).name, source=reference)
    for name, values in {"mean": model.pixel_mean, "std": model.pixel_std}.items():
        if values:
            scaled: dict = {name: tuple(value / 255 for value in values)}
            network = dataclasses.replace(network, **scaled)
    return network
